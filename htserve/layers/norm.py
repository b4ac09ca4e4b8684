"""The RMS norm, which also makes the residual stream's last addition."""

import functools
from pathlib import Path

import torch
from torch import Tensor

from htserve.cuda.kernel import Argument
from htserve.layers.batch import Batch
from htserve.layers.context import RankContext
from htserve.layers.quantization.gguf import Activations
from htserve.layers.residual import Delta, Normed, Projection, Residual, evaluate

SOURCE = Path(__file__).with_suffix(".cu")
CPU_SOURCE = Path(__file__).with_name("cpu") / "norm.cpp"
NO_NORM = None, 0.0, None, None, 0, 0, None  # the kernel's arguments from `weight` on


class Norm:
    def __init__(self, ctx: RankContext, name: str) -> None:
        self._ctx = ctx
        self._weight = ctx.weights.vector(f"{name}.weight")
        self._n_columns = self._weight.shape[0]
        self._threads = _count_threads(self._n_columns)
        self._kernel = ctx.gpu and ctx.gpu.kernel(SOURCE, "rms_norm", COLUMNS=self._n_columns, THREADS=self._threads)
        self._on_cpu = ctx.cpu and ctx.cpu.kernel(CPU_SOURCE, "rms_norm")

    def __call__(self, x: Residual, batch: Batch) -> Activations:
        """A deferred `Projection` makes the norm in its epilogue, and the next product finishes it."""
        if not self._ctx.gpu:
            return Activations.of(None, self.floats(x), batch.tiled)
        delta = x.take_pending()
        if isinstance(delta, Projection):
            y = x.next_normed(self._ctx.gpu, self._ctx.target.eps)
            delta.add_and_norm(x.values, self._weight, y)
            return y
        y = self._ctx.activations(batch, self._n_columns)
        self._launch(x.values, delta, None, *y.arguments)
        return y

    def floats(self, x: Residual) -> Tensor:
        if not (self._kernel or self._on_cpu):
            return rms_norm(x.settle(), self._weight, self._ctx.target.eps)
        y, delta = self._ctx.empty(*x.values.shape), x.take_pending()
        if self._on_cpu:
            if isinstance(delta, Normed):
                delta.add(x.values)
            self._on_cpu(x.values, delta if isinstance(delta, Tensor) else None, self._weight, self._ctx.target.eps, y)
        else:
            self._launch(x.values, delta, y, None, 0, 0)
        return y

    def _launch(self, x: Tensor, delta: Delta | Normed | None, *outputs: Tensor | int | None) -> None:
        assert self._kernel and self._ctx.gpu
        norm = self._weight, self._ctx.target.eps, *outputs, self._ctx.gpu.n_saturated
        if isinstance(delta, Normed):
            delta.add(x, *norm)
        else:
            self._kernel((len(x),), self._threads, x, x.stride(0), None if delta is None else evaluate(delta), *norm)


class PostNorm:
    """Norms a sublayer's result. The stream's next norm does that in its own launch."""

    def __init__(self, ctx: RankContext, name: str, eps: float | None = None, stream_scale: str | None = None) -> None:
        self._weight, self._eps = ctx.weights.vector(f"{name}.weight"), eps or ctx.target.eps
        self._scale = ctx.weights.vector(f"{stream_scale}.weight") if stream_scale else None
        n_columns = len(self._weight)
        self._threads = _count_threads(n_columns)
        self._kernel = ctx.gpu and ctx.gpu.kernel(SOURCE, "rms_norm", COLUMNS=n_columns, THREADS=self._threads, POST=1)
        self._on_cpu = ctx.cpu and ctx.cpu.kernel(CPU_SOURCE, "add_normed")

    def __call__(self, delta: Delta) -> Normed:
        return Normed(functools.partial(self._add, evaluate(delta)))

    def _add(self, delta: Tensor, x: Tensor, *norm: Argument) -> None:
        if self._kernel:
            own = self._weight, self._eps, self._scale
            self._kernel((len(x),), self._threads, x, x.stride(0), delta, *own, *norm or NO_NORM)
        elif self._on_cpu:
            self._on_cpu(x, delta, self._weight, self._eps, self._scale)
        else:
            x += rms_norm(delta, self._weight, self._eps)
            if self._scale is not None:
                x *= self._scale


def _count_threads(n_columns: int) -> int:
    return min(1024, -(-n_columns // 256) * 32)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch.rms_norm(x, weight.shape, weight, eps)
