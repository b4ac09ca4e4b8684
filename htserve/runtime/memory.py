"""A rank's memory, all of it reserved at start-up in the sizes that the plan gives."""

import torch

from htserve.cuda import Gpu
from htserve.cuda.memory import Region, out_of_memory
from htserve.distributed import Communicator
from htserve.layers.batching import BatchBuilder
from htserve.layers.caches import Caches
from htserve.layers.context import RankContext
from htserve.layers.quantization.gguf import Weights
from htserve.layers.requests import RequestTable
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
        self.slot_rows = self.slots.tensor.view(plan.n_slots, rank.slot_bytes)
        self.page_rows = self.pages.tensor.view(plan.n_pages, rank.page_bytes)

    def context(self, tp: Communicator) -> RankContext:
        """Views of it. They hold addresses only, so the weights may arrive later."""
        plan, rank, gpu = self._plan, self._rank, self._gpu
        weights = Weights(rank.layout, self.weights.tensor, self.workspace.tensor, gpu)
        caches = Caches(plan, self.page_rows, self.slot_rows)
        requests = RequestTable(plan, rank.vocab, caches, gpu)
        return RankContext(plan, rank, weights, caches, requests, BatchBuilder(requests, gpu), tp, gpu)

    def reserve_activations(self) -> None:
        """Leaves torch's allocator holding the planned bytes, which it then cuts every pass's tensors from."""
        if self.device.type == "cuda":
            _free_torchs_memory()
            sizes = [self._rank.budget.activations, *[SMALL_BLOCK_BYTES] * N_SMALL_BLOCKS]
            try:
                _ = [torch.empty(size, dtype=torch.uint8, device=self.device) for size in sizes]
            except torch.OutOfMemoryError:
                raise out_of_memory(sum(sizes), self.device) from None

    def release(self) -> None:
        """Hands back all but the graphs and the requests' tables. Addresses stay as they are."""
        for region in self.weights, self.workspace, self.slots, self.pages:
            region.release()
        if self.device.type == "cuda":
            _free_torchs_memory()

    def acquire(self) -> None:
        """Takes it all back, as zeros. After an `OutOfMemory`, `release` returns the part that was got."""
        for region in self.weights, self.workspace, self.slots, self.pages:
            region.acquire()
        self.reserve_activations()


def _free_torchs_memory() -> None:
    torch._C._cuda_clearCublasWorkspaces()  # each is cut from a larger block, and would hold all of it
    torch.cuda.empty_cache()
