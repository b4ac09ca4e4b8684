"""Data-parallel attention: a scheduler for each rank, all kept in lockstep.

Ranks meet in every layer of experts, so a step is of one kind for them all: a prefill, or a decode at one depth. A rank
with no such work goes through it with padding. So no rank ever makes other collective calls, or needs another graph.
"""

import itertools
from collections import deque
from collections.abc import Sequence

from msgspec.structs import replace

from htserve.messages import Cancel, Decode, Load, Output, Prefill, Step, StepResult, Submit, total
from htserve.planning.plan import Plan
from htserve.scheduling.image import CacheImage
from htserve.scheduling.routing import Bid, Prefixes, best
from htserve.scheduling.scheduler import PREFILL_TOKENS_PER_DECODE, Scheduler, max_steps_ahead


class DataParallelScheduler:
    """Used as a `Scheduler` is. Its steps, results and images are rank 0's, and hold those of the `others`."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.schedulers = [Scheduler(plan) for _ in plan.ranks]
        self._prefixes = [Prefixes(plan.page_tokens, plan.n_pages) for _ in plan.ranks]
        self._clock = itertools.count(1)
        self._chosen_at = [0] * len(plan.ranks)
        self._launched: deque[list[bool]] = deque()  # for each step, which ranks have work of their own in it
        self._n_decodes_owed = 0

    @property
    def is_idle(self) -> bool:
        return all(scheduler.is_idle for scheduler in self.schedulers)

    @property
    def load(self) -> Load:
        return total(scheduler.load for scheduler in self.schedulers)

    def submit(self, submit: Submit) -> None:
        """A request stays with one rank, which is chosen as a replica is."""
        prompt = submit.keyed_prompt
        rank = best([self._bid(rank, prompt) for rank in range(len(self.schedulers))])
        self._chosen_at[rank] = next(self._clock)
        self._prefixes[rank].add(prompt)
        self.schedulers[rank].submit(submit)

    def cancel(self, cancel: Cancel) -> None:
        for scheduler in self.schedulers:
            scheduler.cancel(cancel)

    def export_cache(self) -> CacheImage:
        return CacheImage.joined([scheduler.export_cache() for scheduler in self.schedulers])

    def import_cache(self, image: CacheImage, n_pages: int | None = None) -> None:
        for rank, (scheduler, prefixes) in enumerate(zip(self.schedulers, self._prefixes, strict=True)):
            scheduler.import_cache(image.of(rank), n_pages)
            prefixes.reset(image.of(rank).prefix_hashes())

    def next_step(self) -> Step | None:
        if len(self._launched) >= max_steps_ahead(self._plan):
            return None
        busiest = max(self.schedulers, key=lambda scheduler: len(scheduler.decoders()))
        if not busiest.decoders():
            self._n_decodes_owed = 0
        if not self._n_decodes_owed and (step := self._prefill()):
            return step
        return self._decode(busiest) or (None if self._launched else self._prefill())

    def complete(self, result: StepResult) -> list[Output]:
        parts = zip(self.schedulers, (result, *result.others), self._launched.popleft(), strict=True)
        return [output for scheduler, own, took_part in parts if took_part for output in scheduler.complete(own)]

    def _bid(self, rank: int, prompt: list[int]) -> Bid:
        """A rank whose pool is too full for the prompt counts as one whose batch is."""
        admission = self.schedulers[rank].admission
        n_requests = len(admission.running) + len(admission.waiting)
        n_uncached = len(prompt) - self._prefixes[rank].n_cached(prompt)
        lengths = n_uncached, *(len(request.tokens) for request in admission.waiting)
        has_room = sum(map(admission.cache.n_pages_for, lengths)) <= admission.cache.n_available
        max_running = self._plan.max_running if has_room else min(self._plan.max_running, n_requests)
        return Bid(n_uncached, n_requests, max_running, 1.0, self._chosen_at[rank])

    def _prefill(self) -> Step | None:
        if step := self._joined([scheduler.prefill() for scheduler in self.schedulers], Prefill([])):
            self._n_decodes_owed += 1 + max(step.sizes) // PREFILL_TOKENS_PER_DECODE
        return step

    def _decode(self, busiest: Scheduler) -> Step | None:
        """The busiest rank's batch sets the step's cost, and so its depth."""
        if not busiest.decoders():
            return None
        n_drafts = busiest.choose_depth()
        if step := self._joined([scheduler.decode(n_drafts) for scheduler in self.schedulers], Decode([], n_drafts)):
            self._n_decodes_owed = max(self._n_decodes_owed - 1, 0)
        return step

    def _joined(self, steps: Sequence[Step | None], nothing: Prefill | Decode) -> Step | None:
        if not any(steps):
            return None
        self._launched.append([step is not None for step in steps])
        sizes = tuple(_size(step.work) if step else 0 for step in steps)
        first, *others = (replace(step or Step([], nothing), sizes=sizes) for step in steps)
        return replace(first, others=others)


def _size(work: Prefill | Decode) -> int:
    return len(work.req_indices) if isinstance(work, Decode) else sum(chunk.stop - chunk.start for chunk in work.chunks)
