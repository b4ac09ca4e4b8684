"""Prefix-aware routing: which replica gets a request, or which rank under data-parallel attention."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from htserve.scheduling.image import prefix_hashes

# What other requests cost a new one, as the prompt tokens that would take as long. These are judgements, not
# measurements: a request in the same batch slows it a little, and one that must end before it starts a lot.
RUNNING_TOKENS, QUEUED_TOKENS = 1024, 8192


class Prefixes:
    """A guess at a replica's prefix cache: the pages of the latest prompts that it was sent, as many as it holds."""

    def __init__(self, page_tokens: int, n_pages: int) -> None:
        self._page_tokens, self._n_pages = page_tokens, n_pages
        self._hashes: OrderedDict[int, None] = OrderedDict()  # the next to be evicted comes first

    def reset(self, hashes: Sequence[int]) -> None:
        self._hashes.clear()
        self._touch(hashes)

    def add(self, prompt: Sequence[int]) -> None:
        self._touch(list(prefix_hashes(prompt, self._page_tokens)))

    def n_cached(self, prompt: Sequence[int]) -> int:
        n_tokens = 0
        for prefix in prefix_hashes(prompt, self._page_tokens):
            if prefix not in self._hashes:
                break
            n_tokens += self._page_tokens
        return n_tokens

    def _touch(self, hashes: Sequence[int]) -> None:
        for prefix in reversed(hashes):  # a page goes before the one that it follows
            self._hashes[prefix] = None
            self._hashes.move_to_end(prefix)
        while len(self._hashes) > self._n_pages:
            self._hashes.popitem(last=False)


class Bid(NamedTuple):
    """How a replica stands towards a request."""

    n_uncached: int
    n_requests: int
    max_running: int
    speed: float
    active_at: float

    @property
    def delay(self) -> float:
        """In no unit: it is only compared."""
        n_queued = max(0, self.n_requests + 1 - self.max_running)
        return (self.n_uncached + RUNNING_TOKENS * (1 + self.n_requests) + QUEUED_TOKENS * n_queued) / self.speed


def best(bids: Sequence[Bid]) -> int:
    """Of equals the one that has been idle longest, so that conversations spread over all the caches."""
    return min(range(len(bids)), key=lambda index: (bids[index].delay, bids[index].active_at))
