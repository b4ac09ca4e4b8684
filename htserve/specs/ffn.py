"""The dense feed-forward network. A unit is one column of the down projection."""

from collections.abc import Iterator, Sequence
from typing import Literal

from htserve.checkpoint.tiles import TILE_COLUMNS
from htserve.specs.header import LANES
from htserve.specs.operator import Operator, Product, peak_bytes
from htserve.specs.reader import TensorReader, block_step
from htserve.specs.tensors import TensorGroup, UnitSlice

Activation = Literal["swiglu", "geglu", "clamped_swiglu"]  # of the gate and up projections: see layers/glu.py

MIN_TILES = 8  # an FFN with fewer is cut inside tiles, where its type allows: padding costs less than imbalance


class FeedForward(Operator, frozen=True):
    activation: Activation = "swiglu"
    suffix: str = ""  # of its tensors' names
    fused: bool = False  # ffn_up holds the gate's rows, and then its own

    def groups(self, tensors: TensorReader) -> Iterator[TensorGroup]:
        suffix = self.suffix
        width = ffn_width(tensors, f"ffn_down{suffix}")
        down = tensors.by_columns(f"ffn_down{suffix}", width, UnitSlice(1))
        cuts = {f"ffn_{part}{suffix}": [UnitSlice(1)] for part in ("gate", "up")}
        fused = "ffn_up" if self.fused else f"ffn_gate_up{suffix}"
        gate_up = list(tensors.fusable(fused, cuts, width, ".weight", tensors.n_embd).values())
        step = TILE_COLUMNS if width >= MIN_TILES * TILE_COLUMNS else max(LANES, block_step(down, 1))
        yield tensors.sharded(self, width, step, {f"ffn_gate_up{suffix}": gate_up, f"ffn_down{suffix}": [down]})

    def token_bytes(self, products: Sequence[Product]) -> int:
        return peak_bytes(products, output_bytes=2)  # gate and up wait for the activation in fp16


def ffn_width(tensors: TensorReader, down: str) -> int:
    width = tensors.find(f"{down}.weight").shape[-1]
    if width % LANES:
        raise tensors.gguf.unsupported(f"an FFN of width {width}, which is no multiple of {LANES}")
    return width
