"""Named views of a rank's flat buffer."""

from typing import Literal

from torch import Tensor

from htserve.cuda import Gpu
from htserve.layers.quantization.gguf.activations import arrange_kernel
from htserve.layers.quantization.gguf.linear import Linear, PlainLinear, floats
from htserve.layers.quantization.gguf.tiled import TiledLinear
from htserve.planning.plan import Layout


class Weights:
    """Holds addresses only, so it may be built before the buffer is filled."""

    def __init__(
        self,
        layout: Layout,
        buffer: Tensor,
        workspace: Tensor,
        gpu: Gpu | None,
        kernels: Literal["htserve", "sgl"] = "htserve",
    ) -> None:
        self.layout, self.buffer, self.workspace, self.gpu = layout, buffer, workspace, gpu
        if gpu is not None:
            arrange_kernel(gpu)

    def __contains__(self, name: str) -> bool:
        return name in self.layout.matrices or name in self.layout.vectors

    def vector(self, name: str) -> Tensor:
        vector = self.layout.vectors[name]
        return floats(self.buffer, vector.offset, vector.shape)

    def linear(self, name: str) -> Linear:
        parts = self.layout.matrices[name]
        if self.gpu is None:
            return PlainLinear(parts, self.buffer)
        return TiledLinear(parts, self.buffer, self.workspace, self.gpu)

    def prefers_tiled(self, n_tokens: int) -> bool:
        return n_tokens <= 128

    def calibrate(self) -> None:
        pass
