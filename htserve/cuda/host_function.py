"""Work for the host as a step of a stream, or as a node of the graph that is being captured from it."""

import ctypes
import functools
from collections.abc import Callable

import torch
from cuda.bindings import driver


def launch_host_function(device: torch.device, function: int, argument: int) -> None:
    """The current stream calls `void function(void* argument)`, and waits for it. It must use neither CUDA nor Python.

    Where work is done as it is launched, so is this.
    """
    if device.type != "cuda":
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function)(argument)
    elif status := _launcher()(torch.cuda.current_stream(device).cuda_stream, function, argument):
        raise RuntimeError(f"A host function did not launch: {driver.CUresult(status).name}")


@functools.cache
def _launcher() -> Callable[[int, int, int], int]:
    """The driver's own. That of cuda.bindings wraps the function in one that suits a single call, and graphs repeat."""
    prototype = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
    return prototype(("cuLaunchHostFunc", ctypes.CDLL("libcuda.so.1")))
