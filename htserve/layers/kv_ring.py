"""A sliding-window layer's KV, which lies in a ring in the request's slot, and so takes no room in the pages.

The ring is saved, copied and parked as a recurrent state is. It is a little longer than the window, so that rejected
drafts overwrite nothing that a later row sees. A prefill chunk may be far longer: its rows are held apart while they
are attended to, and only then do the last of them enter the ring.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from htserve.cuda import Long
from htserve.layers.batch import Batch, SeqSpan
from htserve.layers.context import RankContext
from htserve.layers.kv_cache import KvCache
from htserve.planning.plan import LayerShare
from htserve.specs.caches import RING_SLACK
from htserve.specs.span import Span

SOURCE = Path(__file__).with_suffix(".cu")
THREADS = 128


class KvRing(KvCache):
    """To the kernels a ring is one page, the slot, in which every position has a place."""

    def __init__(self, ctx: RankContext, share: LayerShare) -> None:
        self._ctx, self._layer, self._n_tokens = ctx, share, share.cache.ring_tokens
        super().__init__(ctx, share, ctx.caches.kv_rings(share), self._n_tokens, Span(0, self._n_tokens))
        self._kernel = ctx.gpu and ctx.gpu.kernel(SOURCE, "enter_ring", **self.macros)

    @contextlib.contextmanager
    def appending(self, batch: Batch) -> Iterator[None]:
        if batch.decoding:
            yield
            return
        self.fresh = self._ctx.empty(batch.n_rows, self.n_kv_heads, self.row_bytes, dtype=torch.uint8)
        try:
            yield
            for part in self._ctx.caches.saving(self._layer, batch):
                self._enter(self.fresh, part)
        finally:
            self.fresh = None

    def write(self, seq: SeqSpan, values: Tensor) -> None:
        rows = self._encode(values)
        if self.fresh is None:
            self._store(seq, rows)
        else:
            self.fresh[seq.live_rows, :, : rows.shape[-1]] = rows

    def read(self, seq: SeqSpan) -> tuple[Tensor, Tensor]:
        positions = torch.arange(max(seq.position + RING_SLACK - self._n_tokens, 0), seq.position + seq.n_live)
        rows = self.rows[seq.slot][:, positions % self._n_tokens]
        if self.fresh is not None:
            rows[:, -seq.n_live :] = self.fresh[seq.live_rows].transpose(0, 1)
        return positions, self._decode(rows.view(torch.float16))

    def _enter(self, fresh: Tensor, batch: Batch) -> None:
        if self._kernel:
            grid = min(batch.width, self._n_tokens), batch.n_seqs
            self._kernel(grid, THREADS, batch.seqs, fresh, self.n_kv_heads, self.rows, Long(self.rows.stride(0)))
            return
        for seq in batch.live_seqs:
            self._store(seq, fresh[seq.live_rows])

    def _store(self, seq: SeqSpan, rows: Tensor) -> None:
        places = torch.arange(seq.position, seq.position + seq.n_live)[-self._n_tokens :] % self._n_tokens
        self.rows[seq.slot][:, places, : rows.shape[-1]] = rows[-self._n_tokens :].transpose(0, 1)
