"""Kernels' calls that any thread can make later without Python, as the CUDA driver's does for a host function."""

import ctypes
from collections.abc import Sequence

from htserve.cpu.kernel import Call


class Job:
    """`function(argument)` makes the calls in order. Both are addresses, and good for as long as this lives."""

    def __init__(self, function: int, pool: int, calls: Sequence[Call]) -> None:
        self._calls = calls
        self._cells = [ctypes.create_string_buffer(call.cells) for call in calls]
        pairs = zip((call.address for call in calls), map(ctypes.addressof, self._cells), strict=True)
        words = [pool, len(calls), *(word for pair in pairs for word in pair)]  # `Job` of runtime.cpp
        self._words = (ctypes.c_uint64 * len(words))(*words)
        self.function, self.argument = function, ctypes.addressof(self._words)
