"""The dense feed-forward sublayer."""

from htserve.layers.batch import Batch
from htserve.layers.quantization.gguf import Activations
from htserve.layers.residual import Delta
from htserve.layers.shard import Output, Shard


class FeedForward:
    """ffn_down(silu(ffn_gate x) * ffn_up x)."""

    def __init__(self, shard: Shard, index: int) -> None:
        name = f"blk.{index}.ffn_gate_up"
        self._gate_up = shard.weights.linear(name) if name in shard.weights else None
        self._down = Output(shard, f"blk.{index}.ffn_down")

    def __call__(self, x: Activations, batch: Batch) -> Delta:
        return self._down(self._gate_up.gated(x) if self._gate_up else None, batch)
