"""Carries out the scheduler's steps on one rank, running ahead of their results."""

from collections import deque
from collections.abc import Sequence

import numpy as np
import torch

from htserve.distributed import Group
from htserve.errors import UserError
from htserve.layers.batch import Batch, Run
from htserve.layers.shard import Shard
from htserve.layers.vocabulary import own_tiles
from htserve.messages import Admit, Change, CopyPage, CopySlot, Decode, ListTiles, MapPages, Prefill, Step, StepResult
from htserve.planning.options import MAX_DRAFTS
from htserve.runtime.decoding import DecodeStep, Inputs
from htserve.runtime.model import Commit, Model
from htserve.runtime.results import Flight, Guest, Mark, download
from htserve.text.masks import MaskFactory


class Runner:
    def __init__(self, shard: Shard, stages: Group, grammars: MaskFactory) -> None:
        plan = shard.plan
        self._shard, self._seats, self._grammars = shard, shard.seats, grammars
        self._model = Model(shard, stages)
        self._inputs = Inputs(
            seats=shard.empty(plan.n_seats, dtype=torch.int32).fill_(-1),
            drafts=shard.empty(plan.n_seats, MAX_DRAFTS, dtype=torch.int32).fill_(-1),
            masks=shard.empty(plan.n_seats * plan.max_window, -(-plan.config.n_vocab // 32), dtype=torch.int32),
            shortlist=shard.empty(plan.n_shortlist_tiles, dtype=torch.int32).zero_(),
        )
        self.decode_steps = {
            (bucket, depth): DecodeStep(self._model, self._seats, self._inputs, bucket, depth)
            for bucket in plan.buckets
            for depth in plan.draft_depths
        }
        self._guests: dict[int, Guest] = {}
        self._flights: deque[Flight] = deque()
        self._last_end = Mark(self._seats.device)

    def capture(self) -> None:
        """The largest step goes first, so that the others fit into its memory."""
        pool = torch.cuda.graph_pool_handle()
        with torch.cuda.stream(torch.cuda.Stream()):  # the default stream cannot be captured
            for step in reversed(self.decode_steps.values()):
                step.capture(pool)
        torch.cuda.synchronize()

    def rehearse(self) -> None:
        """Runs prefill passes of padding, so that cuBLAS and torch load their kernels now rather than mid-request."""
        n_rows = self._shard.plan.chunk_tokens
        while n_rows:
            tiled = self._shard.weights.prefers_tiled(n_rows)
            runs = self._seats.upload([Run(0, n_rows, 0, 0, 0, 0)])
            batch = Batch(self._seats.upload([0] * n_rows), runs, n_rows, decoding=False, tiled=tiled)
            hidden = self._model.rehearse(batch)
            n_rows //= 2
        self._model.logprobs(self._model.commit(batch, hidden, self._inputs.masks))

    def launch(self, step: Step) -> None:
        start = Mark(self._seats.device)
        for change in step.setup:
            self._apply(change)
        guests, commit = self._prefill(step.work) if isinstance(step.work, Prefill) else self._decode(step.work)
        wants_logprobs = any(guest and guest.top_logprobs is not None for guest in guests)
        logprobs = download(self._model.logprobs(commit)) if wants_logprobs else None
        outcomes = download(commit.outcomes)
        for change in step.saves:
            self._apply(change)
        self._flights.append(Flight(guests, outcomes, logprobs, start, Mark(self._seats.device)))

    def collect(self) -> StepResult:
        flight, previous_end = self._flights.popleft(), self._last_end
        yields, self._last_end = flight.yields, flight.end
        return StepResult(yields, flight.end.seconds_since(flight.start), flight.start.seconds_since(previous_end))

    def _apply(self, change: Change) -> None:
        caches = self._shard.caches
        match change:
            case Admit():
                self._admit(change)
            case MapPages():
                self._seats.map_pages(change)
            case CopyPage(source, target):
                caches.pages[target] = caches.pages[source]
            case CopySlot(source, target):
                caches.slots[target] = caches.slots[source]
            case ListTiles(tiles):
                self._inputs.shortlist.copy_(self._seats.upload(own_tiles(tiles, self._shard.rank.vocab)))

    def _admit(self, request: Admit) -> None:
        self._seats.admit(request)
        guest = self._guests[request.seat] = Guest(request.seat, request.sampling.top_logprobs)
        if request.constraint:
            try:
                guest.matcher = self._grammars.matcher(request.constraint, request.end_tokens)
                guest.matcher.advance(request.tokens[request.n_prompt :])
            except UserError as error:
                guest.fail(error)

    def _prefill(self, work: Prefill) -> tuple[list[Guest | None], Commit]:
        guests = [self._guests[chunk.seat] if chunk.samples else None for chunk in work.chunks]
        n_rows = sum(chunk.stop - chunk.start for chunk in work.chunks)
        batch, ends, end_rows = self._seats.prefill(work.chunks, self._shard.weights.prefers_tiled(n_rows))
        hidden = self._model.forward(batch)
        if any(guest and guest.matcher for guest in guests):
            self._fill_masks(guests, [[]] * len(guests))
        hidden = None if hidden is None else hidden.index_select(0, end_rows)
        return guests, self._model.commit(ends, hidden, self._inputs.masks, samples=any(guests))

    def _decode(self, work: Decode) -> tuple[list[Guest | None], Commit]:
        guests: list[Guest | None] = [self._guests[seat] for seat in work.seats]
        bucket = self._shard.plan.bucket(len(guests))
        self._inputs.seats[:bucket] = self._seats.upload(work.seats + [-1] * (bucket - len(guests)))
        step = self.decode_steps[bucket, work.n_drafts]
        step.draft(work.shortlisted)
        if any(guest and guest.matcher for guest in guests):
            drafts, drafted = download(self._inputs.drafts), Mark(self._seats.device)
            step.verify()
            drafted.wait()
            for flight in self._flights:
                _ = flight.yields  # brings the grammars up to date
            self._fill_masks(guests, drafts[: len(guests), : work.n_drafts].tolist())
        else:
            step.verify()
        step.commit()
        return guests, step.result

    def _fill_masks(self, guests: Sequence[Guest | None], drafts: list[list[int]]) -> None:
        masks = np.full((len(guests), len(drafts[0]) + 1, self._inputs.masks.shape[1]), -1, np.int32)
        for guest, its_drafts, its_masks in zip(guests, drafts, masks, strict=True):
            if guest and guest.matcher:
                try:
                    guest.matcher.fill(its_drafts, its_masks)
                except UserError as error:
                    guest.fail(error)
        rows = self._seats.upload(masks).flatten(0, 1)
        self._inputs.masks[: len(rows)] = rows
