"""CUDA's virtual memory, through the driver alone, so that it can be had before torch is imported."""

import functools
import weakref
from typing import Any

from cuda.bindings import driver

from htserve.cuda.calls import CudaError, checked


def enter_context(card: int) -> None:
    """Makes the context that torch uses current on this thread."""
    checked(driver.cuCtxSetCurrent(_primary_context(card)))


class CardMemory:
    """A range of addresses. Tensors over it keep it alive.

    Torch asks the driver whose memory an address is, so it is born mapped.
    """

    def __init__(self, n_bytes: int, card: int) -> None:
        """Raises `CudaError`, as `map` does."""
        enter_context(card)
        self._card = card
        self._kind = driver.CUmemAllocationProp()
        self._kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access = driver.CUmemAccessDesc()
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in self._kind.location, self._access.location:
            location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            location.id = card
        recommended = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
        self._granule: int = checked(driver.cuMemGetAllocationGranularity(self._kind, recommended))
        reserved = self._whole_granules(n_bytes)
        self.address = int(checked(driver.cuMemAddressReserve(reserved, self._granule, 0, 0)))
        self._mapped: list[int] = []  # the size of the mapping, if there is one; the finalizer has the same list
        weakref.finalize(self, _free, self.address, reserved, self._mapped, card).atexit = False
        self.map(n_bytes)
        self.__cuda_array_interface__ = array_interface(self.address, n_bytes)

    def map(self, n_bytes: int) -> None:
        if self._mapped:
            return
        n_bytes = self._whole_granules(n_bytes)
        try:
            handle = checked(driver.cuMemCreate(n_bytes, self._kind, 0))
            try:
                checked(driver.cuMemMap(self.address, n_bytes, 0, handle, 0))
            finally:
                driver.cuMemRelease(handle)  # the mapping holds the memory from here on
            checked(driver.cuMemSetAccess(self.address, n_bytes, [self._access], 1))
        except CudaError:
            driver.cuMemUnmap(self.address, n_bytes)
            raise
        self._mapped.append(n_bytes)

    def unmap(self) -> None:
        _synchronize(self._card)
        checked(driver.cuMemUnmap(self.address, self._mapped.pop()))

    def _whole_granules(self, n_bytes: int) -> int:
        return -(-n_bytes // self._granule) * self._granule


def array_interface(address: int, n_bytes: int) -> dict[str, object]:
    return {"shape": (n_bytes,), "typestr": "|u1", "data": (address, False), "version": 2}


@functools.cache
def _primary_context(card: int) -> Any:
    checked(driver.cuInit(0))
    return checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(card))))


def _synchronize(card: int) -> None:
    enter_context(card)
    checked(driver.cuCtxSynchronize())


def _free(address: int, n_bytes: int, mapped: list[int], card: int) -> None:
    _synchronize(card)
    if mapped:
        driver.cuMemUnmap(address, mapped.pop())
    driver.cuMemAddressFree(address, n_bytes)
