"""The threads that prepare requests, kept apart so that a slow kind of request holds up only its own kind."""

import asyncio
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import is_dataclass
from typing import TypeVar

LONG_CHARS = 1 << 16
PART_CHARS = 4  # what a token id, a field or an entry counts for, beside its text
N_SHORT_THREADS = 32

Result = TypeVar("Result")


class Lane:
    """Tokenizing takes over a hundred bytes for each character, so long texts go one at a time, and short ones pass."""

    def __init__(self) -> None:
        self._short, self._long = ThreadPoolExecutor(N_SHORT_THREADS), ThreadPoolExecutor(1)

    async def run(self, request: object, work: Callable[[], Result]) -> Result:
        """`request` is what `work` reads."""
        threads = self._long if is_long(request) else self._short
        return await asyncio.get_running_loop().run_in_executor(threads, work)


def is_long(request: object) -> bool:
    """This runs on the event loop, so it copies no text, and stops as soon as it knows."""
    n_chars, unseen = 0, [request]
    while unseen:
        item = unseen.pop()
        parts = _parts(item)
        n_chars += len(item) if isinstance(item, str) else len(parts) * PART_CHARS
        if n_chars > LONG_CHARS:
            return True
        unseen += item if isinstance(item, dict) else ()  # its keys
        unseen += [part for part in parts if not isinstance(part, int)]  # a visit to each token id would take 2 us
    return False


def _parts(item: object) -> Collection[object]:
    if isinstance(item, list | tuple | frozenset):
        return item
    if isinstance(item, dict):
        return item.values()
    return vars(item).values() if is_dataclass(item) else ()
