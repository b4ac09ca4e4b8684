"""What is settled before a split is chosen."""

import math
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from htserve.planning import figures
from htserve.planning.drafting import Drafting
from htserve.planning.options import Options
from htserve.planning.plan import FIRST_REVISION, REVISION, Card, Device, max_rows_of, max_window_of
from htserve.specs import Models, ModelSpec
from htserve.specs.caches import CacheShare
from htserve.specs.tensors import TensorGroup


class Problem(Struct, frozen=True):
    models: Models
    groups: list[TensorGroup]
    options: Options
    device: Device
    drafting: Drafting
    host_bytes: int  # that CPU ranks share
    ram_bytes: float = math.inf  # that is free for the processes and the weights that they offload
    spills: Literal["nothing", "embedding", "layers"] = "nothing"
    revision: int = REVISION
    least_freed: tuple[float, ...] = ()  # bytes that each rank spills even if its card has room for them

    @property
    def target(self) -> ModelSpec:
        return self.models.target

    @property
    def max_window(self) -> int:
        return max_window_of(self.drafting.depths)

    @property
    def max_rows(self) -> int:
        return max_rows_of(self.drafting.depths, self.drafting.topk)

    @property
    def wanted_context(self) -> int:
        """The context of a plan with memory to spare."""
        default = figures.CPU_CONTEXT if self.device == "cpu" else self.target.context_length
        default = figures.POOLING_CONTEXT if self.target.pooling else default
        default = min(default, self.target.context_length)
        return self.options.context_length or min(default, self.options.max_total_tokens or default)

    @property
    def asked_tokens(self) -> int | None:
        return self.options.max_total_tokens or self.options.context_length

    @property
    def least_tokens(self) -> int:
        """A KV pool of fewer does not do what was asked."""
        return self.asked_tokens or min(self.wanted_context, figures.MIN_CONTEXT)

    @property
    def is_sparse(self) -> bool:
        return any(group.active_share < 1 for group in self.groups)

    @property
    def spill_tokens(self) -> int:
        """The KV pool that is worth spilling weights for."""
        usual = figures.SPARSE_CONTEXT if self.is_sparse else figures.DENSE_CONTEXT
        return self.asked_tokens or min(self.wanted_context, usual)

    @property
    def most_context(self) -> int:
        """A plan that spills stops at its goal, which is all that a card just large enough not to spill has."""
        return self.wanted_context if self.spills == "nothing" else min(self.wanted_context, self.spill_tokens)

    @property
    def goal_tokens(self) -> int:
        """A KV pool of fewer makes the planner look further."""
        if self.spills != "nothing":
            return self.spill_tokens
        if self.revision == FIRST_REVISION:
            return self.least_tokens
        return self.asked_tokens or min(self.wanted_context, figures.FIRST_CONTEXT)

    def headroom_bytes(self, card: Card) -> int:
        """A reserve that the user gives is all that is kept back."""
        is_derived = self.options.rank_auto_reserve_mib is None and self.revision != FIRST_REVISION
        return card.headroom_bytes if is_derived else 0

    def usable_bytes(self, card: Card | None) -> int:
        return card.free_bytes - self.headroom_bytes(card) if card else self.host_bytes

    def usable_shares(self, cards: tuple[Card | None, ...]) -> list[float]:
        """Each rank's usable bytes. Ranks on one card share it evenly."""
        return [self.usable_bytes(card) / cards.count(card) for card in cards]

    def with_ample_ram(self, cpu_offload_gb: float | None = None) -> "Problem":
        """Only `cpu_offload_gb` then limits what is offloaded."""
        return replace(self, ram_bytes=math.inf, options=replace(self.options, cpu_offload_gb=cpu_offload_gb))

    def pinnable_bytes(self, n_ranks: int) -> float:
        allowed = self.options.cpu_offload_gb
        room = self.ram_bytes - figures.server_ram_bytes(n_ranks)
        return max(0, room if allowed is None or allowed == "auto" else min(room, allowed * figures.GIB))

    @property
    def pass_chunks(self) -> int:
        return figures.PASS_CHUNKS if self.spills == "layers" else 1

    @property
    def most_tokens(self) -> int:
        if self.target.pooling:
            return self.options.max_total_tokens or max(self.wanted_context, figures.POOLING_TOKENS)
        n_contexts = figures.MAX_CONTEXTS[self.device]
        if self.device == "cuda":
            n_contexts = max(n_contexts, self.options.max_running_requests or 0)
        return self.options.max_total_tokens or n_contexts * self.wanted_context

    @property
    def caches(self) -> list[CacheShare]:
        """Of every operator, whole."""
        return [group.operator.cache(group.all_units, self.max_window) for group in self.groups if group.operator]

    @property
    def most_slots(self) -> int:
        """One slot's sliding windows can outweigh ten thousand tokens of context."""
        ring_bytes = sum(cache.ring_bytes(self.options.kv_cache_dtype) for cache in self.caches)
        return max(figures.LEAST_RING_SLOTS, figures.RING_POOL_BYTES // max(ring_bytes, 1))

    def cache_bytes(self, n_tokens: int, n_states: int) -> int:
        """Of all ranks together, if nothing were cached twice."""
        dtype, n_states = self.options.kv_cache_dtype, min(n_states, self.most_slots)
        return sum(n_tokens * cache.token_bytes(dtype) + n_states * cache.slot_bytes(dtype) for cache in self.caches)
