"""The CPU's `draw`."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from htserve.cpu import Cpu

SOURCE = Path(__file__).with_suffix(".cpp")
LANES = 16  # as in simd.h


class CpuDraw:
    def __init__(self, cpu: Cpu, n_vocab: int) -> None:
        self._kernel, self._scratch = cpu.kernel(SOURCE, "draw"), torch.empty(2, n_vocab + LANES, dtype=torch.int32)

    def __call__(self, scores: Tensor, mask: Tensor | None, request: np.void, position: int, pick: Tensor) -> None:
        temperature, top_k, top_p, min_p = (request[name] for name in ("temperature", "top_k", "top_p", "min_p"))
        seed = divmod(int(request["seed"]), 1 << 32)
        self._kernel(scores, mask, temperature, top_k, top_p, min_p, *seed, position, self._scratch, pick)
