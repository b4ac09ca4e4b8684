"""The byte layout of a KV page and of a state slot, which the planner budgets and the layers view."""

from typing import Literal

from msgspec import Struct

from htserve.specs.span import Span

KvDtype = Literal["f16", "q8_0", "q4_0"]

CACHE_VERSION = 1  # snapshots hold pages and slots, so raise this whenever their bytes change meaning
KV_BLOCK = 32  # quantized values that share one fp16 scale
CACHE_ALIGNMENT = 16
RING_SLACK = 16  # the tokens that a ring has beyond its window, at least: no verify window may be longer
RING_STEP = 32  # it is whole tiles of the attention kernel


class KvFormat(Struct, frozen=True):
    """How the cache stores a value. `hadamard` rotates each block before it is quantized, which spreads outliers."""

    bits: int
    hadamard: bool = False

    @property
    def quantized(self) -> bool:
        return self.bits < 16


KV_FORMATS: dict[KvDtype, KvFormat] = {"f16": KvFormat(16), "q8_0": KvFormat(8), "q4_0": KvFormat(4, hadamard=True)}


class CacheShare(Struct, frozen=True):
    """What some units of a mixer remember: a row for each token and KV head in the pages, or a state in the slot.

    With `ring_tokens`, only so many tokens have rows, and those lie in the slot.
    """

    kv_heads: Span = Span()
    row_values: int = 0
    state_heads: Span = Span()
    state_bytes: int = 0
    ring_tokens: int = 0

    @property
    def is_paged(self) -> bool:
        return bool(self.row_values and not self.ring_tokens)

    def token_bytes(self, dtype: KvDtype) -> int:
        """In a page."""
        return self.is_paged * len(self.kv_heads) * kv_row_bytes(self.row_values, dtype)

    def ring_bytes(self, dtype: KvDtype) -> int:
        return self.ring_tokens * len(self.kv_heads) * kv_row_bytes(self.row_values, dtype)

    def slot_bytes(self, dtype: KvDtype) -> int:
        return self.state_bytes + self.ring_bytes(dtype)


def aligned(n_bytes: int) -> int:
    return -(-n_bytes // CACHE_ALIGNMENT) * CACHE_ALIGNMENT


def ring_tokens(window: int) -> int:
    return -(-(window + RING_SLACK) // RING_STEP) * RING_STEP


def kv_row_bytes(n_values: int, dtype: KvDtype) -> int:
    """In a page, a layer is [KV heads, tokens] rows. A quantized row is its quants, then their scales."""
    kv_format = KV_FORMATS[dtype]
    n_scales = n_values // KV_BLOCK if kv_format.quantized else 0
    return aligned(n_values * kv_format.bits // 8 + 2 * n_scales)


def slot_header_bytes(n_embd: int) -> int:
    """A slot starts with how many tokens its matrices hold (int32, padded) and the last hidden row (fp32)."""
    return CACHE_ALIGNMENT + aligned(4 * n_embd)
