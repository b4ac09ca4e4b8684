"""Matrices of one shape and type, one for each expert or head."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from torch import Tensor

from htserve.checkpoint.tiles import TILE_ROWS, column_tiles, row_tiles
from htserve.cuda import Gpu, Long
from htserve.cuda.kernel import Argument
from htserve.layers.quantization.gguf.formats import type_macros
from htserve.layers.quantization.gguf.linear import floats
from htserve.layers.quantization.gguf.weights import Weights


@dataclass(frozen=True)
class Stack:
    """`data` is uint8 [matrices, rows of tiles or panels, bytes], or for the twins fp32 [matrices, rows, columns]."""

    data: Tensor
    type: str
    n_rows: int
    n_columns: int

    @classmethod
    def parts(cls, weights: Weights, name: str, n_matrices: int) -> list[Self]:
        """The parts of that matrix. One that the file holds in two dimensions is cut into equal runs of rows."""
        assert weights.layout.repacked
        stacks = []
        for part in weights.layout.matrices[name]:
            n_rows = part.n_rows if part.stack else part.n_rows // n_matrices
            if weights.gpu or weights.cpu:
                data = weights.buffer[part.offset : part.offset + part.n_bytes].view(n_matrices, row_tiles(n_rows), -1)
            else:
                data = floats(weights.buffer, part.offset, (n_matrices, n_rows, part.n_columns))
            stacks.append(cls(data, part.type, n_rows, part.n_columns))
        return stacks

    def split(self, *n_rows: int) -> list[Self]:
        """Cuts every matrix into runs of so many rows, each a whole number of tiles."""
        unit = 1 if self.data.is_floating_point() else TILE_ROWS
        runs = self.data.split([n // unit for n in n_rows], 1)
        return [replace(self, data=data, n_rows=n) for data, n in zip(runs, n_rows, strict=True)]


class StackKernel:
    """A kernel whose first parameters are these stacks, each as STACK_PARAMETERS. A missing one has no rows."""

    def __init__(self, gpu: Gpu, source: Path, name: str, stacks: Sequence[Stack | None], **macros: int | str) -> None:
        types = sorted({stack.type for stack in stacks if stack})
        self._kernel = gpu.kernel(source, name, **macros, **type_macros(types))
        self._stacks: list[Argument] = []
        for stack in stacks:
            if stack:
                size = row_tiles(stack.n_rows), column_tiles(stack.n_columns)
                self._stacks += stack.data, Long(stack.data.stride(0)), types.index(stack.type), *size
            else:
                self._stacks += None, Long(0), 0, 0, 0

    def __call__(self, grid: tuple[int, ...], threads: int, *args: Argument, shared_bytes: int = 0) -> None:
        self._kernel(grid, threads, *self._stacks, *args, shared_bytes=shared_bytes)
