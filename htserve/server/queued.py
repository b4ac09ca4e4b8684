"""A generation that waits for its model. The reply has begun meanwhile, so its stream is kept alive."""

from collections.abc import AsyncIterator, Callable

from htserve.engine import Generation
from htserve.engine.registry import Ticket
from htserve.messages import Output
from htserve.server.budget import BudgetedGeneration


class QueuedGeneration:
    """Releases its ticket when the tokens end, so that a client that reads slowly holds up no other model."""

    def __init__(self, ticket: Ticket, start: Callable[[], Generation | BudgetedGeneration]) -> None:
        self._ticket, self._start = ticket, start
        self._generation: Generation | BudgetedGeneration | None = None

    def cancel(self, n_kept: int | None = None) -> None:
        if self._generation:
            self._generation.cancel(n_kept)
        self._ticket.release()

    async def __aiter__(self) -> AsyncIterator[Output]:
        try:
            await self._ticket.wait()
            self._generation = self._start()
            async for output in self._generation:
                yield output
        finally:
            self._ticket.release()
