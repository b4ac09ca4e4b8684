"""The CPU's `HeadLinear`."""

import torch
from torch import Tensor

from htserve.cpu import Cpu
from htserve.layers.quantization.gguf.panels.matrices import SOURCE, Matrices, Panels
from htserve.layers.quantization.gguf.stack import Stack


class PanelHeadLinear:
    def __init__(self, cpu: Cpu, stack: Stack, transposed: bool = False) -> None:
        self._matrices = Matrices(cpu, [Panels(stack.data, stack.type, stack.n_rows)], stack.n_columns)
        self._transposed, self._n_outputs = transposed, stack.n_columns if transposed else stack.n_rows
        self._kernel = cpu.kernel(SOURCE, "transposed_head_products" if transposed else "head_products")

    def __call__(self, x: Tensor) -> Tensor:
        n_tokens, n_heads, _ = x.shape
        y = torch.empty(n_tokens, n_heads, self._n_outputs)
        scratch = [] if self._transposed else [self._matrices.scratch(n_tokens * n_heads)]
        self._kernel(self._matrices.table, x, *scratch, y)
        return y
