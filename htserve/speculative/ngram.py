"""Drafts by copying what followed the last time that the context ended as it does now."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from htserve.layers.batch import Batch
from htserve.layers.shard import Shard

SOURCE = Path(__file__).with_suffix(".cu")
SHORTEST, LONGEST = 3, 32  # tokens of a match: fewer are mostly chance, and more tell nothing new


class Ngram:
    taps: tuple[int, ...] = ()

    def __init__(self, shard: Shard, shortest: int = SHORTEST) -> None:
        self._seats, self._shortest = shard.seats, shortest
        self._kernel = shard.gpu and shard.gpu.kernel(SOURCE, "propose", SHORTEST=shortest, LONGEST=LONGEST)

    def observe(self, batch: Batch, states: Sequence[Tensor]) -> None:
        """The seats' history is all that it needs."""

    def propose(self, seats: Tensor, drafts: Tensor, depth: int, shortlist: Tensor | None) -> None:
        drafts.fill_(-1)
        self.overrule(seats, drafts, depth)

    def overrule(self, seats: Tensor, drafts: Tensor, depth: int) -> None:
        """Replaces the drafts of the seats that have a match."""
        records, history = self._seats.records, self._seats.history
        if self._kernel:
            self._kernel((seats.shape[0],), 1024, records, history, history.stride(0), seats, drafts, depth)
            return
        for row, seat in zip(drafts, seats.tolist(), strict=True):
            if seat < 0:
                continue
            tokens = history[seat, : self._seats.host_records[seat]["length"] + 1].numpy()
            end, length = longest_match(tokens)
            if length >= self._shortest:
                row[:depth] = torch.from_numpy(np.resize(tokens[end + 1 :], depth))  # a short period repeats


def longest_match(tokens: NDArray[np.int32]) -> tuple[int, int]:
    """Where the longest earlier match of the last tokens ends, the latest of equals, and its length."""
    ends, length = np.arange(-1, len(tokens) - 1), 0
    while length < min(LONGEST, len(tokens) - 1):
        longer = ends[(ends >= length) & (tokens[ends - length] == tokens[-1 - length])]
        if not len(longer):
            break
        ends, length = longer, length + 1
    return int(ends[-1]), length
