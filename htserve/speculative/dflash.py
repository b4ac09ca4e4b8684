"""Drafts a whole window in one pass, with a DFlash model.

Its cache holds, for each accepted token, the KV of a projection of the target's taps. The pass adds rows for the last
token and for masks in the drafts' places, which see each other, and the next verification overwrites them.
"""

from collections.abc import Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor

from htserve.layers.batch import Batch
from htserve.layers.context import RankContext
from htserve.layers.decoder import Block
from htserve.layers.norm import Norm
from htserve.layers.quantization.gguf import Activations
from htserve.layers.residual import Residual
from htserve.layers.sampler import Sampler
from htserve.specs import drafters
from htserve.speculative.chain import SURE_MATCH
from htserve.speculative.drafter import remember
from htserve.speculative.ngram import Ngram
from htserve.speculative.separate import DraftHead, embedding, own_context

Spec = TypeVar("Spec", bound=drafters.DFlash)


class DFlash(Generic[Spec]):
    def __init__(self, ctx: RankContext, spec: Spec) -> None:
        self._ctx, self._own, self._spec = ctx, own_context(ctx), spec
        self._embed, self._head = embedding(ctx), DraftHead(ctx, guesses=False)  # a block reads it only once
        self._fc = self._own.weights.linear("fc")
        self._context_norm, self._head_norm = Norm(self._own, "enc.output_norm"), Norm(self._own, "output_norm")
        self._blocks = [Block(self._own, share) for share in self._own.rank.layers]
        self._sample, self._copier = Sampler(ctx), Ngram(ctx, SURE_MATCH)

    def observe(self, batch: Batch, tapped: Sequence[Tensor], hidden: Tensor) -> None:
        features = Activations.of(self._ctx.gpu, torch.cat(list(tapped), 1), batch.tiled)
        context = self._context_norm(Residual(self._fc.product(features)), batch)
        for block in self._blocks:
            remember(block, context, batch)

    def propose(self, req_indices: Tensor, drafts: Tensor, depth: int, shortlist: Tensor | None) -> None:
        drafts[:, :depth].fill_(self._spec.mask_token)
        batch = self._ctx.batches.window(req_indices, drafts, 0, self._n_rows(depth))
        x = Residual(self._embed(batch.tokens))
        for block in self._blocks:
            self._run(block, x, batch)
        hidden = self._head_norm.floats(x).unflatten(0, (batch.n_seqs, -1))[:, -depth:]
        self._pick(hidden.contiguous(), req_indices, drafts, shortlist)
        self._copier.overrule(req_indices, drafts, depth)

    def _n_rows(self, depth: int) -> int:
        return depth + 1

    def _run(self, block: Block, x: Residual, batch: Batch) -> None:
        block(x, batch)

    def _pick(self, hidden: Tensor, req_indices: Tensor, drafts: Tensor, shortlist: Tensor | None) -> None:
        """hidden: fp32 [requests, depth, n_embd]."""
        n_seqs, depth, _ = hidden.shape
        picks = self._ctx.empty(n_seqs * depth, dtype=torch.int32)
        logits = self._head(hidden.flatten(0, 1), shortlist)
        self._sample(logits, self._ctx.batches.window(req_indices, drafts, 0, depth), picks)
        drafts[:, :depth] = picks.view(n_seqs, depth)
