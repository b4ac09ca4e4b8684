"""Gated DeltaNet, a linear attention. A unit is a key head with its value heads."""

from collections.abc import Iterator, Sequence
from typing import Self

from msgspec.structs import replace

from htserve.specs.caches import CacheShare
from htserve.specs.header import Header
from htserve.specs.operator import Operator, Product, peak_bytes
from htserve.specs.reader import TensorReader, block_step
from htserve.specs.span import Span
from htserve.specs.tensors import TensorGroup, UnitSlice

HEAD_DIMS = (32, 64, 128)  # what the kernels are built for
CHUNK_TOKENS = 16  # that a GPU's prefill takes at once. A state saved at a multiple of this changes no later bit.


class GatedDeltaNet(Operator, frozen=True):
    n_key_heads: int
    n_value_heads: int
    head_dim: int
    n_taps: int
    grouped: bool = False  # a key head's value heads are neighbours. Otherwise j belongs to key head j % n_key_heads.
    n_windows: int = 1  # whose drafts its ring holds at once

    def groups(self, tensors: TensorReader) -> Iterator[TensorGroup]:
        n_units, dim, n_embd = self.n_key_heads, self.head_dim, tensors.n_embd

        def runs(count: int, width: int) -> list[UnitSlice]:
            return [UnitSlice(width, run * n_units * width) for run in range(count)]

        # A unit's value heads are one run, or else it has one in each of several.
        per_unit = self.n_value_heads // n_units
        n_runs, per_run = (1, per_unit) if self.grouped else (per_unit, 1)
        values, scalars = runs(n_runs, per_run * dim), runs(n_runs, per_run)
        qkv = runs(2, dim) + [UnitSlice(run.width, 2 * n_units * dim + run.start) for run in values]
        if self.grouped and tensors.has("ssm_in.weight"):
            q, k, v, z = tensors.interleaved("ssm_in", [dim, dim, per_unit * dim, per_unit * dim], n_units)
            inputs = [replace(q, rows=q.rows + k.rows + v.rows), z]
        else:
            cuts = {"attn_qkv": qkv, "attn_gate": values}
            inputs = [*tensors.fusable("attn_qkv_gate", cuts, n_units, ".weight", n_embd).values()]
        if self.grouped and tensors.has("ssm_ba.weight"):
            inputs += tensors.interleaved("ssm_ba", [per_unit, per_unit], n_units)
        else:
            gates = {"ssm_beta": scalars, "ssm_alpha": scalars}
            inputs += tensors.fusable("ssm_beta_alpha", gates, n_units, ".weight", n_embd).values()
        output = tensors.by_columns("ssm_out", n_units, *values)
        vectors = {
            "ssm_conv1d.weight": tensors.cut("ssm_conv1d.weight", qkv, n_units, self.n_taps),
            "ssm_a": tensors.cut("ssm_a", scalars, n_units),
            "ssm_dt.bias": tensors.cut("ssm_dt" if tensors.has("ssm_dt") else "ssm_dt.bias", scalars, n_units),
        }
        step = block_step(output, per_run * dim)
        if n_units % step:  # a quant block straddles two runs
            step = n_units
        yield tensors.sharded(self, n_units, step, {"ssm_in": inputs, "ssm_out": [output]}, vectors)
        yield tensors.norms({"ssm_norm": dim})

    def count_value_heads(self, units: Span) -> int:
        return len(units) * self.n_value_heads // self.n_key_heads

    def cache(self, units: Span, max_window: int) -> CacheShare:
        return CacheShare(state_heads=units, state_bytes=self.count_value_heads(units) * self.head_bytes(max_window))

    def head_bytes(self, max_window: int) -> int:
        """In a slot, a layer is its value heads back to back: each an fp32 matrix, then an fp16 ring.

        The ring has a row for each recent input: the conv's tail, and the drafts that may have to be replayed.
        """
        n_rows = self.n_taps - 1 + self.n_windows * (max_window - 1)
        return 4 * self.head_dim * self.head_dim + 2 * n_rows * self.ring_row_values

    def for_drafting(self) -> Self:
        """Its guesses wait in the ring behind the drafts that the last step accepted."""
        return replace(self, n_windows=2)

    @property
    def ring_row_values(self) -> int:
        """q, k and v before the conv, then beta and alpha, padded to 16 bytes."""
        return 3 * self.head_dim + 8

    def token_bytes(self, products: Sequence[Product]) -> int:
        return peak_bytes(products, input_bytes=2 + 4)  # the recurrence's own result is fp32


def read_gdn(gguf: Header) -> GatedDeltaNet:
    gdn = GatedDeltaNet(
        n_key_heads=gguf.count("ssm.group_count", most=1024),
        n_value_heads=gguf.count("ssm.time_step_rank", most=1024),
        head_dim=gguf.count("ssm.state_size"),
        n_taps=gguf.count("ssm.conv_kernel", least=2, most=9),
    )
    if gdn.head_dim not in HEAD_DIMS:
        raise gguf.unsupported(f"Gated DeltaNet heads of size {gdn.head_dim} (32, 64 and 128 work)")
    if gdn.n_value_heads % gdn.n_key_heads:
        raise gguf.unsupported(f"{gdn.n_value_heads} value heads over {gdn.n_key_heads} key heads")
    if gguf.count("ssm.inner_size") != gdn.n_value_heads * gdn.head_dim:
        raise gguf.unsupported("Gated DeltaNet keys and values of different sizes")
    return gdn
