"""Multi-head latent attention. A unit is a query head, and every rank that has one computes the whole latent."""

from collections.abc import Iterator

from htserve.specs.attention import HEAD_DIMS
from htserve.specs.caches import CacheShare
from htserve.specs.header import LANES, Header
from htserve.specs.operator import Operator
from htserve.specs.reader import TensorReader, block_step
from htserve.specs.rope import Rope, read_rope
from htserve.specs.span import Span
from htserve.specs.tensors import TensorGroup, UnitSlice

# What the kernels are built for.
KV_RANKS = range(LANES, 512 + 1, LANES)
ROPE_DIMS = (32, 64)


class LatentAttention(Operator, frozen=True):
    """A head's query and key are `nope_dim` plain dims, then `rope_dim` rotated ones."""

    n_heads: int
    q_rank: int  # 0: queries are projected directly
    kv_rank: int
    nope_dim: int
    rope_dim: int
    value_dim: int
    scale: float
    rope: Rope

    def groups(self, tensors: TensorReader) -> Iterator[TensorGroup]:
        n_heads, n_embd, query_dim = self.n_heads, tensors.n_embd, self.nope_dim + self.rope_dim
        compress = tensors.whole("attn_kv_a_mqa", self.kv_rank + self.rope_dim, n_embd)
        if self.q_rank:
            matrices = {
                "attn_a": [tensors.whole("attn_q_a", self.q_rank, n_embd), compress],
                "attn_q_b": [tensors.by_rows("attn_q_b", n_heads, query_dim, self.q_rank)],
            }
            yield tensors.norms({"attn_q_a_norm": self.q_rank})
        else:
            matrices = {"attn_a": [tensors.by_rows("attn_q", n_heads, query_dim, n_embd), compress]}
        if tensors.has("attn_k_b.weight"):
            tensors.pass_over("attn_kv_b.weight")
            matrices["attn_k_b"] = [tensors.stack("attn_k_b", n_heads, self.kv_rank, self.nope_dim)]
            matrices["attn_v_b"] = [tensors.stack("attn_v_b", n_heads, self.value_dim, self.kv_rank)]
        else:
            width = self.nope_dim + self.value_dim
            matrices["attn_kv_b"] = [tensors.by_rows("attn_kv_b", n_heads, width, self.kv_rank)]
        output = tensors.by_columns("attn_output", n_heads, UnitSlice(self.value_dim))
        yield tensors.sharded(self, n_heads, block_step(output, self.value_dim), matrices | {"attn_output": [output]})
        yield tensors.norms({"attn_kv_a_norm": self.kv_rank})

    def cache(self, units: Span, max_window: int) -> CacheShare:
        """One row serves all heads: the rotated key, then the latent."""
        return CacheShare(kv_heads=Span(0, 1 if units else 0), row_values=self.rope_dim + self.kv_rank)

    def partial_bytes(self, units: Span) -> int:
        return 4 * len(units) * self.kv_rank

    def pair_flops(self, units: Span) -> int:
        return 2 * len(units) * (2 * self.kv_rank + self.rope_dim)

    @property
    def n_partials(self) -> int:
        return 3  # the queries are as large, and so is the merged result


def read_latent_attention(gguf: Header, *, score_gain: float, yarn_magnitude: float | None) -> LatentAttention:
    # Files with attn_k_b and attn_v_b give the latent's sizes under the plain keys, and a head's under these.
    suffix = "_mla" if "attention.key_length_mla" in gguf else ""
    q_rank, kv_rank = gguf.count("attention.q_lora_rank", 0, least=0), gguf.count("attention.kv_lora_rank")
    key_dim, value_dim = gguf.count(f"attention.key_length{suffix}"), gguf.count(f"attention.value_length{suffix}")
    rope_dim = gguf.count("rope.dimension_count")
    heads_fit = all(dim in HEAD_DIMS for dim in (key_dim, key_dim - rope_dim, value_dim)) and rope_dim in ROPE_DIMS
    if not heads_fit or kv_rank not in KV_RANKS or q_rank % LANES:
        raise gguf.unsupported(
            f"latent attention of {q_rank=}, {kv_rank=}, {key_dim=}, {rope_dim=} and {value_dim=} "
            f"(multiples of {LANES} work, with a kv_rank up to {KV_RANKS[-1]} and a rope_dim up to {ROPE_DIMS[-1]})"
        )
    return LatentAttention(
        n_heads=gguf.count("attention.head_count"),
        q_rank=q_rank,
        kv_rank=kv_rank,
        nope_dim=key_dim - rope_dim,
        rope_dim=rope_dim,
        value_dim=value_dim,
        scale=gguf.amount("attention.scale", 0.0, zero=True) or score_gain / key_dim**0.5,
        rope=read_rope(gguf, key_dim, interleaved=True, yarn_magnitude=yarn_magnitude),
    )
