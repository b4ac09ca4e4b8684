"""Drafts with the model's own multi-token-prediction layer.

Its row p joins token p with the model's hidden state at p - 1, and predicts token p + 1.
"""

from collections.abc import Sequence
from typing import Protocol, cast

import torch
from torch import Tensor

from htserve.layers.batch import Batch
from htserve.layers.context import RankContext
from htserve.layers.decoder import Block
from htserve.layers.norm import Norm
from htserve.layers.quantization.gguf import Activations
from htserve.layers.residual import Residual
from htserve.layers.sampler import Sampler
from htserve.layers.vocabulary import Embedding, Head
from htserve.speculative.ngram import Ngram

SURE_MATCH = 16  # once the output has repeated this many tokens of the context, it is copying, and copies draft better


class CachingMixer(Protocol):
    def remember(self, x: Activations, batch: Batch) -> None: ...


class Mtp:
    taps: tuple[int, ...] = ()

    def __init__(self, ctx: RankContext) -> None:
        (share,) = ctx.rank.layers_of("draft")
        prefix = f"blk.{share.index}.nextn."

        def own_or_shared(own: str, shared: str) -> str:
            return prefix + own if prefix + own in ctx.weights or f"{prefix}{own}.weight" in ctx.weights else shared

        self._ctx = ctx
        self._embed = Embedding(ctx, own_or_shared("embed_tokens", "token_embd"))
        self._enorm, self._hnorm = Norm(ctx, prefix + "enorm"), Norm(ctx, prefix + "hnorm")
        self._eh_proj = ctx.weights.linear(prefix + "eh_proj")
        self._block = Block(ctx, share)
        self._head_norm = Norm(ctx, own_or_shared("shared_head_norm", "output_norm"))
        self._head = Head(ctx, own_or_shared("shared_head_head", "output"))
        self._sample = Sampler(ctx)
        self._copier = Ngram(ctx, SURE_MATCH)

    def observe(self, batch: Batch, states: Sequence[Tensor]) -> None:
        """Caches the rows' KV from the model's true hidden states. With one layer, nothing else of them is needed."""
        previous = torch.cat([states[-1][:1], states[-1][:-1]])
        previous[batch.column("first_row")] = self._last_hidden(batch)
        x = self._block.mixer.norm(self._join(previous, batch), batch)
        cast(CachingMixer, self._block.mixer.operator).remember(x, batch)

    def propose(self, req_indices: Tensor, drafts: Tensor, depth: int, shortlist: Tensor | None) -> None:
        hidden = None
        for index in range(depth):
            batch = self._ctx.batches.window(req_indices, drafts, index, index + 1)
            x = self._join(self._last_hidden(batch) if hidden is None else hidden, batch)
            self._block(x, batch)
            hidden = self._head_norm.floats(x)
            self._sample(self._head(hidden, shortlist), batch, drafts[:, index])
        self._copier.overrule(req_indices, drafts, depth)

    def _last_hidden(self, batch: Batch) -> Tensor:
        return self._ctx.caches.last_hidden.index_select(0, batch.column("slot"))

    def _join(self, hidden: Tensor, batch: Batch) -> Residual:
        halves = self._enorm.floats(Residual(self._embed(batch.tokens))), self._hnorm.floats(Residual(hidden))
        return Residual(self._eh_proj(Activations.of(self._ctx.gpu, torch.cat(halves, 1), batch.tiled))[0])
