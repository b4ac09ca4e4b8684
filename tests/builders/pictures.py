"""Images for tests."""

import base64
import io

import numpy as np
from PIL import Image

from tests.builders import seeded


def picture(width, height, seed=0):
    """Smooth, as photographs are."""
    coarse = 128 + 80 * seeded.normal((5, 7, 3), seed, "picture")
    return Image.fromarray(coarse.clip(0, 255).astype(np.uint8)).resize((width, height), Image.Resampling.BICUBIC)


def encoded(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return base64.b64encode(file.getvalue()).decode()
