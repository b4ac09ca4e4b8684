"""Memory that can be handed back while its address stays reserved, so that views and graphs survive a sleep."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

import torch
from cuda.bindings import driver

from htserve.cuda.calls import CudaError
from htserve.cuda.segments import card_of
from htserve.cuda.virtual import CardMemory
from htserve.errors import UserError

# WSL2 says "not ready" when Windows will not give it more.
REFUSALS = driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY, driver.CUresult.CUDA_ERROR_NOT_READY


class OutOfMemory(UserError):
    pass


def out_of_memory(n_bytes: int, card: torch.device) -> OutOfMemory:
    free, _ = torch.cuda.mem_get_info(card)
    return OutOfMemory(
        f"Another program holds the memory of the {torch.cuda.get_device_name(card)}: {n_bytes >> 20:,} MiB more are "
        f"needed, and {free >> 20:,} MiB are free. Close that program and try again, or restart the server with a "
        "larger --rank-auto-reserve-mib."
    )


@contextmanager
def _explaining_refusals(n_bytes: int, card: torch.device) -> Iterator[None]:
    try:
        yield
    except CudaError as error:
        if error.status not in REFUSALS:
            raise
        raise out_of_memory(n_bytes, card) from error


class Backing(Protocol):
    def map(self, n_bytes: int) -> None: ...
    def unmap(self) -> None: ...


class Region:
    """`tensor` is flat uint8, and all zeros after `acquire`. Nothing may touch it while it is released."""

    def __init__(self, n_bytes: int, device: torch.device, filled: CardMemory | None = None) -> None:
        """It takes over `filled`, which has `n_bytes`, with its contents."""
        self._backing: Backing
        if (card := card_of(device)) is not None:
            with _explaining_refusals(n_bytes, device):
                self._backing = filled or CardMemory(max(1, n_bytes), card)
            self.tensor = torch.as_tensor(self._backing, device=device)[:n_bytes]
        else:
            self._backing = host = HostMemory(max(1, n_bytes))
            self.tensor = torch.frombuffer(host.mapping, dtype=torch.uint8)[:n_bytes]
        self.resident = filled is not None
        self.acquire()

    def acquire(self, n_bytes: int | None = None) -> None:
        """Maps all of it or only its first `n_bytes`, or raises `OutOfMemory` and maps none."""
        if not self.resident:
            mapped = self.tensor[:n_bytes]
            with _explaining_refusals(len(mapped), mapped.device):
                self._backing.map(max(1, len(mapped)))
            self.resident = True
            mapped.zero_()  # on the host this takes the pages now, so that a rank does not grow later

    def release(self) -> None:
        """Waits for the device, then frees the memory. Its contents are lost."""
        if self.resident:
            self._backing.unmap()
            self.resident = False


class HostMemory:
    """The system provides zeroed pages as they are touched."""

    def __init__(self, n_bytes: int) -> None:
        try:
            self.mapping = mmap.mmap(-1, n_bytes, flags=mmap.MAP_PRIVATE)
        except OSError as error:
            raise OutOfMemory(f"This machine cannot provide {n_bytes / 2**30:.1f} GiB of memory.") from error
        with suppress(OSError):  # huge pages, where the system has them, make reading the weights a fifth faster
            self.mapping.madvise(mmap.MADV_HUGEPAGE)

    def map(self, n_bytes: int) -> None:
        pass

    def unmap(self) -> None:
        self.mapping.madvise(mmap.MADV_DONTNEED)
