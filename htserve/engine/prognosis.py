"""Whether a sleeping server could wake, as far as that can be known without waking it."""

import asyncio
import math
import time
from contextlib import suppress

from htserve.engine.pinning import PinnedModel
from htserve.errors import UserError
from htserve.planning.plan import Plan

FAILED_WAKE_SECONDS = 30.0  # then it is forgotten, or a proxy that heeds /health would never let a request try again
VERDICT_SECONDS = 0.5  # a health check waits no longer for a hash


class Prognosis:
    """`has_ranks` matters since only ranks that are running can wake from a snapshot alone."""

    def __init__(self, model: PinnedModel, plan: Plan) -> None:
        self._model, self._plan = model, plan
        self._failure, self._failed_at = "", -math.inf

    async def fault(self, *, has_ranks: bool) -> str | None:
        if time.monotonic() < self._failed_at + FAILED_WAKE_SECONDS:
            return self._failure
        return await self._model_fault(has_ranks)

    async def record_failure(self, reason: str, *, has_ranks: bool) -> None:
        """A fault of the model needs no record: it shows for exactly as long as it lasts."""
        if not await self._model_fault(has_ranks):
            self._failure, self._failed_at = reason, time.monotonic()

    def record_success(self) -> None:
        self._failed_at = -math.inf

    async def _model_fault(self, has_ranks: bool) -> str | None:
        with suppress(TimeoutError):
            async with asyncio.timeout(VERDICT_SECONDS):
                try:
                    await self._model.verify()
                except UserError as error:
                    return None if has_ranks and await self._model.is_parked(self._plan) else str(error)
        return None
