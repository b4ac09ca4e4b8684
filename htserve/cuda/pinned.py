"""Host memory that the card reads over its link."""

import mmap
import weakref

import torch
from cuda.bindings import driver

from htserve.cuda.calls import checked
from htserve.cuda.memory import HostMemory, OutOfMemory
from htserve.cuda.virtual import array_interface

STEP_BYTES = 256 << 20  # to which a limit on pinning is found


class PinningRefused(OutOfMemory):
    def __init__(self, n_wanted: int, n_allowed: int) -> None:
        super().__init__(
            f"Of {n_wanted / 2**30:.1f} GiB of RAM, the system lets only {n_allowed / 2**30:.1f} be pinned."
        )
        self.n_allowed = n_allowed


class PinnedRegion:
    """A `Region` of page-locked memory. `tensor` is the host's view of it, and `mapped` is the kernels'."""

    def __init__(self, n_bytes: int, device: torch.device) -> None:
        self._memory = HostMemory(max(1, n_bytes))
        self._pins = device.type == "cuda" and n_bytes > 0
        self.tensor = self.mapped = torch.frombuffer(self._memory.mapping, dtype=torch.uint8)[:n_bytes]
        self.resident = False
        self.acquire()
        if self._pins:
            weakref.finalize(self._memory.mapping, _unpin, self.tensor.data_ptr()).atexit = False
            self.mapped = torch.as_tensor(_Mapping(self.tensor), device=device)

    def acquire(self) -> None:
        """Takes the pages, as zeros, or raises `PinningRefused`."""
        if self._pins and not self.resident and not self._pin(len(self.tensor)):
            refusal = PinningRefused(len(self.tensor), self._most_pinnable())
            self._memory.unmap()
            raise refusal
        self.resident = True

    def release(self) -> None:
        """Does nothing where the card sees it at another address than the host's, which might not be given again."""
        if self.resident and self.mapped.data_ptr() == self.tensor.data_ptr():
            if self._pins:
                _unpin(self.tensor.data_ptr())
            self._memory.unmap()
            self.resident = False

    def _pin(self, n_bytes: int) -> bool:
        (status,) = driver.cuMemHostRegister(self.tensor.data_ptr(), n_bytes, driver.CU_MEMHOSTREGISTER_DEVICEMAP)
        return not status

    def _most_pinnable(self) -> int:
        low, high = 0, len(self.tensor)
        while high - low > STEP_BYTES:
            middle = (low + high) // 2 // mmap.PAGESIZE * mmap.PAGESIZE
            if self._pin(middle):
                _unpin(self.tensor.data_ptr())
                low = middle
            else:
                high = middle
        return low


class _Mapping:
    """Pinned memory at the address where the card sees it. Tensors over it keep it alive."""

    def __init__(self, host: torch.Tensor) -> None:
        self._host = host
        address = int(checked(driver.cuMemHostGetDevicePointer(host.data_ptr(), 0)))
        self.__cuda_array_interface__ = array_interface(address, len(host))


def _unpin(address: int) -> None:
    driver.cuCtxSynchronize()
    driver.cuMemHostUnregister(address)  # fails harmlessly if it is not pinned
