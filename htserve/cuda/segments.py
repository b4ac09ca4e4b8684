"""One range of bytes that lies in several places."""

import bisect
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor

from htserve.cuda.staging import Run


class Segments:
    """Flat uint8 tensors as if they lay back to back. Each is on `device` or in host memory."""

    def __init__(self, tensors: Iterable[Tensor], device: torch.device) -> None:
        self.tensors, self.device = [tensor for tensor in tensors if len(tensor)], device
        self.card = card_of(device)
        self._runs = list(map(run_of, self.tensors))
        self._starts = list(accumulate((run.n_bytes for run in self._runs), initial=0))

    @classmethod
    def of_rows(cls, matrix: Tensor, rows: Iterable[int]) -> Self:
        return cls((matrix[row] for row in rows), matrix.device)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, run: slice) -> Tensor:
        """A view of bytes that lie in one place."""
        views = [self.tensors[index][at : at + n_bytes] for index, at, n_bytes in self._overlaps(run.start, run.stop)]
        (view,) = views or [torch.empty(0, dtype=torch.uint8, device=self.device)]
        return view

    def runs(self, start: int, stop: int) -> Iterator[Run]:
        """Those of these bytes that there are."""
        for index, first, n_bytes in self._overlaps(start, stop):
            address, _, is_on_card = self._runs[index]
            yield Run(address + first, n_bytes, is_on_card)

    def _overlaps(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """For each tensor that has some of these bytes: its index, where in it they start, and how many they are."""
        index, stop = bisect.bisect(self._starts, start) - 1, min(stop, len(self))
        while start < stop:
            end = min(stop, self._starts[index + 1])
            yield index, start - self._starts[index], end - start
            start, index = end, index + 1


def run_of(flat: Tensor) -> Run:
    assert flat.is_contiguous()
    return Run(flat.data_ptr(), flat.nbytes, flat.is_cuda)


def card_of(device: torch.device) -> int | None:
    if device.type != "cuda":
        return None
    return torch.cuda.current_device() if device.index is None else device.index
