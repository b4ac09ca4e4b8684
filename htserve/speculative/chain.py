"""Drafting a token at a time, each from the one before."""

from abc import ABC, abstractmethod
from dataclasses import replace

import torch
from torch import Tensor

from htserve.layers.batch import Batch, SeqSpan
from htserve.layers.context import RankContext
from htserve.layers.sampler import Sampler
from htserve.speculative.confidence import end_unsure_drafts, has_costly_rows, rivals
from htserve.speculative.ngram import Ngram
from htserve.speculative.runners_up import RunnersUp

SURE_MATCH = 16  # once the output has repeated this many tokens of the context, it is copying, and copies draft better


class Chain(ABC):
    def __init__(self, ctx: RankContext) -> None:
        self._ctx, self._sample, self._copier = ctx, Sampler(ctx), Ngram(ctx, SURE_MATCH)
        self._one_row_on = ctx.requests.upload(SeqSpan(1, -1, -1, 1, 0, 0))
        self._runners_up = RunnersUp(ctx) if ctx.plan.draft_topk > 1 else None
        self._ends_when_unsure = has_costly_rows(ctx.plan)

    @abstractmethod
    def _step(self, batch: Batch, index: int, state: Tensor, shortlist: Tensor | None) -> tuple[Tensor, Tensor]:
        """From a row for each request and the state before it, to the logits of draft `index` and the next state."""

    def propose(self, req_indices: Tensor, drafts: Tensor, depth: int, shortlist: Tensor | None) -> None:
        state, kept, best = None, [], []
        for index in range(depth):
            batch = replace(self._ctx.batches.window(req_indices, drafts, index, index + 1), tentative=True)
            logits, state = self._step(batch, index, self._carried(batch) if state is None else state, shortlist)
            if self._runners_up:
                kept.append(logits.clone())  # sampling applies penalties in place
            self._sample(logits, batch, drafts[:, index])
            if self._ends_when_unsure:
                best.append(rivals(logits))
        if self._ends_when_unsure:
            end_unsure_drafts(self._ctx.tp, torch.stack(best, 1), drafts)
        self._copier.overrule(req_indices, drafts, depth)
        if self._runners_up:
            self._runners_up(torch.stack(kept, 1), req_indices, drafts)

    def _carried(self, batch: Batch) -> Tensor:
        return self._ctx.caches.last_hidden.index_select(0, batch.column("slot"))

    def _before(self, batch: Batch, states: Tensor) -> tuple[Batch, Tensor]:
        """The rows whose state before them is known, and those states.

        Where slots are not cached, a prefix hit has none for its first row. The scheduler starts such a hit one token
        early for that, and the row keeps the KV that it has.
        """
        before = torch.cat([states[:1], states[:-1]])
        before[batch.column("first_row")] = self._carried(batch)
        if batch.is_tree:  # a leaf follows what its draft follows
            of_drafts = before[batch.n_leaves :].unflatten(0, (batch.n_seqs, -1))[:, 1:, None]
            before[: batch.n_leaves].unflatten(0, (batch.n_seqs, batch.width - 1, -1)).copy_(of_drafts)
        if batch.decoding or self._ctx.plan.recurrent:
            return batch, before
        is_hit = self._ctx.caches.n_stored.index_select(0, batch.column("slot")) < batch.column("position")
        return replace(batch, seqs=batch.seqs + is_hit[:, None] * self._one_row_on), before
