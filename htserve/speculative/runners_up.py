"""A tree's leaves: for each draft, what the drafter would have picked if it could not have that token, and so on."""

import torch
from torch import Tensor

from htserve.layers.context import RankContext
from htserve.layers.sampler import Sampler


class RunnersUp:
    def __init__(self, ctx: RankContext) -> None:
        self._ctx, self._sample, self._n_siblings = ctx, Sampler(ctx), ctx.plan.draft_topk - 1
        self._own_tokens = ctx.requests.upload(range(ctx.rank.vocab.start, ctx.rank.vocab.stop))

    def __call__(self, logits: Tensor, req_indices: Tensor, drafts: Tensor) -> None:
        """Writes them after the drafts. logits: fp32 [requests, drafts, this rank's tokens], which it spoils.

        The noise is the drafts' own, so these are the likeliest picks of the model after them.
        """
        n_seqs, depth, _ = logits.shape
        batch = self._ctx.batches.window(req_indices, drafts, 0, depth)
        leaves = drafts[:, depth:][:, : depth * self._n_siblings].unflatten(1, (depth, -1))
        taken = drafts[:, :depth]
        for sibling in leaves.unbind(2):
            logits.masked_fill_(self._own_tokens == taken[..., None], -torch.inf)
            taken = self._ctx.empty(n_seqs, depth, dtype=torch.int32)
            self._sample(logits.flatten(0, 1).clone(), batch, taken.flatten())  # it applies penalties in place
            sibling.copy_(taken)
