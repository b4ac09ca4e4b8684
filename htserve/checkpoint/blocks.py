"""The tensor types that htserve decodes. The gguf package has these figures too, but is slow to import."""

from typing import NamedTuple


class Block(NamedTuple):
    id: int  # the type's number in a file
    size: int  # weights in a block
    n_bytes: int


BLOCKS = {
    "F32": Block(0, 1, 4),
    "F16": Block(1, 1, 2),
    "BF16": Block(30, 1, 2),
    "Q4_0": Block(2, 32, 18),
    "Q4_1": Block(3, 32, 20),
    "Q5_0": Block(6, 32, 22),
    "Q5_1": Block(7, 32, 24),
    "Q8_0": Block(8, 32, 34),
    "Q2_K": Block(10, 256, 84),
    "Q3_K": Block(11, 256, 110),
    "Q4_K": Block(12, 256, 144),
    "Q5_K": Block(13, 256, 176),
    "Q6_K": Block(14, 256, 210),
    "IQ1_S": Block(19, 256, 50),
    "IQ1_M": Block(29, 256, 56),
    "IQ2_XXS": Block(16, 256, 66),
    "IQ2_XS": Block(17, 256, 74),
    "IQ2_S": Block(22, 256, 82),
    "IQ3_XXS": Block(18, 256, 98),
    "IQ3_S": Block(21, 256, 110),
    "IQ4_NL": Block(20, 32, 18),
    "IQ4_XS": Block(23, 256, 136),
    "TQ1_0": Block(34, 256, 54),
    "TQ2_0": Block(35, 256, 66),
    "MXFP4": Block(39, 32, 17),
    "NVFP4": Block(40, 64, 36),
}
NEWER_BLOCKS = {"Q1_0": Block(41, 128, 18), "Q2_0": Block(42, 64, 18), "F8_E4M3": Block(43, 1, 1)}  # than that package

TOKEN_MAP, TOKEN_MAP_TYPE = "d2t", "I64"  # a drafter's, and the one tensor that holds integers
STORED = BLOCKS | NEWER_BLOCKS | {TOKEN_MAP_TYPE: Block(27, 1, 8)}

# No file has these. They are how a rank holds a matrix with a `.scale`: see layers/quantization/gguf/scaled.py.
SCALED_BLOCKS = {"NVFP4_SCALED": Block(-1, 64, 38), "F8_E4M3_SCALED": Block(-1, 32, 34)}
HELD = STORED | SCALED_BLOCKS


def row_bytes(type: str, n_columns: int) -> int:
    """The bytes that `n_columns` weights, a whole number of blocks, take."""
    block = HELD[type]
    return n_columns // block.size * block.n_bytes
