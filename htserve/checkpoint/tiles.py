"""The size of a matrix on a GPU, where it lies in tiles: its GGUF blocks' bits, in the order that kernels read."""

from htserve.checkpoint.blocks import row_bytes

REPACK_VERSION = 2  # snapshots hold tiles, so raise this whenever a type's tile changes
TILE_ROWS = 16
TILE_COLUMNS = 256


def row_tiles(n_rows: int) -> int:
    return -(-n_rows // TILE_ROWS)


def column_tiles(n_columns: int) -> int:
    return -(-n_columns // TILE_COLUMNS)


def tiled_bytes(type: str, n_rows: int, n_columns: int) -> int:
    """The same as in the file, once the matrix is padded to whole tiles. Always a multiple of 32."""
    return row_tiles(n_rows) * column_tiles(n_columns) * TILE_ROWS * row_bytes(type, TILE_COLUMNS)
