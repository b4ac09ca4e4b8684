"""The CPU's `Recurrence`."""

from pathlib import Path

import torch
from torch import Tensor

from htserve import specs
from htserve.layers.batch import Batch
from htserve.layers.context import RankContext
from htserve.planning.plan import LayerShare

SOURCE = Path(__file__).with_suffix(".cpp")


class CpuRecurrence:
    def __init__(
        self,
        ctx: RankContext,
        spec: specs.GatedDeltaNet,
        share: LayerShare,
        group: int,
        weights: list[Tensor],
        leaves: Tensor | None,
    ) -> None:
        assert ctx.cpu
        self._kernel, self._caches, self._share = ctx.cpu.kernel(SOURCE, "recurrence"), ctx.caches, share
        self._leaves = leaves
        if leaves is not None:
            self._tree_kernel = ctx.cpu.kernel(SOURCE, "recurrence", LEAVES=ctx.plan.draft_topk - 1)
        self._heads = len(share.mixer), group, *ctx.caches.gdn_heads(spec, share)
        self._weights, self._eps = weights, ctx.target.eps

    def __call__(self, qkv: Tensor, z: Tensor, beta: Tensor, alpha: Tensor, batch: Batch) -> Tensor:
        y, inputs = torch.empty(z.shape), (qkv, z, beta, alpha)
        kernel, results = (self._tree_kernel, [y, self._leaves]) if batch.is_tree else (self._kernel, [y])
        for part in self._caches.saving(self._share, batch):
            n_stored = None if part.resumes else self._caches.n_stored[:, None]
            kernel(part.seqs, part.n_certain, *inputs, *self._heads, n_stored, *self._weights, self._eps, *results)
        return y
