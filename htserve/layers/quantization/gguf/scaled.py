"""Writes a tensor's scale into each of its blocks as they load, so that no kernel or layer need know of it.

A block of a `_SCALED` type is an fp16 of 256 times the scale, and then the file's bytes.
"""

import numpy as np
from numpy.typing import NDArray

from htserve.checkpoint import Checkpoint
from htserve.checkpoint.blocks import SCALED_BLOCKS
from htserve.errors import UserError

Bytes = NDArray[np.uint8]
GAIN = 256  # an E4M3 number's bits, put in an fp16, give this much less than its value
LEAST_SCALE, MOST_SCALE = 2.0**-24, 255.0  # fp16 then keeps eight bits of it or more


def read_factors(checkpoint: Checkpoint, name: str, n_matrices: int) -> NDArray[np.float16]:
    scales = np.broadcast_to(checkpoint.scales(name), n_matrices)
    if not all(scale == 0 or LEAST_SCALE <= abs(scale) <= MOST_SCALE for scale in scales.tolist()):
        raise UserError(
            f"{name} has a scale outside {LEAST_SCALE:.0e} to {MOST_SCALE:g}. "
            "Download the file again in case it is damaged, or use another quantization."
        )
    return (GAIN * scales).astype(np.float16)


def write_scaled(target: Bytes, type: str, blocks: Bytes, factors: NDArray[np.float16]) -> None:
    """`blocks` are the file's, as [matrices, rows, bytes], and each matrix has a factor."""
    target = target.reshape(len(factors), -1, SCALED_BLOCKS[type].n_bytes)
    target[..., :2] = factors.view(np.uint8).reshape(-1, 1, 2)
    target[..., 2:] = blocks.reshape(*target.shape[:2], -1)
