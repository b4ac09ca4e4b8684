"""From an image as people send it to the pixels that a tower takes."""

import base64
import hashlib
import io
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from PIL import Image, ImageOps
from PIL.Image import Resampling

from htserve.errors import UserError
from htserve.text.framing import Framing

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
MAX_PIXELS, MAX_SIDE = 1 << 26, 65_535  # a phone's 50 megapixels fit
MIN_FREE_TOKENS = 64
TOO_LARGE = f"it has over {MAX_PIXELS:,} pixels, or a side of over {MAX_SIDE:,}"
ADDRESS = re.compile(r"[^,]{0,4096}?[.:\\]")  # base64 has none of these


class Piece(NamedTuple):
    n_rows: int  # of tokens
    n_columns: int
    pixels: bytes  # RGB, row by row
    key: int  # stands for the pixels in the prefix cache; negative, as no token is


class Picture(NamedTuple):
    pieces: list[Piece]
    markup: str  # its text in a prompt, with a pad for each token of each piece

    @property
    def n_tokens(self) -> int:
        return sum(piece.n_rows * piece.n_columns for piece in self.pieces)


def open_image(source: str) -> Image.Image:
    """Reads only the header. Raises `UserError` with a clause that says what is wrong, as does `frame`."""
    if source.startswith("data:"):
        source = source.partition(",")[2]
    elif ADDRESS.match(source):
        raise UserError("this server never fetches a URL or opens a path, so send its bytes, as a data URL or base64")
    with _decoding():
        image = Image.open(io.BytesIO(base64.urlsafe_b64decode(source + "==")), formats=FORMATS)
    if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
        raise UserError(TOO_LARGE)
    return image


def frame(image: Image.Image, framing: Framing) -> Picture:
    with _decoding():
        image = _as_seen(image)
    parts, layout = CUTS[framing.cut](image, framing)
    pieces = [_piece(part, framing.token_side) for part in parts]
    pads = (framing.pad * (piece.n_rows * piece.n_columns) for piece in pieces)
    return Picture(pieces, layout.format(*pads))


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise UserError(TOO_LARGE) from None
    except Exception:  # a damaged file makes Pillow's readers raise all kinds
        raise UserError("it is not a whole PNG, JPEG, WebP or GIF file in base64") from None


def _as_seen(image: Image.Image) -> Image.Image:
    """Upright, in RGB, and on white. Of an animation, that is the first frame."""
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # 16 bits of grey, which a conversion would clip
        image = image.point(lambda level: level / 257)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _piece(image: Image.Image, token_side: int) -> Piece:
    n_rows, n_columns, pixels = image.height // token_side, image.width // token_side, image.tobytes()
    digest = hashlib.sha256(b"%d," % n_rows + pixels).digest()
    return Piece(n_rows, n_columns, pixels, ~(int.from_bytes(digest[:8]) >> 1))


# Each cut sizes an image as the model's own processor does. It gives the pieces, and text with a hole for each.

Cut = tuple[list[Image.Image], str]


def _square(image: Image.Image, framing: Framing) -> Cut:
    """Gemma 3's."""
    return [image.resize((framing.piece_side,) * 2, Resampling.BILINEAR)], f"{framing.before}{{}}{framing.after}"


def _free(image: Image.Image, framing: Framing) -> Cut:
    """Qwen's: the nearest size in whole tokens, within the least and the most of them."""
    exact = [side / framing.token_side for side in image.size]
    sides, area, most = [round(side) for side in exact], math.prod(exact), framing.max_tokens
    if math.prod(sides) > most:
        sides = [math.floor(side * math.sqrt(most / area)) for side in exact]
    elif math.prod(sides) < MIN_FREE_TOKENS:
        sides = [math.ceil(side * math.sqrt(max(MIN_FREE_TOKENS / area, 1))) for side in exact]
    return _in_tokens(image, sides, framing)


def _filling(image: Image.Image, framing: Framing) -> Cut:
    """Gemma 4's: as large as the most tokens allow."""
    factor = math.sqrt(framing.max_tokens * framing.token_side**2 / math.prod(image.size))
    return _in_tokens(image, [math.floor(factor * side / framing.token_side) for side in image.size], framing)


def _in_tokens(image: Image.Image, sides: list[int], framing: Framing) -> Cut:
    width, height = (framing.token_side * min(max(side, 1), framing.max_tokens) for side in sides)
    return [image.resize((width, height), Resampling.BICUBIC)], f"{framing.before}{{}}{framing.after}"


def _tiles(image: Image.Image, framing: Framing) -> Cut:
    """SmolVLM's: scaled to its longest side, stretched to whole tiles, and followed by a thumbnail."""
    side, order = framing.piece_side, 1 if image.width >= image.height else -1

    def resized(long: int, round_short: Callable[[int], int]) -> Image.Image:
        short = max(round_short(int(long / (max(image.size) / min(image.size)))), 1)
        return image.resize((long, short)[::order], Resampling.LANCZOS)  # type: ignore[arg-type]

    image = resized(framing.longest_side, lambda short: short + short % 2)
    image = resized(side * math.ceil(max(image.size) / side), lambda short: side * math.ceil(max(short, 1) / side))
    tiles, layout = [], ""
    for row in range(image.height // side if max(image.size) > side else 0):
        for column in range(image.width // side):
            tiles.append(image.crop((column * side, row * side, (column + 1) * side, (row + 1) * side)))
            layout += f"{framing.before}<row_{row + 1}_col_{column + 1}>{{}}"
        layout += "\n"
    layout += "\n" * bool(tiles) + f"{framing.before}<global-img>{{}}{framing.after}"
    return [*tiles, image.resize((side, side), Resampling.LANCZOS)], layout


CUTS = {"square": _square, "free": _free, "filling": _filling, "tiles": _tiles}
