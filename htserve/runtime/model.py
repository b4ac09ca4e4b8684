"""A rank's model with its drafter and sampler, and the three phases that every step is made of."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from htserve.distributed import Communicator
from htserve.layers.batch import Batch
from htserve.layers.context import RankContext
from htserve.layers.decoder import Decoder
from htserve.layers.pooling import Pooler
from htserve.layers.residual import Residual
from htserve.layers.sampler import Sampler
from htserve.layers.tree import Trees
from htserve.layers.verification import Verifier
from htserve.layers.vocabulary import Head
from htserve.messages import MAX_TOP_LOGPROBS
from htserve.planning.budget import lendable_bytes, logprob_row_bytes, logprob_rows
from htserve.speculative import make_drafter


class Hidden(NamedTuple):
    """A pass's rows, fp32 [rows, n_embd]. Earlier stages have none."""

    final: Tensor | None = None
    carried: Tensor | None = None  # see `Drafter.observe`

    def of_rows(self, rows: Tensor) -> "Hidden":
        return Hidden(*(None if each is None else each.index_select(0, rows) for each in self))


@dataclass(frozen=True)
class Commit:
    hidden: Tensor | None  # of the rows that were sampled; earlier stages have none
    picks: Tensor
    outcomes: Tensor


class Model:
    """Only the last stage of `pp` drafts and samples. It tells the others, so that all commit the same tokens."""

    def __init__(self, ctx: RankContext, pp: Communicator) -> None:
        self._ctx, self._pp, self._last_stage = ctx, pp, pp.size - 1
        self._decoder = Decoder(ctx, pp)
        is_last, pooling = pp.rank == self._last_stage, ctx.target.pooling
        self._head = Head(ctx) if is_last and not pooling else None
        self._pooler = Pooler(ctx, pooling) if is_last and pooling else None
        self._drafter = make_drafter(ctx) if is_last else None
        self._sample = Sampler(ctx)
        self._verify = Verifier(ctx)
        self._trees = Trees(ctx) if ctx.plan.draft_topk > 1 else None
        self._n_tile_rows = logprob_rows(ctx.plan)
        spare_bytes = lendable_bytes(ctx.rank) - sum(sketch.n_bytes for sketch in ctx.weights.sketches)
        self._n_rows_beside_sketches = spare_bytes // logprob_row_bytes(ctx.plan)

    def draw_sketches(self, n_requests: int) -> None:
        """Before drafting without a shortlist, and outside its graph."""
        for sketch in self._ctx.weights.sketches:
            if n_requests <= sketch.MAX_TOKENS:
                sketch.draw()

    def erase_sketches(self) -> None:
        """Before anything else needs the memory of temporaries."""
        for sketch in self._ctx.weights.sketches:
            sketch.erase()

    def draft(self, req_indices: Tensor, drafts: Tensor, depth: int, shortlist: Tensor | None) -> None:
        if self._drafter:
            self._drafter.propose(req_indices, drafts, depth, shortlist)
        self._pp.broadcast(drafts, self._last_stage)

    def window(self, req_indices: Tensor, drafts: Tensor, depth: int) -> Batch:
        """The rows that verify what `draft` wrote."""
        chain = self._ctx.batches.window(req_indices, drafts, 0, depth + 1)
        return self._trees.branch(chain) if self._trees and depth else chain

    def forward(self, batch: Batch) -> Hidden:
        (hidden,) = self.forward_together([batch])
        return hidden

    def forward_together(self, batches: Sequence[Batch]) -> Iterator[Hidden]:
        """Consecutive chunks of a prompt. Commit each before taking the next, which the drafter joins to it."""
        for batch, states in zip(batches, self._decoder(batches, self._ctx.plan.models.taps), strict=True):
            yield self._observed(batch, states[:-1], states[-1]) if states else Hidden()

    def _observed(self, batch: Batch, tapped: Sequence[Tensor], final: Tensor) -> Hidden:
        as_text = replace(batch, images=None) if batch.images else batch
        return Hidden(final, self._drafter.observe(as_text, tapped, final) if self._drafter else None)

    def commit(self, batch: Batch, hidden: Hidden, masks: Tensor, samples: bool = True) -> Commit:
        """Without `samples` no stage waits for the last, which is what lets prefill chunks overlap."""
        picks = self._ctx.empty(batch.n_rows, dtype=torch.int32)
        if samples:
            if self._head and hidden.final is not None:
                self._sample(self._head(hidden.final), batch.by_row, picks, masks)
            self._pp.broadcast(picks, self._last_stage)
        if self._trees and batch.is_tree:
            batch, rows = self._trees.graft(batch, picks)
            picks, hidden = picks.index_select(0, rows), hidden.of_rows(rows)
        return Commit(hidden.final, picks, self._verify(batch, picks, hidden.carried))

    def logprobs(self, hidden: Tensor | None, picks: Tensor) -> Tensor:
        """See `Head.logprobs`. Few requests ask, so the head runs again rather than every graph keeping its logits.

        A chunk's logits would take gigabytes, so its rows go through the head a tile at a time.
        """
        if len(picks) > self._n_rows_beside_sketches:
            self.erase_sketches()
        table = self._ctx.empty(len(picks), 1 + MAX_TOP_LOGPROBS, 2, dtype=torch.float64)
        if self._head and hidden is not None:
            for start in range(0, len(picks), self._n_tile_rows):
                tile = slice(start, start + self._n_tile_rows)
                table[tile] = self._head.logprobs(hidden[tile], picks[tile])
        return self._pp.broadcast(table, self._last_stage)

    def pool(self, batch: Batch, hidden: Tensor | None) -> Tensor:
        """See `Pooler`."""
        if self._pooler and hidden is not None:
            vectors = self._pooler(hidden, batch)
        else:
            assert self._ctx.target.pooling
            vectors = self._ctx.empty(batch.n_seqs, self._ctx.target.pooling.n_values)
        return self._pp.broadcast(vectors, self._last_stage)

    def lend_experts(self, padding: Batch) -> None:
        """Meets the other ranks in each layer of experts, and runs no mixer."""
        x = self._blank(padding)
        for block in self._decoder.blocks:
            block.ffn(x, padding)

    def rehearse(self, batch: Batch) -> Hidden:
        """Runs padding through every kind of layer, so that libraries load their kernels for this many rows."""
        x = self._blank(batch)
        for block in {block.spec: block for block in self._decoder.blocks}.values():
            block(x, batch)
        return self._observed(batch, [x.settle()] * len(self._ctx.plan.models.taps), x.settle())

    def _blank(self, batch: Batch) -> Residual:
        ctx = self._ctx
        return Residual(ctx.zeros(batch.n_rows, ctx.target.n_embd), ctx.zeros(batch.n_rows, ctx.target.n_layer_inputs))
