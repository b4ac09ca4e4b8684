"""The activations of gated linear units: the twins of those in glu.cuh."""

from collections.abc import Callable

from torch import Tensor
from torch.nn.functional import gelu, silu

from htserve.specs.ffn import Activation

GLUS: dict[Activation, Callable[[Tensor, Tensor], Tensor]] = {
    "swiglu": lambda gate, up: silu(gate) * up,
    "geglu": lambda gate, up: gelu(gate, approximate="tanh") * up,
    "clamped_swiglu": lambda gate, up: silu(1.702 * gate.clamp(max=7)) / 1.702 * (up.clamp(-7, 7) + 1),  # gpt-oss's
}
