"""Memory that can be handed back while its address stays reserved, so that views and graphs survive a sleep."""

import mmap
import weakref
from contextlib import suppress
from typing import Protocol

import torch
from cuda.bindings import driver

from htserve.cuda.calls import CudaError, checked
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


class Backing(Protocol):
    def map(self, n_bytes: int) -> None: ...
    def unmap(self) -> None: ...


class Region:
    """`tensor` is flat uint8, and all zeros after `acquire`. Nothing may touch it while it is released."""

    def __init__(self, n_bytes: int, device: torch.device) -> None:
        self._backing: Backing
        if device.type == "cuda":
            self._backing = CardMemory(max(1, n_bytes), device)
            self.tensor = torch.as_tensor(self._backing, device=device)[:n_bytes]
        else:
            self._backing = host = HostMemory(max(1, n_bytes))
            self.tensor = torch.frombuffer(host.mapping, dtype=torch.uint8)[:n_bytes]
        self.resident = False
        self.acquire()

    def acquire(self, n_bytes: int | None = None) -> None:
        """Maps all of it or only its first `n_bytes`, or raises `OutOfMemory` and maps none."""
        if not self.resident:
            mapped = self.tensor[:n_bytes]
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


class CardMemory:
    """A range of CUDA virtual memory. Tensors over it keep it alive.

    Torch asks the driver whose memory an address is, so it is born mapped.
    """

    def __init__(self, n_bytes: int, device: torch.device) -> None:
        torch.cuda.synchronize(device)  # makes torch's context current
        self._device = device
        self._kind = driver.CUmemAllocationProp()
        self._kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access = driver.CUmemAccessDesc()
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in self._kind.location, self._access.location:
            location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            location.id = torch.cuda.current_device() if device.index is None else device.index
        recommended = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
        self._granule: int = checked(driver.cuMemGetAllocationGranularity(self._kind, recommended))
        reserved = self._whole_granules(n_bytes)
        self._address = int(checked(driver.cuMemAddressReserve(reserved, self._granule, 0, 0)))
        self._mapped: list[int] = []  # the size of the mapping, if there is one; the finalizer has the same list
        weakref.finalize(self, _free, self._address, reserved, self._mapped, device).atexit = False
        self.map(n_bytes)
        self.__cuda_array_interface__ = array_interface(self._address, n_bytes)

    def map(self, n_bytes: int) -> None:
        if self._mapped:
            return
        n_bytes = self._whole_granules(n_bytes)
        try:
            handle = checked(driver.cuMemCreate(n_bytes, self._kind, 0))
            try:
                checked(driver.cuMemMap(self._address, n_bytes, 0, handle, 0))
            finally:
                driver.cuMemRelease(handle)  # the mapping holds the memory from here on
            checked(driver.cuMemSetAccess(self._address, n_bytes, [self._access], 1))
        except CudaError as error:
            driver.cuMemUnmap(self._address, n_bytes)
            if error.status not in REFUSALS:
                raise
            raise out_of_memory(n_bytes, self._device) from error
        self._mapped.append(n_bytes)

    def unmap(self) -> None:
        torch.cuda.synchronize(self._device)
        checked(driver.cuMemUnmap(self._address, self._mapped.pop()))

    def _whole_granules(self, n_bytes: int) -> int:
        return -(-n_bytes // self._granule) * self._granule


def array_interface(address: int, n_bytes: int) -> dict[str, object]:
    return {"shape": (n_bytes,), "typestr": "|u1", "data": (address, False), "version": 2}


def _free(address: int, n_bytes: int, mapped: list[int], device: torch.device) -> None:
    torch.cuda.synchronize(device)
    if mapped:
        driver.cuMemUnmap(address, mapped.pop())
    driver.cuMemAddressFree(address, n_bytes)
