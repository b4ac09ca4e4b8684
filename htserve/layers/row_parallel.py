"""A sublayer's last matrix, where tensor parallelism sums over the ranks."""

from functools import partial

from torch import Tensor

from htserve.layers.batch import Batch
from htserve.layers.context import RankContext
from htserve.layers.quantization.gguf import Activations
from htserve.layers.quantization.gguf.tiled import TiledLinear
from htserve.layers.residual import Delta, Projection


class RowParallelLinear:
    """Each rank holds some of the input's columns, perhaps none. With no sum to make, the product is deferred."""

    def __init__(self, ctx: RankContext, name: str) -> None:
        self._ctx = ctx
        self._linear = ctx.weights.linear(name) if name in ctx.weights else None
        self._bias = ctx.optional_vector(f"{name}.bias")

    def __call__(self, x: Activations | None, batch: Batch) -> Delta:
        if self._ctx.tp.size == 1 and x and x.tiled and isinstance(self._linear, TiledLinear):
            return Projection(partial(self._sum, x, batch), partial(self._linear.add_and_norm, x, self._bias))
        return self._sum(x, batch)

    def _sum(self, x: Activations | None, batch: Batch) -> Tensor:
        ctx = self._ctx
        own = self._linear.product(x) if self._linear and x else ctx.zeros(batch.n_rows, ctx.target.n_embd)
        total = ctx.tp.all_reduce(own)
        return total if self._bias is None else total.add_(self._bias)
