"""Ends a step on the device: verifies the drafts, and appends what is accepted to the request table."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from htserve.cuda import Long
from htserve.layers.batch import Batch, SeqSpan
from htserve.layers.context import RankContext
from htserve.layers.requests import ONE_GENERATED
from htserve.specs.draft import MAX_DRAFTS

SOURCE = Path(__file__).with_suffix(".cu")
OUTCOME = np.dtype([("n_tokens", "i4"), ("n_drafted", "i4"), ("tokens", "i4", MAX_DRAFTS + 1)])


class Verifier:
    def __init__(self, ctx: RankContext) -> None:
        self._requests, self._caches, self._vocab = ctx.requests, ctx.caches, ctx.rank.vocab
        self._commit = ctx.gpu and ctx.gpu.kernel(SOURCE, "commit", OUTCOME_BYTES=OUTCOME.itemsize)

    def __call__(self, batch: Batch, picks: Tensor, hidden: Tensor | None) -> Tensor:
        """Accepts each sequence's drafts for as long as they equal the model's picks, and one pick more.

        picks: int32 [rows]. hidden: fp32 [rows, n_embd], whose last accepted row is kept for the drafter.
        Returns an OUTCOME a sequence, as bytes. One that ends in the middle of its prompt yields nothing.
        """
        outcomes = torch.empty(batch.n_seqs, OUTCOME.itemsize, dtype=torch.uint8, device=self._requests.device)
        if self._commit:
            requests, caches = self._requests, self._caches
            self._commit(
                (batch.n_seqs,), 256, batch.seqs, batch.tokens, picks, requests.records, requests.history,
                requests.history.stride(0), requests.counts, self._vocab.start, len(self._vocab), caches.n_stored,
                hidden, caches.last_hidden, caches.last_hidden.shape[1], Long(caches.n_stored.stride(0)), outcomes,
            )  # fmt: skip
        else:
            for seq, outcome in zip(batch.host_seqs, outcomes.zero_().numpy().view(OUTCOME)[:, 0], strict=True):
                if seq.n_live:
                    self._plain_commit(seq, batch.tokens, picks, hidden, outcome)
        return outcomes

    def _plain_commit(
        self, seq: SeqSpan, tokens: Tensor, picks: Tensor, hidden: Tensor | None, outcome: np.void
    ) -> None:
        record, accepted = self._requests.host_records[seq.req_index], []
        if seq.position == record["length"]:
            drafts = [*tokens[seq.live_rows][1:].tolist(), None]
            for pick, draft in zip(picks[seq.live_rows].tolist(), drafts, strict=True):
                accepted.append(pick)
                record["length"] += 1
                self._requests.history[seq.req_index, record["length"]] = pick
                if self._vocab.start <= pick < self._vocab.stop:
                    self._requests.counts[seq.req_index, pick - self._vocab.start] += ONE_GENERATED
                if pick in record["end_tokens"]:
                    record["limit"] = record["length"] + 1
                    break
                if pick != draft:
                    break
        outcome["n_tokens"], outcome["n_drafted"] = len(accepted), seq.n_live - 1
        outcome["tokens"][: len(accepted)] = accepted
        self._caches.n_stored[seq.slot] = seq.position + 1
        if hidden is not None:
            self._caches.last_hidden[seq.slot] = hidden[seq.first_row + max(len(accepted) - 1, 0)]
