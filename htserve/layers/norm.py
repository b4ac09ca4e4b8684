"""The residual stream, and the RMS norm that reads it."""

from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from htserve.layers.batch import Batch
from htserve.layers.quantization.gguf import Activations
from htserve.layers.shard import Shard

SOURCE = Path(__file__).with_suffix(".cu")


class Residual:
    """fp32 [rows, n_embd]. `+=` only notes its operand, and the next norm adds it while it reads."""

    def __init__(self, values: Tensor) -> None:
        self.values = values
        self.pending: Tensor | None = None

    def __iadd__(self, delta: Tensor) -> Self:
        self.settle()
        self.pending = delta
        return self

    def settle(self) -> Tensor:
        if self.pending is not None:
            self.values += self.pending
            self.pending = None
        return self.values


class Norm:
    def __init__(self, shard: Shard, name: str) -> None:
        self._shard = shard
        self._weight = shard.weights.vector(f"{name}.weight")
        self._n_columns = self._weight.shape[0]
        self._threads = min(1024, -(-self._n_columns // 256) * 32)
        self._kernel = shard.gpu and shard.gpu.kernel(
            SOURCE, "rms_norm", COLUMNS=self._n_columns, THREADS=self._threads
        )

    def __call__(self, x: Residual, batch: Batch) -> Activations:
        if not self._kernel:
            return Activations.of(None, self.floats(x), batch.tiled)
        y = self._shard.activations(batch, self._n_columns)
        self._launch(x, None, *y.arguments)
        return y

    def floats(self, x: Residual) -> Tensor:
        if not self._kernel:
            return rms_norm(x.settle(), self._weight, self._shard.config.eps)
        y = self._shard.empty(*x.values.shape)
        self._launch(x, y, None, 0, 0)
        return y

    def _launch(self, x: Residual, *outputs: Tensor | int | None) -> None:
        assert self._kernel
        inputs = (x.values, x.values.stride(0), x.pending, self._weight, self._shard.config.eps)
        self._kernel((x.values.shape[0],), self._threads, *inputs, *outputs)
        x.pending = None


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch.rms_norm(x, weight.shape, weight, eps)
