"""The activations of gated linear units."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from htserve.cpu import Cpu
from htserve.specs.ffn import Activation

SOURCE = Path(__file__).with_suffix(".cpp")


def gated_unit(cpu: Cpu, activation: Activation) -> Callable[[Tensor, Tensor], Tensor]:
    kernel = cpu.kernel(SOURCE, activation)

    def unit(gate: Tensor, up: Tensor) -> Tensor:
        y = torch.empty(gate.shape)
        kernel(gate, up, y)
        return y

    return unit
