"""A request in the ranks' hands, as its reader sees it."""

import asyncio
from collections.abc import Callable
from typing import Self

from htserve.messages import Cancel, Output


class Unavailable(Exception):
    """The ranks cannot do this now, through no fault of the request. Trying again later may succeed."""


class QueueFull(Exception):
    """Too many requests are already waiting."""


class Generation:
    """Yields outputs up to one with `finish` or `error`, or raises `Unavailable`.

    Outputs queue here until they are read, so a slow reader holds nobody up.
    """

    def __init__(self, id: int, on_cancel: Callable[[Cancel], None]) -> None:
        self.id = id
        self._on_cancel = on_cancel
        self._queue: asyncio.Queue[Output | Unavailable | None] = asyncio.Queue()
        self._cancelled = False

    def cancel(self, n_kept: int | None = None) -> None:
        """Ends the work and the iteration. `n_kept` trims the cached answer, even one that has already finished."""
        if not self._cancelled:
            self._cancelled = True
            self._on_cancel(Cancel(self.id, n_kept))
            self.end()

    def deliver(self, output: Output) -> None:
        self._queue.put_nowait(output)

    def end(self, error: Unavailable | None = None) -> None:
        self._queue.put_nowait(error)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Output:
        item = None if self._cancelled else await self._queue.get()
        if isinstance(item, Output):
            return item
        self.end()  # whoever reads on finds the end again
        raise item or StopAsyncIteration
