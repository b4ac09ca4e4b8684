"""Random values that no library's version changes: they come from SHAKE-256 (FIPS 202) by exact arithmetic.

Each draw has a `key` of its own, such as a seed and a tensor's name, so it does not depend on what else is drawn.
"""

import hashlib
import math

import numpy as np

BYTE_VARIANCE = (256**2 - 1) / 12


def _stream(key, dtype, count):
    digest = hashlib.shake_256(" ".join(map(str, key)).encode()).digest(count * np.dtype(dtype).itemsize)
    return np.frombuffer(digest, dtype)


def normal(shape, *key):
    """fp32, with mean 0 and variance 1. The sum of four uniform bytes is near enough to a normal distribution."""
    sums = sum(_stream(key, np.uint8, 4 * math.prod(shape)).reshape(4, *shape).astype(np.float32))
    return (sums - 4 * 255 / 2) / np.float32(math.sqrt(4 * BYTE_VARIANCE))


def prompt_of(length, seed=0):
    """Tokens of a small model's vocabulary, none of them special. Prompts of different lengths share no prefix."""
    return (_stream(("prompt", length, seed), "<u4", length) % 590).tolist()
