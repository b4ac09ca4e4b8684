"""Grouped-query attention. A unit is a KV head with its query heads."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from htserve.checkpoint.tiles import TILE_COLUMNS
from htserve.specs.caches import CacheShare, ring_tokens
from htserve.specs.header import LANES, Header
from htserve.specs.operator import Operator, Product, peak_bytes
from htserve.specs.reader import TensorReader, block_step
from htserve.specs.rope import FACTORS_TENSOR, NO_ROPE, Rope, read_local_rope, read_rope
from htserve.specs.span import Span
from htserve.specs.tensors import TensorGroup, UnitSlice

HEAD_DIMS = range(LANES, 512 + 1, LANES)  # what the kernels are built for


class QueryTemperature(Struct, frozen=True):
    """Queries are multiplied by 1 + scale * ln(1 + position // length), which sharpens attention in long contexts."""

    scale: float = 0.0
    length: int = 1


class Sight(NamedTuple):
    """Which tokens a query attends to."""

    window: int = 0  # if not all before it
    causal: bool = True  # or else it sees the later rows of its pass too
    first: int = 0  # the earliest position


class Attention(Operator, frozen=True):
    n_heads: int
    n_kv_heads: int
    head_dim: int
    scale: float
    rope: Rope
    window: int | None = None  # a query sees this many tokens, its own among them
    temperature: QueryTemperature = QueryTemperature()
    qk_norm: bool = False
    biases: bool = False  # the file may have them
    sinks: bool = False  # each head has a learned score in its softmax, with no value
    lends_kv: bool = False  # later blocks attend to its rows, so that it keeps them all whatever its window
    gated: bool = False  # each query head is followed by as many gate rows
    gate_apart: bool = False  # the gate rows are a tensor of their own instead
    output_bias: bool = False
    v_norm: bool = False  # an RMS norm without weights
    v_from_k: bool = False  # a value is its key's projection, before the key's norm and rotation
    kv_from: int | None = None  # it only asks queries, of the rows of this earlier block
    n_inputs: int | None = None  # if its input is not the stream
    causal: bool = True
    skips_first: bool = False  # no query sees a request's first token

    def groups(self, tensors: TensorReader) -> Iterator[TensorGroup]:
        n_units, dim = self.n_kv_heads, self.head_dim
        queries = self.n_heads // n_units * dim
        widths = {"attn_q": queries * (1 + self.gated), "attn_k": dim, "attn_v": dim}
        if not tensors.has("attn_qkv.weight"):
            widths = {name: width for name, width in widths.items() if name in self.projections}
        cuts = {name: [UnitSlice(width)] for name, width in widths.items()}
        inputs = tensors.fusable("attn_qkv", cuts, n_units, ".weight", self.n_inputs or tensors.n_embd)
        if self.gate_apart:
            inputs["attn_gate.weight"] = tensors.by_rows("attn_gate", n_units, queries, tensors.n_embd)
        vectors = {}
        if self.biases and (tensors.has("attn_q.bias") or tensors.has("attn_qkv.bias")):
            vectors = tensors.fusable("attn_qkv", cuts, n_units, ".bias")
        if self.sinks:
            vectors["attn_sinks.weight"] = tensors.cut("attn_sinks.weight", [UnitSlice(queries // dim)], n_units)
        output = tensors.by_columns("attn_output", n_units, UnitSlice(queries))
        matrices = {"attn_qkv": [inputs[f"{name}.weight"] for name in self.projections], "attn_output": [output]}
        step = block_step(output, queries)
        if self.lends_kv or self.kv_from is not None:  # they are cut alike, whatever their types
            step = math.lcm(TILE_COLUMNS, queries) // queries
        yield tensors.sharded(self, n_units, step, matrices, vectors)
        if self.kv_from is not None:
            tensors.pass_over("attn_k.weight", "attn_v.weight", "attn_k_norm.weight")
        if self.qk_norm:
            yield tensors.norms({f"{name}_norm": dim for name in ("attn_q", "attn_k") if name in self.projections})
        if self.output_bias:
            yield tensors.replicated({}, {"attn_output.bias": tensors.vector("attn_output.bias", tensors.n_embd)})

    @property
    def projections(self) -> list[str]:
        """The parts of its first product."""
        own_kv = [] if self.kv_from is not None else ["attn_k"] if self.v_from_k else ["attn_k", "attn_v"]
        return ["attn_q", *own_kv, *["attn_gate"] * self.gate_apart]

    @property
    def sight(self) -> Sight:
        return Sight(self.window or 0, self.causal, int(self.skips_first))

    @property
    def follows(self) -> int | None:
        return self.kv_from

    def heads(self, units: Span) -> Span:
        per_unit = self.n_heads // self.n_kv_heads
        return Span(units.start * per_unit, units.stop * per_unit)

    @property
    def ring_tokens(self) -> int:
        return ring_tokens(self.window) if self.window and not self.lends_kv and self.kv_from is None else 0

    def cache(self, units: Span, max_window: int) -> CacheShare:
        """A row is the key, then the value."""
        if self.kv_from is not None:
            return CacheShare()
        return CacheShare(kv_heads=units, row_values=2 * self.head_dim, ring_tokens=self.ring_tokens)

    def token_bytes(self, products: Sequence[Product]) -> int:
        """Before a ring, the keys and values wait as fp16 at most."""
        return peak_bytes(products) + (2 * products[0].n_outputs if self.ring_tokens else 0)

    def partial_bytes(self, units: Span) -> int:
        return 4 * len(self.heads(units)) * self.head_dim

    def pair_flops(self, units: Span) -> int:
        """A window's pairs do not grow with the context, and cost little beside the projections."""
        return 0 if self.window else 4 * len(self.heads(units)) * self.head_dim


def read_attention(
    gguf: Header, *, interleaved: bool = False, yarn_magnitude: float | None = None, factors: str = FACTORS_TENSOR
) -> Attention:
    """The plain kind, as the usual keys give it. The options are `read_rope`'s."""
    n_heads = gguf.count("attention.head_count")
    attention = _read_heads(gguf, n_heads, gguf.count("attention.head_count_kv", n_heads))
    rope = read_rope(gguf, attention.head_dim, interleaved=interleaved, yarn_magnitude=yarn_magnitude, factors=factors)
    return replace(attention, rope=rope)


def read_block_attention(gguf: Header, index: int, window: int | None) -> Attention:
    """Gemma 4's: blocks differ in their heads, and one with a window has a head size and a RoPE of its own."""
    n_heads = gguf.count_in(index, "attention.head_count")
    n_kv_heads = gguf.count_in(index, "attention.head_count_kv", n_heads)
    heads = _read_heads(gguf, n_heads, n_kv_heads, "_swa" if window else "")
    rope = read_local_rope(gguf, heads.head_dim, 10_000.0) if window else read_rope(gguf, heads.head_dim)
    return replace(heads, scale=1.0, rope=rope, window=window, qk_norm=True)


def _read_heads(gguf: Header, n_heads: int, n_kv_heads: int, suffix: str = "") -> Attention:
    """Without RoPE. The keys of a head's size end in `suffix`."""
    head_dim = gguf.count(f"attention.key_length{suffix}", gguf.n_embd // n_heads)
    if gguf.count(f"attention.value_length{suffix}", head_dim) != head_dim:
        raise gguf.unsupported("keys and values of different sizes")
    if head_dim not in HEAD_DIMS:
        raise gguf.unsupported(f"attention heads of size {head_dim} (multiples of {LANES} up to {HEAD_DIMS[-1]} work)")
    if n_heads % n_kv_heads:
        raise gguf.unsupported(f"{n_heads} query heads over {n_kv_heads} KV heads")
    scale = gguf.amount("attention.scale", 0.0, zero=True) or head_dim**-0.5
    return Attention(n_heads, n_kv_heads, head_dim, scale, NO_ROPE)
