"""What layers are built from."""

from dataclasses import dataclass

import torch
from torch import Tensor

from htserve.cuda import Gpu
from htserve.distributed import Communicator
from htserve.layers.batch import Batch
from htserve.layers.caches import Caches
from htserve.layers.quantization.gguf import Activations, Weights
from htserve.layers.quantization.gguf.tiled import TiledLinear
from htserve.layers.requests import RequestTable
from htserve.layers.residual import Delta, Projection
from htserve.planning.config import ModelConfig
from htserve.planning.plan import Plan, RankPlan


@dataclass(frozen=True)
class RankContext:
    """One rank's part of the model, loaded."""

    plan: Plan
    rank: RankPlan
    weights: Weights
    caches: Caches
    requests: RequestTable
    tp: Communicator  # the ranks that share each of its layers: itself alone, when it is a stage
    gpu: Gpu | None  # None runs the plain twins

    @property
    def config(self) -> ModelConfig:
        return self.plan.config

    def optional_vector(self, name: str) -> Tensor | None:
        return self.weights.vector(name) if name in self.weights else None

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.requests.device)

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, device=self.requests.device)

    def activations(self, batch: Batch, n_columns: int) -> Activations:
        """For a kernel to fill."""
        assert self.gpu
        return Activations.empty(self.gpu, batch.n_rows, n_columns, batch.tiled)


class RowParallelLinear:
    """A sublayer's last matrix. Ranks hold columns of it, perhaps none, and their products are summed."""

    def __init__(self, ctx: RankContext, name: str) -> None:
        self._ctx = ctx
        self._linear = ctx.weights.linear(name) if name in ctx.weights else None
        # A norm comes after the ranks' sum, and the experts' kernels take only finished ones.
        self._may_defer = (ctx.plan.pipeline_parallel or len(ctx.plan.ranks) == 1) and not ctx.config.moe

    def __call__(self, x: Activations | None, batch: Batch) -> Delta:
        if not (self._linear and x):
            return self._ctx.tp.all_reduce(self._ctx.zeros(batch.n_rows, self._ctx.config.n_embd))
        if self._may_defer and x.tiled and isinstance(self._linear, TiledLinear):
            return Projection(self._linear, x)
        return self._ctx.tp.all_reduce(self._linear.product(x))
