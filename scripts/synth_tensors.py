"""Random tensors for synth_gguf.py, which are made only as they are written."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

LOGIT_STD = 12.0  # peaks the distribution about as a real model's is
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
rng = np.random.default_rng(0)


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    type: Type
    make: Callable[[], np.ndarray]


@cache
def block_pool(kind: Type, std: float) -> np.ndarray:
    """Valid zero-mean blocks whose weights have the given standard deviation."""
    pool = rng.integers(0, 256, (1 << 15, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    if kind == Type.MXFP4:  # its scale is a power of two, and its codes' own deviation is about 3
        pool[:, 0] = 127 + round(math.log2(std / 3))
        return pool
    if kind == Type.Q4_K:  # each minimum equals its scale, which centres the weights
        pool[:, 8:12] = pool[:, 4:8]
        pool[:, 12:16] = (pool[:, 12:16] & 15) * 17

    def set_scale(scale: float) -> None:
        fields = np.array([scale, 7.5 * scale] if kind == Type.Q4_K else [scale], np.float16).view(np.uint8)
        start = pool.shape[1] - 2 if kind == Type.Q6_K else 0
        pool[:, start : start + len(fields)] = fields

    set_scale(1.0)
    set_scale(std / float(gguf.quants.dequantize(pool[:1024], kind).std()))
    return pool


def matrix(name: str, shape: tuple[int, ...], kind: Type, std: float | None = None) -> Tensor:
    def make() -> np.ndarray:
        scale = std or shape[-1] ** -0.5
        if kind in (Type.F32, Type.F16):
            return gguf.quants.quantize(rng.standard_normal(shape, np.float32) * np.float32(scale), kind)
        pool = block_pool(kind, scale)
        return pool.take(rng.integers(0, len(pool), math.prod(shape) // gguf.GGML_QUANT_SIZES[kind][0]), axis=0)

    return Tensor(name, shape, kind, make)


def constant(name: str, size: int, value: float = 1.0) -> Tensor:
    return Tensor(name, (size,), Type.F32, partial(np.full, size, value, np.float32))


def head(name: str, n_tokens: int, width: int, kind: Type) -> Tensor:
    """It never says a lone byte, which is invalid UTF-8, or an end of text."""
    plain = matrix(name, (n_tokens, width), kind, LOGIT_STD * width**-0.5)

    def words_only() -> np.ndarray:
        rows = plain.make().reshape(n_tokens, -1)
        rows[:256] = rows[-len(SPECIAL) :] = 0
        return rows

    return replace(plain, make=words_only)


def is_sensitive(index: int, n_layers: int) -> bool:
    """Whether Q4_K_M gives this layer's values and down projection more bits."""
    eighth = n_layers // 8
    return index < eighth or index >= 7 * n_layers // 8 or (index - eighth) % 3 == 2
