"""One attention layer's cached keys and values: how a row is stored, and where it lies in the KV pool."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from htserve.cuda import Long
from htserve.layers.batch import Batch, SeqSpan
from htserve.layers.context import RankContext
from htserve.layers.kv_quants import QUANTIZERS, hadamard
from htserve.planning.plan import LayerShare
from htserve.specs.caches import KV_BLOCK, KV_FORMATS
from htserve.specs.span import Span


class KvCache(ABC):
    """Rows of fp16, or of quants with an fp16 scale for every 32.

    Where the format has a Hadamard transform, `read` undoes it for every row. The kernels instead apply it to the
    queries and undo it on attention's result, which comes to the same.
    """

    def __init__(self, ctx: RankContext, share: LayerShare, rows: Tensor, page_tokens: int, held: Span) -> None:
        """rows: uint8 [pages, KV heads, the `held` tokens of a page, row bytes]."""
        self.rows = rows
        self.fresh: Tensor | None = None  # uint8 [rows, KV heads, row bytes]: this pass's, if they lie apart
        self.leaves = ctx.caches.leaf_rows.beside(rows, bool(share.cache.ring_tokens), page_tokens, held.start)
        _, self.n_kv_heads, _, self.row_bytes = rows.shape
        self.n_values = share.cache.row_values
        self.format = KV_FORMATS[ctx.plan.kv_dtype]
        # What a kernel needs for kv_cache.cuh.
        self.macros = {
            "ROW_VALUES": self.n_values,
            "KV_BITS": self.format.bits,
            "HADAMARD": self.format.hadamard,
            "RING": bool(share.cache.ring_tokens),
            "PAGE_TOKENS": page_tokens,
            "SHARE_START": held.start,
            "SHARE_TOKENS": len(held),
        }
        page_tables = ctx.requests.page_tables
        self.arguments = (rows, Long(rows.stride(0)), page_tables, page_tables.stride(0))

    def appending(self, batch: Batch) -> contextlib.AbstractContextManager[None]:
        """A pass writes its rows, and attends to them, inside this."""
        return contextlib.nullcontext()

    def apart(self, batch: Batch) -> Tensor | None:
        """For a card's kernels: those of the pass's rows that lie outside the cache."""
        return self.leaves if batch.is_tree else self.fresh

    def parts(self, batch: Batch) -> Iterator[Batch]:
        """For the twins and the CPU: a tree's chains, and then each leaf as a sequence whose own row is `fresh`."""
        yield batch
        if batch.is_tree:
            self.fresh, rows = self.leaves, batch.by_row
            try:
                yield replace(rows, seqs=rows.seqs[: batch.n_leaves])
            finally:
                self.fresh = None

    @abstractmethod
    def write(self, seq: SeqSpan, values: Tensor) -> None:
        """The plain twin of the kernels' stores. values: fp32 [live rows, KV heads, n_values]."""

    @abstractmethod
    def read(self, seq: SeqSpan) -> tuple[Tensor, Tensor]:
        """The positions cached here up to the span's end, and their values, fp32 [KV heads, positions, n_values]."""

    def _encode(self, values: Tensor) -> Tensor:
        if not self.format.quantized:
            return values.half().view(torch.uint8)
        blocks = values.unflatten(-1, (-1, KV_BLOCK))
        quants, scales = QUANTIZERS[self.format.bits].pack(hadamard(blocks) if self.format.hadamard else blocks)
        return torch.cat([quants.flatten(-2), scales.flatten(-2).half().view(torch.uint8)], -1)

    def _decode(self, rows: Tensor) -> Tensor:
        """rows: their bytes, viewed as fp16."""
        if not self.format.quantized:
            return rows.float()
        n_blocks, scales_at = self.n_values // KV_BLOCK, self.n_values * self.format.bits // 16
        quants = rows[..., :scales_at].view(torch.uint8).unflatten(-1, (n_blocks, -1))
        blocks = QUANTIZERS[self.format.bits].unpack(quants) * rows[..., scales_at : scales_at + n_blocks, None].float()
        return (hadamard(blocks) if self.format.hadamard else blocks).flatten(-2)


class KvPages(KvCache):
    """Of each page it holds the rank's `page_share`."""

    def __init__(self, ctx: RankContext, share: LayerShare, n_kv_heads: int) -> None:
        self._page_tokens, self._share = ctx.plan.page_tokens, ctx.rank.page_share
        self._page_tables = ctx.requests.page_tables
        rows = ctx.caches.kv_rows(share, n_kv_heads, len(self._share))
        super().__init__(ctx, share, rows, self._page_tokens, self._share)

    def write(self, seq: SeqSpan, values: Tensor) -> None:
        positions, pages, offsets = self._locate(seq.req_index, seq.position, seq.position + seq.n_live)
        if len(positions) < seq.n_live:
            values = values[positions - seq.position]
        rows = self._encode(values)
        if self.fresh is None:
            self.rows[pages, :, offsets, : rows.shape[-1]] = rows
        else:
            self.fresh[seq.first_row + positions - seq.position, :, : rows.shape[-1]] = rows

    def read(self, seq: SeqSpan) -> tuple[Tensor, Tensor]:
        positions, pages, offsets = self._locate(seq.req_index, 0, seq.position + seq.n_live)
        rows = self.rows.view(torch.float16)[pages, :, offsets]
        if self.fresh is not None:
            is_new = positions >= seq.position
            rows[is_new] = self.fresh.view(torch.float16)[seq.first_row + positions[is_new] - seq.position]
        return positions, self._decode(rows.transpose(0, 1))

    def _locate(self, req_index: int, start: int, stop: int) -> tuple[Tensor, Tensor, Tensor]:
        positions, page_numbers, offsets = _cached_places(start, stop, self._page_tokens, self._share)
        return positions, self._page_tables[req_index].index_select(0, page_numbers), offsets


@functools.lru_cache(16)  # every layer of a pass asks for the same
def _cached_places(start: int, stop: int, page_tokens: int, share: Span) -> tuple[Tensor, Tensor, Tensor]:
    positions = torch.arange(start, stop)
    offsets = positions % page_tokens - share.start
    cached = (offsets >= 0) & (offsets < len(share))
    return positions[cached], positions[cached] // page_tokens, offsets[cached]
