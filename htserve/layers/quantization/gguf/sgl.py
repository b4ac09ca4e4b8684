"""A matrix of unrepacked GGUF blocks, multiplied by sgl-kernel: a second backend, and a baseline."""

import importlib
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from htserve.checkpoint.blocks import BLOCKS, row_bytes
from htserve.checkpoint.tiles import TILE_ROWS
from htserve.cuda import Gpu
from htserve.layers.glu import GLUS
from htserve.layers.quantization.gguf.activations import GLU_HEADROOM, Activations
from htserve.layers.quantization.gguf.linear import Buffer, Linear
from htserve.planning.plan import Part
from htserve.specs.ffn import Activation

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
RUN_WEIGHTS = 1 << 24  # dequantized at a time: sgl-kernel allocates its results, and cannot use the workspace


class SglLinear(Linear):
    """Tiled input goes to sgl-kernel's matrix-vector kernel, which rounds it to 8 bits. Float parts go to cuBLAS."""

    def __init__(self, parts: Sequence[Part], buffer: Buffer, gpu: Gpu, activation: Activation = "swiglu") -> None:
        super().__init__(parts, activation)
        self._gpu, self._sgl = gpu, importlib.import_module("sgl_kernel")
        self._blocks = []
        for part in parts:
            n_bytes = row_bytes(part.type, part.n_columns)
            self._blocks.append(buffer[part.offset : part.offset + part.n_rows * n_bytes].view(part.n_rows, n_bytes))

    def product(self, x: Activations) -> Tensor:
        rows = replace(x, scale=1.0).to_float().contiguous()
        product = rows.new_zeros(x.n_tokens, self.width)
        for part, blocks, span in zip(self.parts, self._blocks, self.spans, strict=True):
            if part.n_rows:
                self._multiply(part.type, blocks, rows, x.tiled, product[:, span])
        return product if x.scale == 1 else product.mul_(x.scale)

    def gated(self, x: Activations) -> Activations:
        rows = GLUS[self.activation](*self(x)).div_(GLU_HEADROOM)
        return replace(Activations.of(self._gpu, rows, x.tiled), scale=GLU_HEADROOM)

    def select(self, tiles: Tensor, x: Activations) -> Tensor:
        ids = (tiles[:, None] * TILE_ROWS + torch.arange(TILE_ROWS, device=tiles.device)).flatten()
        rows, present = x.to_float().contiguous(), ids < self.n_rows
        product = rows.new_empty(x.n_tokens, len(ids))
        self._multiply(self.parts[0].type, self._blocks[0][ids * present], rows, x.tiled, product)
        return product * present

    def lookup(self, ids: Tensor, first_row: int) -> Tensor:
        rows = ids - first_row
        present = (rows >= 0) & (rows < self.n_rows)
        return self._decode(self.parts[0].type, self._blocks[0][rows * present]).float() * present[:, None]

    def dequantize(self) -> Tensor:
        pairs = zip(self.parts, self._blocks, strict=True)
        return torch.cat([self._decode(part.type, blocks) for part, blocks in pairs if part.n_rows]).float()

    def _multiply(self, type: str, blocks: Tensor, rows: Tensor, tiled: bool, out: Tensor) -> None:
        if tiled and type not in FLOATS:
            out.copy_(self._sgl.ggml_mul_mat_vec_a8(blocks, rows, BLOCKS[type].id, len(blocks)))
            return
        halves, run = rows.half(), max(1, RUN_WEIGHTS // self.n_columns)
        for some, place in zip(blocks.split(run), out.split(run, 1), strict=True):
            torch.mm(halves, self._decode(type, some).T, out_dtype=torch.float32, out=place)

    def _decode(self, type: str, blocks: Tensor) -> Tensor:
        if type in FLOATS:
            return blocks.view(FLOATS[type]).half()
        rows: Tensor = self._sgl.ggml_dequantize(blocks, BLOCKS[type].id, len(blocks), self.n_columns, torch.float16)
        return rows
