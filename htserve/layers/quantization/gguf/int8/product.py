"""Quantizes a pass's tokens and a matrix into the workspace, and multiplies them there."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from msgspec import Struct
from torch import Tensor

from htserve.checkpoint.tiles import TILE_ROWS
from htserve.cuda import Gpu
from htserve.cuda.kernel import Argument
from htserve.cuda.target import Target
from htserve.layers.quantization.gguf.activations import TOKEN_GROUP, Activations
from htserve.specs.ffn import Activation

HERE = Path(__file__).parent
MAX_COLUMNS = 32 * 1024  # what one block of tokens.cu holds
WARP_SPAN, STAGE_COLUMNS = 64, 64  # a warp's rows and its tokens, and a stage's columns: see product.cu
BAND_TOKENS = 1024  # the blocks that run together keep to so many, and so share their operands in L2
SCALE_BYTES = 4


class Int8Launch(Struct, frozen=True):
    """See product.cu."""

    row_warps: int
    token_warps: int
    stages: int

    @property
    def shared_bytes(self) -> int:
        return self.stages * STAGE_COLUMNS * WARP_SPAN * (self.row_warps + self.token_warps)


def int8_launches(target: Target) -> list[Int8Launch]:
    """Those worth timing: two blocks to an SM, or one that copies less for its work. All give the same bits."""
    deep = [Int8Launch(2, 2, 3), Int8Launch(4, 2, 4)]
    return deep if deep[1].shared_bytes <= target.shared_bytes else [Int8Launch(2, 2, 2), Int8Launch(4, 2, 2)]


class TokenQuantizer:
    def __init__(self, gpu: Gpu) -> None:
        self._kernel = gpu.kernel(HERE / "tokens.cu", "quantize_tokens")

    def __call__(self, x: Activations, tokens: range, codes: Tensor, scales: Tensor) -> None:
        """`codes` has room for whole groups of tokens."""
        n_columns = x.data.shape[1]
        assert not x.tiled and x.squares is None and n_columns <= MAX_COLUMNS
        n_threads = 32 * -(-n_columns // 1024)
        self._kernel((len(tokens),), n_threads, x.data[tokens.start], n_columns, x.scale, codes, scales)


class Int8Product:
    """`matrix` and `macros` are those of a `TiledLinear` of `height` rows of tiles."""

    def __init__(
        self,
        gpu: Gpu,
        launch: Int8Launch,
        matrix: Sequence[Argument],
        macros: dict[str, str],
        height: int,
        activation: Activation,
        workspace: Tensor,
    ) -> None:
        self.launch = launch
        self._gpu, self._matrix, self._height, self._workspace = gpu, matrix, height, workspace
        self._quantize_tokens = TokenQuantizer(gpu)
        self._quantize_weights = gpu.kernel(HERE / "weights.cu", "quantize_weights", **macros)
        blocking = {"ROW_WARPS": launch.row_warps, "TOKEN_WARPS": launch.token_warps, "STAGES": launch.stages}
        self._multiply = gpu.kernel(HERE / "product.cu", "multiply_int8", GLU=activation, **blocking)

    def __call__(self, x: Activations, y: Tensor, gated: bool) -> None:
        """Fills the fp32 product, or the data of the gated result. Tokens take up to half of the workspace."""
        n_columns = x.data.shape[1]
        row_bytes = n_columns + SCALE_BYTES
        for tokens in _runs(x.n_tokens, TOKEN_GROUP, len(self._workspace) // 2 // row_bytes):
            *token_operand, room = _operand(self._workspace, len(tokens) + -len(tokens) % TOKEN_GROUP, n_columns)
            self._quantize_tokens(x, tokens, *token_operand)
            for strips in _runs(self._height, 2, len(room) // (TILE_ROWS * row_bytes)):  # a gate stays with its part
                *weight_operand, _ = _operand(room, TILE_ROWS * len(strips), n_columns)
                self._quantize_weights((len(strips),), 128, *self._matrix, strips.start, int(gated), *weight_operand)
                corner = y[tokens.start, TILE_ROWS * strips.start // (2 if gated else 1)]
                operands: list[Argument] = [*weight_operand, len(strips), *token_operand, len(tokens), n_columns]
                self._multiply(
                    self._grid(TILE_ROWS * len(strips), len(tokens)),
                    32 * self.launch.row_warps * self.launch.token_warps,
                    *operands,
                    *(corner, y.stride(0), int(gated), self._gpu.n_saturated),
                    shared_bytes=self.launch.shared_bytes,
                )

    def _grid(self, n_rows: int, n_tokens: int) -> tuple[int, int, int]:
        n_bands, n_blocks = -(-n_tokens // BAND_TOKENS), -(-n_tokens // (WARP_SPAN * self.launch.token_warps))
        return -(-n_blocks // n_bands), -(-n_rows // (WARP_SPAN * self.launch.row_warps)), n_bands


def _runs(count: int, unit: int, most: int) -> Iterator[range]:
    """As few, and as equal, runs of whole units as keep to `most`. The last may end inside a unit."""
    n_units = -(-count // unit)
    n_runs = -(-n_units // (most // unit))
    bounds = (min(count, unit * (n_units * run // n_runs)) for run in range(n_runs + 1))
    return (range(start, stop) for start, stop in pairwise(bounds))


def _operand(room: Tensor, n_rows: int, n_columns: int) -> tuple[Tensor, Tensor, Tensor]:
    """Its codes, its scales, and the room that is left."""
    n_codes = n_rows * n_columns
    end = n_codes + SCALE_BYTES * n_rows
    return room[:n_codes], room[n_codes:end], room[end:]
