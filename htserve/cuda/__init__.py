"""CUDA without a toolkit: compiles and launches kernels, and owns device memory that can be handed back."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from htserve.cuda.gpu import Gpu
    from htserve.cuda.kernel import Kernel, Long
else:

    def __getattr__(name: str) -> object:
        """These import torch, which the users of `virtual.py` and `staging.py` cannot wait for."""
        if name not in __all__:
            raise AttributeError(name)
        return getattr(import_module("htserve.cuda.gpu" if name == "Gpu" else "htserve.cuda.kernel"), name)


__all__ = ["Gpu", "Kernel", "Long"]
