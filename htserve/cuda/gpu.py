"""A card, as the source of compiled kernels."""

import functools
import math
import os
import struct
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver

from htserve.cuda.calls import checked
from htserve.cuda.compiler import Unit, cubin, cubin_through_ptx
from htserve.cuda.kernel import Function, Grid, Kernel
from htserve.cuda.target import Target, target_for
from htserve.errors import UserError

# Kernels overlap best when they agree on how an SM's memory is split between L1 and shared memory. One split for all
# that use no dynamic shared memory took 4-7% off the 27B's decode step on an H100.
COMMON_SHARED_BYTES = 64 * 1024
DEFAULT_CARVEOUT = -1


class Gpu:
    """Torch's current card. Layers ask for kernels in their constructors, so that start-up compiles in parallel."""

    def __init__(self) -> None:
        self.device, self._card, self.n_sms = self._open()
        self.target = target_for(self._card)
        # Kernels add the values that were too large for a matmul's fp16 input: see activations.cuh.
        self.n_saturated = torch.zeros(1, dtype=torch.int64, device=self.device)
        self._compilers = ThreadPoolExecutor(len(os.sched_getaffinity(0)), "compiler")
        self._cubins: dict[Unit, Future[bytes]] = {}
        self._modules: dict[Unit, Any] = {}
        self._kernels: dict[tuple[Unit, str], Kernel] = {}

    def kernel(self, source: Path, name: str, **macros: int | str) -> Kernel:
        """The `extern "C" __global__` function of that name. Returns at once, and compiles in the background."""
        unit = Unit(source, tuple(sorted(macros.items())))
        if (unit, name) not in self._kernels:
            self._start(unit, name)
            self._kernels[unit, name] = Kernel(
                name, functools.partial(self._load, unit, name), self.target.shared_bytes
            )
        return self._kernels[unit, name]

    def finish(self) -> None:
        """Waits for every kernel asked for so far, and loads it. Loading may not happen while a graph is captured."""
        for kernel in self._kernels.values():
            kernel.load()

    def _open(self) -> tuple[torch.device, Target, int]:
        if not torch.cuda.is_available():
            built_for = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU only"
            raise UserError(
                f"PyTorch, built for {built_for}, cannot use the card. Update the NVIDIA driver, install a PyTorch "
                "for the CUDA version that nvidia-smi shows, or pass --device cpu."
            )
        device = torch.device("cuda", torch.cuda.current_device())
        torch.cuda.synchronize(device)  # makes torch's context current, which the driver's calls rely on
        card = torch.cuda.get_device_properties(device)
        return device, Target((card.major, card.minor)), card.multi_processor_count

    def _start(self, unit: Unit, name: str) -> None:
        if unit not in self._cubins:
            self._cubins[unit] = self._compilers.submit(self._compile, unit)

    def _compile(self, unit: Unit) -> bytes:
        if self.target == self._card:
            return cubin(unit, str(self.target))
        return cubin_through_ptx(unit, str(self.target), str(self._card))

    def _load(self, unit: Unit, name: str) -> Function:
        if unit not in self._modules:
            self._modules[unit] = checked(driver.cuModuleLoadData(self._cubins[unit].result()))
        return DriverFunction(self._modules[unit], name, self.device.index, self.target.starts_early)


class DriverFunction:
    """A kernel on the card. With `starts_early`, launches are programmatic dependent launches: see prelude.cuh."""

    def __init__(self, module: Any, name: str, device_index: int, starts_early: bool) -> None:
        self._name = name
        self._device_index = device_index
        self._handle = checked(driver.cuModuleGetFunction(module, name.encode()))
        static_shared = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
        self.static_shared_bytes: int = checked(driver.cuFuncGetAttribute(static_shared, self._handle))
        self._dynamic_shared_limit = 0
        self._config = driver.CUlaunchConfig()
        self._config.blockDimY = self._config.blockDimZ = 1
        self._crowd: int | None = None  # more blocks than this would queue for the common split's shared memory
        if starts_early:
            card = torch.cuda.get_device_properties(device_index)
            percent = 100 * COMMON_SHARED_BYTES // card.shared_memory_per_multiprocessor
            self._prefer_carveout(percent)
            early, roomy = driver.CUlaunchAttribute(), driver.CUlaunchAttribute()
            early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
            roomy.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
            roomy.value.sharedMemCarveout = min(2 * percent, 100)
            self._config.attrs, self._config.numAttrs = [early, roomy], 1
            if self.static_shared_bytes > COMMON_SHARED_BYTES // 3:
                self._crowd = COMMON_SHARED_BYTES // self.static_shared_bytes * card.multi_processor_count

    def _prefer_carveout(self, percent: int) -> None:
        carveout = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
        checked(driver.cuFuncSetAttribute(self._handle, carveout, percent))

    def check(self, signature: str) -> None:
        sizes: list[int] = []
        while True:
            past_the_last, _, size = driver.cuFuncGetParamInfo(self._handle, len(sizes))
            if past_the_last:
                break
            sizes.append(size)
        if sizes != [struct.calcsize(letter) for letter in signature]:
            raise TypeError(f"{self._name} takes arguments of {sizes} bytes, and was given {signature!r}")

    def launch(self, grid: Grid, threads: int, shared_bytes: int, arguments: int) -> None:
        if shared_bytes > self._dynamic_shared_limit:
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuFuncSetAttribute(self._handle, limit, shared_bytes))
            self._prefer_carveout(DEFAULT_CARVEOUT)
            self._dynamic_shared_limit = shared_bytes
        config = self._config
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        if self._crowd and not shared_bytes:
            config.numAttrs = 2 if math.prod(grid) > self._crowd else 1
        config.blockDimX, config.sharedMemBytes = threads, shared_bytes
        # torch.cuda.current_stream() builds an object, which costs more than the launch.
        config.hStream = torch._C._cuda_getCurrentRawStream(self._device_index)
        (status,) = driver.cuLaunchKernelEx(config, self._handle, arguments, 0)
        if status:
            raise RuntimeError(f"{self._name} did not launch with {grid} blocks of {threads} threads: {status.name}")
