"""A library's engines by name. It carries out what `Switcher` decides, and holds requests until their model runs."""

import asyncio
import itertools
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from htserve.engine.engine import Engine
from htserve.engine.generation import Unavailable
from htserve.engine.replica import SHUTTING_DOWN
from htserve.engine.requests import require_place
from htserve.engine.switching import Move, Switcher, Tenant
from htserve.errors import UserError
from htserve.planning.room import Bytes, footprint

TICK_SECONDS = 0.02  # while requests wait


class Ticket(NamedTuple):
    """A request's claim on a model. Once it is in, the model stays until `release`, which may be called at any time."""

    verdict: "asyncio.Future[str | None]"  # why the model did not load, if it did not
    release: Callable[[], None]

    async def wait(self) -> None:
        if (reason := await asyncio.shield(self.verdict)) is not None:
            raise Unavailable(reason)


class Registry:
    """Its engines run on demand, and are asked to generate or to wake only by the holder of a ticket."""

    def __init__(self, capacity: Bytes, max_running: int) -> None:
        self._switcher = Switcher(capacity, max_running)
        self._engines: dict[str, Engine] = {}
        self._ids = itertools.count()
        self._verdicts: dict[int, asyncio.Future[str | None]] = {}  # of the requests that wait
        self._mover: asyncio.Task[None] | None = None
        self._evicting = asyncio.Lock()  # nothing is decided while a model is on its way out
        self._loading: str | None = None
        self._is_stopping = False

    async def add(self, name: str, engine: Engine) -> None:
        await engine.start()
        self._engines[name], self._switcher.tenants[name] = engine, Tenant(footprint(*engine.plans))

    async def retire(self, name: str) -> bool:
        """Parks a model and forgets it, unless it is in use."""
        async with self._evicting:
            if self._switcher.n_requests(name) or self._loading == name:
                return False
            engine = self._engines.pop(name)
            del self._switcher.tenants[name]
            await engine.park()
            await engine.stop()
        return True

    def ticket(self, name: str, engine: Engine) -> Ticket:
        if self._is_stopping:
            raise Unavailable(SHUTTING_DOWN)
        if self._engines.get(name) is not engine:
            raise Unavailable(f"The file of {name} has just been replaced. Try again.")
        require_place(self._switcher.n_requests(name), engine.max_running)
        request = next(self._ids)
        verdict = self._verdicts[request] = asyncio.get_running_loop().create_future()
        self._switcher.arrive(request, name)
        self._tell(self._switcher.admit(_now()))
        if self._switcher.waiting and (self._mover is None or self._mover.done()):
            self._mover = asyncio.create_task(self._move_while_wanted())
        return Ticket(verdict, partial(self._release, request))

    def n_waiting(self, engine: Engine) -> int:
        return sum(self._engines[name] is engine for name in self._switcher.waiting.values())

    async def stop(self) -> None:
        """Stops every engine, and then raises `UserError` if one could not park. Cancel it to skip the parking."""
        self._is_stopping = True
        for name in self._engines:
            self._tell(self._switcher.turn_away(name), SHUTTING_DOWN)
        async with self._evicting:  # one that is under way is finished, since it may be writing a snapshot
            if self._mover:
                self._mover.cancel()
            ends = await asyncio.gather(*(engine.stop() for engine in self._engines.values()), return_exceptions=True)
        if failures := [f"{name}: {end}" for name, end in zip(self._engines, ends, strict=True) if end]:
            raise UserError(" ".join(failures))

    def _release(self, request: int) -> None:
        self._switcher.leave(request, _now())
        if request in self._verdicts:
            self._tell([request], "The request was cancelled.")

    def _tell(self, requests: list[int], refusal: str | None = None) -> None:
        for request in requests:
            self._verdicts.pop(request).set_result(refusal)

    async def _move_while_wanted(self) -> None:
        while self._switcher.waiting:
            async with self._evicting:
                self._notice_rests()
                self._tell(self._switcher.admit(_now()))
                move = self._switcher.next_move(_now())
                start = _now()
                if move and move.to == "parked" and (successor := self._switcher.successor(move.name)):
                    await self._hand_over(self._engines[move.name], self._engines[successor])
                    move = Move(successor, "running")  # even if nobody waits any more: its weights hold the card
                elif move and move.to != "running":
                    await self._evict(move)
                    continue
            await (self._load(move.name, start) if move else asyncio.sleep(TICK_SECONDS))

    def _notice_rests(self) -> None:
        """An engine also goes to rest by itself: when it is idle, when it is told to, and when its ranks die."""
        for name, tenant in self._switcher.tenants.items():
            if not tenant.n_users and (residence := self._engines[name].residence) != "running":
                tenant.residence = residence

    async def _evict(self, move: Move) -> None:
        engine = self._engines[move.name]
        if move.to == "asleep":
            try:
                return await engine.sleep()
            except Unavailable as error:
                engine.log.warning("Could not go to sleep, and parks instead: %s", error)
        return await engine.park()

    async def _hand_over(self, engine: Engine, successor: Engine) -> None:
        """A process takes a second to end, and weights about as long to load. So the two happen at once."""
        try:
            await engine.vacate()
        except Unavailable:
            await engine.park()
        else:
            await asyncio.gather(successor.preload(), engine.park())

    async def _load(self, name: str, start: int) -> None:
        self._loading = name
        try:
            await self._engines[name].wake()
        except Unavailable as error:
            self._tell(self._switcher.turn_away(name), f"{name} did not load. {error}")
        else:
            self._tell(self._switcher.loaded(name, _now(), _now() - start))
        finally:
            self._loading = None


def _now() -> int:
    return time.monotonic_ns() // 1_000_000
