"""A model's hyperparameters, in the terms that the planner and the layers share."""

from typing import Literal

from msgspec import Struct


class Rope(Struct, frozen=True):
    """Every scaling is already folded in: pair i turns by `position * frequencies[i]`."""

    frequencies: tuple[float, ...]
    interleaved: bool  # pairs are dims (2i, 2i + 1), not (i, i + len(frequencies))
    magnitude: float = 1.0  # multiplies cos and sin


class AttentionConfig(Struct, frozen=True):
    n_heads: int
    n_kv_heads: int
    head_dim: int
    scale: float
    rope: Rope
    gated: bool = False  # each query head is followed by as many gate rows


class LatentConfig(Struct, frozen=True):
    """DeepSeek's attention. A head's query and key are `nope_dim` plain dims, then `rope_dim` rotated ones."""

    q_rank: int  # 0: queries are projected directly
    kv_rank: int
    nope_dim: int
    rope_dim: int
    value_dim: int


class GdnConfig(Struct, frozen=True):
    n_key_heads: int
    n_value_heads: int
    head_dim: int
    n_taps: int


class MoeConfig(Struct, frozen=True):
    n_experts: int
    n_used: int
    scoring: Literal["softmax", "sigmoid"]
    normalize: bool  # the chosen weights are rescaled to sum to 1
    scale: float = 1.0
    n_groups: int = 1
    n_groups_used: int = 1


class ModelConfig(Struct, frozen=True):
    architecture: str
    n_layers: int  # of the trunk; an MTP layer is block `n_layers`
    n_embd: int
    n_vocab: int
    context_length: int
    eps: float
    attention: AttentionConfig
    recurrent_layers: frozenset[int] = frozenset()
    gdn: GdnConfig | None = None
    latent: LatentConfig | None = None
    moe: MoeConfig | None = None
    has_mtp: bool = False
