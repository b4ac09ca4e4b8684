"""A matmul's input, in the order that the matmul reads fastest. Kernels write it through activations.cuh."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from htserve.checkpoint.tiles import TILE_COLUMNS, column_tiles
from htserve.cuda import Gpu, Kernel

TOKEN_GROUP = 8  # the tokens in one tensor-core operand
NORM_HEADROOM = 64.0  # keeps a residual stream times its norm's weights within fp16, up to 4e6
# The same for a gated unit's result, up to 1e6. More would round away small values, which keep steps of 1e-6.
GLU_HEADROOM = 16.0
SQUARES_UNIT = 2.0**-24  # squares are summed as integers, whose order does not matter, up to 5e11


def arrange_kernel(gpu: Gpu) -> Kernel:
    return gpu.kernel(Path(__file__).with_suffix(".cu"), "arrange")


@dataclass(frozen=True, slots=True)
class Activations:
    """On the CPU `data` is fp32 [n_tokens, n_columns]. On a GPU it is fp16, with zero columns up to whole tiles.

    Tiled activations go to the kernels that sum in a fixed order, and row-major ones to cuBLAS.

    A product multiplies its result by `scale`, a power of two that `data` was divided by to fit fp16. With `squares` a
    norm is unfinished, and the product also divides by sqrt(mean square + eps).
    """

    data: Tensor
    n_tokens: int
    n_columns: int
    tiled: bool
    squares: Tensor | None = None  # int64 [n_tokens]
    eps: float = 0.0
    scale: float = 1.0

    @classmethod
    def empty(cls, gpu: Gpu, n_tokens: int, n_columns: int, tiled: bool, scale: float = 1.0) -> Self:
        n_rows = n_tokens + -n_tokens % TOKEN_GROUP if tiled else n_tokens
        allocate = torch.zeros if n_columns % TILE_COLUMNS else torch.empty
        data = allocate(n_rows, column_tiles(n_columns) * TILE_COLUMNS, dtype=torch.float16, device=gpu.device)
        return cls(data, n_tokens, n_columns, tiled, scale=scale)

    @classmethod
    def of(cls, gpu: Gpu | None, rows: Tensor, tiled: bool) -> Self:
        """`rows` is fp32 [n_tokens, n_columns], with any row stride."""
        n_tokens, n_columns = rows.shape
        if gpu is None:
            return cls(rows, n_tokens, n_columns, tiled)
        assert rows.dtype == torch.float32 and rows.stride(1) == 1
        x = cls.empty(gpu, n_tokens, n_columns, tiled)
        grid = n_tokens, -(-n_columns // 1024)
        arrange_kernel(gpu)(grid, 128, rows, rows.stride(0), n_columns, *x.arguments, gpu.n_saturated)
        return x

    @property
    def arguments(self) -> tuple[Tensor, int, int]:
        return self.data, self.data.shape[1], int(self.tiled)

    @property
    def scaling(self) -> tuple[float, Tensor | None, int, float]:
        """SCALING_PARAMETERS of activations.cuh."""
        return self.scale, self.squares, self.n_columns, self.eps

    def to_float(self) -> Tensor:
        """fp32 [n_tokens, n_columns]."""
        rows = self.data
        if self.tiled and rows.dtype == torch.float16:
            groups = rows.view(-1, column_tiles(self.n_columns), 8, TOKEN_GROUP, 4, 8)
            rows = groups.permute(0, 3, 1, 4, 2, 5).reshape(rows.shape)
        rows = rows[: self.n_tokens, : self.n_columns].float() * self.scale
        if self.squares is None:
            return rows
        return rows * torch.rsqrt(self.squares[:, None] * SQUARES_UNIT / self.n_columns + self.eps)
