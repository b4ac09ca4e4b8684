"""Prompt lookup: drafts by copying what followed the last time that the context ended as it does now."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from htserve.layers.batch import Batch
from htserve.layers.context import RankContext

SOURCE = Path(__file__).with_suffix(".cu")
SHORTEST, LONGEST = 3, 32  # tokens of a match: fewer are mostly chance, and more tell nothing new


class Ngram:
    def __init__(self, ctx: RankContext, shortest: int = SHORTEST) -> None:
        self._requests, self._shortest = ctx.requests, shortest
        self._kernel = ctx.gpu and ctx.gpu.kernel(SOURCE, "propose", SHORTEST=shortest, LONGEST=LONGEST)

    def observe(self, batch: Batch, tapped: Sequence[Tensor], hidden: Tensor) -> None:
        """The requests' history is all that it needs."""

    def propose(self, req_indices: Tensor, drafts: Tensor, depth: int, shortlist: Tensor | None) -> None:
        drafts.fill_(-1)
        self.overrule(req_indices, drafts, depth)

    def overrule(self, req_indices: Tensor, drafts: Tensor, depth: int) -> None:
        """Replaces the drafts of the requests that have a match."""
        records, history = self._requests.records, self._requests.history
        if self._kernel:
            self._kernel((req_indices.shape[0],), 1024, records, history, history.stride(0), req_indices, drafts, depth)
            return
        for row, req_index in zip(drafts, req_indices.tolist(), strict=True):
            if req_index < 0:
                continue
            tokens = history[req_index, : self._requests.host_records[req_index]["length"] + 1].numpy()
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
