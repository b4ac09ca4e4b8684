"""How a model wants an image cut, and marked in its prompt."""

from typing import Literal

from msgspec import Struct


class Framing(Struct, frozen=True):
    """An image becomes one or more *pieces*. The tower encodes each alone, to a token for each square of its pixels."""

    cut: Literal["free", "filling", "square", "tiles"]  # see text/images.py
    pad: str  # the token that stands in the place of each square
    before: str
    after: str
    token_side: int = 0  # pixels
    max_tokens: int = 0  # of a piece
    piece_side: int = 0  # pixels, as in training
    longest_side: int = 0  # of an image that is cut into tiles
