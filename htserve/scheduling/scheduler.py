"""Continuous batching with chunked prefill, overlapped: each step is described while the one before it still runs."""

from collections import deque
from typing import NamedTuple

from msgspec.structs import replace

from htserve.messages import (
    Cancel,
    Chunk,
    Decode,
    Encode,
    Load,
    MapPages,
    Output,
    Prefill,
    SeqOutput,
    Step,
    StepResult,
    Submit,
)
from htserve.planning.plan import Plan
from htserve.scheduling.admission import Admission, Setup
from htserve.scheduling.chunks import MAX_STEP_SECONDS
from htserve.scheduling.depth import DepthChooser
from htserve.scheduling.image import CacheImage
from htserve.scheduling.request import Request, RunningRequest
from htserve.scheduling.shortlist import Shortlist
from htserve.scheduling.tree import Node

PREFILL_TOKENS_PER_DECODE = 256  # leaves decoding about a fifth of a GPU's time beside a long prompt
N_REMEMBERED = 256  # finished requests whose cached answer a late stop string can still trim


class Launched(NamedTuple):
    served: dict[int, RunningRequest]  # the requests that get an output from it, by req_index
    n_drafts: int | None  # None for a prefill


def max_steps_ahead(plan: Plan) -> int:
    """Launched and uncollected: one running on each stage, and one queued."""
    return 1 + len(plan.stages)


