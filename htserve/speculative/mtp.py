"""Drafts with the model's own multi-token-prediction layer.

Its row p joins token p with the model's hidden state at p - 1, and predicts token p + 1.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from htserve import specs
from htserve.layers.batch import Batch
from htserve.layers.context import RankContext
from htserve.layers.decoder import Block
from htserve.layers.norm import Norm
from htserve.layers.quantization.gguf import Activations
from htserve.layers.residual import Residual
from htserve.layers.vocabulary import Embedding, Head
from htserve.speculative.chain import Chain
from htserve.speculative.drafter import remember


class Mtp(Chain):
    def __init__(self, ctx: RankContext, spec: specs.Mtp) -> None:
        super().__init__(ctx)
        (share,) = ctx.rank.layers_of("draft")
        prefix = f"blk.{spec.index}.nextn."

        def own_or_shared(own: str, shared: str) -> str:
            return prefix + own if prefix + own in ctx.weights or f"{prefix}{own}.weight" in ctx.weights else shared

        self._embed = Embedding(ctx, own_or_shared("embed_tokens", "token_embd"))
        self._enorm, self._hnorm = Norm(ctx, prefix + "enorm"), Norm(ctx, prefix + "hnorm")
        self._eh_proj = ctx.weights.linear(prefix + "eh_proj")
        self._block = Block(ctx, share)
        self._head_norm = Norm(ctx, own_or_shared("shared_head_norm", "output_norm"))
        self._head = Head(ctx, own_or_shared("shared_head_head", "output"), guesses=True)

    def observe(self, batch: Batch, tapped: Sequence[Tensor], hidden: Tensor) -> Tensor:
        """Caches the rows' KV from the model's true hidden states. With one layer, nothing else of them is needed."""
        batch, before = self._before(batch, hidden)
        remember(self._block, self._block.mixer.norm(self._join(before, batch), batch), batch)
        return hidden

    def _step(self, batch: Batch, index: int, state: Tensor, shortlist: Tensor | None) -> tuple[Tensor, Tensor]:
        x = self._join(state, batch)
        self._block(x, batch)
        hidden = self._head_norm.floats(x)
        return self._head(hidden, shortlist), hidden

    def _join(self, hidden: Tensor, batch: Batch) -> Residual:
        halves = self._enorm.floats(Residual(self._embed(batch.tokens))), self._hnorm.floats(Residual(hidden))
        return Residual(self._eh_proj(Activations.of(self._ctx.gpu, torch.cat(halves, 1), batch.tiled))[0])
