"""Gets offloaded weights to the card as a pass goes through the sublayers."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from htserve.cuda.segments import Segments
from htserve.layers.batch import Batch
from htserve.layers.moe.cache import ExpertCache
from htserve.layers.prefetch import Prefetcher
from htserve.layers.quantization.gguf.cpu_stage.stage import CpuStage
from htserve.planning.offload import Streamed, StreamingPlan


def stream_buffers(plan: StreamingPlan, ring: Tensor) -> dict[Streamed, Tensor]:
    """Each streamed sublayer always lands in the same buffer, so its kernels take that for its weights' address."""
    buffers = ring.view(plan.n_buffers, plan.buffer_bytes)
    return {it: buffers[index % plan.n_buffers][: len(it.run)] for index, it in enumerate(plan.sublayers)}


class Offloader:
    def __init__(
        self,
        plan: StreamingPlan,
        weights: Segments,
        ring: Tensor,
        expert_cache: ExpertCache | None,
        cpu_stage: CpuStage | None = None,
    ) -> None:
        self.expert_cache, self._cpu_stage = expert_cache, cpu_stage
        copies = {
            it.position: functools.partial(
                _fetch, buffer, weights[it.run.start : it.run.stop], cpu_stage.retilers[it.run] if cpu_stage else None
            )
            for it, buffer in stream_buffers(plan, ring).items()
        }
        self._streamer = Prefetcher(copies, plan.n_buffers, weights.device)

    @classmethod
    def idle(cls, device: torch.device) -> "Offloader":
        return cls(StreamingPlan(), Segments([], device), torch.empty(0), None)

    @contextmanager
    def passing(self, batches: Sequence[Batch]) -> Iterator[Callable[[int], None]]:
        """Yields what to call with each sublayer's position, before anything of that sublayer is launched."""
        if self._cpu_stage and batches[0].decoding:
            with self._cpu_stage.decoding():
                yield lambda position: None
            return
        prefetchers = [self._streamer]
        if self.expert_cache and not batches[0].decoding:
            prefetchers += self.expert_cache.begin_prefill(sum(batch.n_rows for batch in batches))

        def enter(position: int) -> None:
            for prefetcher in prefetchers:
                prefetcher.enter(position)

        for prefetcher in prefetchers:
            prefetcher.rewind()
        yield enter
        if self.expert_cache:
            self.expert_cache.end_pass()


def _fetch(buffer: Tensor, weights: Tensor, retile: Callable[[], None] | None) -> None:
    buffer.copy_(weights, non_blocking=True)
    if retile:
        retile()
