"""The threads that prepare requests, kept apart so that a slow kind of request holds up only its own kind."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

LONG_CHARS = 1 << 16
N_SHORT_THREADS = 32

Result = TypeVar("Result")


class Lane:
    """Tokenizing takes over a hundred bytes for each character, so long texts go one at a time, and short ones pass."""

    def __init__(self) -> None:
        self._short, self._long = ThreadPoolExecutor(N_SHORT_THREADS), ThreadPoolExecutor(1)

    async def run(self, request: object, work: Callable[[], Result]) -> Result:
        """`request` is what `work` reads. Its `repr` has every string and number in it, and so gives its size."""
        threads = self._long if len(repr(request)) > LONG_CHARS else self._short
        return await asyncio.get_running_loop().run_in_executor(threads, work)
