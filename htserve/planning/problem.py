"""What is settled before a split is chosen."""

from msgspec import Struct

from htserve.planning import caches, figures
from htserve.planning.config import ModelConfig
from htserve.planning.drafting import Drafting
from htserve.planning.groups import TensorGroup
from htserve.planning.options import Options
from htserve.planning.plan import Device


class Problem(Struct, frozen=True):
    config: ModelConfig
    groups: list[TensorGroup]
    options: Options
    device: Device
    drafting: Drafting
    host_bytes: int

    @property
    def max_window(self) -> int:
        return self.drafting.depths[-1] + 1

    @property
    def wanted_context(self) -> int:
        """The context of a plan with memory to spare."""
        default = figures.CPU_CONTEXT if self.device == "cpu" else self.config.context_length
        return self.options.context_length or min(
            default, self.config.context_length, self.options.max_total_tokens or default
        )

    @property
    def asked_tokens(self) -> int | None:
        return self.options.max_total_tokens or self.options.context_length

    @property
    def least_tokens(self) -> int:
        """A KV pool of fewer does not do what was asked."""
        return self.asked_tokens or min(self.wanted_context, figures.MIN_CONTEXT)

    @property
    def most_tokens(self) -> int:
        n_contexts = figures.MAX_CONTEXTS[self.device]
        if self.device == "cuda":
            n_contexts = max(n_contexts, self.options.max_running_requests or 0)
        return self.options.max_total_tokens or n_contexts * self.wanted_context

    def cache_bytes(self, n_tokens: int, n_states: int) -> int:
        """Of all ranks together, if nothing were cached twice."""
        config = self.config
        n_layers = config.n_layers - len(config.recurrent_layers) + (self.drafting.drafter == "mtp")
        row_bytes = caches.kv_row_bytes(caches.kv_row_values(config), self.options.kv_cache_dtype)
        gdn_bytes = config.gdn.n_value_heads * caches.gdn_head_bytes(config.gdn, self.max_window) if config.gdn else 0
        kv_bytes = n_layers * config.attention.n_kv_heads * row_bytes
        return n_tokens * kv_bytes + n_states * len(config.recurrent_layers) * gdn_bytes
