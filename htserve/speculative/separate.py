"""Builds the layers of a drafter that has a file of its own."""

import dataclasses

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn.functional import pad

from htserve.checkpoint.files import DRAFTER_PREFIX
from htserve.layers.context import RankContext
from htserve.layers.offload import Offloader
from htserve.layers.vocabulary import Embedding, Head
from htserve.planning.offload import Offload
from htserve.specs import Models
from htserve.specs.drafters import Separate
from htserve.specs.span import Span


def own_context(ctx: RankContext) -> RankContext:
    """The rank as it would be if the drafter were its only model, so that any layer can be built for it."""
    draft = ctx.plan.models.draft
    assert isinstance(draft, Separate)
    layers = tuple(replace(share, model="target") for share in ctx.rank.layers_of("draft"))
    return dataclasses.replace(
        ctx,
        plan=replace(ctx.plan, models=Models(draft.model)),
        rank=replace(ctx.rank, layers=layers, offload=Offload()),
        weights=ctx.weights.within(DRAFTER_PREFIX),
        offloader=Offloader.idle(ctx.requests.device),
    )


def embedding(ctx: RankContext) -> Embedding:
    return Embedding(_with_matrix(ctx, "token_embd"))


class DraftHead:
    """The drafter's head or else the target's, whose results it puts in the places of this rank's tokens."""

    def __init__(self, ctx: RankContext, guesses: bool = True) -> None:
        own, self._vocab = _with_matrix(ctx, "output"), ctx.rank.vocab
        self._tokens = own.optional_vector("d2t")  # of a head that every rank holds whole
        if self._tokens is not None:
            own = dataclasses.replace(own, rank=replace(own.rank, vocab=Span(0, len(self._tokens))))
        n_rows = own.weights.linear("output").n_rows if self._vocab else 0
        self._is_aligned = self._tokens is None and n_rows == len(self._vocab)
        self.scores = Head(own, guesses=guesses and self._is_aligned)  # before they are placed

    def __call__(self, hidden: Tensor, shortlist: Tensor | None) -> Tensor:
        return self.scores(hidden, shortlist) if self._is_aligned else self.placed(self.scores(hidden))

    def placed(self, scores: Tensor) -> Tensor:
        """fp32 [rows, this rank's tokens], which is -inf for those that the head lacks."""
        n_own = len(self._vocab)
        if self._tokens is None:
            return pad(scores, (0, n_own - scores.shape[1]), value=-torch.inf)
        places = (self._tokens - (self._vocab.start - 1)).clamp_(0, n_own + 1).long()  # others' go to either end
        return scores.new_full((len(scores), n_own + 2), -torch.inf).index_copy_(1, places, scores)[:, 1:-1]


def _with_matrix(ctx: RankContext, name: str) -> RankContext:
    """The drafter's context, but with the target's weights if the drafter has no such matrix."""
    own = own_context(ctx)
    return own if name in own.weights else dataclasses.replace(own, weights=ctx.weights)
