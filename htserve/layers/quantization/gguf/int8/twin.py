"""The int8 product in plain PyTorch."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from htserve.checkpoint.tiles import TILE_COLUMNS

FLIPS = 0x9E3779B97F4A7C15  # bit c negates column c of every 64, or a row's mean would land in a single column
LARGEST_CODE = 127


def int8_product(x: Tensor, matrix: Tensor) -> Tensor:
    """fp32 [tokens, columns] by [rows, columns]. The rotation is orthogonal, so only rounding changes the result."""
    return _rounded(_rotated(x)) @ _rounded(_rotated(matrix)).T


def _rotated(rows: Tensor) -> Tensor:
    """A randomized Hadamard transform of each tile's columns."""
    signs = torch.tensor([-1.0 if FLIPS >> column % 64 & 1 else 1.0 for column in range(TILE_COLUMNS)])
    hadamard = torch.ones(1, 1)
    while len(hadamard) < TILE_COLUMNS:
        hadamard = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), hadamard)
    tiles = pad(rows, (0, -rows.shape[1] % TILE_COLUMNS)).unflatten(1, (-1, TILE_COLUMNS))
    return torch.flatten(tiles * signs @ hadamard, 1) / math.sqrt(TILE_COLUMNS)


def _rounded(rows: Tensor) -> Tensor:
    """To int8, with a scale for each row."""
    scales = rows.abs().amax(1, keepdim=True).clamp(min=1e-30) / LARGEST_CODE
    return (rows / scales).round() * scales
