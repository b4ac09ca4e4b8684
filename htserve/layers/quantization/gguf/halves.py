"""Prefill's products as fp16, in which cuBLAS may return them and ranks sum them."""

from pathlib import Path

import torch
from torch import Tensor

from htserve.cuda import Gpu

HEADROOM = 16.0  # they are divided by this, which keeps their sums far from 65504


def narrowed(product: Tensor) -> Tensor:
    return torch.mul(product, 1 / HEADROOM, out=torch.empty_like(product, dtype=torch.float16))


class Widen:
    """Fills an fp32 product from its halves. One that overflowed counts as saturated."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._kernel = gpu, gpu.kernel(Path(__file__).with_suffix(".cu"), "widen")

    def __call__(self, halves: Tensor, product: Tensor) -> None:
        assert halves.shape == product.shape and product.numel() % 8 == 0
        n_words = product.numel() // 8
        self._kernel((-(-n_words // 256),), 256, halves, n_words, HEADROOM, product, self._gpu.n_saturated)
