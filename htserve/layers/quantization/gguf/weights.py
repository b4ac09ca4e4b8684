"""Named views of a rank's flat buffer."""

import copy
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from htserve.cpu import this_cpu
from htserve.cuda import Gpu
from htserve.layers.quantization.gguf.activations import arrange_kernel
from htserve.layers.quantization.gguf.calibration import Calibration, GraphStopwatch, PrefillPaths, suits_int8
from htserve.layers.quantization.gguf.cpu_stage.stage import CpuStage, StageLinear
from htserve.layers.quantization.gguf.linear import Buffer, Linear, PlainLinear, floats
from htserve.layers.quantization.gguf.panels.linear import PanelLinear
from htserve.layers.quantization.gguf.sgl import SglLinear
from htserve.layers.quantization.gguf.sketch import Sketch, is_worth_sketching, sketch_bytes
from htserve.layers.quantization.gguf.tiled import TiledLinear
from htserve.planning.plan import Layout
from htserve.specs.ffn import Activation
from htserve.specs.span import Span

SGL_TILED_TOKENS = 8  # its matrix-vector kernel reads the weights once for every token
# Not those that read a gated unit, where one massive activation may drown a token's other values even when rotated.
# Nor attention's, which add more error than they save time, or a router, whose errors change its choices.
INT8_MATRICES = ("ffn_gate_up", "ssm_in")


class Weights:
    """Holds addresses only, so it may be built and calibrated before the buffer is filled."""

    def __init__(
        self,
        layout: Layout,
        buffer: Buffer,
        workspace: Tensor,
        gpu: Gpu | None,
        in_host: Sequence[Span] = (),
        cpu_stage: CpuStage | None = None,
    ) -> None:
        """Kernels read the runs `in_host` over the link."""
        self._in_host, self._cpu_stage = in_host, cpu_stage
        self.layout, self.buffer, self.workspace, self.gpu = layout, buffer, workspace, gpu
        self.cpu = this_cpu() if layout.in_panels else None
        self.prefill = PrefillPaths() if layout.repacked else PrefillPaths(SGL_TILED_TOKENS)
        self._linears: dict[str, Linear] = {}
        self.sketches: list[Sketch] = []
        self._prefix = ""
        if gpu is not None:
            arrange_kernel(gpu)

    def within(self, prefix: str) -> "Weights":
        """Those whose names start so, by the rest of their names. They are calibrated with the whole."""
        view = copy.copy(self)
        view._prefix = prefix
        return view

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self.layout.matrices or self._prefix + name in self.layout.vectors

    def vector(self, name: str) -> Tensor:
        vector = self.layout.vectors[self._prefix + name]
        return floats(self.buffer, vector.offset, vector.shape)

    def linear(self, name: str, activation: Activation = "swiglu") -> Linear:
        """`activation` is for a matrix of a gate and the part that it gates."""
        if (name := self._prefix + name) not in self._linears:
            parts = self.layout.matrices[name]
            if self.cpu:
                self._linears[name] = PanelLinear(parts, self.buffer, self.cpu, activation)
            elif self.gpu is None:
                self._linears[name] = PlainLinear(parts, self.buffer, activation)
            elif self.layout.repacked:
                self._linears[name] = TiledLinear(parts, self.buffer, self.workspace, self.gpu, activation)
            else:
                self._linears[name] = SglLinear(parts, self.buffer, self.gpu, activation)
        linear = self._linears[name]
        if self._cpu_stage and self.layout.is_staged(linear.parts[0]):
            return StageLinear(self._cpu_stage, linear)
        return linear

    def sketch(self, name: str, most_bytes: int) -> Sketch | None:
        """Of a head, if that pays and fits."""
        linear = self.linear(name)
        (part,) = linear.parts
        if not (self.gpu and isinstance(linear, TiledLinear) and is_worth_sketching(part)):
            return None
        if sketch_bytes(part) > most_bytes:
            return None
        self.sketches.append(Sketch(self.gpu, part, self.buffer[part.offset : part.offset + part.n_bytes]))
        return self.sketches[-1]

    def prefers_tiled(self, n_tokens: int) -> bool:
        """Whether a prefill pass of so many tokens is faster with tiled activations than through cuBLAS."""
        return n_tokens <= self.prefill.max_tiled_tokens

    def tolerating_int8(self) -> list[TiledLinear]:
        """The target's matrices of the kinds that lose least in int8."""
        return [
            linear
            for name, linear in self._linears.items()
            if isinstance(linear, TiledLinear) and name.startswith("blk.") and name.endswith(INT8_MATRICES)
        ]

    def calibrate(self, allow_low_precision: bool = True, wait_for_quiet: Callable[[], object] = lambda: None) -> None:
        """Tunes the linears made so far, and asks for their kernels: call it before `Gpu.finish`."""
        linears = {name: linear for name, linear in self._linears.items() if isinstance(linear, TiledLinear)}
        if self.gpu is None or not linears:
            return
        calibration = Calibration(self.gpu, torch.cuda.get_device_name(self.gpu.device), GraphStopwatch(wait_for_quiet))
        calibration.tune([linear for linear in linears.values() if not linear.parts[0].lies_in(self._in_host)])

        # The paths round differently. These matrices are the same with any drafter, so the tokens are too.
        suited = list(filter(suits_int8, self.tolerating_int8()))
        if blocks := [linear for name, linear in linears.items() if name.startswith("blk.")]:
            largest, for_int8 = max(blocks, key=_n_weights), max(suited, key=_n_weights, default=None)
            self.prefill = calibration.prefill(largest, for_int8, allow_low_precision)
        for linear in linears.values():
            linear.half_sums = self.prefill.half_sums
        for linear in suited:
            linear.use_int8(self.prefill.int8)


def _n_weights(linear: TiledLinear) -> int:
    return linear.n_rows * linear.n_columns
