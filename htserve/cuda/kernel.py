"""A kernel as Python calls it: checks a launch and lays out its arguments."""

import ctypes
import functools
import struct
from collections.abc import Callable
from typing import Protocol

from torch import Tensor

MAX_ARGUMENTS = 64


class Long(int):
    """An argument that the kernel takes as an i64. A plain int is an int32."""


Argument = Tensor | Long | int | float | None
Grid = tuple[int, int, int]


class Function(Protocol):
    """A loaded kernel."""

    static_shared_bytes: int

    def check(self, signature: str) -> None:
        """Raises TypeError unless it takes these: a letter each, P a pointer, i an int32, q an i64 and f a float."""

    def launch(self, grid: Grid, threads: int, shared_bytes: int, arguments: int) -> None:
        """`arguments` is the address of an array that points at each argument."""


class Kernel:
    """Launches on torch's current stream, and can be captured in a graph. For one thread at a time."""

    def __init__(self, name: str, load: Callable[[], Function], shared_limit: int) -> None:
        self.name, self._shared_limit = name, shared_limit
        self.load = functools.cache(load)  # waits for the compiler
        self._layouts: dict[tuple[type, ...], struct.Struct] = {}
        self._values = (ctypes.c_uint64 * MAX_ARGUMENTS)()
        first = ctypes.addressof(self._values)
        self._pointers = (ctypes.c_void_p * MAX_ARGUMENTS)(*range(first, first + 8 * MAX_ARGUMENTS, 8))

    def __call__(self, grid: tuple[int, ...], threads: int, *args: Argument, shared_bytes: int = 0) -> None:
        """A tensor is passed as its address and None as null. An empty grid launches nothing."""
        function = self.load()
        if (total := function.static_shared_bytes + shared_bytes) > self._shared_limit:
            raise ValueError(f"{self.name} needs {total} bytes of shared memory, and a block has {self._shared_limit}")
        types = tuple(map(type, args))
        layout = self._layouts.get(types) or self._lay_out(types)
        values = [0 if arg is None else arg.data_ptr() if isinstance(arg, Tensor) else arg for arg in args]
        try:
            layout.pack_into(self._values, 0, *values)
        except struct.error as error:
            raise OverflowError(f"an integer among {values} is too large for {self.name}: use Long") from error
        if 0 not in grid:
            x, y, z = (*grid, 1, 1)[:3]
            function.launch((x, y, z), threads, shared_bytes, ctypes.addressof(self._pointers))

    def _lay_out(self, types: tuple[type, ...]) -> struct.Struct:
        """Each argument starts an 8-byte cell, so the array of pointers never changes."""
        letters = [_letter(kind) for kind in types]
        self.load().check("".join(letters))
        self._layouts[types] = struct.Struct("".join(f"{letter}0q" for letter in letters))
        return self._layouts[types]


def _letter(kind: type) -> str:
    for base, letter in (Tensor, "P"), (type(None), "P"), (Long, "q"), (int, "i"), (float, "f"):
        if issubclass(kind, base):
            return letter
    raise TypeError(f"a kernel cannot take a {kind.__name__}")
