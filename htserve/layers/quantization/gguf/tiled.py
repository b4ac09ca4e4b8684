"""A matrix on a GPU: fixed-order kernels for tiled input, and otherwise dequantizing for cuBLAS, or int8."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from htserve.checkpoint.tiles import TILE_COLUMNS, TILE_ROWS, column_tiles, row_tiles
from htserve.cuda import Gpu, Kernel, Long
from htserve.cuda.kernel import Argument
from htserve.layers.quantization.gguf.activations import GLU_HEADROOM, TOKEN_GROUP, Activations
from htserve.layers.quantization.gguf.formats import type_macros
from htserve.layers.quantization.gguf.halves import HEADROOM, Widen
from htserve.layers.quantization.gguf.int8.product import Int8Launch, Int8Product
from htserve.layers.quantization.gguf.launches import (
    BUCKETS,
    SELECTING,
    UNSPLIT,
    Launch,
    Narrow,
    Wide,
    candidates,
    count_slices,
    count_turns,
)
from htserve.layers.quantization.gguf.linear import Buffer, Linear
from htserve.planning.plan import Part
from htserve.specs.ffn import Activation

HERE = Path(__file__).parent
MAX_PARTS = 6  # as in parts.cuh
NO_NORM = None, None, 0, None, None  # the bias, the stream, its stride, the norm's weights and the counters
Run = tuple[slice, Tensor]  # some columns of the product, and the fp16 rows of the matrix that give them


class TiledLinear(Linear):
    """Calibration sets `launches`, by bucket of tokens; `half_sums`, with which cuBLAS sums in fp16; and `int8`."""

    def __init__(
        self, parts: Sequence[Part], buffer: Buffer, workspace: Tensor, gpu: Gpu, activation: Activation = "swiglu"
    ) -> None:
        super().__init__(parts, activation)
        self._gpu, self._buffer, self._workspace = gpu, buffer, workspace
        held = [part for part in parts if part.n_rows]
        assert len(held) <= MAX_PARTS and all(part.stack is None for part in parts)
        types = sorted({part.type for part in held or parts})
        self._macros = type_macros(types)
        self._heights = [row_tiles(part.n_rows) for part in held]
        self._tiles_wide = column_tiles(self.n_columns)
        self._matrix: list[Argument] = []  # PARTS_PARAMETERS, then the width
        for part, height in zip(held, self._heights, strict=True):
            self._matrix += (
                Long(buffer[part.offset : part.offset + part.n_bytes].data_ptr()),
                height,
                types.index(part.type),
            )
        self._matrix += [Long(0), 0, 0] * (MAX_PARTS - len(held)) + [self._tiles_wide]

        self.can_gate = len(parts) == 2 and parts[0].n_rows == parts[1].n_rows
        self.n_slices = count_slices(self.n_rows, self.n_columns, self.can_gate)
        turns = count_turns(sum(self._heights), self.n_slices, self.can_gate, gpu.n_sms)
        self.candidates = {
            bucket: candidates(bucket, self.can_gate, self.n_slices, turns, gpu.target) for bucket in BUCKETS
        }
        self.launches = {bucket: launches[0] for bucket, launches in self.candidates.items()}
        self.half_sums = False
        self.int8: Int8Product | None = None  # takes cuBLAS's place
        self._kernels: dict[Launch, Kernel] = {}
        self._dequantize = gpu.kernel(HERE / "decode.cu", "dequantize", **self._macros)
        self._lookup = gpu.kernel(HERE / "decode.cu", "lookup", **self._macros)
        self._add_slices = gpu.kernel(HERE / "finish.cu", "add_slices", GLU=activation)
        self._gate = gpu.kernel(HERE / "finish.cu", "gate", GLU=activation)
        self._widen = Widen(gpu)

    def kernel(self, launch: Launch) -> Kernel:
        if launch not in self._kernels:
            self._kernels[launch] = launch.kernel(self._gpu, self._macros | {"GLU": self.activation}, self.n_slices)
        return self._kernels[launch]

    def use_int8(self, launch: Int8Launch | None) -> None:
        matrix = self._matrix, self._macros, sum(self._heights), self.activation
        self.int8 = Int8Product(self._gpu, launch, *matrix, self._workspace) if launch else None

    def product(self, x: Activations) -> Tensor:
        product = self._empty(x.n_tokens, self.width)
        if x.tiled:
            self._multiply(x, product)
        elif self.int8:
            self.int8(x, product, gated=False)
        elif self.half_sums:
            self._widen(self._halves(x.data, self._runs(x.scale / HEADROOM)), product)
        else:
            _multiply_runs(x.data, self._runs(x.scale), product)
        return product

    def half_slabs(self, x: Activations, n_slabs: int) -> Iterable[Tensor]:
        if x.tiled or self.int8 or self._count_runs() > 1:
            return super().half_slabs(x, n_slabs)
        runs = list(self._runs(x.scale / HEADROOM))
        return (self._halves(tokens, runs) for tokens in x.data.tensor_split(n_slabs))

    def gated(self, x: Activations) -> Activations:
        assert self.can_gate and x.n_columns == self.n_columns
        result = Activations.empty(self._gpu, x.n_tokens, self.parts[0].n_rows, x.tiled, GLU_HEADROOM)
        if x.tiled:
            self._multiply(x, result.data, gated=True)
        elif self.int8:
            self.int8(x, result.data, gated=True)
        else:
            halves, n_columns = self._halves(x.data, self._runs(x.scale / HEADROOM)), self.width // 2
            grid = x.n_tokens, -(-n_columns // 1024)
            self._gate(grid, 128, halves, n_columns, HEADROOM, *result.arguments, self._gpu.n_saturated)
        return result

    def add_and_norm(self, x: Activations, bias: Tensor | None, stream: Tensor, weight: Tensor, y: Activations) -> None:
        """stream += product + bias, then y = rms(stream) * weight. Both are tiled, and `y.squares` start at zero.

        No block sees a whole row, so each only adds its squares to the row's count, and the next product divides.
        """
        assert x.tiled and x.squares is None and self.width == stream.shape[1]
        self._multiply(x, y.data, norm=(bias, stream, stream.stride(0), weight, y.squares))

    def select(self, tiles: Tensor, x: Activations) -> Tensor:
        assert x.tiled and len(self.parts) == 1 and tiles.dtype == torch.int32 and tiles.is_contiguous()
        product = self._empty(x.n_tokens, TILE_ROWS * len(tiles))
        grid = -(-x.n_tokens // TOKEN_GROUP), len(tiles)
        arguments = *self._matrix, x.data, *self._product_arguments(x, product, False, NO_NORM), SELECTING.prefetch
        self.kernel(SELECTING)(grid, 32 * self.n_slices, *arguments, tiles)
        return product

    def lookup(self, ids: Tensor, first_row: int) -> Tensor:
        assert len(self.parts) == 1 and ids.dtype == torch.int32 and ids.is_contiguous()
        rows, tiles = self._empty(len(ids), self.n_columns), self._matrix[0]
        self._lookup((len(ids), self._tiles_wide), 32, tiles, self.n_rows, self.n_columns, ids, first_row, rows)
        return rows

    def dequantize(self) -> Tensor:
        rows = self._empty(self.width, self._tiles_wide * TILE_COLUMNS, torch.float16)
        self._dequantize_rows(0, rows, 1.0)
        return torch.cat([rows[span, : self.n_columns] for span in self.spans]).float()

    def _multiply(self, x: Activations, y: Tensor, gated: bool = False, norm: Sequence[Argument] = NO_NORM) -> None:
        n_groups, height = -(-x.n_tokens // TOKEN_GROUP), self.width // TILE_ROWS
        n_slices = min(self.n_slices, self._tiles_wide)
        launch = self.launches[next((bucket for bucket in BUCKETS if x.n_tokens <= bucket), BUCKETS[-1])]
        slices_bytes = 4 * n_slices * self.width * n_groups * TOKEN_GROUP
        if isinstance(launch, Wide) and launch.split and slices_bytes > len(self._workspace):
            launch = UNSPLIT
        n_strips = sum(-(-height // launch.strip_height) for height in self._heights)
        grid = -(-n_groups // launch.groups), -(-n_strips // launch.strips)
        kernel, output = self.kernel(launch), self._product_arguments(x, y, gated, norm)
        arguments = *self._matrix, x.data, *output, launch.prefetch
        if isinstance(launch, Narrow):
            kernel(grid, 32 * launch.strips * self.n_slices, *arguments, None)
            return
        kernel(
            (*grid, n_slices if launch.split else 1),
            32 * launch.strips,
            *(*arguments, n_slices, height, self._workspace),
            shared_bytes=launch.shared_bytes,
        )
        if launch.split:
            n_places = height // (2 if gated else 1)
            self._add_slices((-(-n_places // 8), n_groups), 256, self._workspace, n_slices, height, *output)

    def _halves(self, tokens: Tensor, runs: Iterable[Run]) -> Tensor:
        product = self._empty(len(tokens), self.width, torch.float16)
        with accumulating_in_half(self.half_sums):
            _multiply_runs(tokens, runs, product)
        return product

    def _count_runs(self) -> int:
        n_fitting = len(self._workspace) // (2 * TILE_ROWS * TILE_COLUMNS * self._tiles_wide)
        return -(-(self.width // TILE_ROWS) // n_fitting)

    def _runs(self, factor: float) -> Iterator[Run]:
        """The matrix times `factor`, in as few and as equal runs as fit the workspace. Each overwrites the last."""
        n_columns, height, n_runs = self._tiles_wide * TILE_COLUMNS, self.width // TILE_ROWS, self._count_runs()
        for run in range(n_runs):
            start, stop = (TILE_ROWS * (height * i // n_runs) for i in (run, run + 1))
            rows = self._workspace[: 2 * (stop - start) * n_columns].view(torch.float16).view(-1, n_columns)
            self._dequantize_rows(start, rows, factor)
            yield slice(start, stop), rows

    def _dequantize_rows(self, start: int, rows: Tensor, factor: float) -> None:
        n_tiles = len(rows) // TILE_ROWS * self._tiles_wide
        self._dequantize((-(-n_tiles // 4),), 128, *self._matrix, start // TILE_ROWS, n_tiles, factor, rows)

    def _empty(self, n_rows: int, n_columns: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(n_rows, n_columns, dtype=dtype, device=self._gpu.device)

    def _product_arguments(self, x: Activations, y: Tensor, gated: bool, norm: Sequence[Argument]) -> list[Argument]:
        """PRODUCT_PARAMETERS of product.cuh."""
        return [y, y.shape[1], x.n_tokens, int(gated), *x.scaling, *norm, self._gpu.n_saturated]


def _multiply_runs(tokens: Tensor, runs: Iterable[Run], product: Tensor) -> None:
    for columns, rows in runs:
        torch.mm(tokens, rows.T, out_dtype=product.dtype, out=product[:, columns])


@contextmanager
def accumulating_in_half(allowed: bool) -> Iterator[None]:
    torch.backends.cuda.matmul.allow_fp16_accumulation = allowed
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False
