"""The byte layout of a KV page and of a state slot, which the planner budgets and the layers view."""

from typing import Literal

from msgspec import Struct

from htserve.specs.span import Span

KvDtype = Literal["f16", "q8_0", "q4_0"]

CACHE_VERSION = 1  # snapshots hold pages and slots, so raise this whenever their bytes change meaning
KV_BLOCK = 32  # quantized values that share one fp16 scale
CACHE_ALIGNMENT = 16


class KvFormat(Struct, frozen=True):
    """How the cache stores a value. `hadamard` rotates each block before it is quantized, which spreads outliers."""

    bits: int
    hadamard: bool = False

    @property
    def quantized(self) -> bool:
        return self.bits < 16


KV_FORMATS: dict[KvDtype, KvFormat] = {"f16": KvFormat(16), "q8_0": KvFormat(8), "q4_0": KvFormat(4, hadamard=True)}


class CacheShare(Struct, frozen=True):
    """What some units of a mixer remember: a row for each token and KV head in the pages, or a state in the slot."""

    kv_heads: Span = Span()
    row_values: int = 0
    state_heads: Span = Span()
    state_bytes: int = 0

    def token_bytes(self, dtype: KvDtype) -> int:
        return len(self.kv_heads) * kv_row_bytes(self.row_values, dtype)


def aligned(n_bytes: int) -> int:
    return -(-n_bytes // CACHE_ALIGNMENT) * CACHE_ALIGNMENT


def kv_row_bytes(n_values: int, dtype: KvDtype) -> int:
    """In a page, a layer is [KV heads, tokens] rows. A quantized row is its quants, then their scales."""
    kv_format = KV_FORMATS[dtype]
    n_scales = n_values // KV_BLOCK if kv_format.quantized else 0
    return aligned(n_values * kv_format.bits // 8 + 2 * n_scales)


def slot_header_bytes(n_embd: int) -> int:
    """A slot starts with how many tokens its matrices hold (int32, padded) and the last hidden row (fp32)."""
    return CACHE_ALIGNMENT + aligned(4 * n_embd)
