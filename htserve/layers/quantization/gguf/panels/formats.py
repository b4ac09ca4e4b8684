"""Compiles a GGUF type's decoder from formats.h, with the tables that the gguf package has for it."""

import ctypes
import functools
import struct
from pathlib import Path

import numpy as np

from htserve.cpu import Cpu
from htserve.layers.quantization.gguf.formats import CODEBOOKS, GRIDS

SOURCE = Path(__file__).with_name("format.cpp")


def format_address(cpu: Cpu, type: str) -> int:
    """Of its `Format`: see format.h."""
    return ctypes.addressof(ctypes.c_char.in_dll(cpu.library(SOURCE, **type_macros(type)), "format"))


def interleaving(cpu: Cpu, type: str) -> tuple[int, int, int]:
    """The bytes of its block and of its words, and where in a block those lie that are left over from whole words."""
    fields = struct.Struct("3i?")  # with which a `Format` starts
    _, block_bytes, word_bytes, odd_last = fields.unpack(ctypes.string_at(format_address(cpu, type), fields.size))
    return block_bytes, word_bytes, block_bytes - block_bytes % 4 if odd_last else 0


@functools.cache
def type_macros(type: str) -> dict[str, str]:
    if type not in CODEBOOKS | GRIDS:
        return {"TYPE": type}
    from gguf import quants

    if type in CODEBOOKS:
        return {"TYPE": type, "LEVELS": ",".join(map(str, getattr(quants, CODEBOOKS[type]).kvalues))}
    owner = getattr(quants, GRIDS[type])
    owner.init_grid()
    values, numbers = np.unique(owner.grid.astype(int), return_inverse=True)
    values = np.pad(values, (0, 8 - len(values)))
    levels = [*(8 * values + 1), *(8 * values - 1)] if GRIDS[type] == "IQ1_S" else [*values, *-values]
    entries = numbers.reshape(owner.grid_shape) @ (1 << np.array([0, 8, 16, 24, 4, 12, 20, 28][: owner.grid_shape[1]]))
    return {"TYPE": type, "LEVELS": ",".join(map(str, levels)), "GRID": ",".join(map(hex, entries))}
