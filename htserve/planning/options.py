"""What the user may ask of a plan. Each field is the flag of that name; None leaves the choice to the planner."""

from typing import Literal

from msgspec import Struct

from htserve.planning.plan import KvDtype

Ratio = tuple[float, ...]


class Options(Struct, frozen=True, kw_only=True):
    device: Literal["auto", "cuda", "cpu"] = "auto"
    context_length: int | None = None
    max_total_tokens: int | None = None
    max_running_requests: int | None = None
    kv_cache_dtype: KvDtype = "f16"
    gguf_kernels: Literal["htserve", "sgl"] = "htserve"
    rank_gpu_id: tuple[str, ...] | None = None  # nvidia-smi's indices or UUIDs
    rank_tp_ratio: Ratio | Literal["auto"] | None = None  # "auto" is None
    rank_vocab_ratio: Ratio | None = None
    rank_kv_ratio: Ratio | Literal["auto"] | None = None  # "auto" shares by the memory left; None follows the heads
    rank_layer_ratio: Ratio | None = None
    rank_auto_reserve_mib: int | None = None
    speculative_algorithm: str = "auto"  # auto, none, mtp (or NEXTN) or ngram, in any case
    speculative_num_steps: int | None = None
