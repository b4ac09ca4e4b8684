"""The operators of an encoder, which reads a whole input at once and so caches nothing."""

from collections.abc import Iterator, Sequence

from htserve.specs.attention import Attention
from htserve.specs.ffn import ffn_width
from htserve.specs.header import LANES
from htserve.specs.operator import Operator, Product, peak_bytes
from htserve.specs.reader import TensorReader, block_step
from htserve.specs.rope import Rope
from htserve.specs.span import Span
from htserve.specs.tensors import TensorGroup, UnitSlice

MAX_INPUT_TOKENS = 8192  # an input that cannot be cut into chunks needs the activations for all of it
PADDED_COPIES = 2 * 4  # inputs are padded to at most twice their length, for the queries, keys, values and results


class EncoderAttention(Operator, frozen=True):
    """Bidirectional attention. A unit is a KV head with its query heads."""

    n_heads: int
    n_kv_heads: int
    head_dim: int
    scale: float
    rope: Rope | None = None
    radius: int | None = None  # a query sees the tokens up to this far before and after it
    qk_norm: bool = False

    @classmethod
    def like(cls, causal: Attention) -> "EncoderAttention":
        """A window reaches half as far, to both sides."""
        heads = causal.n_heads, causal.n_kv_heads, causal.head_dim
        return cls(*heads, causal.scale, causal.rope, causal.window and causal.window // 2, causal.qk_norm)

    def groups(self, tensors: TensorReader) -> Iterator[TensorGroup]:
        n_units, dim = self.n_kv_heads, self.head_dim
        queries = self.n_heads // n_units * dim
        cuts = {"attn_q": [UnitSlice(queries)], "attn_k": [UnitSlice(dim)], "attn_v": [UnitSlice(dim)]}
        qkv = tensors.fusable("attn_qkv", cuts, n_units, ".weight", tensors.n_embd)
        has_biases = tensors.has("attn_q.bias") or tensors.has("attn_qkv.bias")
        biases = tensors.fusable("attn_qkv", cuts, n_units, ".bias") if has_biases else {}
        output = tensors.by_columns("attn_output", n_units, UnitSlice(queries))
        matrices = {"attn_qkv": list(qkv.values()), "attn_output": [output]}
        yield tensors.sharded(self, n_units, block_step(output, queries), matrices, biases)
        yield _bias(tensors, "attn_output")
        if self.qk_norm:
            yield tensors.norms({"attn_q_norm": dim, "attn_k_norm": dim})

    def token_bytes(self, products: Sequence[Product]) -> int:
        mask_bytes = 0 if self.radius is None else 2 * 4 * MAX_INPUT_TOKENS
        return 2 * peak_bytes(products) + 4 * PADDED_COPIES * self.n_heads * self.head_dim + mask_bytes

    def pair_flops(self, units: Span) -> int:
        return 8 * len(units) * self.n_heads // self.n_kv_heads * self.head_dim  # each attends to the other


class Mlp(Operator, frozen=True):
    """ffn_down(gelu(ffn_up x)), both with biases. A unit is one column of the down projection."""

    def groups(self, tensors: TensorReader) -> Iterator[TensorGroup]:
        width = ffn_width(tensors, "ffn_down")
        up = tensors.by_rows("ffn_up", width, 1, tensors.n_embd)
        down = tensors.by_columns("ffn_down", width, UnitSlice(1))
        bias = {"ffn_up.bias": tensors.cut("ffn_up.bias", [UnitSlice(1)], width)}
        yield tensors.sharded(self, width, max(LANES, block_step(down, 1)), {"ffn_up": [up], "ffn_down": [down]}, bias)
        yield _bias(tensors, "ffn_down")

    def token_bytes(self, products: Sequence[Product]) -> int:
        return peak_bytes(products, output_bytes=8)  # before the activation and after it


def _bias(tensors: TensorReader, matrix: str) -> TensorGroup:
    """It is added after the sum over the ranks, so all have it."""
    name = f"{matrix}.bias"
    return tensors.replicated({}, {name: tensors.vector(name, tensors.n_embd)} if tensors.has(name) else {})
