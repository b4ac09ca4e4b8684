"""Drafts with a DSpark model: DFlash's one pass, and then a cheap step that ties each draft to the one before."""

import torch
from torch import Tensor

from htserve.layers.context import RankContext
from htserve.layers.quantization.gguf import Activations
from htserve.specs import drafters
from htserve.speculative.confidence import end_drafts
from htserve.speculative.dflash import DFlash

LEAST_CHANCE = 0.05  # that a draft and all before it are accepted, by the confidence head; drafts end below it


class DSpark(DFlash[drafters.DSpark]):
    def __init__(self, ctx: RankContext, spec: drafters.DSpark) -> None:
        super().__init__(ctx, spec)
        own = self._own
        self._markov_w1 = own.weights.linear("markov_w1")
        self._markov_w2 = own.weights.linear("markov_w2") if "markov_w2" in own.weights else None
        self._confidence, self._bias = (own.optional_vector(f"conf_proj.{part}") for part in ("weight", "bias"))

    def _n_rows(self, depth: int) -> int:
        return depth + (not self._spec.from_anchor)

    def _pick(self, hidden: Tensor, req_indices: Tensor, drafts: Tensor, shortlist: Tensor | None) -> None:
        n_seqs, depth, _ = hidden.shape
        scores, markovs = self._head.scores(hidden.flatten(0, 1)).unflatten(0, (n_seqs, depth)), []
        for index in range(depth):
            batch = self._ctx.batches.window(req_indices, drafts, index, index + 1)
            markovs.append(self._markov_w1.lookup(batch.tokens, 0).contiguous())
            biased = scores[:, index]
            if self._markov_w2:
                biased = biased + self._markov_w2(Activations.of(self._ctx.gpu, markovs[-1], tiled=True))[0]
            self._sample(self._head.placed(biased), batch, drafts[:, index])
        if self._confidence is not None:
            self._cut_unsure(torch.cat([hidden, torch.stack(markovs, 1)], 2) * self._confidence.flatten(), drafts)

    def _cut_unsure(self, terms: Tensor, drafts: Tensor) -> None:
        """terms: fp32 [requests, depth, inputs], whose sum is a draft's log odds, if those before it are accepted."""
        odds = terms.sum(2) if self._bias is None else terms.sum(2) + self._bias
        end_drafts(self._ctx.tp, torch.nn.functional.logsigmoid(odds), LEAST_CHANCE, drafts)
