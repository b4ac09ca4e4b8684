"""A matrix on a GPU: fixed-order kernels for tiled input, and dequantizing for cuBLAS otherwise."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from htserve.checkpoint.tiles import TILE_COLUMNS, TILE_ROWS, column_tiles, row_tiles
from htserve.cuda import Gpu, Kernel, Long
from htserve.cuda.kernel import Argument
from htserve.layers.quantization.gguf.activations import TOKEN_GROUP, Activations
from htserve.layers.quantization.gguf.formats import type_macros
from htserve.layers.quantization.gguf.launches import (
    BUCKETS,
    STAGE_BYTES,
    Launch,
    Narrow,
    count_slices,
    default_launch,
)
from htserve.layers.quantization.gguf.linear import Linear
from htserve.planning.plan import Part

HERE = Path(__file__).parent
MAX_PARTS = 6  # as in parts.cuh
HEADROOM = 16.0  # weights are divided by this when cuBLAS returns fp16, which keeps its sums far from 65504


class TiledLinear(Linear):
    def __init__(self, parts: Sequence[Part], buffer: Tensor, workspace: Tensor, gpu: Gpu) -> None:
        super().__init__(parts)
        self._gpu, self._workspace = gpu, workspace
        held = [part for part in parts if part.n_rows]
        assert len(held) <= MAX_PARTS and all(part.stack is None for part in parts)
        types = sorted({part.type for part in held})
        self._heights = [row_tiles(part.n_rows) for part in held]
        self._tiles_wide = column_tiles(self.n_columns)
        self._matrix: list[Argument] = []  # PARTS_PARAMETERS, then the width
        for part, height in zip(held, self._heights, strict=True):
            self._matrix += [Long(buffer.data_ptr() + part.offset), height, types.index(part.type)]
        self._matrix += [Long(0), 0, 0] * (MAX_PARTS - len(held)) + [self._tiles_wide]
        self._buffer = buffer  # keeps those addresses valid

        self._macros = type_macros(types or ["F16"])
        self.n_slices = count_slices(self.n_rows, self.n_columns)
        self._dequantize = gpu.kernel(HERE / "decode.cu", "dequantize", **self._macros)
        self._lookup = gpu.kernel(HERE / "decode.cu", "lookup", **self._macros)
        self._add_slices = gpu.kernel(HERE / "finish.cu", "add_slices")
        self._gate = gpu.kernel(HERE / "finish.cu", "gate")
        self.can_gate = len(parts) == 2 and parts[0].n_rows == parts[1].n_rows
        self._launches: dict[int, tuple[Launch, Kernel]] = {}
        for bucket in BUCKETS:
            self.use(bucket, default_launch(bucket, 1 + self.can_gate))

    def use(self, bucket: int, launch: Launch) -> None:
        self._launches[bucket] = launch, launch.kernel(self._gpu, self._macros, self.n_slices)

    def product(self, x: Activations) -> Tensor:
        product = self._empty(x.n_tokens, self.width)
        if x.tiled:
            self._multiply(x, product, gated=False)
        else:
            self._multiply_dequantized(x, product, 1.0)
        return product

    def gated(self, x: Activations) -> Activations:
        assert self.can_gate
        result = Activations.empty(self._gpu, x.n_tokens, self.parts[0].n_rows, x.tiled)
        if x.tiled:
            self._multiply(x, result.data, gated=True)
        else:
            product, half = self._empty(x.n_tokens, self.width, torch.float16), self.width // 2
            self._multiply_dequantized(x, product, 1 / HEADROOM)
            self._gate((x.n_tokens, -(-half // 1024)), 128, product, half, HEADROOM, *result.arguments)
        return result

    def select(self, tiles: Tensor, x: Activations) -> Tensor:
        assert x.tiled and len(self.parts) == 1 and tiles.dtype == torch.int32
        product = self._empty(x.n_tokens, TILE_ROWS * len(tiles))
        launch, kernel = self._launches[TOKEN_GROUP]
        assert isinstance(launch, Narrow) and launch.rows == 1
        grid = -(-x.n_tokens // TOKEN_GROUP), -(-len(tiles) // launch.strips)
        output = product, product.shape[1], x.n_tokens, 0
        kernel(grid, 32 * launch.strips * self.n_slices, *self._matrix, x.data, *output, tiles, len(tiles), 0, 0)
        return product

    def lookup(self, ids: Tensor, first_row: int) -> Tensor:
        assert len(self.parts) == 1 and ids.dtype == torch.int32 and ids.is_contiguous()
        rows = self._empty(len(ids), self.n_columns)
        self._lookup(
            (len(ids), self._tiles_wide), 32, self._matrix[0], self.n_rows, self.n_columns, ids, first_row, rows
        )
        return rows

    def dequantize(self) -> Tensor:
        rows = self._empty(self.width, self._tiles_wide * TILE_COLUMNS, torch.float16)
        self._dequantize_rows(0, rows, 1.0)
        return torch.cat([rows[span, : self.n_columns] for span in self.spans]).float()

    def _multiply(self, x: Activations, y: Tensor, gated: bool) -> None:
        launch, kernel = next(chosen for bucket, chosen in self._launches.items() if x.n_tokens <= bucket)
        n_groups = -(-x.n_tokens // TOKEN_GROUP)
        n_strips = sum(-(-height // launch.rows) for height in self._heights)
        grid = -(-n_groups // launch.groups), -(-n_strips // launch.strips)
        output = y, y.shape[1], x.n_tokens, int(gated)
        if isinstance(launch, Narrow):
            threads = 32 * launch.strips * self.n_slices
            kernel(grid, threads, *self._matrix, x.data, *output, None, 0, launch.ahead, launch.sustain)
            return
        height, n_slices = sum(self._heights), min(self.n_slices, self._tiles_wide)
        slices = self._workspace if launch.split else None
        kernel(
            (*grid, n_slices if launch.split else 1),
            32 * launch.strips,
            *(*self._matrix, x.data, *output, n_slices, slices, height, launch.ahead),
            shared_bytes=2 * launch.groups * STAGE_BYTES,
        )
        if launch.split:
            self._add_slices((-(-height * n_groups // (16 if gated else 8)),), 256, slices, n_slices, height, *output)

    def _multiply_dequantized(self, x: Activations, product: Tensor, factor: float) -> None:
        """Goes through the workspace in as few, and as equal, runs of rows as fit there."""
        n_columns, height = self._tiles_wide * TILE_COLUMNS, self.width // TILE_ROWS
        n_runs = -(-height // (len(self._workspace) // (2 * TILE_ROWS * n_columns)))
        for run in range(n_runs):
            start, stop = (TILE_ROWS * (height * i // n_runs) for i in (run, run + 1))
            rows = self._workspace[: 2 * (stop - start) * n_columns].view(torch.float16).view(-1, n_columns)
            self._dequantize_rows(start, rows, factor)
            torch.mm(x.data, rows.T, out_dtype=product.dtype, out=product[:, start:stop])

    def _dequantize_rows(self, start: int, rows: Tensor, factor: float) -> None:
        n_tiles = len(rows) // TILE_ROWS * self._tiles_wide
        self._dequantize((-(-n_tiles // 4),), 128, *self._matrix, start // TILE_ROWS, n_tiles, factor, rows)

    def _empty(self, n_rows: int, n_columns: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(n_rows, n_columns, dtype=dtype, device=self._gpu.device)
