"""The processor as a device: its kernels and its threads."""

import ctypes
import functools
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from htserve.cpu.compiler import INSTRUCTION_SETS, shared_library, usable_instruction_sets
from htserve.cpu.job import Job
from htserve.cpu.kernel import Argument, Call, Kernel
from htserve.cpu.tape import Arena, Tape
from htserve.cuda.compiler import Unit
from htserve.errors import UserError

RUNTIME = Path(__file__).with_name("runtime.cpp")


class Cpu:
    """The caller is one of the `n_threads`. While it records, no other may call a kernel."""

    def __init__(self, target: str, n_threads: int) -> None:
        self.target, self.n_threads = target, n_threads
        self._libraries: dict[Unit, ctypes.CDLL] = {}
        self._kernels: dict[tuple[Unit, str], Kernel] = {}
        runtime = self._load(Unit(RUNTIME, ()))
        runtime.new_pool.restype = ctypes.c_void_p
        self._pool = runtime.new_pool(n_threads)
        self._replay = functools.partial(runtime.replay, ctypes.c_void_p(self._pool))
        self._run_job = ctypes.cast(runtime.run_job, ctypes.c_void_p).value or 0
        self._arena = Arena()
        self._tape: Tape | None = None
        for thread in range(1, n_threads):
            threading.Thread(target=runtime.work, args=(ctypes.c_void_p(self._pool), thread), daemon=True).start()

    def kernel(self, source: Path, name: str, **macros: int | str) -> Kernel:
        key = Unit(source, tuple(macros.items())), name
        if key not in self._kernels:
            self._kernels[key] = Kernel(self.library(source, **macros), name, self._pool, self._note)
        return self._kernels[key]

    def library(self, source: Path, **macros: int | str) -> ctypes.CDLL:
        return self._load(Unit(source, tuple(macros.items())))

    def job(self, calls: Sequence[Call]) -> Job:
        return Job(self._run_job, self._pool, calls)

    @contextmanager
    def recording(self) -> Iterator[Tape]:
        self._tape = Tape(self._arena, self._replay)
        try:
            with self._tape:
                yield self._tape
        finally:
            self._tape = None

    def _load(self, unit: Unit) -> ctypes.CDLL:
        if unit not in self._libraries:
            path = shared_library(unit, INSTRUCTION_SETS[self.target])
            try:
                self._libraries[unit] = ctypes.CDLL(str(path))
            except OSError as error:
                raise UserError(
                    f"Cannot load a compiled kernel: {error}. Delete it if it is damaged, or point XDG_CACHE_HOME "
                    "at a folder from which programs may run."
                ) from None
        return self._libraries[unit]

    def _note(self, address: int, cells: bytes, args: tuple[Argument, ...]) -> None:
        if self._tape:
            self._tape.note_call(address, cells, args)


@functools.cache
def this_cpu(n_threads: int | None = None) -> Cpu:
    """With its best instruction set, and by default as many threads as torch has: the engine sets a CPU rank's."""
    return Cpu(usable_instruction_sets()[0], n_threads or torch.get_num_threads())
