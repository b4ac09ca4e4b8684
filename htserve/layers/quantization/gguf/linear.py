"""A matrix as layers see it, and its plain twin."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear

from htserve.checkpoint.tiles import TILE_ROWS, row_tiles
from htserve.cuda.segments import Segments
from htserve.layers.glu import GLUS
from htserve.layers.quantization.gguf.activations import Activations
from htserve.layers.quantization.gguf.halves import narrowed
from htserve.planning.plan import Part
from htserve.specs.ffn import Activation

Buffer = Tensor | Segments  # a layout's bytes


class Linear(ABC):
    """Parts that share one input, each in its own type. For tiled input, a token's bits never depend on its batch."""

    def __init__(self, parts: Sequence[Part], activation: Activation) -> None:
        self.parts, self.activation = tuple(parts), activation
        self.n_columns = parts[0].n_columns
        self.n_rows = sum(part.n_rows for part in parts)
        self.spans: list[slice] = []  # each part's place in a row of the product, where it starts on a tile
        self.width = 0
        for part in parts:
            self.spans.append(slice(self.width, self.width + part.n_rows))
            self.width += row_tiles(part.n_rows) * TILE_ROWS

    def __call__(self, x: Activations) -> list[Tensor]:
        """fp32 [n_tokens, part.n_rows] for each part: 16-byte aligned views of one buffer."""
        assert x.n_columns == self.n_columns
        product = self.product(x)
        return [product[:, span] for span in self.spans]

    @abstractmethod
    def product(self, x: Activations) -> Tensor:
        """fp32 [n_tokens, width], zero between the parts."""

    def half_slabs(self, x: Activations, n_slabs: int) -> Iterable[Tensor]:
        """The product as in halves.py, cut by `tensor_split`. A subclass may make each only when it is asked for."""
        return narrowed(self.product(x)).tensor_split(n_slabs)

    @abstractmethod
    def gated(self, x: Activations) -> Activations:
        """The activation of part 0 as the gate and part 1, tiled if `x` is."""

    @abstractmethod
    def select(self, tiles: Tensor, x: Activations) -> Tensor:
        """fp32 [n_tokens, 16 n]: the product with these int32 [n] 16-row tiles of the one part. `x` is tiled."""

    @abstractmethod
    def lookup(self, ids: Tensor, first_row: int) -> Tensor:
        """fp32 [n, n_columns]: the rows `ids - first_row` of the one part, and zeros where it has no such row."""

    @abstractmethod
    def dequantize(self) -> Tensor:
        """fp32 [n_rows, n_columns]: the parts, one below the other."""


class PlainLinear(Linear):
    """Over a CPU rank's buffer, which holds fp32 matrices."""

    def __init__(self, parts: Sequence[Part], buffer: Buffer, activation: Activation = "swiglu") -> None:
        super().__init__(parts, activation)
        self._matrices = [floats(buffer, part.offset, (part.n_rows, part.n_columns)) for part in parts]
        self._bands = [_bands(matrix) for matrix in self._matrices]

    def product(self, x: Activations) -> Tensor:
        columns, pieces = x.data.T, []
        for bands in self._bands:
            pieces.append(torch.bmm(bands, columns.expand(bands.shape[0], -1, -1)).view(-1, x.n_tokens))
            if n_spare := -pieces[-1].shape[0] % TILE_ROWS:
                pieces.append(torch.zeros(n_spare, x.n_tokens))
        return torch.cat(pieces).T.contiguous()

    def gated(self, x: Activations) -> Activations:
        return Activations.of(None, GLUS[self.activation](*self(x)), x.tiled)

    def select(self, tiles: Tensor, x: Activations) -> Tensor:
        rows = tiles[:, None] * TILE_ROWS + torch.arange(TILE_ROWS)
        return linear(x.data, self.lookup(rows.flatten(), 0))

    def lookup(self, ids: Tensor, first_row: int) -> Tensor:
        (matrix,), rows = self._matrices, ids - first_row
        present = (rows >= 0) & (rows < self.n_rows)
        return matrix[rows * present].masked_fill_(~present[:, None], 0)

    def dequantize(self) -> Tensor:
        return torch.cat(self._matrices)


def _bands(matrix: Tensor) -> Tensor:
    """BLAS leaves a product with a few tokens to one thread, so each thread gets a band of rows as a batch."""
    n_bands = math.gcd(len(matrix), torch.get_num_threads())
    return matrix.view(n_bands, len(matrix) // n_bands, matrix.shape[1])


def floats(buffer: Buffer, offset: int, shape: tuple[int, ...]) -> Tensor:
    """An fp32 view of the flat buffer."""
    return buffer[offset : offset + 4 * torch.Size(shape).numel()].view(torch.float32).view(shape)
