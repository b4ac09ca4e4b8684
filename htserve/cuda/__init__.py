"""CUDA without a toolkit: compiles and launches kernels, and owns device memory that can be handed back."""

from htserve.cuda.gpu import Gpu
from htserve.cuda.kernel import Kernel, Long

__all__ = ["Gpu", "Kernel", "Long"]
