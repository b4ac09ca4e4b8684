"""A router's product in decoding."""

from pathlib import Path

import torch
from torch import Tensor

from htserve.checkpoint.tiles import TILE_ROWS, row_tiles
from htserve.cuda import Gpu
from htserve.layers.quantization.gguf import Activations, Weights
from htserve.layers.quantization.gguf.activations import TOKEN_GROUP
from htserve.layers.quantization.gguf.stack import Stack, StackKernel

SOURCE = Path(__file__).with_suffix(".cu")
SLICES, REGISTERS = 8, 128


class DecodeLogits:
    """Gives each part's product as a `Linear` does, for tiled input. A token's bits never depend on its batch."""

    def __init__(self, gpu: Gpu, weights: Weights, name: str) -> None:
        self._gpu, self._stacks = gpu, Stack.parts(weights, name, 1)
        stacks = [*self._stacks, None][:2]
        self._kernel = StackKernel(gpu, SOURCE, "score_experts", stacks, SLICES=SLICES, REGISTERS=REGISTERS)

    def __call__(self, x: Activations) -> list[Tensor]:
        assert x.tiled
        widths = [TILE_ROWS * row_tiles(stack.n_rows) for stack in self._stacks]
        logits = torch.empty(x.n_tokens, sum(widths), device=self._gpu.device)
        grid = -(-x.n_tokens // TOKEN_GROUP), row_tiles(sum(widths))
        self._kernel(grid, 32 * SLICES, x.data, *x.scaling, x.n_tokens, logits)
        return [part[:, : stack.n_rows] for part, stack in zip(logits.split(widths, 1), self._stacks, strict=True)]
