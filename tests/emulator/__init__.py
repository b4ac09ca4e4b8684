"""Stand-ins for `htserve.cuda.Gpu` that need no card: one runs the kernels on the CPU, the other only compiles them."""

from tests.emulator.compiling import CONSUMER_ARCHS, CompilingGpu
from tests.emulator.emulated import EmulatedGpu, KernelFault

__all__ = ["CONSUMER_ARCHS", "CompilingGpu", "EmulatedGpu", "KernelFault"]
