"""The RMS norm, which also makes the residual stream's last addition."""

from pathlib import Path

import torch
from torch import Tensor

from htserve.layers.batch import Batch
from htserve.layers.context import RankContext
from htserve.layers.quantization.gguf import Activations
from htserve.layers.residual import Delta, Projection, Residual, evaluate

SOURCE = Path(__file__).with_suffix(".cu")


class Norm:
    def __init__(self, ctx: RankContext, name: str) -> None:
        self._ctx = ctx
        self._weight = ctx.weights.vector(f"{name}.weight")
        self._n_columns = self._weight.shape[0]
        self._threads = min(1024, -(-self._n_columns // 256) * 32)
        self._kernel = ctx.gpu and ctx.gpu.kernel(SOURCE, "rms_norm", COLUMNS=self._n_columns, THREADS=self._threads)

    def __call__(self, x: Residual, batch: Batch, fuse: bool = True) -> Activations:
        """With `fuse`, a deferred `Projection` makes the norm in its epilogue, and the next product finishes it."""
        if not self._kernel:
            return Activations.of(None, self.floats(x), batch.tiled)
        delta = x.take_pending()
        if fuse and isinstance(delta, Projection):
            return delta.linear.add_and_norm(delta.x, x.values, self._weight, self._ctx.target.eps, x.new_counters())
        y = self._ctx.activations(batch, self._n_columns)
        self._launch(x.values, delta, None, *y.arguments)
        return y

    def floats(self, x: Residual) -> Tensor:
        if not self._kernel:
            return rms_norm(x.settle(), self._weight, self._ctx.target.eps)
        y = self._ctx.empty(*x.values.shape)
        self._launch(x.values, x.take_pending(), y, None, 0, 0)
        return y

    def _launch(self, x: Tensor, delta: Delta | None, *outputs: Tensor | int | None) -> None:
        assert self._kernel and self._ctx.gpu
        pending = None if delta is None else evaluate(delta)
        inputs = x, x.stride(0), pending, self._weight, self._ctx.target.eps
        self._kernel((len(x),), self._threads, *inputs, *outputs, self._ctx.gpu.n_saturated)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch.rms_norm(x, weight.shape, weight, eps)
