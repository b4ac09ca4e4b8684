"""The quantizers of the KV cache: the plain twins of kv_quants.cuh. A block is the last axis, of `KV_BLOCK` values."""

from typing import Protocol

import torch
from torch import Tensor

from htserve.specs.caches import KV_BLOCK


class Quantizer(Protocol):
    def pack(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        """Each block's bytes, and its scale in fp32."""

    def unpack(self, packed: Tensor) -> Tensor:
        """The signed integers that the scale multiplies."""


class Q8:
    def pack(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        scales = blocks.abs().amax(-1, keepdim=True) / 127
        return (blocks / scales).nan_to_num().round().to(torch.int8).view(torch.uint8), scales

    def unpack(self, packed: Tensor) -> Tensor:
        return packed.view(torch.int8)


class Q4:
    """ggml's Q4_0. The first value of the largest magnitude becomes -8, and byte i holds values i and i + 16."""

    def pack(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        scales = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -8
        inverses = scales.reciprocal().where(scales != 0, 0)
        low, high = (blocks * inverses + 8.5).clamp(0, 15).to(torch.uint8).chunk(2, -1)
        return low | high << 4, scales

    def unpack(self, packed: Tensor) -> Tensor:
        return torch.cat([packed & 15, packed >> 4], -1).view(torch.int8) - 8


QUANTIZERS: dict[int, Quantizer] = {8: Q8(), 4: Q4()}  # by bits

_SIGNS = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(KV_BLOCK)] for i in range(KV_BLOCK)])


def hadamard(blocks: Tensor) -> Tensor:
    """The Walsh-Hadamard transform, scaled to keep dot products. It is its own inverse."""
    return (blocks @ _SIGNS).mul(KV_BLOCK**-0.5)
