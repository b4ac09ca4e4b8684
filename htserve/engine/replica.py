"""One copy of a model on its own cards. Requests, sleeps and wakes take turns on it."""

import asyncio
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

from htserve.engine.generation import Generation, Unavailable
from htserve.engine.hosts.hub import Hub
from htserve.engine.journal import ModelLog
from htserve.engine.pinning import PinnedModel
from htserve.engine.prognosis import Prognosis
from htserve.engine.supervisor import State, Supervisor
from htserve.engine.switching import Residence
from htserve.errors import UserError
from htserve.messages import Action, Load, Submit
from htserve.planning.figures import SLEEPER_RAM_SHARE
from htserve.planning.host import available_host_bytes
from htserve.planning.plan import Plan
from htserve.standby import Standby

SHUTTING_DOWN = "The server is shutting down."


class Replica:
    def __init__(
        self,
        plan: Plan,
        model: PinnedModel,
        hibernate_dir: Path | None,
        log: ModelLog,
        on_demand: bool,
        hub: Hub | None,
        standby: Standby | None,
    ) -> None:
        self.log = log
        self.supervisor = Supervisor(plan, model, hibernate_dir, log, on_demand, hub, standby)
        self.requests, self.readings = self.supervisor.requests, self.supervisor.readings
        self._parks = hibernate_dir is not None
        self._prognosis = Prognosis(model, plan)
        self._turn = asyncio.Lock()  # held while the ranks change state; requests queue behind it
        self._changed_at = time.monotonic()  # when it was last told to change state

    @property
    def plan(self) -> Plan:
        return self.supervisor.plan

    @property
    def state(self) -> State:
        return self.supervisor.state

    @property
    def condition(self) -> Literal[State, "failed"]:
        return "failed" if self.supervisor.given_up.is_set() else self.state

    @property
    def load(self) -> Load:
        return self.readings.load

    @property
    def pids(self) -> list[int]:
        return self.supervisor.ranks.pids if self.supervisor.ranks else []

    @property
    def n_pages(self) -> int:
        return self.plan.total_pages - self.load.missing_pages

    @property
    def _pool_tokens(self) -> int:
        """Of the one KV pool that a request lies in."""
        return self.n_pages // self.plan.n_pools * self.plan.page_tokens

    @property
    def residence(self) -> Residence:
        """While its ranks change state, it counts as running."""
        if self.state != "asleep" or self._turn.locked():
            return "running"
        return "asleep" if self.supervisor.ranks else "parked"

    @property
    def idle_for(self) -> float:
        if self.requests or self._turn.locked():
            return 0
        return time.monotonic() - max(self._changed_at, self.requests.active_at, self.supervisor.ready_at or 0)

    async def start(self) -> None:
        self.supervisor.start()
        try:
            await self.supervisor.settle()
        except Unavailable as error:
            raise UserError(str(error)) from None

    async def fault(self) -> str | None:
        has_ranks = bool(self.supervisor.ranks)
        return await self._prognosis.fault(has_ranks=has_ranks) if self.state == "asleep" else None

    async def stop(self) -> None:
        supervisor = self.supervisor
        parks = self._parks and supervisor.ranks and self.state != "loading" and not supervisor.end
        supervisor.refuse_all(SHUTTING_DOWN)
        try:
            if parks:
                async with self._turn:
                    await supervisor.order("shutdown")
        except Unavailable as error:
            raise UserError(f"The server stopped without parking. {error}") from None
        finally:
            supervisor.tasks.cancel()
            await supervisor.drop_ranks(SHUTTING_DOWN)

    def generate(self, submit: Submit) -> Generation:
        self.supervisor.require_service()
        generation = self.requests.hold(submit)
        if len(self.requests.held) == 1:
            self.supervisor.tasks.run(self._release_held())
        return generation

    async def change(self, action: Action) -> None:
        async def in_turn() -> None:
            async with self._turn:
                await self._reach(action)

        await asyncio.shield(in_turn())  # the ranks go through with it even if the caller leaves

    async def park(self) -> None:
        async def in_turn() -> None:
            async with self._turn:
                await self.supervisor.park()

        await asyncio.shield(in_turn())

    async def vacate(self) -> None:
        """A sleep is quickest, and the snapshot can be written after it. But it keeps only what RAM has room for."""
        async with self._turn:
            if self.state == "ready":
                cache_bytes = sum(rank.budget.kv + rank.budget.states for rank in self.plan.ranks)
                keeping: Action = "sleep" if cache_bytes <= SLEEPER_RAM_SHARE * available_host_bytes() else "hibernate"
                await self.supervisor.order(keeping if self._parks else "discard")

    async def preload(self) -> None:
        async with self._turn:
            if self.state == "asleep" and self.supervisor.ranks:
                with suppress(Unavailable):  # the wake tries again, and says why it fails
                    await self.supervisor.order("preload")

    def rouse(self) -> None:
        """Wakes it in the background, unless that has failed only a moment ago."""

        async def wake() -> None:
            async with self._turn:
                if not await self.fault():
                    with suppress(Unavailable):  # `fault` has the reason from now on
                        await self._reach("wake")

        if self.state == "asleep" and not self._turn.locked():
            self.supervisor.tasks.run(wake())

    async def _reach(self, action: Action) -> None:
        try:
            await self.supervisor.settle()
            if action == "wake":
                await self._wake()
            elif action == "hibernate" or self.state != "asleep":
                if not self.supervisor.ranks:  # they died asleep, and it takes ranks to park
                    await self._wake()
                await self.supervisor.order(action)
        finally:
            self._changed_at = time.monotonic()

    async def _wake(self) -> None:
        if self.state == "ready":
            return
        supervisor = self.supervisor
        try:
            await (supervisor.order("wake") if supervisor.ranks else supervisor.replace_lost_ranks())
        except Unavailable as error:
            await self._prognosis.record_failure(str(error), has_ranks=bool(supervisor.ranks))
            raise
        self._prognosis.record_success()

    async def _release_held(self) -> None:
        async with self._turn:
            try:
                if self.requests.held:
                    await self._reach("wake")
                    await self._fit_held()
            except Unavailable as error:
                self.requests.fail(self.requests.held, str(error))
            self.requests.release()

    async def _fit_held(self) -> None:
        """After a wake that found memory taken. A request that needs it makes the ranks try for it once more."""
        if self.load.missing_pages and self.requests.too_long(self._pool_tokens):
            await self._reach("sleep")
            await self._reach("wake")
        if self.load.missing_pages:
            n_tokens = self._pool_tokens
            self.requests.fail(
                self.requests.too_long(n_tokens),
                f"Another program holds some of the memory, which leaves {n_tokens:,} tokens for a prompt and its "
                "reply. Close that program and try again.",
            )
            self.requests.shorten(n_tokens)
