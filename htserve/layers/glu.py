"""The activations of gated linear units: the twins of those in glu.cuh."""

from collections.abc import Callable

from torch import Tensor
from torch.nn.functional import gelu, silu

from htserve.specs.ffn import Activation

GLUS: dict[Activation, Callable[[Tensor, Tensor], Tensor]] = {
    "swiglu": lambda gate, up: silu(gate) * up,
    "geglu": lambda gate, up: gelu(gate, approximate="tanh") * up,
}
