"""Streams bytes between the host and a device through a small ring of pinned buffers.

Pinning memory is 25 times slower than copying it to a card, and one thread reads a file at a fraction of the link's
speed. So a few buffers are pinned once, and several threads fill or drain them while the card copies the others.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Bytes = NDArray[np.uint8]
BUFFER_BYTES = 8 << 20
MAX_THREADS = 16


class Transfer(NamedTuple):
    """One buffer's worth. Both functions are handed the same `n_bytes` of pinned memory."""

    n_bytes: int
    on_host: Callable[[Bytes], object]  # runs on any thread, beside other transfers'
    on_device: Callable[[Tensor], object]  # runs on the caller's thread, in order, and queues work on its stream


class PinnedBuffer:
    def __init__(self, n_bytes: int, device: torch.device) -> None:
        self.memory = torch.empty(n_bytes, dtype=torch.uint8, pin_memory=device.type == "cuda")
        self._copied = torch.cuda.Event(blocking=True) if device.type == "cuda" else None

    def on_host(self, transfer: Transfer) -> None:
        self.wait()
        transfer.on_host(self.memory[: transfer.n_bytes].numpy())

    def on_device(self, transfer: Transfer) -> None:
        transfer.on_device(self.memory[: transfer.n_bytes])
        if self._copied:
            self._copied.record()

    def wait(self) -> None:
        if self._copied:
            self._copied.synchronize()


class StagingRing:
    """Both methods return once the bytes have arrived, and raise what a transfer raised."""

    def __init__(self, device: torch.device, buffer_bytes: int) -> None:
        self._n_threads = min(MAX_THREADS, len(os.sched_getaffinity(0)))
        self._buffers = [PinnedBuffer(buffer_bytes, device) for _ in range(2 * self._n_threads)]

    def upload(self, transfers: Iterable[Transfer]) -> None:
        """Each transfer's `on_host` fills a buffer, and then its `on_device` sends it."""
        filling: deque[tuple[Future[None], PinnedBuffer, Transfer]] = deque()

        def send_oldest() -> None:
            filled, buffer, transfer = filling.popleft()
            filled.result()
            buffer.on_device(transfer)

        with ThreadPoolExecutor(self._n_threads, "staging") as threads:
            for index, transfer in enumerate(transfers):
                if len(filling) == len(self._buffers):
                    send_oldest()
                buffer = self._buffers[index % len(self._buffers)]
                filling.append((threads.submit(buffer.on_host, transfer), buffer, transfer))
            while filling:
                send_oldest()
        for buffer in self._buffers:
            buffer.wait()

    def download(self, transfers: Iterable[Transfer]) -> None:
        """Each transfer's `on_device` fills a buffer, and then its `on_host` takes the bytes."""
        draining: deque[Future[None]] = deque()
        with ThreadPoolExecutor(self._n_threads, "staging") as threads:
            for index, transfer in enumerate(transfers):
                if len(draining) == len(self._buffers):
                    draining.popleft().result()
                buffer = self._buffers[index % len(self._buffers)]
                buffer.on_device(transfer)
                draining.append(threads.submit(buffer.on_host, transfer))
            for drained in draining:
                drained.result()


def sender(target: Tensor) -> Callable[[Tensor], object]:
    """The `on_device` of a plain upload."""
    return lambda staged: target.copy_(staged, non_blocking=True)
