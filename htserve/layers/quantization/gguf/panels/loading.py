"""Turns pieces of GGUF blocks into panels."""

import numpy as np
import torch
from torch import Tensor

from htserve.checkpoint.panels import panel_bytes
from htserve.checkpoint.tiles import row_tiles
from htserve.cpu import Cpu
from htserve.layers.quantization.gguf.linear import Buffer
from htserve.layers.quantization.gguf.panels.formats import format_address
from htserve.layers.quantization.gguf.panels.matrices import SOURCE
from htserve.layers.quantization.gguf.slices import Piece


def load_panels(cpu: Cpu, piece: Piece, buffer: Buffer) -> None:
    part, blocks = piece.part, np.empty(piece.shape, np.uint8)
    piece.gather(blocks)
    panels = buffer[part.offset : part.offset + part.n_bytes]
    panels = panels.view(-1, row_tiles(part.n_rows), panel_bytes(part.type, 1, part.n_columns))
    place = panels[piece.matrices.start : piece.matrices.stop, row_tiles(piece.rows.start) : row_tiles(piece.rows.stop)]
    interleave(cpu, part.type, torch.from_numpy(blocks), place)


def interleave(cpu: Cpu, type: str, blocks: Tensor, panels: Tensor) -> None:
    """uint8 [matrices, rows, bytes] -> [matrices, panels, bytes]. It leaves their padding as it is."""
    cpu.kernel(SOURCE, "repack")(format_address(cpu, type), blocks, panels)
