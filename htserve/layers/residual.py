"""The residual stream. An addition is deferred, so that it can be fused with the norm that follows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from htserve.cuda import Gpu
from htserve.layers.quantization.gguf import Activations
from htserve.layers.quantization.gguf.activations import NORM_HEADROOM

N_COUNTERS = 128  # zeroed at once, so that a pass launches one fill and not one for each norm


@dataclass(frozen=True)
class Projection:
    """A sublayer's last product, or sum over the ranks, not made yet: its kernel can do the addition and norm too."""

    product: Callable[[], Tensor]
    add_and_norm: Callable[[Tensor, Tensor, Activations], None]  # as `TiledLinear`'s, from `stream` on


Delta = Tensor | Projection  # fp32 [rows, n_embd], already summed over the ranks


@dataclass(frozen=True)
class Normed:
    """A delta that is still to be normed. `add(stream, *norm)` adds it, and can make the stream's next norm too."""

    add: Callable[..., None]


def evaluate(delta: Delta) -> Tensor:
    return delta.product() if isinstance(delta, Projection) else delta


class Residual:
    """fp32 [rows, n_embd]. `+=` only notes its operand, and the next norm takes it."""

    def __init__(self, values: Tensor, layer_inputs: Tensor | None = None) -> None:
        self.values, self.layer_inputs = values, layer_inputs  # see layer_inputs.py
        self.tapped: dict[int, Tensor] = {}  # the inputs of some blocks so far, which a drafter reads
        self._pending: Delta | Normed | None = None
        self._normed: Activations | None = None
        self._counters: list[Tensor] = []

    def __iadd__(self, delta: Delta | Normed) -> Self:
        self.settle()
        self._pending = delta
        return self

    def take_pending(self) -> Delta | Normed | None:
        pending, self._pending = self._pending, None
        return pending

    def settle(self) -> Tensor:
        """Makes the waiting addition, and returns the stream."""
        delta = self.take_pending()
        if isinstance(delta, Normed):
            delta.add(self.values)
        elif delta is not None:
            self.values += evaluate(delta)
        return self.values

    def shrink(self) -> None:
        """Frees a waiting operand while other chunks take their turn. A deferred product is small, and stays."""
        if not isinstance(self._pending, Projection):
            self.settle()

    def next_normed(self, gpu: Gpu, eps: float) -> Activations:
        """Room for an unfinished norm. Each takes the last one's place, so that its padding is zeroed only once."""
        if not self._normed:
            n_rows, n_columns = self.values.shape
            self._normed = Activations.empty(gpu, n_rows, n_columns, tiled=True, scale=NORM_HEADROOM)
        if not self._counters:
            self._counters = list(self.values.new_zeros(N_COUNTERS, len(self.values), dtype=torch.int64))
        return replace(self._normed, squares=self._counters.pop(), eps=eps)
