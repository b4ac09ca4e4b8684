"""A sublayer's last matrix, where tensor parallelism sums over the ranks."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path

from torch import Tensor

from htserve.layers.batch import Batch
from htserve.layers.context import RankContext
from htserve.layers.quantization.gguf import Activations
from htserve.layers.quantization.gguf.halves import Widen, narrowed
from htserve.layers.quantization.gguf.tiled import TiledLinear
from htserve.layers.residual import Delta, Projection

SOURCE = Path(__file__).with_suffix(".cu")
MIN_HALVED_ROWS = 128  # a shorter prefill pass sends so little that its sums stay exact
SLAB_ROWS, MAX_SLABS = 512, 4  # a thinner slab's matmul would leave some of a card idle


class RankSum:
    """Adds up the ranks' parts of a sublayer's result.

    In decoding the exchange is deferred, to make the norm too. A long prefill pass on cards is summed as fp16, in slabs
    of rows, so that each can cross while the next is multiplied.
    """

    def __init__(self, ctx: RankContext, bias: Tensor | None = None) -> None:
        self._ctx, self._bias = ctx, bias
        self._kernel = ctx.tp.summing_kernel(SOURCE, "sum_and_norm")
        self._widen = Widen(ctx.gpu) if ctx.gpu and ctx.tp.size > 1 and ctx.plan.allow_low_precision else None

    def __call__(self, own: Tensor, batch: Batch) -> Delta:
        # All ranks must choose alike, and whether a prefill pass is tiled depends on each one's calibration.
        if self._kernel and batch.decoding:
            return Projection(partial(self._sum_rows, own), partial(self._sum_and_norm, own))
        if self.count_slabs(batch):
            return self.of_slabs([narrowed(own)])
        return self.biased(self._ctx.tp.all_reduce(own))

    def count_slabs(self, batch: Batch) -> int:
        """Zero if the pass is not summed as fp16."""
        if not self._widen or batch.decoding or batch.n_rows < MIN_HALVED_ROWS:
            return 0
        return min(max(batch.n_rows // SLAB_ROWS, 1), MAX_SLABS)

    def of_slabs(self, slabs: Iterable[Tensor]) -> Tensor:
        """Every rank gives as many, as `Linear.half_slabs` does."""
        assert self._widen
        sums, waits = zip(*((slab, self._ctx.tp.start_sum(slab)) for slab in slabs), strict=True)
        total = self._ctx.empty(sum(map(len, sums)), sums[0].shape[1])
        for slab, wait, rows in zip(sums, waits, total.tensor_split(len(sums)), strict=True):
            wait()
            self._widen(slab, rows)
        return self.biased(total)

    def _sum_rows(self, own: Tensor) -> Tensor:
        return self.biased(self._ctx.tp.sum_rows(own))

    def _sum_and_norm(self, own: Tensor, stream: Tensor, weight: Tensor, y: Activations) -> None:
        assert self._kernel and self._ctx.gpu and own.shape == stream.shape
        norm = weight, *y.arguments, y.squares, self._ctx.gpu.n_saturated
        self._kernel(own, self._bias, stream, stream.stride(0), *norm)

    def biased(self, total: Tensor) -> Tensor:
        return total if self._bias is None else total.add_(self._bias)


class RowParallelLinear:
    """Each rank holds some of the input's columns, perhaps none. With no sum to make, the product is deferred."""

    def __init__(self, ctx: RankContext, name: str) -> None:
        self._ctx = ctx
        self._linear = ctx.weights.linear(name) if name in ctx.weights else None
        self._bias = ctx.optional_vector(f"{name}.bias")
        self._sum = RankSum(ctx, self._bias)

    def __call__(self, x: Activations | None, batch: Batch) -> Delta:
        ctx, linear = self._ctx, self._linear
        if ctx.tp.size == 1 and x and x.tiled and isinstance(linear, TiledLinear):
            add_and_norm = partial(linear.add_and_norm, x, self._bias)
            return Projection(lambda: self._sum.biased(linear.product(x)), add_and_norm)
        zeros = partial(ctx.zeros, batch.n_rows, ctx.target.n_embd)
        if n_slabs := self._sum.count_slabs(batch):
            slabs = linear.half_slabs(x, n_slabs) if linear and x else zeros().half().tensor_split(n_slabs)
            return self._sum.of_slabs(slabs)
        return self._sum(linear.product(x) if linear and x else zeros(), batch)
