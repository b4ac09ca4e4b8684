"""Drafts by copying what followed the last time that the context ended as it does now."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from htserve.layers.batch import Batch
from htserve.layers.shard import Shard

SOURCE = Path(__file__).with_suffix(".cu")
SHORTEST, LONGEST = 3, 32  # tokens of a match: fewer are mostly chance, and more tell nothing new


class Ngram:
    taps: tuple[int, ...] = ()

    def __init__(self, shard: Shard) -> None:
        self._seats = shard.seats
        self._kernel = shard.gpu and shard.gpu.kernel(SOURCE, "propose", SHORTEST=SHORTEST, LONGEST=LONGEST)

    def observe(self, batch: Batch, states: Sequence[Tensor]) -> None:
        """The seats' history is all that it needs."""

    def propose(self, seats: Tensor, drafts: Tensor, depth: int) -> None:
        records, history = self._seats.records, self._seats.history
        if self._kernel:
            self._kernel((seats.shape[0],), 1024, records, history, history.stride(0), seats, drafts, depth)
            return
        for row, seat in zip(drafts, seats.tolist(), strict=True):
            if seat >= 0:
                row[:depth] = continuation(history[seat, : self._seats.host_records[seat]["length"] + 1], depth)


def continuation(tokens: Tensor, depth: int) -> Tensor:
    """What followed the longest match of the end of `tokens`, the latest of equals. A short period repeats."""
    history = tokens.numpy()
    ends, length = np.arange(len(history) - 1), 0
    while length < min(LONGEST, len(history)):
        longer = ends[(ends >= length) & (history[ends - length] == history[-1 - length])]
        if not len(longer):
            break
        ends, length = longer, length + 1
    if length < SHORTEST:
        return torch.full((depth,), -1)
    return torch.from_numpy(np.resize(history[ends[-1] + 1 :], depth))
