"""Drafts with Gemma 4's assistant.

Every draft's row takes the last token's position, and attends to the target's KV of the tokens before that one. Only
the state tells it of the earlier drafts.
"""

import dataclasses
from collections.abc import Sequence

import torch
from msgspec.structs import replace
from torch import Tensor

from htserve.layers.batch import Batch, SeqSpan
from htserve.layers.context import RankContext
from htserve.layers.decoder import Block
from htserve.layers.norm import Norm
from htserve.layers.quantization.gguf import Activations
from htserve.layers.residual import Residual
from htserve.layers.vocabulary import Embedding
from htserve.specs import drafters
from htserve.speculative.chain import Chain
from htserve.speculative.separate import DraftHead, own_context


class Gemma4Assistant(Chain):
    def __init__(self, ctx: RankContext, spec: drafters.Gemma4Assistant) -> None:
        super().__init__(ctx)
        own = own_context(ctx)
        among_lenders = dataclasses.replace(own, rank=replace(own.rank, layers=tuple(ctx.rank.layers_of("target"))))
        self._embed, self._head = Embedding(ctx), DraftHead(ctx)
        self._pre, self._post = (own.weights.linear(f"nextn.{side}_projection") for side in ("pre", "post"))
        self._blocks = [Block(among_lenders, share) for share in own.rank.layers]
        self._head_norm = Norm(own, "output_norm")
        self._one_token_back = ctx.requests.upload(SeqSpan(0, 0, 0, -1, 0, 0))

    def observe(self, batch: Batch, tapped: Sequence[Tensor], hidden: Tensor) -> Tensor:
        return hidden

    def _step(self, batch: Batch, index: int, state: Tensor, shortlist: Tensor | None) -> tuple[Tensor, Tensor]:
        seqs = (batch.seqs + (index + 1) * self._one_token_back).clamp_(min=0)
        batch = dataclasses.replace(batch, seqs=seqs, rope_positions=batch.rope_positions - index)
        x = Residual(self._pre.product(self._activations(torch.cat([self._embed(batch.tokens), state], 1))))
        for block in self._blocks:
            block(x, batch)
        hidden = self._head_norm.floats(x)
        return self._head(hidden, shortlist), self._post.product(self._activations(hidden))

    def _activations(self, x: Tensor) -> Activations:
        return Activations.of(self._ctx.gpu, x, tiled=True)
