"""A rank's memory, all of it reserved at start-up in the sizes that the plan gives."""

import torch

from htserve.cuda import Gpu
from htserve.cuda.memory import Region
from htserve.distributed import Group
from htserve.layers.caches import Caches
from htserve.layers.quantization.gguf import Weights
from htserve.layers.seats import Seats
from htserve.layers.shard import Shard
from htserve.planning.plan import Plan, RankPlan

SMALL_BLOCK_BYTES, N_SMALL_BLOCKS = 1 << 20, 24  # torch serves tensors up to this size from a pool of their own


class Memory:
    def __init__(self, plan: Plan, rank: RankPlan, gpu: Gpu | None) -> None:
        self._plan, self._rank, self._gpu = plan, rank, gpu
        self.device = gpu.device if gpu else torch.device("cpu")
        self.weights = Region(rank.layout.n_bytes, self.device)
        self.workspace = Region(rank.budget.workspace, self.device)
        self.slots = Region(plan.n_slots * rank.slot_bytes, self.device)
        self.pages = Region(plan.n_pages * rank.page_bytes, self.device)

    def shard(self, group: Group) -> Shard:
        """Views of it. They hold addresses only, so the weights may arrive later."""
        plan, rank, gpu = self._plan, self._rank, self._gpu
        weights = Weights(rank.layout, self.weights.tensor, self.workspace.tensor, gpu, plan.kernels)
        pages = self.pages.tensor.view(plan.n_pages, rank.page_bytes)
        caches = Caches(plan, pages, self.slots.tensor.view(plan.n_slots, rank.slot_bytes))
        return Shard(plan, rank, weights, caches, Seats(plan, rank.vocab, caches, gpu), group, gpu)

    def reserve_activations(self) -> None:
        """Leaves torch's allocator holding the planned bytes, which it then cuts every pass's tensors from."""
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
            sizes = [self._rank.budget.activations, *[SMALL_BLOCK_BYTES] * N_SMALL_BLOCKS]
            _ = [torch.empty(size, dtype=torch.uint8, device=self.device) for size in sizes]
