"""Reads a rank's slices out of the mapped file."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from htserve.checkpoint import Checkpoint
from htserve.checkpoint.blocks import SCALED_BLOCKS, row_bytes
from htserve.checkpoint.tiles import TILE_ROWS
from htserve.layers.quantization.gguf.floats import to_floats
from htserve.layers.quantization.gguf.scaled import Bytes, read_factors, write_scaled
from htserve.planning.plan import Part, Vector
from htserve.specs.span import Span


@dataclass(frozen=True)
class Piece:
    """Some of a part, numbered as the rank holds it: whole matrices of its stack, or rows of one from a tile's edge."""

    part: Part
    source: Bytes  # the part's whole tensor, as [matrices, rows, bytes]
    matrices: Span
    rows: Span
    factors: NDArray[np.float16] | None = None  # for each matrix of the tensor, if its blocks are held scaled

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.matrices), len(self.rows), row_bytes(self.part.type, self.part.n_columns)

    @property
    def n_bytes(self) -> int:
        return len(self.matrices) * len(self.rows) * self.shape[2]

    @property
    def first_row(self) -> int:
        """Counting through the part's stack."""
        return self.matrices.start * self.part.n_rows + self.rows.start

    def gather(self, flat: Bytes) -> None:
        """Joins the runs of rows and of columns, still as GGUF blocks."""
        part, type = self.part, self.part.type.removesuffix("_SCALED")
        n_bytes = row_bytes(type, part.n_columns)
        target = flat.reshape(self.shape) if self.factors is None else np.empty((*self.shape[:2], n_bytes), np.uint8)
        first = self.matrices.start + (0 if part.stack is None else part.stack.start)
        source = self.source[first : first + len(self.matrices)]
        columns = tuple(Span(row_bytes(type, run.start), row_bytes(type, run.stop)) for run in part.columns)
        for rows_to, rows_from in _joined(part.rows, self.rows):
            for bytes_to, bytes_from in _joined(columns, Span(0, n_bytes)):
                target[:, rows_to, bytes_to] = source[:, rows_from, bytes_from]
        if self.factors is not None:
            write_scaled(flat, part.type, target, self.factors[first : first + len(source)])


def pieces(checkpoint: Checkpoint, part: Part, max_bytes: int) -> Iterator[Piece]:
    """Cuts a part into pieces of at most `max_bytes`, which must hold a tile's rows."""
    if not part.n_rows or not part.n_columns:
        return
    data = checkpoint.data(part.tensor)
    source = data.reshape(-1, *np.atleast_2d(data).shape[-2:])
    n_matrices = 1 if part.stack is None else len(part.stack)
    factors = read_factors(checkpoint, part.tensor, len(source)) if part.type in SCALED_BLOCKS else None
    rows_at_once = max_bytes // row_bytes(part.type, part.n_columns) // TILE_ROWS * TILE_ROWS
    for matrices in _steps(n_matrices, max(1, rows_at_once // part.n_rows)):
        for rows in _steps(part.n_rows, rows_at_once):
            yield Piece(part, source, matrices, rows, factors)


def read_vector(checkpoint: Checkpoint, vector: Vector) -> NDArray[np.float32]:
    values = to_floats(checkpoint.data(vector.tensor), checkpoint.tensors[vector.tensor].type)
    return np.concatenate([values[:0], *(values[run.start : run.stop] for run in vector.rows)]).reshape(vector.shape)


def _steps(total: int, step: int) -> Iterator[Span]:
    return (Span(start, min(start + step, total)) for start in range(0, total, step))


def _joined(runs: tuple[Span, ...], wanted: Span) -> Iterator[tuple[slice, slice]]:
    """For the `wanted` stretch of the runs laid end to end: each run's place in that stretch, and in the source."""
    position = 0
    for run in runs:
        start, stop = max(position, wanted.start), min(position + len(run), wanted.stop)
        if start < stop:
            shift = run.start - position
            yield slice(start - wanted.start, stop - wanted.start), slice(start + shift, stop + shift)
        position += len(run)
