"""Encodes a prompt's images, and puts their rows into its chunks."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from htserve.distributed import Communicator
from htserve.layers.batch import Batch, ImageRows
from htserve.layers.context import RankContext
from htserve.layers.vision import Tower
from htserve.messages import Chunk, Encode, ImageSpan
from htserve.runtime.results import download
from htserve.specs import Attention, vision

Integers = NDArray[np.int64]


class Images:
    """The first rank has the tower. An image may span several passes, so its rows wait in host memory."""

    def __init__(self, ctx: RankContext, spec: vision.Tower, pp: Communicator) -> None:
        self._ctx, self._spec, self._pp = ctx, spec, pp
        self._tower = Tower(ctx, spec) if vision.POSITIONS in ctx.weights else None
        self._waiting: dict[int, dict[ImageSpan, Tensor]] = defaultdict(dict)  # by req_index
        mixers = (block.mixer.operator for block in ctx.target.blocks.values())
        n_pairs = max((len(it.rope.frequencies) for it in mixers if isinstance(it, Attention)), default=0)
        self._axes = _interleaved_axes(n_pairs, *spec.rope_sections) if spec.rope_sections else None

    def encode(self, order: Encode) -> None:
        if self._tower:
            span, side = order.span, self._spec.framing.token_side
            pixels = np.frombuffer(order.pixels, np.uint8).reshape(span.n_rows * side, span.n_columns * side, 3)
            self._waiting[order.req_index][span] = download(self._tower(self._ctx.requests.upload(pixels, np.uint8)))

    def forget(self, req_index: int) -> None:
        self._waiting.pop(req_index, None)

    def rehearse(self) -> None:
        """Has the libraries load their kernels."""
        if self._tower:
            side = 4 * self._spec.framing.token_side
            self._tower(self._ctx.empty(side, side, 3, dtype=torch.uint8).zero_())

    def fill(self, batch: Batch, chunks: Sequence[Chunk]) -> Batch:
        """The batch of these chunks, with what is special about the rows of images and those after them."""
        requests = self._ctx.requests
        spans = [requests.admitted[chunk.req_index].images for chunk in chunks]
        if not any(spans):
            return batch
        places = [np.arange(chunk.start, chunk.stop) for chunk in chunks]
        pair_positions = None
        if self._axes is not None:
            grid = np.concatenate(list(map(_grid_positions, spans, places)))
            batch = replace(batch, rope_positions=requests.upload(grid[:, 0]))
            pair_positions = requests.upload(np.ascontiguousarray(grid[:, self._axes]))
        ends = np.concatenate(list(map(_image_ends, spans, places)))
        if not len(rows := np.flatnonzero(ends)):
            return batch
        horizons = requests.upload(np.where(ends, ends, np.concatenate(places))) if self._spec.bidirectional else None
        values = self._shared(chunks, len(rows))
        return replace(batch, images=ImageRows(requests.upload(rows, np.int64), values, pair_positions, horizons))

    def _shared(self, chunks: Sequence[Chunk], n_rows: int) -> Tensor:
        """On every rank that needs them: later stages may hold a block that a deepstack adds to."""
        ctx, first_row = self._ctx, 0
        values = ctx.empty(n_rows, self._spec.n_planes, ctx.target.n_embd)
        for part in (part for chunk in chunks for part in self._take(chunk)):
            values[first_row:][: len(part)].copy_(part, non_blocking=True)
            first_row += len(part)
        if self._pp.rank == 0:
            ctx.tp.broadcast(values, 0)
        return self._pp.broadcast(values, 0) if self._spec.deepstack else values

    def _take(self, chunk: Chunk) -> list[Tensor]:
        waiting = self._waiting[chunk.req_index]
        self._waiting[chunk.req_index] = {span: rows for span, rows in waiting.items() if span.stop > chunk.stop}
        begun = ((span.start, rows) for span, rows in waiting.items() if span.start < chunk.stop)
        return [rows[max(chunk.start - start, 0) : chunk.stop - start] for start, rows in begun]


def _interleaved_axes(n_pairs: int, n_by_row: int, n_by_column: int) -> Integers:
    """The pairs take turns at time (0), row (1) and column (2). Time has those that are left."""
    turns, axes = np.divmod(np.arange(n_pairs), 3)
    return np.where(turns < np.array([0, n_by_row, n_by_column])[axes], axes, 0)


def _grid_positions(spans: Sequence[ImageSpan], places: Integers) -> Integers:
    """M-RoPE's [tokens, 3] time, row and column."""
    positions, n_saved = np.repeat(places[:, None], 3, 1), 0
    for span in spans:
        is_inside = (span.start <= places) & (places < span.stop)
        row, column = np.divmod(places[is_inside] - span.start, span.n_columns)
        positions[is_inside] = span.start - n_saved + np.stack([0 * row, row, column], 1)
        positions[places >= span.stop] -= span.n_saved_positions
        n_saved += span.n_saved_positions
    return positions


def _image_ends(spans: Sequence[ImageSpan], places: Integers) -> Integers:
    """For each token the last place of its image, or else 0: a marker comes before any image."""
    ends = np.zeros_like(places)
    for span in spans:
        ends[(span.start <= places) & (places < span.stop)] = span.stop - 1
    return ends
