"""Images as people send them."""

import struct
import zlib
from base64 import b64decode, b64encode

import numpy as np
import pytest
from PIL import ExifTags, Image

from htserve.errors import UserError
from htserve.text.framing import Framing
from htserve.text.images import frame, open_image
from htserve.text.template import Template
from tests.builders.pictures import encoded, picture

FREE = Framing("free", "#", "<", ">", token_side=8, max_tokens=2048)
FILLING = Framing("filling", "#", "<", ">", token_side=8, max_tokens=280)
TILES = Framing("tiles", "#", "<", ">", token_side=16, max_tokens=4, piece_side=32, longest_side=128)
SOURCE = picture(96, 64)


def seen(source):
    (piece,) = frame(open_image(source), FREE).pieces
    return np.frombuffer(piece.pixels, np.uint8).reshape(8 * piece.n_rows, 8 * piece.n_columns, 3).astype(int)


def sideways():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return encoded(SOURCE.rotate(90, expand=True), "JPEG", exif=exif, quality=95)


GREY = SOURCE.convert("L")
CASES = {
    "png in a data URL": (f"data:image/png;base64,{encoded(SOURCE)}", SOURCE),
    "a wrong media type": (f"data:text/plain;base64,{encoded(SOURCE, 'WEBP', quality=95)}", SOURCE),
    "lines, no padding": ("\n".join(encoded(SOURCE).rstrip("=").replace("/", "/ ").split()), SOURCE),
    "rotated by EXIF": (sideways(), SOURCE),
    "CMYK": (encoded(SOURCE.convert("CMYK"), "JPEG", quality=95), SOURCE),
    "grey": (encoded(GREY), GREY),
    "16 bits": (encoded(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY),
    "animated": (encoded(GREY, "GIF", save_all=True, append_images=[GREY.rotate(180)]), GREY),
    "transparent": (encoded(Image.new("RGBA", (96, 64), (0, 0, 0, 0))), Image.new("L", (96, 64), 255)),
    "a clear colour": (encoded(Image.new("P", (96, 64), 0), transparency=0), Image.new("L", (96, 64), 255)),
}


@pytest.mark.parametrize("case", CASES)
def test_the_model_sees_what_a_viewer_shows(case):
    source, shown = CASES[case]
    assert np.abs(seen(source) - np.asarray(shown.convert("RGB"))).mean() < 3


@pytest.mark.parametrize("framing", [FREE, FILLING, TILES])
@pytest.mark.parametrize("size", [(1, 1), (60_000, 1), (3, 9000), (1000, 700)])
def test_any_shape_keeps_within_a_pieces_tokens(framing, size):
    pieces, markup = frame(open_image(encoded(Image.new("1", size))), framing)
    sizes = [piece.n_rows * piece.n_columns for piece in pieces]
    assert 0 < min(sizes) <= max(sizes) <= framing.max_tokens and markup.count("#") == sum(sizes)


def test_tiles_are_named_by_row_and_column_and_followed_by_a_thumbnail():
    markup = frame(open_image(encoded(picture(20, 70))), TILES).markup
    rows = "".join(f"<<row_{row}_col_1>####<<row_{row}_col_2>####\n" for row in range(1, 5))
    assert markup == rows + "\n<<global-img>####>"


def test_the_key_is_that_of_the_pixels_and_their_shape():
    def key(image, format="PNG", **options):
        return frame(open_image(encoded(image, format, **options)), FREE).pieces[0].key

    touched = SOURCE.copy()
    touched.putpixel((95, 63), (1, 2, 3))
    assert key(SOURCE) == key(SOURCE, "WEBP", lossless=True) != key(touched)
    assert key(Image.new("L", (96, 64))) != key(Image.new("L", (64, 96)))


def claiming(width, height):
    """A small PNG whose header says otherwise."""
    file = bytearray(b64decode(encoded(SOURCE)))
    file[16:24] = struct.pack(">II", width, height)
    file[29:33] = struct.pack(">I", zlib.crc32(file[12:29]))
    return b64encode(file).decode()


@pytest.mark.parametrize(
    ("source", "words"),
    [
        *((place, "never fetches") for place in ["https://example.com/a.png", "file:///a", "/tmp/a.png", r"C:\a"]),
        *((claiming(*size), "pixels") for size in [(9000, 9000), (70_000, 1), (50_000, 50_000)]),
        *(
            (source, "not a whole")
            for source in ["", "data:", "A", "é", encoded(SOURCE)[:400], encoded(SOURCE, "TIFF")]
        ),
    ],
    ids=lambda value: value[:20],
)
def test_refusals(source, words):
    with pytest.raises(UserError, match=words):
        frame(open_image(source), FREE)


def test_a_template_that_takes_only_parts_is_given_them():
    source = "{% for message in messages %}{% for part in message.content %}{{ part.text }}{% endfor %}|{% endfor %}"
    assert Template(source, {}).render([{"role": "user", "content": text} for text in ("a", "b")]) == "a|b|"
