"""Small messages between cards, through host memory that every rank has mapped. exchange.cuh has the protocol."""

import mmap
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from cuda.bindings import driver
from torch import Tensor

from htserve.cuda import Gpu, Kernel, Long
from htserve.cuda.calls import checked
from htserve.cuda.kernel import Argument
from htserve.distributed.communicator import Communicator

SOURCE = Path(__file__).with_suffix(".cu")
THREADS = 256
MAX_BLOCKS = 48  # a lane waits for its twins, so the whole grid must be resident: 12 SMs, or 16 with eight ranks
LANES = MAX_BLOCKS * THREADS
CELL_BYTES = 16
CELL_WORDS = 3  # of an exact message
PIECE_COLUMNS = 192  # of a row that is summed: a warp's 32 cells
TWO_SHOT_BYTES = 64 << 10  # the reads that a rank must be spared, to pay for two more trips over the bus
DEADLINE_SECONDS = 20.0


class ExchangeTimeout(RuntimeError):
    pass


def shared_bytes(size: int) -> int:
    """Of `struct Shared`."""
    n_cells = LANES + size * 2 * LANES + size * size * 3 * LANES
    return n_cells * CELL_BYTES


class SharedMemory:
    """A zeroed mapping of `shared_bytes`, pinned. `address` is where the device sees it."""

    def __init__(self, mapping: mmap.mmap, gpu: Gpu) -> None:
        self.words = torch.frombuffer(mapping, dtype=torch.int64)
        self.address = Long(self.words.data_ptr())
        if gpu.device.type == "cuda":
            checked(driver.cuMemHostRegister(self.words.data_ptr(), len(mapping), driver.CU_MEMHOSTREGISTER_DEVICEMAP))
            self.address = Long(int(checked(driver.cuMemHostGetDevicePointer(self.words.data_ptr(), 0))))
            weakref.finalize(self, driver.cuMemHostUnregister, self.words.data_ptr()).atexit = False


class Exchange(Communicator):
    """Only the tensor operations, for messages of any size. They must all be queued on one stream at a time."""

    def __init__(
        self, rank: int, size: int, memory: SharedMemory, gpu: Gpu, deadline_seconds: float = DEADLINE_SECONDS
    ) -> None:
        self.rank, self.size = rank, size
        self._memory = memory
        self._missed = memory.words[: 2 * size : 2].numpy()
        self._deadline_seconds = deadline_seconds
        self._epochs = torch.zeros(1 + 2 * size, LANES, dtype=torch.int32, device=gpu.device)
        sizes = {"SHARED_BYTES": shared_bytes(size), "EPOCHS_BYTES": self._epochs.nbytes}
        self._gpu, self._macros = gpu, {"SIZE": size, "LANES": LANES, **sizes}
        self._all_reduce, self._all_gather, self._send, self._receive = (
            gpu.kernel(SOURCE, name, **self._macros) for name in ("all_reduce", "all_gather", "send_to", "receive_from")
        )
        self._sum_rows = self.summing_kernel(SOURCE, "sum_rows")

    def all_reduce(self, x: Tensor) -> Tensor:
        assert x.dtype == torch.float32
        self._launch(self._all_reduce, x)
        return x

    def sum_rows(self, x: Tensor) -> Tensor:
        self._sum_rows(x)
        return x

    def summing_kernel(self, source: Path, name: str) -> Callable[..., None]:
        return partial(self._launch_rows, self._gpu.kernel(source, name, **self._macros))

    def all_gather(self, x: Tensor) -> Tensor:
        gathered = x.new_empty(self.size, *x.shape)
        self._launch(self._all_gather, x, gathered)
        return gathered

    def broadcast(self, x: Tensor, source: int) -> Tensor:
        if self.rank != source:
            return self.receive(x, source)
        for other in range(self.size):
            if other != source:
                self.send(x, other)
        return x

    def send(self, x: Tensor, to: int) -> None:
        self._launch(self._send, x, to)

    def receive(self, x: Tensor, source: int) -> Tensor:
        self._launch(self._receive, x, source)
        return x

    def check(self) -> None:
        if self._missed.any():
            rank = self._missed.argmax()
            raise ExchangeTimeout(f"Rank {rank} gave up waiting for another rank after {self._deadline_seconds:g} s.")

    def _launch(self, kernel: Kernel, x: Tensor, *args: Tensor | int) -> None:
        assert x.is_contiguous() and x.element_size() % 4 == 0
        n_words = x.nbytes // 4
        self._launch_cells(kernel, -(-n_words // CELL_WORDS), x, n_words, *args)

    def _launch_rows(self, kernel: Kernel, x: Tensor, *args: Argument) -> None:
        n_rows, n_columns = x.shape
        assert x.is_contiguous() and x.dtype == torch.float32 and n_columns % 2 == 0
        n_cells = 32 * n_rows * -(-n_columns // PIECE_COLUMNS)
        spared = (self.size - 1) * (1 - 2 / self.size) * n_cells * CELL_BYTES
        self._launch_cells(kernel, n_cells, x, n_rows, n_columns, int(spared >= TWO_SHOT_BYTES), *args)

    def _launch_cells(self, kernel: Kernel, n_cells: int, *args: Argument) -> None:
        n_blocks = min(MAX_BLOCKS, -(-n_cells // THREADS))
        deadline_ms = round(1000 * self._deadline_seconds)
        kernel((n_blocks,), THREADS, self._memory.address, self._epochs, self.rank, deadline_ms, *args)
