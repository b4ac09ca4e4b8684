"""Builds a pass's batch from the request table: prefill chunks on the host, and verify windows on the device."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from htserve.cuda import Gpu
from htserve.layers.batch import Batch, Save, SeqSpan
from htserve.layers.requests import RECORD, RequestTable
from htserve.messages import Chunk

SOURCE = Path(__file__).with_suffix(".cu")


class BatchBuilder:
    def __init__(self, requests: RequestTable, gpu: Gpu | None) -> None:
        self._requests = requests
        sizes = {"SEQ_SPAN_BYTES": 4 * len(SeqSpan._fields), "RECORD_BYTES": RECORD.itemsize}
        self._window = gpu and gpu.kernel(SOURCE, "window", **sizes)

    def prefill(self, chunks: Sequence[Chunk], tiled: bool, resumes: bool = False) -> tuple[Batch, Batch, Tensor]:
        """The chunks' rows; then each chunk's last row as a window of its own, and where those lie among the rows."""
        requests, upload = self._requests, self._requests.upload
        seqs: list[SeqSpan] = []
        ends: list[SeqSpan] = []
        positions, saves, n_rows = [], [], 0
        for chunk in chunks:
            length, admit = chunk.stop - chunk.start, requests.admitted[chunk.req_index]
            seqs.append(SeqSpan(n_rows, length, length, chunk.start, chunk.req_index, admit.slot))
            ends.append(SeqSpan(len(ends), 1, 1, chunk.stop - 1, chunk.req_index, admit.slot))
            positions.append(np.arange(chunk.start, chunk.stop) + admit.rope_offset)
            saves += [Save(n_rows + it.length - chunk.start - 1, it.length, admit.slot, it.slot) for it in chunk.saves]
            n_rows += length
        tokens = torch.cat([requests.history[chunk.req_index, chunk.start : chunk.stop] for chunk in chunks])
        rows = tokens, upload(np.concatenate(positions))
        lengths = tuple(seq.n_rows for seq in seqs)
        batch = Batch(*rows, upload(seqs), max(lengths), False, tiled, resumes=resumes, saves=saves, lengths=lengths)
        if saves:
            batch = replace(batch, rounds=list(self._rounds(batch, seqs)))
        end_rows = upload([seq.live_rows.stop - 1 for seq in seqs])
        last_tokens, last_positions = (column.index_select(0, end_rows) for column in rows)
        return batch, Batch(last_tokens, last_positions, upload(ends), 1, decoding=True, tiled=True), end_rows

    def _rounds(self, batch: Batch, seqs: list[SeqSpan]) -> Iterator[Batch]:
        """A round takes each sequence up to its next save, or to its end."""
        while seqs:
            heads, tails, saves = [], [], []
            for seq in seqs:
                ahead = [save for save in batch.saves if seq.first_row <= save.row < seq.live_rows.stop]
                n_rows = ahead[0].row + 1 - seq.first_row if ahead else seq.n_rows
                saves += [save for save in ahead if save.row == ahead[0].row]
                heads.append(seq._replace(n_rows=n_rows, n_live=n_rows))
                if n_left := seq.n_rows - n_rows:
                    first_row, position = seq.first_row + n_rows, seq.position + n_rows
                    tails.append(seq._replace(first_row=first_row, n_rows=n_left, n_live=n_left, position=position))
            lengths = tuple(seq.n_rows for seq in heads)
            yield replace(batch, seqs=self._requests.upload(heads), width=max(lengths), saves=saves, lengths=lengths)
            batch, seqs = replace(batch, resumes=True), tails

    def padding(self, n_rows: int, tiled: bool) -> Batch:
        """A prefill pass that writes nothing."""
        zeros, seqs = self._requests.upload([0] * n_rows), self._requests.upload([SeqSpan(0, n_rows, 0, 0, 0, 0)])
        return Batch(zeros, zeros, seqs, n_rows, decoding=False, tiled=tiled, lengths=(n_rows,))

    def window(self, req_indices: Tensor, drafts: Tensor, start: int, stop: int) -> Batch:
        """Rows [start, stop) of each request's last token followed by its drafts. An index of -1 is padding."""
        requests, n_seqs, width = self._requests, req_indices.shape[0], stop - start
        tokens, positions = torch.empty(2, n_seqs * width, dtype=torch.int32, device=requests.device)
        seqs = torch.empty(n_seqs, len(SeqSpan._fields), dtype=torch.int32, device=requests.device)
        batch = Batch(tokens, positions, seqs, width, decoding=True, tiled=True, drafts=drafts)
        if self._window:
            tables = (requests.records, requests.history, requests.history.stride(0))
            self._window((n_seqs,), 32, *tables, req_indices, drafts, start, width, seqs, tokens, positions)
        else:
            self._plain_window(batch, req_indices.tolist(), drafts.tolist(), start)
        return batch

    def _plain_window(self, batch: Batch, req_indices: list[int], drafts: list[list[int]], start: int) -> None:
        batch.tokens.zero_()
        batch.rope_positions.zero_()
        for index, req_index in enumerate(req_indices):
            seq = SeqSpan(index * batch.width, batch.width, 0, 0, 0, 0)
            if req_index >= 0:
                record = self._requests.host_records[req_index]
                length, limit, slot, rope_offset = record[["length", "limit", "slot", "rope_offset"]].item()
                offered = [int(self._requests.history[req_index, length]), *drafts[index], -1]
                live = offered[: offered.index(-1)][: limit - 1 - length][start : start + batch.width]
                seq = seq._replace(n_live=len(live), position=length + start, req_index=req_index, slot=slot)
                batch.tokens[seq.live_rows] = torch.tensor(live)
                batch.rope_positions[seq.live_rows] = torch.arange(len(live)) + seq.position + rope_offset
            batch.seqs[index] = torch.tensor(seq)
