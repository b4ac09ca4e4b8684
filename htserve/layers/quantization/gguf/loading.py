"""Fills a rank's flat buffer from the file: with tiles on a GPU, panels on a CPU, and fp32 matrices for the twins."""

import threading
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from htserve.checkpoint import Checkpoint
from htserve.checkpoint.blocks import row_bytes
from htserve.checkpoint.tiles import TILE_ROWS, column_tiles, row_tiles, tiled_bytes
from htserve.cpu import this_cpu
from htserve.cuda import Gpu
from htserve.cuda.segments import card_of, run_of
from htserve.cuda.staging import Progress, StagingBuffer, stream
from htserve.errors import UserError
from htserve.layers.quantization.gguf.floats import to_floats
from htserve.layers.quantization.gguf.formats import type_macros
from htserve.layers.quantization.gguf.linear import Buffer, floats
from htserve.layers.quantization.gguf.panels.loading import interleave, load_panels
from htserve.layers.quantization.gguf.slices import Piece, pieces, read_vector
from htserve.planning.plan import Layout

REPACK = Path(__file__).with_name("repack.cu")
PIECE_BYTES = 16 << 20  # large, since each piece's copy and launch take their turn at the driver
EMBEDDINGS = ("token_embd", "nextn.embed_tokens")  # a head that shares their rows is a matrix of another name


def load_weights(checkpoint: Checkpoint, layout: Layout, buffer: Buffer, gpu: Gpu | None, progress: Progress) -> None:
    """Sets the bytes of the layout's tensors in a `buffer` of zeros. `progress` hears the share done, up to 1."""
    parts = {part.offset: part for parts in layout.matrices.values() for part in parts if part.n_bytes}  # some are tied
    piece_bytes = max([PIECE_BYTES, *(TILE_ROWS * row_bytes(part.type, part.n_columns) for part in parts.values())])
    work = [piece for part in parts.values() for piece in pieces(checkpoint, part, piece_bytes)]

    for vector in layout.vectors.values():
        floats(buffer, vector.offset, vector.shape).copy_(torch.from_numpy(read_vector(checkpoint, vector)))
    if layout.in_panels:
        for piece in _reporting(work, progress):
            load_panels(this_cpu(), piece, buffer)
    elif gpu is None:
        for piece in _reporting(work, progress):
            _dequantize(piece, buffer)
    elif not layout.repacked:

        def send(staging: StagingBuffer, piece: Piece) -> None:
            piece.gather(np.frombuffer(staging.memory, np.uint8, piece.n_bytes))
            staging.send([run_of(_place_of_blocks(piece, buffer))])

        stream(card_of(gpu.device), work, send, piece_bytes, progress)
    elif work:
        repacker = Repacker(gpu, layout, buffer, work)
        stream(card_of(gpu.device), work, repacker.load, piece_bytes, progress)
        _check_range(layout, repacker.overflowing())
    progress(1.0)


class Repacker:
    """Turns pieces of GGUF blocks into tiles, on the device."""

    def __init__(self, gpu: Gpu, layout: Layout, buffer: Buffer, work: list[Piece]) -> None:
        self.layout, self.buffer = layout, buffer
        self.scratch = torch.empty(max(piece.n_bytes for piece in work), dtype=torch.uint8, device=gpu.device)
        self.tiles = self.scratch.new_empty(max(map(_n_tiled_bytes, work)))
        self.turn = threading.Lock()  # at those two, and at the kernels
        self.kernels = {
            type: gpu.kernel(REPACK, "repack", **type_macros([type])) for type in {piece.part.type for piece in work}
        }
        names = sorted({piece.part.tensor for piece in work})
        self.flags = torch.zeros(len(names), dtype=torch.int32, device=gpu.device)
        self.flag_of = dict(zip(names, self.flags, strict=True))

    def load(self, staging: StagingBuffer, piece: Piece) -> None:
        """Tiles that belong in host memory are made on the card and then copied.

        A CPU stage keeps panels in their place. Its prefill will read tiles, so theirs are made for the check of range.
        """
        part, (n_matrices, n_rows, n_bytes), place = piece.part, piece.shape, _place_of_tiles(piece, self.buffer)
        blocks = np.frombuffer(staging.memory, np.uint8, piece.n_bytes)
        piece.gather(blocks)
        grid, is_staged = (n_matrices * row_tiles(n_rows), column_tiles(part.n_columns)), self.layout.is_staged(part)
        scratch, is_direct = run_of(self.scratch[: len(blocks)]), place.device == self.tiles.device and not is_staged
        with self.turn:
            staging.queue(scratch)
            tiles = place if is_direct else self.tiles[: len(place)].zero_()
            self.kernels[part.type](grid, 32, self.scratch, n_rows, n_bytes, tiles, self.flag_of[part.tensor])
            if is_staged:
                panels = place.view(n_matrices, row_tiles(n_rows), -1)
                interleave(this_cpu(), part.type, torch.from_numpy(blocks).view(piece.shape), panels)
            elif not is_direct:
                place.copy_(tiles, non_blocking=True)
        staging.wait()

    def overflowing(self) -> set[str]:
        return {name for name, flag in zip(self.flag_of, self.flags.tolist(), strict=True) if flag}


def _check_range(layout: Layout, overflowing: set[str]) -> None:
    """Products with Q4_K are made in a way that has a limit: see integers.cuh. Looking rows up has none."""
    for name, parts in layout.matrices.items():
        for part in parts:
            if part.tensor in overflowing and not name.endswith(EMBEDDINGS):
                raise UserError(
                    f"{part.tensor} has neighbouring weights that differ by 60 or more: too much for the Q4_K kernels. "
                    "Download the file again in case it is damaged, or use another quantization, such as Q5_K_M."
                )


def _dequantize(piece: Piece, buffer: Buffer) -> None:
    part, blocks = piece.part, np.empty(piece.shape, np.uint8)
    piece.gather(blocks)
    values = torch.from_numpy(to_floats(blocks, part.type))
    floats(buffer, part.offset + 4 * piece.first_row * part.n_columns, values.shape).copy_(values)


def _place_of_blocks(piece: Piece, buffer: Buffer) -> Tensor:
    start = piece.part.offset + piece.first_row * piece.shape[2]
    return buffer[start : start + piece.n_bytes]


def _place_of_tiles(piece: Piece, buffer: Buffer) -> Tensor:
    part = piece.part
    start = part.offset + piece.matrices.start * tiled_bytes(part.type, part.n_rows, part.n_columns)
    start += tiled_bytes(part.type, piece.rows.start, part.n_columns)
    return buffer[start : start + _n_tiled_bytes(piece)]


def _n_tiled_bytes(piece: Piece) -> int:
    return len(piece.matrices) * tiled_bytes(piece.part.type, len(piece.rows), piece.part.n_columns)


def _reporting(work: list[Piece], progress: Progress) -> Iterator[Piece]:
    done, total = 0, sum(piece.n_bytes for piece in work)
    for piece in work:
        progress(done / total)
        yield piece
        done += piece.n_bytes
