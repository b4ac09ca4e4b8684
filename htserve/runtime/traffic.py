"""Follows what a rank's steps draw from its offloaded weights, without waiting for the device."""

from collections import deque

import torch
from torch import Tensor

from htserve.layers.context import RankContext
from htserve.messages import Fetched
from htserve.runtime.results import download


class Traffic:
    """`mark` the end of each step as it is launched, and `advance` to it once it has ended. `last` is then its own."""

    def __init__(self, ctx: RankContext) -> None:
        cache = ctx.offloader.expert_cache
        self._counters = cache.counters if cache else None
        self._rank = ctx.rank
        self._marks: deque[Tensor] = deque()
        self._streamed: deque[int] = deque()
        self._totals = torch.zeros(3, dtype=torch.int64)
        self.last = Fetched()

    def mark(self, decodes: bool) -> None:
        offload = self._rank.offload
        self._streamed.append(0 if decodes and offload.cpu_stage else offload.streaming.host_bytes)
        if self._counters is not None:
            self._marks.append(download(self._counters))

    def advance(self) -> float:
        """Returns the seconds that the step's misses took on the link."""
        n_chosen = n_missed = n_bytes = 0
        if self._marks:
            earlier, self._totals = self._totals, self._marks.popleft()
            n_chosen, n_missed, n_bytes = (self._totals - earlier).tolist()
        self.last = Fetched(n_chosen, n_missed, n_bytes + self._streamed.popleft())
        return n_bytes / self._rank.card.link if n_missed and self._rank.card else 0.0
