"""One range of bytes that lies in several places."""

import bisect
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor


class Segments:
    """Flat uint8 tensors as if they lay back to back. Each is on `device` or in host memory."""

    def __init__(self, tensors: Iterable[Tensor], device: torch.device) -> None:
        self.tensors, self.device = [tensor for tensor in tensors if len(tensor)], device
        self._starts = list(accumulate(map(len, self.tensors), initial=0))

    @classmethod
    def of_rows(cls, matrix: Tensor, rows: Iterable[int]) -> Self:
        return cls((matrix[row] for row in rows), matrix.device)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, run: slice) -> Tensor:
        """A view of bytes that lie in one place."""
        (view,) = list(self.pieces(run.start, run.stop)) or [torch.empty(0, dtype=torch.uint8, device=self.device)]
        return view

    def pieces(self, start: int, stop: int) -> Iterator[Tensor]:
        """Views that together hold those of these bytes that there are."""
        index = bisect.bisect(self._starts, start) - 1
        while start < min(stop, len(self)):
            piece = self.tensors[index][start - self._starts[index] : stop - self._starts[index]]
            yield piece
            start, index = start + len(piece), index + 1
