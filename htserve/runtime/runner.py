"""Carries out the scheduler's steps on one rank, running ahead of their results."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from htserve.distributed import Communicator
from htserve.errors import UserError
from htserve.layers.batch import Batch
from htserve.layers.context import RankContext
from htserve.layers.vocabulary import own_tiles
from htserve.messages import (
    Admit,
    Change,
    Chunk,
    CopyPage,
    CopySlot,
    Decode,
    Encode,
    ListTiles,
    MapPages,
    Prefill,
    Step,
    StepResult,
)
from htserve.runtime.decoding import DecodeStep, Inputs
from htserve.runtime.images import Images
from htserve.runtime.model import Commit, Model
from htserve.runtime.results import Event, HostRequestState, PendingStep, Reading, download
from htserve.runtime.traffic import Traffic
from htserve.specs.draft import MAX_DRAFTS
from htserve.text.masks import MaskFactory


class Runner:
    def __init__(self, ctx: RankContext, pp: Communicator, grammars: MaskFactory) -> None:
        plan = ctx.plan
        self._ctx, self._requests, self._grammars = ctx, ctx.requests, grammars
        self._model = Model(ctx, pp)
        self._images = plan.models.vision and Images(ctx, plan.models.vision, pp)
        self._inputs = Inputs(
            req_indices=ctx.empty(plan.max_running, dtype=torch.int32).fill_(-1),
            drafts=ctx.empty(plan.max_running, MAX_DRAFTS, dtype=torch.int32).fill_(-1),
            masks=ctx.empty(plan.max_decoded_rows, -(-plan.target.n_vocab // 32), dtype=torch.int32),
            shortlist=ctx.empty(plan.n_shortlist_tiles, dtype=torch.int32).zero_(),
        )
        self.decode_steps = {
            (bucket, depth): DecodeStep(self._model, self._inputs, bucket, depth)
            for bucket in (() if plan.target.pooling else plan.buckets)
            for depth in plan.draft_depths
        }
        if ctx.cpu and ctx.tp.size == ctx.ep.size == pp.size == 1:  # a tape does not hold collectives
            for step in self.decode_steps.values():
                step.record(ctx.cpu)
        self.traffic = Traffic(ctx)
        self._host_states: dict[int, HostRequestState] = {}
        self._pending: deque[PendingStep] = deque()
        self._last_end = Event(self._requests.device)

    @property
    def is_idle(self) -> bool:
        return not self._pending

    def capture(self) -> None:
        """The largest step goes first, so that the others fit into its memory."""
        pool = torch.cuda.graph_pool_handle()
        with torch.cuda.stream(torch.cuda.Stream()):  # the default stream cannot be captured
            for step in reversed(self.decode_steps.values()):
                step.capture(pool)
        torch.cuda.synchronize()

    def rehearse(self) -> None:
        """Runs prefill passes of padding, so that cuBLAS and torch load their kernels now rather than mid-request."""
        if self._images:
            self._images.rehearse()
        n_rows = self._ctx.plan.chunk_tokens
        while n_rows:
            batch = self._ctx.batches.padding(n_rows, self._ctx.weights.prefers_tiled(n_rows))
            hidden = self._model.rehearse(batch)
            n_rows //= 2
        if self._ctx.target.pooling:
            self._model.pool(batch, hidden.final)
        else:
            self._model.logprobs(hidden.final, self._model.commit(batch, hidden, self._inputs.masks).picks)

    def launch(self, step: Step) -> None:
        start = Event(self._requests.device)
        if isinstance(step.work, Prefill):
            self._model.erase_sketches()
        for change in step.setup:
            self._apply(change)
        work, readings = step.work, defaultdict[int, Reading](Reading)
        if isinstance(work, Prefill):
            requests, commit = self._prefill(work, tuple(max(size, 1) for size in step.sizes), readings)
        else:
            requests, commit = self._decode(work, max(step.sizes, default=len(work.req_indices)))
        wants_logprobs = any(request and request.top_logprobs is not None for request in requests)
        logprobs = download(self._model.logprobs(commit.hidden, commit.picks)) if wants_logprobs else None
        outcomes = download(commit.outcomes)
        self.traffic.mark(decodes=not isinstance(work, Prefill))
        self._pending.append(PendingStep(requests, outcomes, logprobs, readings, start, Event(self._requests.device)))

    def collect(self) -> StepResult:
        pending, previous_end = self._pending.popleft(), self._last_end
        if self.is_idle:  # a sleep may follow
            self._model.erase_sketches()
        outputs, self._last_end = pending.outputs, pending.end
        seconds, stalled = pending.end.seconds_since(pending.start), pending.start.seconds_since(previous_end)
        return StepResult(outputs, seconds, stalled, self.traffic.advance())

    def _apply(self, change: Change) -> None:
        caches = self._ctx.caches
        match change:
            case Admit():
                self._admit(change)
            case Encode() if self._images:
                self._images.encode(change)
            case MapPages():
                self._requests.map_pages(change)
            case CopyPage(source, target):
                caches.pages[target] = caches.pages[source]
            case CopySlot(source, target):
                caches.slots[target] = caches.slots[source]
            case ListTiles(tiles):
                self._inputs.shortlist.copy_(self._requests.upload(own_tiles(tiles, self._ctx.rank.vocab)))

    def _admit(self, admit: Admit) -> None:
        self._requests.admit(admit)
        if self._images:
            self._images.forget(admit.req_index)
        request = self._host_states[admit.req_index] = HostRequestState(admit.req_index, admit.sampling.top_logprobs)
        if admit.constraint:
            try:
                request.matcher = self._grammars.matcher(admit.constraint, admit.end_tokens)
                request.matcher.advance(admit.tokens[admit.n_prompt :])
            except UserError as error:
                request.fail(error)

    def _prefill(
        self, work: Prefill, rank_rows: tuple[int, ...], readings: dict[int, Reading]
    ) -> tuple[list[HostRequestState | None], Commit]:
        if not work.chunks:  # only other ranks have any, and this one's row is padding
            self._model.lend_experts(replace(self._ctx.batches.padding(1, tiled=True), rank_rows=rank_rows))
            return [], Commit(None, self._ctx.empty(0), self._ctx.empty(0))
        requests = [self._host_states[chunk.req_index] if chunk.samples else None for chunk in work.chunks]
        turns, parts = [*([chunk] for chunk in work.earlier), work.chunks], []
        for index, chunks in enumerate(turns):
            tiled = self._ctx.weights.prefers_tiled(sum(chunk.stop - chunk.start for chunk in chunks))
            batch, ends, end_rows = self._ctx.batches.prefill(chunks, tiled, resumes=index > 0)
            batch = self._images.fill(batch, chunks) if self._images else batch
            parts.append((replace(batch, rank_rows=rank_rows), ends, end_rows))
        batches = [batch for batch, _, _ in parts]
        states = self._model.forward_together(batches)
        for chunks, (batch, ends, end_rows), hidden in zip(turns, parts, states, strict=True):
            self._read(chunks, batch, hidden.final, readings)
            samples = batch is batches[-1] and any(requests)
            if samples and any(request and request.matcher for request in requests):
                self._fill_masks(requests, [[]] * len(requests), 0)
            for save in batch.saves:
                carried = None if hidden.carried is None else hidden.carried[save.row]
                self._ctx.caches.write_header(save.target, save.length, carried)
            commit = self._model.commit(ends, hidden.of_rows(end_rows), self._inputs.masks, samples)
        return requests, commit

    def _read(self, chunks: Sequence[Chunk], batch: Batch, hidden: Tensor | None, readings: dict[int, Reading]) -> None:
        """Takes from the chunks' rows what they want, other than a sample."""
        vectors = download(self._model.pool(batch, hidden)) if any(chunk.pools for chunk in chunks) else None
        first_row = 0
        for seq, chunk in enumerate(chunks):
            if chunk.pools and vectors is not None:
                readings[chunk.req_index].vector = vectors[seq]
            admit = self._requests.admitted[chunk.req_index]
            if chunk.scores or chunk.stop == len(admit.tokens):
                readings[chunk.req_index].is_past_prompt = chunk.stop == len(admit.tokens)
            if chunk.scores and (n_rows := min(chunk.stop, len(admit.tokens) - 1) - chunk.start):
                followers = self._requests.history[chunk.req_index, chunk.start + 1 :][:n_rows]
                table = self._model.logprobs(None if hidden is None else hidden[first_row:][:n_rows], followers)
                readings[chunk.req_index].scores.append(download(table[:, : 1 + (admit.sampling.top_logprobs or 0)]))
            first_row += chunk.stop - chunk.start

    def _decode(self, work: Decode, batch_size: int) -> tuple[list[HostRequestState | None], Commit]:
        requests: list[HostRequestState | None] = [self._host_states[req_index] for req_index in work.req_indices]
        bucket = self._ctx.plan.bucket(batch_size)
        self._inputs.req_indices[:bucket] = self._requests.upload(work.req_indices + [-1] * (bucket - len(requests)))
        step = self.decode_steps[bucket, work.n_drafts]
        step.draft(work.shortlisted)
        if any(request and request.matcher for request in requests):
            drafts, drafted = download(self._inputs.drafts), Event(self._requests.device)
            step.verify()
            drafted.wait()
            for pending in self._pending:
                _ = pending.outputs  # brings the grammars up to date
            self._fill_masks(requests, drafts[:bucket].tolist(), work.n_drafts)
        else:
            step.verify()
        step.commit()
        return requests, step.result

    def _fill_masks(self, requests: Sequence[HostRequestState | None], drafts: list[list[int]], depth: int) -> None:
        """`drafts` has a row for each sequence of the batch, whose last ones may be padding."""
        n_seqs, n_siblings, n_words = len(drafts), self._ctx.plan.draft_topk - 1, self._inputs.masks.shape[1]
        n_leaves = depth * n_siblings
        masks = np.full((n_seqs * (n_leaves + depth + 1), n_words), -1, np.int32)
        of_leaves = masks[: n_seqs * n_leaves].reshape(n_seqs, depth, n_siblings, n_words)
        of_chains = masks[n_seqs * n_leaves :].reshape(n_seqs, depth + 1, n_words)
        for index, request in enumerate(requests):
            if request and request.matcher:
                leaves = np.reshape(drafts[index][depth:][:n_leaves], (depth, n_siblings)).tolist()
                try:
                    request.matcher.fill(drafts[index][:depth], of_chains[index], leaves, of_leaves[index])
                except UserError as error:
                    request.fail(error)
        n_rows = n_seqs * n_leaves + len(requests) * (depth + 1)
        self._inputs.masks[:n_rows] = self._requests.upload(masks[:n_rows])
