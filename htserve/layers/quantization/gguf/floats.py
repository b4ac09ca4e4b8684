"""Decodes blocks to fp32: by the gguf package, or here if that is too old for their type."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from htserve.checkpoint.blocks import HELD, TOKEN_MAP_TYPE
from htserve.layers.quantization.gguf.scaled import GAIN, Bytes

Floats = NDArray[np.float32]


def _codes(packed: Bytes, bits: int) -> Floats:
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return (packed[..., None] >> shifts & (1 << bits) - 1).reshape(len(packed), -1).astype(np.float32)


def _e4m3(packed: Bytes) -> Floats:
    return torch.tensor(packed).view(torch.float8_e4m3fn).float().numpy()


# A block of these starts with an fp16 factor. Each function gives what that multiplies, from the block's other bytes.
AFTER_A_FACTOR: dict[str, Callable[[Bytes], Floats]] = {
    "Q1_0": lambda packed: 2 * _codes(packed, 1) - 1,
    "Q2_0": lambda packed: _codes(packed, 2) - 1,
    "F8_E4M3_SCALED": lambda packed: _e4m3(packed) / np.float32(GAIN),
    "NVFP4_SCALED": lambda packed: to_floats(np.ascontiguousarray(packed), "NVFP4") / np.float32(GAIN),
}


def to_floats(blocks: Bytes, type: str) -> Floats:
    if type == "F32":  # all that a GPU rank usually meets, which then need not import gguf
        return blocks.view(np.float32)
    if type == TOKEN_MAP_TYPE:  # fp32 holds any token exactly
        return blocks.view(np.int64).astype(np.float32)
    if type == "F8_E4M3":
        return _e4m3(blocks)
    if type in AFTER_A_FACTOR:
        flat = blocks.reshape(-1, HELD[type].n_bytes)
        values: Floats = flat[:, :2].copy().view(np.float16) * AFTER_A_FACTOR[type](flat[:, 2:])
        return values.reshape(*blocks.shape[:-1], -1)
    import gguf

    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[type])
