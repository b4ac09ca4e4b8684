"""A kernel as Python calls it: checks its arguments and lays them out in cells of 8 bytes, as kernel.h reads them."""

import ctypes
import re
import struct
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

Argument = Tensor | int | float | None
Listener = Callable[[int, bytes, tuple[Argument, ...]], None]  # hears the function's address, its cells and arguments


class Call(NamedTuple):
    """One that is still to be made."""

    address: int
    cells: bytes
    args: tuple[Argument, ...]  # the cells hold only their addresses


class Kernel:
    def __init__(self, library: ctypes.CDLL, name: str, pool: int, on_call: Listener) -> None:
        self.name, self._pool, self._on_call = name, pool, on_call
        self._function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p)((f"run_{name}", library))
        self._address = ctypes.cast(self._function, ctypes.c_void_p).value or 0
        signature = ctypes.string_at(ctypes.addressof(ctypes.c_char.in_dll(library, f"signature_{name}"))).decode()
        # A parameter is q0 for an integer and d0 for a float. A tensor is the size of an element, and then its rank.
        parameters = re.findall(r"(.)(.)", signature)
        self._tensors = [None if kind in "qd" else (int(kind), int(rank)) for kind, rank in parameters]
        self._cells = struct.Struct("".join(k if k in "qd" else f"{1 + 2 * int(rank)}q" for k, rank in parameters))

    def __call__(self, *args: Argument) -> None:
        """Returns when it is done. A tensor's last stride must be 1, and None is an empty one."""
        cells = self._lay_out(args)
        self._on_call(self._address, cells, args)
        self._function(self._pool, cells)

    def call(self, *args: Argument) -> Call:
        """For a `Job`."""
        return Call(self._address, self._lay_out(args), args)

    def _lay_out(self, args: tuple[Argument, ...]) -> bytes:
        values: list[Argument] = []
        for arg, expected in zip(args, self._tensors, strict=True):
            if expected is None:
                values.append(arg)
            elif isinstance(arg, Tensor):
                shape, strides = arg.shape, arg.stride()
                if (arg.itemsize, len(shape)) != expected or (strides[-1] != 1 and shape[-1] > 1):
                    raise TypeError(f"{self.name} cannot take {arg.dtype} {tuple(shape)} with strides {strides}")
                values += arg.data_ptr(), *shape, *strides
            else:
                assert arg is None
                values += [0] * (1 + 2 * expected[1])
        return self._cells.pack(*values)
