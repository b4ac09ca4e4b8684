"""C++ without a toolchain: compiles kernels for this CPU, runs them on its cores, and replays recorded passes."""

from htserve.cpu.cpu import Cpu, this_cpu

__all__ = ["Cpu", "this_cpu"]
