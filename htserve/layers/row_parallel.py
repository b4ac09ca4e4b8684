"""A sublayer's last matrix, where tensor parallelism sums over the ranks."""

from htserve.layers.batch import Batch
from htserve.layers.context import RankContext
from htserve.layers.quantization.gguf import Activations
from htserve.layers.quantization.gguf.tiled import TiledLinear
from htserve.layers.residual import Delta, Projection, evaluate


class RowParallelLinear:
    """Each rank holds some of the input's columns, perhaps none. With no sum to make, the product is deferred."""

    def __init__(self, ctx: RankContext, name: str) -> None:
        self._ctx = ctx
        self._linear = ctx.weights.linear(name) if name in ctx.weights else None
        self._bias = ctx.optional_vector(f"{name}.bias")

    def __call__(self, x: Activations | None, batch: Batch) -> Delta:
        delta = self._product(x, batch)
        return delta if self._bias is None else evaluate(delta).add_(self._bias)

    def _product(self, x: Activations | None, batch: Batch) -> Delta:
        ctx = self._ctx
        if not (self._linear and x):
            return ctx.tp.all_reduce(ctx.zeros(batch.n_rows, ctx.target.n_embd))
        if ctx.tp.size == 1 and x.tiled and isinstance(self._linear, TiledLinear):
            return Projection(self._linear, x)
        return ctx.tp.all_reduce(self._linear.product(x))
