"""A product in which every head has a matrix of its own."""

from pathlib import Path

import torch
from torch import Tensor

from htserve.checkpoint.tiles import TILE_COLUMNS, TILE_ROWS
from htserve.cuda import Gpu
from htserve.layers.quantization.gguf.activations import TOKEN_GROUP
from htserve.layers.quantization.gguf.stack import Stack, StackKernel

SOURCE = Path(__file__).with_suffix(".cu")
WARPS, ROWS = 4, 2  # as in heads.cu


class HeadLinear:
    """Both sizes are multiples of 32. On a GPU, a token's bits never depend on its batch."""

    def __init__(self, gpu: Gpu | None, stack: Stack, transposed: bool = False) -> None:
        self._matrices = stack.data if transposed else stack.data.mT
        self._n_outputs = stack.n_columns if transposed else stack.n_rows
        self._n_blocks = -(-self._n_outputs // (WARPS * (TILE_COLUMNS if transposed else ROWS * TILE_ROWS)))
        self._n_saturated = gpu.n_saturated if gpu else None
        self._kernel = gpu and StackKernel(gpu, SOURCE, "multiply_transposed" if transposed else "multiply", [stack])

    def __call__(self, x: Tensor) -> Tensor:
        """fp32 [tokens, heads, inputs], whose rows are 16-byte aligned -> fp32 [tokens, heads, outputs]."""
        if not self._kernel:
            return (x.transpose(0, 1) @ self._matrices).transpose(0, 1)
        n_tokens, n_heads, n_inputs = x.shape
        y = torch.empty(n_tokens, n_heads, self._n_outputs, device=x.device)
        grid = -(-n_tokens // TOKEN_GROUP), n_heads, self._n_blocks
        self._kernel(grid, 32 * WARPS, x, *x.stride()[:2], n_tokens, n_inputs, y, self._n_outputs, self._n_saturated)
        return y
