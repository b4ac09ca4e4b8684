"""The dense feed-forward sublayer."""

from htserve.layers.batch import Batch
from htserve.layers.context import RankContext, RowParallelLinear
from htserve.layers.quantization.gguf import Activations
from htserve.layers.residual import Delta


class FeedForward:
    """ffn_down(silu(ffn_gate x) * ffn_up x)."""

    def __init__(self, ctx: RankContext, index: int) -> None:
        name = f"blk.{index}.ffn_gate_up"
        self._gate_up = ctx.weights.linear(name) if name in ctx.weights else None
        self._down = RowParallelLinear(ctx, f"blk.{index}.ffn_down")

    def __call__(self, x: Activations, batch: Batch) -> Delta:
        return self._down(self._gate_up.gated(x) if self._gate_up else None, batch)
