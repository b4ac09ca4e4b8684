"""Gated DeltaNet, a linear attention. A unit is a key head with its value heads."""

from collections.abc import Iterator, Sequence

from htserve.specs.caches import CacheShare
from htserve.specs.header import Header
from htserve.specs.operator import Operator, Product, peak_bytes
from htserve.specs.reader import TensorReader, block_step
from htserve.specs.span import Span
from htserve.specs.tensors import TensorGroup, UnitSlice

HEAD_DIMS = (32, 64, 128)  # what the kernels are built for


class GatedDeltaNet(Operator, frozen=True):
    n_key_heads: int
    n_value_heads: int
    head_dim: int
    n_taps: int

    def groups(self, tensors: TensorReader) -> Iterator[TensorGroup]:
        n_units, dim, n_embd = self.n_key_heads, self.head_dim, tensors.n_embd

        def runs(count: int, width: int) -> list[UnitSlice]:
            return [UnitSlice(width, run * n_units * width) for run in range(count)]

        # Value head j belongs to key head j % n_key_heads, so a unit has one value head in each of several runs.
        n_runs = self.n_value_heads // n_units
        qkv, values, scalars = runs(2 + n_runs, dim), runs(n_runs, dim), runs(n_runs, 1)
        inputs = tensors.fusable("attn_qkv_gate", {"attn_qkv": qkv, "attn_gate": values}, n_units, ".weight", n_embd)
        gates = {"ssm_beta": scalars, "ssm_alpha": scalars}
        inputs |= tensors.fusable("ssm_beta_alpha", gates, n_units, ".weight", n_embd)
        output = tensors.by_columns("ssm_out", n_units, *values)
        vectors = {
            "ssm_conv1d.weight": tensors.cut("ssm_conv1d.weight", qkv, n_units, self.n_taps),
            "ssm_a": tensors.cut("ssm_a", scalars, n_units),
            "ssm_dt.bias": tensors.cut("ssm_dt.bias", scalars, n_units),
        }
        step = block_step(output, dim)
        if n_units % step:  # a quant block straddles two runs
            step = n_units
        yield tensors.sharded(self, n_units, step, {"ssm_in": list(inputs.values()), "ssm_out": [output]}, vectors)
        yield tensors.norms({"ssm_norm": dim})

    def count_value_heads(self, units: Span) -> int:
        return len(units) * self.n_value_heads // self.n_key_heads

    def cache(self, units: Span, max_window: int) -> CacheShare:
        return CacheShare(state_heads=units, state_bytes=self.count_value_heads(units) * self.head_bytes(max_window))

    def head_bytes(self, max_window: int) -> int:
        """In a slot, a layer is its value heads back to back: each an fp32 matrix, then an fp16 ring.

        The ring has a row for each recent input: the conv's tail, and the drafts that may have to be replayed.
        """
        return 4 * self.head_dim * self.head_dim + 2 * (self.n_taps - 1 + max_window - 1) * self.ring_row_values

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
