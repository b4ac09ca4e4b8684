"""The host memory through which a card and the CPU hand each other a product's input and its result."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from htserve.checkpoint.panels import column_groups
from htserve.checkpoint.tiles import TILE_COLUMNS, TILE_ROWS, column_tiles, row_tiles
from htserve.cuda.pinned import PinnedRegion
from htserve.layers.quantization.gguf.activations import TOKEN_GROUP
from htserve.layers.quantization.gguf.panels.matrices import FLOAT_GROUP_BYTES, QUANTIZED_GROUP_BYTES
from htserve.planning.plan import Part


class Mailbox:
    """One serves all of a rank's products, since its stream takes them in turn. Graphs hold its addresses."""

    def __init__(self, matrices: Sequence[Sequence[Part]], n_tokens: int, device: torch.device) -> None:
        n_tokens += -n_tokens % TOKEN_GROUP
        n_columns = TILE_COLUMNS * max(column_tiles(parts[0].n_columns) for parts in matrices)
        width = TILE_ROWS * max(sum(row_tiles(part.n_rows) for part in parts) for parts in matrices)
        sizes = [4 * n_tokens * width, 2 * n_tokens * n_columns, 8 * n_tokens]
        self._pinned = PinnedRegion(sum(sizes), device)
        product, halves, squares = self._pinned.tensor.split(sizes)
        self._product, self._halves = product.view(torch.float32), halves.view(torch.float16)
        self.squares = squares.view(torch.int64)
        self._rows = torch.empty(n_tokens * n_columns)
        token_bytes = (QUANTIZED_GROUP_BYTES + FLOAT_GROUP_BYTES) * column_groups(n_columns)
        self.scratch = torch.empty(n_tokens, token_bytes, dtype=torch.uint8)

    def halves(self, *shape: int) -> Tensor:
        """The input, as the card has it."""
        return _front(self._halves, shape)

    def rows(self, n_tokens: int, n_columns: int) -> Tensor:
        """The input in fp32, with columns up to whole tiles."""
        return _front(self._rows, (n_tokens, TILE_COLUMNS * column_tiles(n_columns)))

    def product(self, n_tokens: int, width: int) -> Tensor:
        return _front(self._product, (n_tokens, width))


def _front(flat: Tensor, shape: tuple[int, ...]) -> Tensor:
    return flat[: math.prod(shape)].view(shape)
