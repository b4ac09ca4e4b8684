"""The dense feed-forward sublayer."""

from htserve import specs
from htserve.layers.batch import Batch
from htserve.layers.context import RankContext
from htserve.layers.quantization.gguf import Activations
from htserve.layers.residual import Delta
from htserve.layers.row_parallel import RowParallelLinear
from htserve.planning.plan import LayerShare


class FeedForward:
    """ffn_down(glu(ffn_gate x, ffn_up x))."""

    def __init__(self, ctx: RankContext, spec: specs.FeedForward, share: LayerShare) -> None:
        gate_up = f"blk.{share.index}.ffn_gate_up"
        self._gate_up = ctx.weights.linear(gate_up, spec.activation) if gate_up in ctx.weights else None
        self._down = RowParallelLinear(ctx, f"blk.{share.index}.ffn_down")

    def __call__(self, x: Activations, batch: Batch) -> Delta:
        return self._down(self._gate_up.gated(x) if self._gate_up else None, batch)
