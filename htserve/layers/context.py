"""What a rank's layers are built from."""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from htserve.cpu import Cpu
from htserve.cuda import Gpu
from htserve.cuda.kernel import Kernel
from htserve.distributed import Communicator
from htserve.layers.batch import Batch
from htserve.layers.batching import BatchBuilder
from htserve.layers.caches import Caches
from htserve.layers.offload import Offloader
from htserve.layers.quantization.gguf import Activations, Weights
from htserve.layers.requests import RequestTable
from htserve.planning.plan import Plan, RankPlan
from htserve.specs import ModelSpec


@dataclass(frozen=True)
class RankContext:
    """One rank's part of the model, loaded."""

    plan: Plan
    rank: RankPlan
    weights: Weights
    offloader: Offloader
    caches: Caches
    requests: RequestTable
    batches: BatchBuilder
    tp: Communicator  # tensor parallel: the ranks that share each of its layers; itself alone, for a pipeline stage
    gpu: Gpu | None
    ep: Communicator = field(default_factory=Communicator.solo)  # with rows of their own, they share only experts

    @property
    def cpu(self) -> Cpu | None:
        """With neither this nor a `gpu`, the plain twins run."""
        return self.weights.cpu

    @property
    def target(self) -> ModelSpec:
        return self.plan.target

    def tree_kernels(self, source: Path, name: str, **macros: int | str) -> dict[bool, Kernel]:
        """By `Batch.is_tree`: a kernel that includes tree.cuh. Without a card there are none."""
        counts = {False: 0, True: self.plan.draft_topk - 1}
        if not self.gpu:
            return {}
        return {is_tree: self.gpu.kernel(source, name, LEAVES=count, **macros) for is_tree, count in counts.items()}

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
