"""Describes each step before the one ahead of it has finished, and turns results into outputs."""

from collections import deque
from typing import NamedTuple

from htserve.messages import (
    Cancel,
    Chunk,
    Decode,
    Load,
    MapPages,
    Output,
    Prefill,
    Step,
    StepResult,
    Submit,
    Yield,
)
from htserve.planning.plan import Plan
from htserve.scheduling.depth import DepthChooser
from htserve.scheduling.image import CacheImage
from htserve.scheduling.request import Request, Seated
from htserve.scheduling.seating import Seating, Setup
from htserve.scheduling.shortlist import Shortlist
from htserve.scheduling.tree import Node

PREFILL_TOKENS_PER_DECODE = 256  # leaves decoding about a fifth of a GPU's time beside a long prompt
N_REMEMBERED = 256  # finished requests whose cached answer a late stop string can still trim


class Launched(NamedTuple):
    yielding: dict[int, Seated]  # by seat
    n_drafts: int | None  # None for a prefill


def max_steps_ahead(plan: Plan) -> int:
    """Launched and uncollected: one running on each stage, and one queued."""
    return 1 + (len(plan.ranks) if plan.staged else 1)


class Scheduler:
    """Every step from `next_step` must be launched, and its result given to `complete`, in order."""

    def __init__(self, plan: Plan) -> None:
        assert plan.n_pages * plan.page_tokens >= plan.context_length - 1, "one request alone must always fit"
        self._plan = plan
        self.seating = Seating(plan)
        self._depth = DepthChooser(plan)
        self._shortlist = Shortlist(plan.n_shortlist_tiles)
        self._launched: deque[Launched] = deque()
        self._finished: dict[int, tuple[Node, int]] = {}  # id: its last page and its prompt's length
        self._n_decodes_owed = 0
        self._n_prefills_in_a_row = 0
        self._shortest_first = False
        self._completed_decode = False
        self._n_paused = self._n_drafted = self._n_accepted = 0
        self._busy_seconds = self._stalled_seconds = 0.0

    @property
    def is_idle(self) -> bool:
        return not (self._launched or self.seating.running or self.seating.waiting)

    @property
    def load(self) -> Load:
        cache = self.seating.cache
        return Load(
            running=len(self.seating.running),
            waiting=len(self.seating.waiting),
            used_pages=self._plan.n_pages - cache.n_available,
            cached_pages=len(cache.idle),
            paused=self._n_paused,
            drafted=self._n_drafted,
            accepted=self._n_accepted,
            busy_seconds=self._busy_seconds,
            stalled_seconds=self._stalled_seconds,
        )

    def submit(self, submit: Submit) -> None:
        self.seating.enqueue(Request(submit, list(submit.prompt)))

    def cancel(self, cancel: Cancel) -> None:
        if seated := self.seating.running.get(cancel.id):
            self._finish(seated)
        else:
            self.seating.withdraw(cancel.id)
        if cancel.n_kept is not None and cancel.id in self._finished:
            leaf, n_prompt = self._finished.pop(cancel.id)
            self.seating.cache.trim(leaf, n_prompt + cancel.n_kept)

    def export_cache(self) -> CacheImage:
        assert self.is_idle
        return self.seating.cache.to_image()

    def import_cache(self, image: CacheImage) -> None:
        """Replaces the cache. Pages and slots beyond this plan's pools are dropped; `CacheImage.fitted` moves them."""
        assert self.is_idle
        self._finished.clear()
        self.seating.clear_cache()
        self.seating.cache.load(image)

    # Describing steps

    def next_step(self) -> Step | None:
        """None if there is nothing to launch until a result or a request arrives."""
        in_prefill = self._launched and self._launched[-1].n_drafts is None
        if len(self._launched) >= (max_steps_ahead(self._plan) if in_prefill else 2):
            return None
        if not self._decoders():
            self._n_decodes_owed = self._n_prefills_in_a_row = 0
        fills_stages = 0 < self._n_prefills_in_a_row < max_steps_ahead(self._plan) - 1
        if (fills_stages or not self._n_decodes_owed) and (step := self._prefill()):
            return step
        return self._decode() or (None if self._launched else self._prefill())

    def _decoders(self) -> list[Seated]:
        return [seated for seated in self.seating.running.values() if seated.can_decode]

    def _prefill(self) -> Step | None:
        setup = self.seating.admit()
        candidates = self.seating.prefilling()
        if not candidates:
            return None
        # Passes go in turn to the oldest and to the shortest, so a long prompt neither starves nor blocks short ones.
        if self._shortest_first:
            candidates.sort(key=lambda seated: len(seated.request.tokens) - seated.n_prefilled)
        self._shortest_first = not self._shortest_first

        chunks, saves, yielding = [], [], {}
        n_tokens = 0
        for seated in candidates:
            chunk = Chunk(seated.seat, seated.n_prefilled, seated.borders[0].stop, len(seated.borders) == 1)
            if n_tokens + chunk.stop - chunk.start <= self._plan.chunk_tokens:  # whole or not at all
                n_tokens += chunk.stop - chunk.start
                chunks.append(chunk)
                self._shortlist.follow_prompt(seated.request.tokens[chunk.start : chunk.stop])
                saves += self.seating.advance(seated)
                if chunk.samples:
                    yielding[seated.seat] = seated
                    seated.n_steps_ahead = seated.n_tokens_ahead = 1
        self._launched.append(Launched(yielding, None))
        self._n_decodes_owed += 1 + n_tokens // PREFILL_TOKENS_PER_DECODE
        self._n_prefills_in_a_row += 1
        return Step(setup, Prefill(chunks), saves)

    def _decode(self) -> Step | None:
        batch = self._decoders()
        if not batch:
            return None
        cache = self.seating.cache
        n_drafts = self._depth.choose([seated.request.acceptance for seated in batch])
        while sum(max(cache.n_pages_for(s.reach(n_drafts)) - len(s.lease.pages), 0) for s in batch) > cache.n_available:
            if self._launched:
                return None  # their results may free pages, and a request is paused only at a known token
            self._pause(next(reversed(self.seating.running.values())))
            batch = self._decoders()

        setup: Setup = []
        for seated in batch:
            first = len(seated.lease.pages)
            cache.extend(seated.lease, cache.n_pages_for(seated.reach(n_drafts)))
            if len(seated.lease.pages) > first:
                setup.append(MapPages(seated.seat, first, seated.lease.pages[first:]))
            seated.n_steps_ahead += 1
            seated.n_decodes_ahead += 1
            seated.n_tokens_ahead += n_drafts + 1
        if not batch:
            return None
        self._launched.append(Launched({seated.seat: seated for seated in batch}, n_drafts))
        self._n_decodes_owed = max(self._n_decodes_owed - 1, 0)
        self._n_prefills_in_a_row = 0
        if shortlisted := bool(n_drafts) and self._shortlist.pays:
            setup += self._shortlist.news()
        return Step(setup, Decode([seated.seat for seated in batch], n_drafts, shortlisted))

    def _pause(self, seated: Seated) -> None:
        self.seating.unseat(seated)
        self.seating.waiting.appendleft(seated.request)
        self._n_paused += 1

    # Taking results

    def complete(self, result: StepResult) -> list[Output]:
        yielding, n_drafts = self._launched.popleft()
        if n_drafts is None:
            self._depth.record_break()
        else:
            self._busy_seconds += result.seconds
            self._stalled_seconds += result.stalled_seconds if self._completed_decode else 0.0
            if all(got.tokens for got in result.yields):  # a seat that has ended costs less
                self._depth.record_time(len(yielding), n_drafts, result.seconds)
        self._completed_decode = n_drafts is not None

        outputs = []
        for got in result.yields:
            seated = yielding[got.seat]
            if self.seating.running.get(seated.request.submit.id) is seated:
                outputs.append(self._take(seated, got, n_drafts))
        return outputs

    def _take(self, seated: Seated, got: Yield, n_drafts: int | None) -> Output:
        request = seated.request
        id, n_cached = request.submit.id, request.n_cached or 0
        if got.error is not None:
            self.seating.unseat(seated, is_sound=False)
            return Output(id, [], n_cached=n_cached, error=got.error)

        request.tokens += got.tokens
        self._shortlist.follow_output(got.tokens)
        seated.n_steps_ahead -= 1
        seated.n_tokens_ahead -= (n_drafts or 0) + 1
        stopped = got.tokens[-1] in request.submit.end_tokens
        ended = stopped or len(request.tokens) >= request.limit
        if n_drafts is not None:
            seated.n_decodes_ahead -= 1
            self._n_drafted += got.n_drafted
            self._n_accepted += len(got.tokens) - 1
            if not ended:  # a run that was cut short says little about the drafts
                self._depth.record_drafts(request.acceptance, n_drafts, len(got.tokens) - 1)
        if not ended:
            return Output(id, got.tokens, got.logprobs, n_cached)
        seated.n_decodes_ahead = 0  # the device has ended it too, so those write nothing
        self._finish(seated)
        return Output(id, got.tokens, got.logprobs, n_cached, "stop" if stopped else "length")

    def _finish(self, seated: Seated) -> None:
        self.seating.unseat(seated)
        if seated.lease.nodes:
            self._finished[seated.request.submit.id] = seated.lease.nodes[-1], len(seated.request.submit.prompt)
        if len(self._finished) > N_REMEMBERED:
            del self._finished[next(iter(self._finished))]
