"""The size of a matrix on a CPU, where it lies in panels: the GGUF blocks of 16 rows, interleaved word by word."""

from htserve.checkpoint.blocks import row_bytes
from htserve.checkpoint.tiles import TILE_ROWS, row_tiles

PANELS_VERSION = 1  # snapshots hold panels, so raise this whenever their bytes change order
GROUP = 32  # columns that share the scale of their int8 activations; rows of floats are padded to whole groups


def column_groups(n_columns: int) -> int:
    return -(-n_columns // GROUP)


def panel_bytes(type: str, n_rows: int, n_columns: int) -> int:
    """The same as in the file, once the matrix is padded to whole panels."""
    return row_tiles(n_rows) * TILE_ROWS * row_bytes(type, GROUP * column_groups(n_columns))
