"""Stands in for the driver under `staging.py`. Host memory is the card's, and a copy runs only when it is awaited."""

import ctypes
import threading
from collections import defaultdict, deque

from htserve.cuda import staging
from tests.conftest import has_card


class LazyDriver:
    def __init__(self):
        self._pinned, self._copies, self._n_done, self._lock = {}, [], 0, threading.Lock()

    def cuMemHostAlloc(self, n_bytes, flags):
        memory = ctypes.create_string_buffer(n_bytes)
        self._pinned[ctypes.addressof(memory)] = memory
        return 0, ctypes.addressof(memory)

    def cuMemFreeHost(self, address):
        del self._pinned[address]
        return (0,)

    def cuMemcpyHtoDAsync(self, target, source, n_bytes, stream):
        self._copies.append((target, source, n_bytes))
        return (0,)

    cuMemcpyDtoHAsync = cuMemcpyHtoDAsync

    def cuMemcpyHtoD(self, target, source, n_bytes):
        self._copies.append((target, source, n_bytes))
        return self.cuEventSynchronize([len(self._copies)])

    def cuEventCreate(self, flags):
        return 0, [0]

    def cuEventRecord(self, event, stream):
        event[0] = len(self._copies)
        return (0,)

    def cuEventSynchronize(self, event):
        with self._lock:
            while self._n_done < event[0]:
                ctypes.memmove(*self._copies[self._n_done])
                self._n_done += 1
        return (0,)

    def cuEventDestroy(self, event):
        return (0,)


def stand_in_for_a_missing_card(monkeypatch):
    monkeypatch.setattr(staging, "_pinned", defaultdict(deque))
    if not has_card():
        monkeypatch.setattr(staging, "driver", LazyDriver())
        monkeypatch.setattr(staging, "enter_context", lambda card: None)
