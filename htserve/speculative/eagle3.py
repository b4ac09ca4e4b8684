"""Drafts with an EAGLE-3 head.

Its row p joins token p with a state of p - 1. For accepted tokens that is a projection of the target's taps, and for
drafts it is the head's own stream.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from htserve.layers.batch import Batch
from htserve.layers.context import RankContext
from htserve.layers.decoder import Block
from htserve.layers.norm import Norm
from htserve.layers.quantization.gguf import Activations
from htserve.layers.residual import Residual
from htserve.specs import drafters
from htserve.speculative.chain import Chain
from htserve.speculative.drafter import remember
from htserve.speculative.separate import DraftHead, embedding, own_context


class Eagle3(Chain):
    def __init__(self, ctx: RankContext, spec: drafters.Eagle3) -> None:
        super().__init__(ctx)
        own, self._spec = own_context(ctx), spec
        self._embed, self._head = embedding(ctx), DraftHead(ctx)
        self._taps_norm = Norm(own, "enc.output_norm") if spec.norm_before_fc else None
        self._fc = own.weights.linear("fc")
        self._state_norm, self._head_norm = Norm(own, "blk.0.attn_norm_2"), Norm(own, "output_norm")
        self._block = Block(own, own.rank.layers[0])

    def observe(self, batch: Batch, tapped: Sequence[Tensor], hidden: Tensor) -> Tensor:
        features = torch.cat(list(tapped), 1)
        if self._taps_norm:
            features = self._taps_norm.floats(Residual(features))
        states = self._fc.product(Activations.of(self._ctx.gpu, features, batch.tiled))
        batch, before = self._before(batch, states)
        remember(self._block, self._join(self._state_norm.floats(Residual(before)), batch), batch)
        return states

    def _step(self, batch: Batch, index: int, state: Tensor, shortlist: Tensor | None) -> tuple[Tensor, Tensor]:
        normed = self._state_norm.floats(Residual(state))
        delta = self._block.mixer.operator(self._join(normed, batch), batch)
        x = Residual(normed if self._spec.norm_before_residual else state)
        x += delta
        self._block.ffn(x, batch)
        return self._head(self._head_norm.floats(x), shortlist), x.settle()

    def _join(self, normed_state: Tensor, batch: Batch) -> Activations:
        halves = self._block.mixer.norm.floats(Residual(self._embed(batch.tokens))), normed_state
        return Activations.of(self._ctx.gpu, torch.cat(halves, 1), batch.tiled)
