"""A rank's memory, all of it reserved at start-up in the sizes that the plan gives."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from htserve.cpu import this_cpu
from htserve.cuda import Gpu
from htserve.cuda.memory import OutOfMemory, Region, out_of_memory
from htserve.cuda.pinned import PinnedRegion, PinningRefused
from htserve.cuda.segments import Segments
from htserve.cuda.virtual import CardMemory
from htserve.distributed import Communicator
from htserve.layers.batching import BatchBuilder
from htserve.layers.caches import Caches
from htserve.layers.context import RankContext
from htserve.layers.moe.cache import ExpertCache
from htserve.layers.offload import Offloader, stream_buffers
from htserve.layers.quantization.gguf import Weights
from htserve.layers.quantization.gguf.cpu_stage.stage import CpuStage
from htserve.layers.requests import RequestTable
from htserve.planning.figures import GIB
from htserve.planning.host import available_host_bytes
from htserve.planning.plan import Plan, RankPlan
from htserve.specs.span import Span

SMALL_BLOCK_BYTES, N_SMALL_BLOCKS = 1 << 20, 24  # torch serves tensors up to this size from a pool of their own
LEAST_SPARE_BYTES = 256 << 20  # that a KV pool which had to shrink leaves of its card


class Memory:
    """`buffer` is the layout's bytes, each where it is kept: in `weights` on the card, or in `pinned`."""

    def __init__(self, plan: Plan, rank: RankPlan, gpu: Gpu | None, restored: CardMemory | None = None) -> None:
        self._plan, self._rank, self._gpu = plan, rank, gpu
        self.device = gpu.device if gpu else torch.device("cpu")
        with self._pinning():
            self.pinned = PinnedRegion(rank.offload.host_bytes, self.device)
        self.weights = Region(rank.budget.weights, self.device, restored)
        self.workspace = Region(rank.budget.workspace, self.device)
        self.slots = Region(plan.n_slots * rank.slot_bytes, self.device)
        self.pages = Region(plan.n_pages * rank.page_bytes, self.device)
        self._expert_pool = Region(rank.budget.expert_cache, self.device)
        self._ring = Region(rank.budget.stream_buffers, self.device)
        self._regions = self.weights, self.workspace, self.slots, self.pages, self._expert_pool, self._ring
        self.slot_rows = self.slots.tensor.view(plan.n_slots, rank.slot_bytes)
        self.page_rows = self.pages.tensor.view(plan.n_pages, rank.page_bytes)
        self.buffer = self._joined(self.pinned.tensor, {})
        self._expert_cache: ExpertCache | None = None
        self._requests: RequestTable | None = None

    def context(self, stage: Communicator) -> RankContext:
        """Views of it, which hold addresses only, so the weights may arrive later. `stage` shares its layers."""
        plan, rank, gpu, offload = self._plan, self._rank, self._gpu, self._rank.offload
        streamed = {it.run: buffer for it, buffer in stream_buffers(offload.streaming, self._ring.tensor).items()}
        in_place = [run for run in offload.host if run not in streamed]
        on_card, cpu_stage = self._joined(self.pinned.mapped, streamed), None
        if gpu and offload.cpu_stage:
            cpu = this_cpu(offload.cpu_stage.n_threads)
            cpu_stage = CpuStage(rank.layout, self.buffer, on_card, plan.max_decoded_rows, gpu, cpu)
        weights = Weights(rank.layout, on_card, self.workspace.tensor, gpu, in_place, cpu_stage)
        if gpu and offload.expert_cache.blocks:
            self._expert_cache = ExpertCache(plan, rank, self._expert_pool.tensor, weights, gpu)
        offloader = Offloader(offload.streaming, self.buffer, self._ring.tensor, self._expert_cache, cpu_stage)
        caches = Caches(plan, self.page_rows, self.slot_rows)
        requests = self._requests = RequestTable(plan, rank.vocab, caches, gpu)
        tp, ep = (Communicator.solo(), stage) if plan.dp_attention else (stage, Communicator.solo())
        return RankContext(plan, rank, weights, offloader, caches, requests, BatchBuilder(requests, gpu), tp, gpu, ep)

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
        """Hands back the card's memory, but for the graphs and the request table. Addresses stay as they are."""
        for region in self._regions:
            region.release()
        if self.device.type == "cuda":
            _free_torchs_memory()

    def acquire(self) -> None:
        """Takes back all but the pages, as zeros. After an `OutOfMemory`, `release` returns the part that was got."""
        for region in self._regions:
            if region is not self.pages:
                region.acquire()
        if self._expert_cache:
            self._expert_cache.clear()
        self.reserve_activations()

    def acquire_pages(self, n_pages: int) -> None:
        """Takes back the pool's first pages. `page_rows` then ends with them, while kernels keep their addresses."""
        page_bytes = self._rank.page_bytes
        self.pages.acquire(n_pages * page_bytes)
        self.page_rows = self.pages.tensor[: n_pages * page_bytes].view(n_pages, page_bytes)
        if self._requests:  # kernels may read through the entries beyond a request's own, and mask what they find
            self._requests.page_tables.zero_()

    def n_affordable_pages(self) -> int:
        """For every rank of this card, while none of them holds any."""
        card = self._rank.card
        free = torch.cuda.mem_get_info(self.device)[0] if self.device.type == "cuda" else available_host_bytes()
        spare = max(LEAST_SPARE_BYTES, card.headroom_bytes if card else 0)
        page_bytes = sum(rank.page_bytes for rank in self._plan.ranks if rank.card == card)
        return (free - spare) // page_bytes if page_bytes else self._plan.n_pages

    def pin(self) -> None:
        """Takes back the host memory that `pinned.release` gave up, or raises `OutOfMemory`."""
        if not self.pinned.resident:
            with self._pinning():
                self.pinned.acquire()

    def require_ram_for_all_ranks(self) -> None:
        """Before any of them pins: they do so at once, and each alone might find enough."""
        if not self.pinned.resident:
            _require_ram(self._plan.pinned_bytes)

    @contextmanager
    def _pinning(self) -> Iterator[None]:
        _require_ram(self._rank.offload.host_bytes)
        try:
            yield
        except PinningRefused as refusal:
            ranks = self._plan.ranks
            n_weights = sum(rank.layout.n_bytes for rank in ranks)
            share = refusal.n_allowed / self._rank.offload.host_bytes  # the other ranks are taken to fare alike
            allowed = share * self._plan.pinned_bytes
            largest = n_weights - sum(rank.offload.freed_bytes for rank in ranks) + allowed
            allowed_gib = allowed * 10 // GIB / 10  # rounded up, it would be refused again
            raise OutOfMemory(
                f"{refusal} WSL2 sets such a limit. Pass --cpu-offload-gb {allowed_gib} to plan within "
                f"it, which a file of up to about {largest / GIB:.1f} GiB allows; this one has {n_weights / GIB:.1f}."
            ) from None

    def _joined(self, host: Tensor, elsewhere: Mapping[Span, Tensor]) -> Segments:
        """The layout's runs in their order. Those in host memory come from `host`, unless they are `elsewhere`."""
        card, tensors, position = self.weights.tensor, list[Tensor](), 0
        for run in sorted(self._rank.offload.host, key=lambda run: run.start):
            tensors += card[: run.start - position], elsewhere.get(run, host[: len(run)])
            card, host, position = card[run.start - position :], host[len(run) :], run.stop
        return Segments([*tensors, card], self.device)


def _require_ram(n_bytes: int) -> None:
    """Pinned pages cannot be swapped, so taking more than there are would wake the OOM killer."""
    if n_bytes and n_bytes > (available := available_host_bytes()):
        raise OutOfMemory(
            f"The offloaded weights need {n_bytes / GIB:.1f} GiB of RAM, and only {available / GIB:.1f} GiB are "
            "available now. Free some, and try again."
        )


def _free_torchs_memory() -> None:
    torch._C._cuda_clearCublasWorkspaces()  # each is cut from a larger block, and would hold all of it
    torch.cuda.empty_cache()
