"""Matrices in panels, as the kernels of matmul.h take them."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor

from htserve.checkpoint.panels import column_groups
from htserve.checkpoint.tiles import TILE_ROWS, row_tiles
from htserve.cpu import Cpu
from htserve.layers.quantization.gguf.linear import Buffer
from htserve.layers.quantization.gguf.panels.formats import format_address
from htserve.planning.plan import Part

SOURCE = Path(__file__).with_name("matmul.cpp")
QUANTIZED_GROUP_BYTES, FLOAT_GROUP_BYTES = 48, 128  # as in format.h
FLOAT_TYPES = ("F32", "F16", "BF16", "F8_E4M3_SCALED")  # their input is not quantized


class Panels(NamedTuple):
    data: Tensor  # uint8 [matrices, ...]
    type: str
    n_rows: int

    @classmethod
    def of(cls, part: Part, buffer: Buffer) -> Self:
        return cls(buffer[part.offset : part.offset + part.n_bytes][None], part.type, part.n_rows)


class Matrices:
    """Parts that share an input, and whose results lie side by side, each padded to whole panels."""

    def __init__(self, cpu: Cpu, parts: Sequence[Panels], n_columns: int) -> None:
        rows = [[format_address(cpu, it.type), it.data.data_ptr(), it.n_rows, it.data.stride(0)] for it in parts]
        self.table = torch.tensor(rows, dtype=torch.int64)
        self.width = TILE_ROWS * sum(row_tiles(part.n_rows) for part in parts)
        self._parts = parts  # the table holds only their addresses
        forms = {FLOAT_GROUP_BYTES if part.type in FLOAT_TYPES else QUANTIZED_GROUP_BYTES for part in parts}
        self._token_bytes = sum(forms) * column_groups(n_columns)

    def scratch(self, n_tokens: int) -> Tensor:
        """Where a kernel arranges its input."""
        return torch.empty(n_tokens, self._token_bytes, dtype=torch.uint8)
