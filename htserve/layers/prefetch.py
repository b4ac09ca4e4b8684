"""Copies sublayers' weights to the card on a second stream, while the sublayers before them compute."""

from collections.abc import Callable, Mapping

import torch


class Prefetcher:
    """Copy i fills buffer i % `n_buffers`, for the sublayer at its position. It may be captured in a graph."""

    def __init__(self, copies: Mapping[int, Callable[[], object]], n_buffers: int, device: torch.device) -> None:
        self._positions = sorted(copies)
        self._copies, self._n_buffers = copies, n_buffers
        # Its priority lets a copying kernel's few blocks in among the many of a matmul.
        self._stream = torch.cuda.Stream(priority=-1) if device.type == "cuda" and copies else None
        self.rewind()

    def rewind(self) -> None:
        """Starts a pass, which must go on to enter every sublayer in order."""
        self._n_started = 0
        self._arrivals: dict[int, torch.cuda.Event] = {}

    def enter(self, position: int) -> None:
        """Starts every copy whose buffer is free, and makes the current stream wait for this sublayer's."""
        for index in range(self._n_started, len(self._positions)):
            # A sublayer's last product may be launched by the next one's norm, so it is done two positions on.
            if index >= self._n_buffers and self._positions[index - self._n_buffers] > position - 2:
                break
            self._start(self._positions[index])
        if arrival := self._arrivals.pop(position, None):
            arrival.wait()

    def _start(self, position: int) -> None:
        self._n_started += 1
        if not self._stream:
            self._copies[position]()
            return
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            self._copies[position]()
        self._arrivals[position] = self._stream.record_event()
