"""Streams bytes between the host and a card through a few pinned buffers. It stays free of torch.

Pinning memory is 25 times slower than copying it to a card, and one thread reads a file at a fraction of the link's
speed. So several threads each keep a buffer, and fill or drain it while the card copies the others'.
The threads' calls into the driver take turns, about 150 us a copy on an H200's host, so copies are few and large.
"""

import ctypes
import mmap
import os
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import NamedTuple, Protocol, TypeVar

from cuda.bindings import driver

from htserve.cuda.calls import checked
from htserve.cuda.virtual import enter_context

MAX_THREADS = 16
PROGRESS_SECONDS = 0.1
STREAM = 0  # the default stream, so copies keep their order with torch's work
EVENT_FLAGS = driver.CUevent_flags.CU_EVENT_BLOCKING_SYNC | driver.CUevent_flags.CU_EVENT_DISABLE_TIMING

Job = TypeVar("Job")
Progress = Callable[[float], None]  # hears the share that is done


class Run(NamedTuple):
    """Bytes that lie in one place."""

    address: int
    n_bytes: int
    is_on_card: bool


class Place(Protocol):
    """A range of bytes to fill or to read."""

    @property
    def card(self) -> int | None: ...
    def __len__(self) -> int: ...
    def runs(self, start: int, stop: int) -> Iterable[Run]:
        """Those of these bytes that there are."""


class StagingBuffer:
    """One thread's. Its copies use `memory` from the start."""

    def __init__(self, n_bytes: int, card: int | None) -> None:
        self._copied = None
        if card is None:
            array = (ctypes.c_ubyte * n_bytes).from_buffer(mmap.mmap(-1, n_bytes, flags=mmap.MAP_PRIVATE))
        else:
            address = int(checked(driver.cuMemHostAlloc(n_bytes, 0)))
            self._copied = checked(driver.cuEventCreate(EVENT_FLAGS))
            array = (ctypes.c_ubyte * n_bytes).from_address(address)
            weakref.finalize(array, driver.cuMemFreeHost, address).atexit = False
            weakref.finalize(array, driver.cuEventDestroy, self._copied).atexit = False
        self.memory, self._address = memoryview(array).cast("B"), ctypes.addressof(array)

    def send(self, runs: Iterable[Run]) -> None:
        """Returns once they are filled. A copy that blocks is one call, where one with an event is three."""
        for own, (address, n_bytes, is_on_card) in self._beside(runs):
            if is_on_card:
                checked(driver.cuMemcpyHtoD(address, own, n_bytes))
            else:
                ctypes.memmove(address, own, n_bytes)

    def queue(self, run: Run) -> None:
        """As `send`, but it may return at once, and `memory` is then the copy's until `wait` returns."""
        if run.is_on_card:
            checked(driver.cuMemcpyHtoDAsync(run.address, self._address, run.n_bytes, STREAM))
        else:
            self.send([run])

    def fetch(self, runs: Iterable[Run]) -> None:
        """Returns once `memory` holds their bytes."""
        for own, (address, n_bytes, is_on_card) in self._beside(runs):
            if is_on_card:
                checked(driver.cuMemcpyDtoHAsync(own, address, n_bytes, STREAM))
            else:
                ctypes.memmove(own, address, n_bytes)
        self.wait()

    def wait(self) -> None:
        """For all that the stream has been given so far."""
        if self._copied is not None:
            checked(driver.cuEventRecord(self._copied, STREAM))
            checked(driver.cuEventSynchronize(self._copied))

    def _beside(self, runs: Iterable[Run]) -> Iterator[tuple[int, Run]]:
        own = self._address
        for run in runs:
            yield own, run
            own += run.n_bytes


_pinned: defaultdict[int, deque[StagingBuffer]] = defaultdict(deque)  # each card's idle ones


def stream(
    card: int | None,
    jobs: Sequence[Job],
    work: Callable[[StagingBuffer, Job], object],
    buffer_bytes: int,
    progress: Progress = lambda fraction: None,
    n_threads: int | None = None,
) -> None:
    """Threads take the jobs in turn. Returns once their copies have ended, and raises what one of them raised.

    `work` gets a buffer of at least `buffer_bytes`, and waits for what it queues. `progress` runs on this thread.
    """
    left = deque(jobs)

    def carry() -> None:
        try:
            with _borrowed(card, buffer_bytes) as buffer:
                for job in _taken(left):
                    work(buffer, job)
        finally:
            left.clear()  # after an error, the others stop too

    n_threads = min(n_threads or len(os.sched_getaffinity(0)), MAX_THREADS, len(jobs))
    with ThreadPoolExecutor(max(1, n_threads), "staging") as threads:
        carriers = [threads.submit(carry) for _ in range(n_threads)]
        while wait(carriers, PROGRESS_SECONDS).not_done:
            progress(1 - len(left) / len(jobs))
    for carrier in carriers:
        carrier.result()


@contextmanager
def _borrowed(card: int | None, n_bytes: int) -> Iterator[StagingBuffer]:
    """One that is too small is freed, so a card never has more of them than a stream has threads."""
    if card is None:
        yield StagingBuffer(n_bytes, None)
        return
    enter_context(card)
    buffer = next(_taken(_pinned[card]), None)
    if not buffer or len(buffer.memory) < n_bytes:
        buffer = StagingBuffer(n_bytes, card)
    try:
        yield buffer
    finally:
        buffer.wait()  # an error may have left a copy queued
        _pinned[card].append(buffer)


def _taken(shared: deque[Job]) -> Iterator[Job]:
    """Other threads take from it too, so only trying shows whether anything is left."""
    while True:
        try:
            yield shared.popleft()
        except IndexError:
            return
