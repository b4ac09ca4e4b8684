"""The embedding and the head, whose rows are partitioned among the ranks."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from htserve.checkpoint.tiles import TILE_ROWS, row_tiles
from htserve.layers.context import RankContext
from htserve.layers.quantization.gguf import Activations
from htserve.messages import MAX_TOP_LOGPROBS
from htserve.planning.budget import lendable_bytes
from htserve.specs.span import Span

WEIGHT_UNIT = 2.0**-42  # of the likeliest token's weight: an int64 then holds the sum of two million


class Table:
    """A row for each token."""

    def __init__(self, ctx: RankContext, name: str, n_columns: int) -> None:
        self._ctx, self._n_columns = ctx, n_columns
        self._rows = ctx.weights.linear(name) if ctx.rank.vocab else None

    def __call__(self, tokens: Tensor) -> Tensor:
        ctx = self._ctx
        if self._rows:
            x = self._rows.lookup(tokens, ctx.rank.vocab.start).contiguous()
        else:
            x = ctx.zeros(tokens.shape[0], self._n_columns)
        return ctx.tp.all_reduce(x)


class Embedding:
    def __init__(self, ctx: RankContext, name: str = "token_embd") -> None:
        self._target, self._table = ctx.target, Table(ctx, name, ctx.target.n_embd)

    def __call__(self, tokens: Tensor) -> Tensor:
        x, target = self._table(tokens), self._target
        if target.embedding_norm:
            x = torch.rms_norm(x, x.shape[1:], eps=target.eps)
        return x if target.embedding_scale == 1 else x.mul_(target.embedding_scale)


def own_tiles(tiles: list[int], vocab: Span) -> NDArray[np.int32]:
    """Numbers tiles of the whole head as this rank does. Another rank's become the one just past its last."""
    own, n_own = np.array(tiles, np.int32) - vocab.start // TILE_ROWS, row_tiles(len(vocab))
    own[(own < 0) | (own >= n_own)] = n_own
    return own


class Head:
    """One that `guesses` may make its own shortlist, from a sketch."""

    def __init__(self, ctx: RankContext, name: str = "output", guesses: bool = False) -> None:
        self._ctx = ctx
        self._rows = ctx.weights.linear(name) if ctx.rank.vocab else None
        self._sketch = ctx.weights.sketch(name, lendable_bytes(ctx.rank)) if self._rows and guesses else None

    def __call__(self, hidden: Tensor, shortlist: Tensor | None = None) -> Tensor:
        """The logits of this rank's tokens, fp32 [rows, len(vocab)]: -inf outside a shortlist from `own_tiles`."""
        n_rows, n_tokens = hidden.shape[0], len(self._ctx.rank.vocab)
        if not self._rows:
            return self._ctx.empty(n_rows, 0)
        x = Activations.of(self._ctx.gpu, hidden, tiled=True)
        if shortlist is None and self._sketch and n_rows <= self._sketch.MAX_TOKENS:
            shortlist = self._sketch.best_tiles(hidden)
        if shortlist is None:
            return self._capped(self._rows(x)[0])
        logits = self._ctx.empty(n_rows, row_tiles(n_tokens) + 1, TILE_ROWS).fill_(-torch.inf)
        logits[:, shortlist] = self._capped(self._rows.select(shortlist, x)).view(n_rows, -1, TILE_ROWS)
        return logits.flatten(1)[:, :n_tokens]

    def logprobs(self, hidden: Tensor, picks: Tensor) -> Tensor:
        """fp64 [rows, 1 + MAX_TOP_LOGPROBS, 2]: (token, logprob) of each row's pick, then of its likeliest tokens."""
        vocab, tp = self._ctx.rank.vocab, self._ctx.tp
        # Impossible tokens fill the list of a rank with few tokens, and stand in for another rank's pick.
        logits = torch.nn.functional.pad(self(hidden), (0, MAX_TOP_LOGPROBS), value=-torch.inf)
        own = (picks >= vocab.start) & (picks < vocab.stop)
        picked = logits.gather(1, torch.where(own, picks - vocab.start, len(vocab))[:, None].long())
        best, tokens = logits.topk(MAX_TOP_LOGPROBS)
        summary = [_log_total(logits, best[:, :1]), picked, best, tokens + vocab.start]

        gathered = tp.all_gather(torch.cat([part.double() for part in summary], 1)).transpose(0, 1)
        totals, picked, best, tokens = gathered.split([part.shape[1] for part in summary], 2)
        best, order = best.flatten(1).sort(descending=True, stable=True)
        tokens = torch.cat([picks[:, None], tokens.flatten(1).gather(1, order[:, :MAX_TOP_LOGPROBS])], 1)
        logprobs = torch.cat([picked.amax(1), best[:, :MAX_TOP_LOGPROBS]], 1) - totals.logsumexp(1)
        return torch.stack([tokens, logprobs], 2)

    def _capped(self, logits: Tensor) -> Tensor:
        scale, cap = self._ctx.target.logit_scale, self._ctx.target.logit_cap
        if cap:
            return logits.mul_(scale / cap).tanh_().mul_(cap)
        return logits if scale == 1 else logits.mul_(scale)


def _log_total(logits: Tensor, peaks: Tensor) -> Tensor:
    """Each row's logsumexp, which spoils it. It adds integers, since torch's order depends on the number of rows."""
    peaks = peaks.clamp(min=torch.finfo(peaks.dtype).min)  # a rank may have no tokens
    counts = logits.sub_(peaks).exp_().div_(WEIGHT_UNIT).long().sum(1, keepdim=True)
    return (counts.double() * WEIGHT_UNIT).log() + peaks
