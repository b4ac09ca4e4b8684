"""Runs the real kernel sources on the CPU: g++ builds them against include/, and scheduler.cpp plays the card."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import torch
import xxhash

from htserve.cuda import Gpu
from htserve.cuda.compiler import PACKAGE_ROOT, CompileError, cached_file
from htserve.cuda.target import Target

HERE = Path(__file__).parent
COMPILER = ["g++", "-std=c++20", "-shared", "-fPIC", "-pipe", "-march=native", "-U_FORTIFY_SOURCE", f"-I{HERE}/include"]
KERNEL_OPTIONS = [
    *("-O1", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-math-errno", "-fwrapv", "-fno-exceptions", "-w"),
    *("-Wno-narrowing", "-fvisibility=hidden", "-fno-gnu-unique"),  # variants of a kernel must share no symbol
    *("-fsanitize=alignment,bounds", "-fno-sanitize-recover=all", "-nostdlib"),  # the scheduler has the handlers
]


@torch.library.impl("aten::mm.dtype_out", "CPU")
def mm_as_cublas(left, right, out_dtype, *, out):
    """torch has a product of fp16 matrices with a choice of output type only for CUDA."""
    return out.copy_(left.float() @ right.float())


class KernelFault(RuntimeError):
    """The kernel did something that a GPU would punish."""


class EmulatedGpu(Gpu):
    """A launch runs to its end before it returns, on tensors in host memory."""

    def __init__(self):
        super().__init__()
        self._libraries = {}

    def _open(self):
        return torch.device("cpu"), Target((9, 0)), 4

    def _start(self, unit, name):
        self._libraries[unit, name] = self._compilers.submit(build_kernel, unit, name)

    def _load(self, unit, name):
        return EmulatedFunction(self._libraries[unit, name].result(), name)


class EmulatedFunction:
    def __init__(self, path, name):
        self._name = name
        self._scheduler = scheduler()
        self._library = ctypes.PyDLL(path)
        self._library.emulated_signature.restype = ctypes.c_char_p
        self.static_shared_bytes = self._scheduler.static_shared_bytes(self._library.emulated_shared_anchor)

    def check(self, signature):
        wanted = self._library.emulated_signature().decode()
        fits = [given == taken or (given, taken) == ("q", "P") for given, taken in zip(signature, wanted, strict=False)]
        if len(signature) != len(wanted) or not all(fits):
            raise TypeError(f"{self._name} takes arguments {wanted!r}, and was given {signature!r}")

    def launch(self, grid, threads, shared_bytes, arguments):
        if not 0 < threads <= 1024 or min(grid) < 0 or grid[0] >= 2**31 or max(grid[1:]) >= 2**16:
            raise KernelFault(f"{self._name} cannot launch with {grid} blocks of {threads} threads")
        entry, anchor = self._library.emulated_entry, self._library.emulated_shared_anchor
        if failure := self._scheduler.launch(entry, anchor, *grid, threads, shared_bytes, ctypes.c_void_p(arguments)):
            raise KernelFault(f"{self._name}: {failure.decode()}")


@functools.cache
def scheduler():
    """A PyDLL keeps the GIL, so two launches never share the scheduler's globals."""
    path = cached_file(f"scheduler-{emulator_digest()}.so", lambda: run_compiler("-O2", HERE / "scheduler.cpp"))
    library = ctypes.PyDLL(path, ctypes.RTLD_GLOBAL)
    library.launch.restype = ctypes.c_char_p
    return library


def build_kernel(unit, name):
    sources = ["-include", "builtins.h", "-include", unit.source, "-xc++", HERE / "include/entry.h", "-xnone"]
    arguments = [*KERNEL_OPTIONS, f"-I{PACKAGE_ROOT}", *unit.definitions, f"-DEMULATED_KERNEL={name}", *sources]
    return cached_file(
        f"{name}-{unit.digest(name, emulator_digest())}.so", lambda: run_compiler(*arguments, "-lm", "-lgcc")
    )


@functools.cache
def emulator_digest():
    """Covers the emulator's own code, and the compiler with the processor that it builds for."""
    sources = [Path(__file__), HERE / "scheduler.cpp", *sorted(HERE.glob("include/**/*.*h"))]
    macros = subprocess.check_output([*COMPILER, "-E", "-dM", "-xc++", "/dev/null"])
    return xxhash.xxh3_128_hexdigest(b"".join([*map(Path.read_bytes, sources), *sorted(macros.splitlines())]))


def run_compiler(*arguments):
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "library.so")
        result = subprocess.run([*COMPILER, *arguments, "-o", library], capture_output=True, text=True)
        if result.returncode:
            raise CompileError(result.stderr)
        return library.read_bytes()
