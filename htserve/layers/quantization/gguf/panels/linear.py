"""A matrix on a CPU. Quantized weights meet int8 activations with a scale for every 32, and floats meet fp32."""

from collections.abc import Sequence

import torch
from torch import Tensor

from htserve.checkpoint.tiles import TILE_ROWS
from htserve.cpu import Cpu
from htserve.layers.cpu.glu import gated_unit
from htserve.layers.quantization.gguf.activations import Activations
from htserve.layers.quantization.gguf.linear import Buffer, Linear
from htserve.layers.quantization.gguf.panels.matrices import SOURCE, Matrices, Panels
from htserve.planning.plan import Part
from htserve.specs.ffn import Activation


class PanelLinear(Linear):
    def __init__(self, parts: Sequence[Part], buffer: Buffer, cpu: Cpu, activation: Activation = "swiglu") -> None:
        super().__init__(parts, activation)
        panels = [Panels.of(part, buffer) for part in parts]
        self._matrices, self._glu = Matrices(cpu, panels, self.n_columns), gated_unit(cpu, activation)
        self._product, self._select, self._lookup = (cpu.kernel(SOURCE, it) for it in ("product", "select", "lookup"))

    def product(self, x: Activations) -> Tensor:
        y = torch.empty(x.n_tokens, self.width)
        self._product(self._matrices.table, x.data, self._matrices.scratch(x.n_tokens), y)
        return y

    def gated(self, x: Activations) -> Activations:
        return Activations.of(None, self._glu(*self(x)), x.tiled)

    def select(self, tiles: Tensor, x: Activations) -> Tensor:
        y = torch.empty(x.n_tokens, TILE_ROWS * len(tiles))
        self._select(self._matrices.table, tiles, x.data, self._matrices.scratch(x.n_tokens), y)
        return y

    def lookup(self, ids: Tensor, first_row: int) -> Tensor:
        return self._rows(self._matrices.table, ids, first_row)

    def dequantize(self) -> Tensor:
        parts = zip(self._matrices.table.split(1), self.parts, strict=True)
        return torch.cat([self._rows(table, torch.arange(part.n_rows, dtype=torch.int32), 0) for table, part in parts])

    def _rows(self, table: Tensor, ids: Tensor, first_row: int) -> Tensor:
        rows = torch.empty(len(ids), self.n_columns)
        self._lookup(table, ids, first_row, rows)
        return rows