class Scheduler:
    """Every step from `next_step` must be launched, and its result given to `complete`, in order."""

    def __init__(self, plan: Plan) -> None:
        assert plan.n_pages * plan.page_tokens >= plan.context_length - 1, "one request alone must always fit"
        self._plan = plan
        self.admission = Admission(plan)
        self._depth = DepthChooser(plan)
        self._shortlist = Shortlist(plan.n_shortlist_tiles)
        self._launched: deque[Launched] = deque()
        self._finished: dict[int, tuple[Node, int]] = {}  # id: its last page and its prompt's length
        self._n_decodes_owed = 0
        self._n_prefills_in_a_row = 0
        self._shortest_first = False
        self._completed_decode = False
        self._n_preempted = self._n_drafted = self._n_accepted = 0
        self._busy_seconds = self._stalled_seconds = 0.0

    @property
    def is_idle(self) -> bool:
        return not (self._launched or self.admission.running or self.admission.waiting)

    @property
    def load(self) -> Load:
        cache = self.admission.cache
        return Load(
            running=len(self.admission.running),
            waiting=len(self.admission.waiting),
            used_pages=cache.n_pages - cache.n_available,
            missing_pages=self._plan.n_pages - cache.n_pages,
            cached_pages=len(cache.idle),
            evicted_pages=cache.n_evicted_pages,
            preempted=self._n_preempted,
            drafted=self._n_drafted,
            accepted=self._n_accepted,
            busy_seconds=self._busy_seconds,
            stalled_seconds=self._stalled_seconds,
        )

    def submit(self, submit: Submit) -> None:
        self.admission.enqueue(Request(submit, submit.keyed_prompt, scores=[] if submit.scores else None))

    def cancel(self, cancel: Cancel) -> None:
        if active := self.admission.running.get(cancel.id):
            self._finish(active)
        else:
            self.admission.withdraw(cancel.id)
        if cancel.n_kept is not None and cancel.id in self._finished:
            leaf, n_prompt = self._finished.pop(cancel.id)
            self.admission.cache.trim(leaf, n_prompt + cancel.n_kept)

    def export_cache(self) -> CacheImage:
        assert self.is_idle
        return self.admission.cache.to_image()

    def import_cache(self, image: CacheImage, n_pages: int | None = None) -> None:
        """Replaces the cache. Pages and slots beyond the pools are dropped; `CacheImage.fitted` moves them.

        With fewer pages than planned, the front must keep every request within them.
        """
        assert self.is_idle
        self._finished.clear()
        self.admission.clear_cache(n_pages or self._plan.n_pages)
        self.admission.cache.load(image)

    # Describing steps

    def next_step(self) -> Step | None:
        """None if there is nothing to launch until a result or a request arrives."""
        # Prefill chunks overlap across pipeline stages. A decode step needs the tokens of the one before it.
        in_prefill = self._launched and self._launched[-1].n_drafts is None
        if len(self._launched) >= (max_steps_ahead(self._plan) if in_prefill else 2):
            return None
        if not self.decoders():
            self._n_decodes_owed = self._n_prefills_in_a_row = 0
        # Prefill goes first, unless decoding is owed steps for the last chunks and the pipeline is full.
        fills_stages = 0 < self._n_prefills_in_a_row < max_steps_ahead(self._plan) - 1
        if (fills_stages or not self._n_decodes_owed) and (step := self.prefill()):
            return step
        step = self.decode(self.choose_depth()) if self.decoders() else None
        return step or (None if self._launched else self.prefill())

    def decoders(self) -> list[RunningRequest]:
        return [active for active in self.admission.running.values() if active.can_decode]

    def prefill(self) -> Step | None:
        setup = self.admission.admit()
        candidates = self.admission.prefilling()
        if not candidates:
            return None
        # Passes go in turn to the oldest and to the shortest, so a long prompt neither starves nor blocks short ones.
        if self._shortest_first:
            candidates.sort(key=lambda active: len(active.request.tokens) - active.n_prefilled)
        self._shortest_first = not self._shortest_first

        takers = self._takers(candidates)
        chunks = _without_overwritten_saves([self.admission.advance(active) for active in takers])
        served = {}
        for chunk, active in zip(chunks, takers, strict=True):
            while active.unencoded and active.unencoded[0].span.start < chunk.stop:
                image = active.unencoded.pop(0)
                setup.append(Encode(active.req_index, image.span, image.pixels))
            self._shortlist.follow_prompt(active.request.tokens[chunk.start : chunk.stop])
            if chunk.scores or not active.chunk_ends:
                served[active.req_index] = active
            if chunk.samples:
                active.n_steps_ahead = active.n_tokens_ahead = 1
        self._launched.append(Launched(served, None))
        self._n_decodes_owed += 1 + sum(chunk.stop - chunk.start for chunk in chunks) // PREFILL_TOKENS_PER_DECODE
        self._n_prefills_in_a_row += 1
        n_earlier = takers.count(takers[0]) - 1
        return Step(setup, Prefill(chunks[n_earlier:], earlier=chunks[:n_earlier]))

    def _takers(self, candidates: list[RunningRequest]) -> list[RunningRequest]:
        """Whose chunks the pass holds, once for each chunk: several of the first, or one each of several."""
        plan, first = self._plan, candidates[0]
        stops = (end.stop for end in first.chunk_ends[: plan.pass_chunks])
        n_chunks = sum(plan.prefill_cost.seconds(first.n_prefilled, stop) <= MAX_STEP_SECONDS for stop in stops)
        if n_chunks > 1:
            return [first] * n_chunks
        takers: list[RunningRequest] = []
        n_tokens, seconds = 0, 0.0
        for active in candidates:  # a chunk is taken whole or not at all
            start, stop = active.n_prefilled, active.chunk_ends[0].stop
            more_tokens, more_seconds = n_tokens + stop - start, seconds + plan.prefill_cost.seconds(start, stop)
            if not takers or (more_tokens <= plan.chunk_tokens and more_seconds <= MAX_STEP_SECONDS):
                takers.append(active)
                n_tokens, seconds = more_tokens, more_seconds
        return takers

    def choose_depth(self) -> int:
        return self._depth.choose([active.request.acceptance for active in self.decoders()])

    def decode(self, n_drafts: int) -> Step | None:
        batch, cache = self.decoders(), self.admission.cache
        while sum(self._n_new_pages(active, n_drafts) for active in batch) > cache.n_available:
            if self._launched:
                return None  # their results may free pages, and a request is preempted only at a known token
            self._preempt(next(reversed(self.admission.running.values())))
            batch = self.decoders()

        setup: Setup = []
        for active in batch:
            first = len(active.lease.pages)
            cache.extend(active.lease, cache.n_pages_for(active.reach(n_drafts)))
            if len(active.lease.pages) > first:
                setup.append(MapPages(active.req_index, first, active.lease.pages[first:]))
            active.n_steps_ahead += 1
            active.n_decodes_ahead += 1
            active.n_tokens_ahead += n_drafts + 1
        if not batch:
            return None
        self._launched.append(Launched({active.req_index: active for active in batch}, n_drafts))
        self._n_decodes_owed = max(self._n_decodes_owed - 1, 0)
        self._n_prefills_in_a_row = 0
        if shortlisted := bool(n_drafts) and self._shortlist.pays:
            setup += self._shortlist.news()
        return Step(setup, Decode([active.req_index for active in batch], n_drafts, shortlisted))

    def _n_new_pages(self, active: RunningRequest, n_drafts: int) -> int:
        return max(self.admission.cache.n_pages_for(active.reach(n_drafts)) - len(active.lease.pages), 0)

    def _preempt(self, active: RunningRequest) -> None:
        """Preemption by recomputation: its pages stay in the prefix cache until they are needed."""
        self.admission.release(active)
        if active.request.scores:
            active.request.scores.clear()
        self.admission.waiting.appendleft(active.request)
        self._n_preempted += 1

    # Taking results

    def complete(self, result: StepResult) -> list[Output]:
        served, n_drafts = self._launched.popleft()
        if n_drafts is None:
            self._depth.record_break()
        else:
            self._busy_seconds += result.seconds
            self._stalled_seconds += result.stalled_seconds if self._completed_decode else 0.0
            if all(got.tokens for got in result.outputs):  # a request that had ended would make the step look cheap
                n_drafted = sum(got.n_drafted for got in result.outputs)
                self._depth.record_time(len(served), n_drafts, n_drafted, result.seconds, result.miss_seconds)
        self._completed_decode = n_drafts is not None

        outputs = []
        for got in result.outputs:
            active = served[got.req_index]
            request = active.request
            if self.admission.running.get(request.submit.id) is not active:
                continue
            if request.scores is None:
                outputs.append(self._take(active, got, n_drafts))
                continue
            request.scores += got.scores
            if got.is_past_prompt:
                outputs.append(replace(self._take(active, got, n_drafts), scores=request.scores))
                request.scores = None
        return outputs

    def _take(self, active: RunningRequest, got: SeqOutput, n_drafts: int | None) -> Output:
        request = active.request
        id, n_cached = request.submit.id, request.n_cached or 0
        if got.error is not None:
            self.admission.release(active, is_sound=False)
            return Output(id, [], n_cached=n_cached, error=got.error)
        if not request.submit.max_tokens:
            self._finish(active)
            return Output(id, [], n_cached=n_cached, finish="length", vector=got.vector)

        request.tokens += got.tokens
        self._shortlist.follow_output(got.tokens)
        active.n_steps_ahead -= 1
        active.n_tokens_ahead -= (n_drafts or 0) + 1
        stopped = got.tokens[-1] in request.submit.end_tokens
        ended = stopped or len(request.tokens) >= request.limit
        if n_drafts is not None:
            active.n_decodes_ahead -= 1
            self._n_drafted += got.n_drafted
            self._n_accepted += len(got.tokens) - 1
            if not ended:  # a window that was cut short says little about the drafts
                self._depth.record_drafts(request.acceptance, n_drafts, got.n_drafted, len(got.tokens) - 1)
        if not ended:
            return Output(id, got.tokens, got.logprobs, n_cached)
        active.n_decodes_ahead = 0  # the device has ended it too, so those write nothing
        self._finish(active)
        return Output(id, got.tokens, got.logprobs, n_cached, "stop" if stopped else "length")

    def _finish(self, active: RunningRequest) -> None:
        self.admission.release(active)
        if active.lease.nodes:
            self._finished[active.request.submit.id] = active.lease.nodes[-1], len(active.request.submit.prompt)
        if len(self._finished) > N_REMEMBERED:
            del self._finished[next(iter(self._finished))]


def _without_overwritten_saves(chunks: list[Chunk]) -> list[Chunk]:
    """A save may take the slot of an earlier one, and within a pass they happen in no set order."""
    last = {save.slot: save for chunk in chunks for save in chunk.saves}
    return [replace(chunk, saves=[save for save in chunk.saves if last[save.slot] is save]) for chunk in chunks]
