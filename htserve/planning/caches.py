"""The byte layout of a KV page and of a state slot, which the planner budgets and the layers view."""

from htserve.planning.config import GdnConfig, ModelConfig
from htserve.planning.plan import KvDtype

CACHE_VERSION = 1  # snapshots hold pages and slots, so raise this whenever their bytes change meaning
KV_BLOCK = 32  # q8_0 values that share one fp16 scale
CACHE_ALIGNMENT = 16


def aligned(n_bytes: int) -> int:
    return -(-n_bytes // CACHE_ALIGNMENT) * CACHE_ALIGNMENT


def kv_row_values(config: ModelConfig) -> int:
    """A row is one token of one KV head: the key and then the value, or DeepSeek's rotated key and its latent."""
    return config.latent.kv_rank + config.latent.rope_dim if config.latent else 2 * config.attention.head_dim


def kv_row_bytes(n_values: int, dtype: KvDtype) -> int:
    """In a page, a layer is [KV heads, tokens] rows. A q8_0 row is its int8 values, then their scales."""
    return aligned(2 * n_values if dtype == "f16" else n_values + 2 * n_values // KV_BLOCK)


def slot_header_bytes(config: ModelConfig) -> int:
    """A slot starts with how many tokens its matrices hold (int32, padded) and the last hidden row (fp32)."""
    return CACHE_ALIGNMENT + aligned(4 * config.n_embd)


def ring_rows(gdn: GdnConfig, max_window: int) -> int:
    """The recent inputs that a head remembers: the conv tail, and the drafts that it may have to replay."""
    return gdn.n_taps - 1 + max_window - 1


def ring_row_values(gdn: GdnConfig) -> int:
    """q, k and v before the conv, then beta and alpha, padded to 16 bytes."""
    return 3 * gdn.head_dim + 8


def gdn_head_bytes(gdn: GdnConfig, max_window: int) -> int:
    """In a slot, a layer is its value heads back to back: each an fp32 matrix, then an fp16 ring."""
    return 4 * gdn.head_dim**2 + 2 * ring_rows(gdn, max_window) * ring_row_values(gdn)
