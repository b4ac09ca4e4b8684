"""A head at two bits a weight, which finds the few tiles in which a drafter need look for its token.

Rows and tokens are rotated as for int8 prefill, which makes every row's values normal. A product is then off by a third
of the logits' spread, and a likely token's tile stays among the best few hundred.

It has no memory of its own: it borrows that of prefill's temporaries, and is drawn again when it has given that back.
"""

from pathlib import Path

import torch
from torch import Tensor

from htserve.checkpoint.tiles import TILE_COLUMNS, TILE_ROWS, column_tiles, row_tiles
from htserve.cuda import Gpu
from htserve.layers.quantization.gguf.activations import TOKEN_GROUP, Activations
from htserve.layers.quantization.gguf.formats import type_macros
from htserve.layers.quantization.gguf.int8.product import TokenQuantizer
from htserve.planning.plan import Part

SOURCE = Path(__file__).with_suffix(".cu")
WARPS = 4  # as in sketch.cu
PIECE_HEIGHT = 1024  # rows of tiles. Between the tensors that outlive a pass there may be no room for the whole.
LOTS = 32  # Tiles are dealt into so many, and each gives its best: that needs no sorting of all.
PICKS, LEAST_PICKS = 16, 4  # from a lot: for all tokens together, and for each
MIN_HEAD_BYTES = 128 << 20  # a smaller one is read in the time of the further launches


def sketch_bytes(part: Part) -> int:
    return row_tiles(part.n_rows) * _strip_bytes(part)


def is_worth_sketching(part: Part) -> bool:
    return part.n_bytes >= max(MIN_HEAD_BYTES, 2 * sketch_bytes(part))


class Sketch:
    MAX_TOKENS = TOKEN_GROUP  # more share a read of the head well enough

    def __init__(self, gpu: Gpu, part: Part, tiles: Tensor) -> None:
        """`tiles` are the part's bytes, which may arrive later."""
        self._gpu, self._height, self._strip_bytes = gpu, row_tiles(part.n_rows), _strip_bytes(part)
        self.n_bytes = sketch_bytes(part)
        self._sources = tiles.view(self._height, -1).split(PIECE_HEIGHT)
        self._pieces: list[Tensor] = []
        self._addresses = torch.zeros(len(self._sources), dtype=torch.int64, device=gpu.device)
        shape = {"TILES_WIDE": column_tiles(part.n_columns), "TILES_HIGH": self._height}
        macros = {**type_macros([part.type]), **shape, "PIECE_HEIGHT": PIECE_HEIGHT, "LOTS": LOTS}
        self._draw = gpu.kernel(SOURCE, "draw", **macros)
        self._estimate = gpu.kernel(SOURCE, "estimate", **macros)
        self._pick = gpu.kernel(SOURCE, "pick", **macros)
        self._quantize = TokenQuantizer(gpu)

    def draw(self) -> None:
        """Unless it is there. Not within a graph."""
        if not self._pieces:
            self._pieces = [self._empty(len(it), self._strip_bytes, dtype=torch.uint8) for it in self._sources]
            for source, piece, address in zip(self._sources, self._pieces, self._addresses, strict=True):
                self._draw((len(source),), 32 * WARPS, source, piece, address)

    def erase(self) -> None:
        self._pieces = []

    def best_tiles(self, rows: Tensor) -> Tensor:
        """int32 [n]: the best for each of these fp32 rows in turn. It must have been drawn when this runs."""
        x, n_tokens = Activations.of(self._gpu, rows, tiled=False), len(rows)
        assert n_tokens <= self.MAX_TOKENS and self._height >= LOTS
        codes = self._empty(TOKEN_GROUP, x.data.shape[1], dtype=torch.uint8)
        self._quantize(x, range(n_tokens), codes, self._empty(n_tokens, dtype=torch.float32))
        keys = self._empty(n_tokens, LOTS, -(-self._height // LOTS))
        self._estimate((-(-self._height // WARPS),), 32 * WARPS, self._addresses, codes, n_tokens, keys)
        count = max(PICKS // n_tokens, LEAST_PICKS)
        best = self._empty(n_tokens * LOTS * count)
        self._pick((LOTS, n_tokens), 32, keys, count, best)
        return best

    def _empty(self, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self._gpu.device)


def _strip_bytes(part: Part) -> int:
    return TILE_ROWS * (4 + column_tiles(part.n_columns) * TILE_COLUMNS // 4)
