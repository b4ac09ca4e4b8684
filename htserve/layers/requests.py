"""The running requests, as the device knows them. A decode step reads and updates these tables without the host."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from htserve.cuda import Gpu, Long
from htserve.layers.batch import Batch, SeqSpan
from htserve.layers.caches import Caches
from htserve.messages import GREEDY_BELOW, MAX_END_TOKENS, Admit, Chunk, MapPages
from htserve.planning.options import MAX_DRAFTS
from htserve.planning.plan import Plan, Span

SOURCE = Path(__file__).with_suffix(".cu")
ONE_GENERATED = 2  # see batch.cuh
RECORD = np.dtype(
    [(name, "i4") for name in ("length", "limit", "slot", "adjusted", "constrained", "top_k")]
    + [(name, "f4") for name in ("temperature", "top_p", "min_p")]
    + [(name, "f4") for name in ("presence_penalty", "frequency_penalty", "repetition_penalty")]
    + [("seed", "u8"), ("end_tokens", "i4", MAX_END_TOKENS)]
)
OUTCOME = np.dtype([("n_tokens", "i4"), ("n_drafted", "i4"), ("tokens", "i4", MAX_DRAFTS + 1)])
STRUCT_BYTES = {
    "SEQ_SPAN_BYTES": 4 * len(SeqSpan._fields),
    "RECORD_BYTES": RECORD.itemsize,
    "OUTCOME_BYTES": OUTCOME.itemsize,
}


class RequestTable:
    def __init__(self, plan: Plan, vocab: Span, caches: Caches, gpu: Gpu | None) -> None:
        self.device = gpu.device if gpu else torch.device("cpu")
        self.records = self._table(plan.max_running, RECORD.itemsize, dtype=torch.uint8)
        self.history = self._table(plan.max_running, plan.context_length)
        self.page_tables = self._table(plan.max_running, -(-plan.context_length // plan.page_tokens))
        self.counts = self._table(plan.max_running, len(vocab))
        self.biases = self._table(plan.max_running, len(vocab), dtype=torch.float32)
        self._vocab, self._caches, self._gpu = vocab, caches, gpu
        self._recurrent = bool(plan.config.recurrent_layers)
        self._slots = [0] * plan.max_running
        if gpu:
            self._window = gpu.kernel(SOURCE, "window", **STRUCT_BYTES)
            self._commit = gpu.kernel(SOURCE, "commit", **STRUCT_BYTES)

    def _table(self, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def upload(self, values: ArrayLike, dtype: type[np.generic] = np.int32) -> Tensor:
        """Copies to the device without waiting for the steps that it is still running."""
        host = torch.from_numpy(np.array(values, dtype))
        return host.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else host

    def admit(self, request: Admit) -> None:
        req_index, sampling = request.req_index, request.sampling
        penalties = (sampling.presence_penalty, sampling.frequency_penalty, sampling.repetition_penalty)
        adjusted = penalties != (0, 0, 1) or bool(sampling.logit_bias)
        temperature = sampling.temperature if sampling.temperature >= GREEDY_BELOW else 0.0
        fields = (
            *(len(request.tokens) - 1, request.limit, request.slot, adjusted, request.constraint is not None),
            *(min(sampling.top_k, 2**31 - 1), temperature, sampling.top_p, sampling.min_p, *penalties, sampling.seed),
            (request.end_tokens + [-1] * MAX_END_TOKENS)[:MAX_END_TOKENS],
        )
        self.records[req_index] = self.upload(np.array([fields], RECORD).view(np.uint8), np.uint8)
        self.history[req_index, : len(request.tokens)] = self.upload(request.tokens)
        self._slots[req_index] = request.slot
        if adjusted:
            self._admit_adjustments(request)
        # Without recurrent state a slot is not cached, so whatever it holds is another request's.
        if request.n_cached == 0 or not self._recurrent:
            self._caches.headers[request.slot] = 0

    def _admit_adjustments(self, request: Admit) -> None:
        tokens, bias = np.array(request.tokens), request.sampling.logit_bias
        size = max(self._vocab.stop, tokens.max() + 1, max(bias, default=0) + 1)
        counts = ONE_GENERATED * np.bincount(tokens[request.n_prompt :], minlength=size)
        counts[tokens[: request.n_prompt]] += 1
        biases = np.zeros(size)
        biases[list(bias)] = list(bias.values())
        own = slice(self._vocab.start, self._vocab.stop)
        self.counts[request.req_index] = self.upload(counts[own])
        self.biases[request.req_index] = self.upload(biases[own], np.float32)

    def map_pages(self, change: MapPages) -> None:
        self.page_tables[change.req_index, change.first : change.first + len(change.pages)] = self.upload(change.pages)

    def prefill(self, chunks: Sequence[Chunk], tiled: bool) -> tuple[Batch, Batch, Tensor]:
        """The chunks' rows; then each chunk's last row as a window of its own, and where those lie among the rows."""
        seqs: list[SeqSpan] = []
        ends: list[SeqSpan] = []
        n_rows = 0
        for chunk in chunks:
            length, place = chunk.stop - chunk.start, (chunk.req_index, self._slots[chunk.req_index])
            seqs.append(SeqSpan(n_rows, length, length, chunk.start, *place))
            ends.append(SeqSpan(len(ends), 1, 1, chunk.stop - 1, *place))
            n_rows += length
        tokens = torch.cat([self.history[chunk.req_index, chunk.start : chunk.stop] for chunk in chunks])
        end_rows = self.upload([seq.live_rows.stop - 1 for seq in seqs])
        return (
            Batch(tokens, self.upload(seqs), max(seq.n_rows for seq in seqs), decoding=False, tiled=tiled),
            Batch(tokens.index_select(0, end_rows), self.upload(ends), 1, decoding=True, tiled=True),
            end_rows,
        )

    def window(self, req_indices: Tensor, drafts: Tensor, start: int, stop: int) -> Batch:
        """Rows [start, stop) of each request's last token followed by its drafts. An index of -1 is padding."""
        n_seqs, width = req_indices.shape[0], stop - start
        tokens = torch.empty(n_seqs * width, dtype=torch.int32, device=self.device)
        seqs = torch.empty(n_seqs, len(SeqSpan._fields), dtype=torch.int32, device=self.device)
        batch = Batch(tokens, seqs, width, decoding=True, tiled=True, drafts=drafts)
        if self._gpu:
            tables = (self.records, self.history, self.history.stride(0))
            self._window((n_seqs,), 32, *tables, req_indices, drafts, start, width, seqs, tokens)
        else:
            self._plain_window(batch, req_indices.tolist(), drafts.tolist(), start)
        return batch

    def commit(self, batch: Batch, picks: Tensor, hidden: Tensor | None) -> Tensor:
        """Accepts each sequence's drafts for as long as they equal the model's picks, and one pick more.

        picks: int32 [rows]. hidden: fp32 [rows, n_embd], whose last accepted row is kept for the drafter.
        Returns an OUTCOME a sequence, as bytes. One that ends in the middle of its prompt yields nothing.
        """
        outcomes = torch.empty(batch.n_seqs, OUTCOME.itemsize, dtype=torch.uint8, device=self.device)
        if self._gpu:
            caches = self._caches
            self._commit(
                (batch.n_seqs,), 256, batch.seqs, batch.tokens, picks, self.records, self.history,
                self.history.stride(0), self.counts, self._vocab.start, len(self._vocab), caches.n_stored, hidden,
                caches.last_hidden, caches.last_hidden.shape[1], Long(caches.n_stored.stride(0)), outcomes,
            )  # fmt: skip
        else:
            for seq, outcome in zip(batch.host_seqs, outcomes.zero_().numpy().view(OUTCOME)[:, 0], strict=True):
                if seq.n_live:
                    self._plain_commit(seq, batch.tokens, picks, hidden, outcome)
        return outcomes

    @property
    def host_records(self) -> NDArray[np.void]:
        """For the plain twins: a view of `records` by field."""
        return self.records.numpy().view(RECORD)[:, 0]

    def _plain_window(self, batch: Batch, req_indices: list[int], drafts: list[list[int]], start: int) -> None:
        batch.tokens.zero_()
        for index, req_index in enumerate(req_indices):
            seq = SeqSpan(index * batch.width, batch.width, 0, 0, 0, 0)
            if req_index >= 0:
                length, limit, slot = self.host_records[["length", "limit", "slot"]][req_index].item()
                offered = [int(self.history[req_index, length]), *drafts[index], -1]
                live = offered[: offered.index(-1)][: limit - 1 - length][start : start + batch.width]
                seq = seq._replace(n_live=len(live), position=length + start, req_index=req_index, slot=slot)
                batch.tokens[seq.live_rows] = torch.tensor(live)
            batch.seqs[index] = torch.tensor(seq)

    def _plain_commit(
        self, seq: SeqSpan, tokens: Tensor, picks: Tensor, hidden: Tensor | None, outcome: np.void
    ) -> None:
        record, accepted = self.host_records[seq.req_index], []
        if seq.position == record["length"]:
            drafts = [*tokens[seq.live_rows][1:].tolist(), None]
            for pick, draft in zip(picks[seq.live_rows].tolist(), drafts, strict=True):
                accepted.append(pick)
                record["length"] += 1
                self.history[seq.req_index, record["length"]] = pick
                if self._vocab.start <= pick < self._vocab.stop:
                    self.counts[seq.req_index, pick - self._vocab.start] += ONE_GENERATED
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
