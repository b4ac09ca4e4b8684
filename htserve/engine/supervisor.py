"""Keeps one replica's ranks running: starts them, hears them, and replaces them when they fail."""

import asyncio
import itertools
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

from msgspec.structs import replace
from zmq import ZMQError

from htserve.engine.generation import Unavailable
from htserve.engine.hosts.hub import Hub
from htserve.engine.journal import Journal, ModelLog
from htserve.engine.pinning import PinnedModel
from htserve.engine.ranks import LinkFailure, Ranks
from htserve.engine.readings import Readings
from htserve.engine.requests import Requests
from htserve.engine.tasks import Tasks
from htserve.errors import UserError
from htserve.hibernate.store import Store
from htserve.messages import (
    Action,
    Arrivals,
    Cancel,
    Control,
    Done,
    Fetched,
    Loading,
    Notice,
    Progress,
    Ready,
    Saturated,
    total,
)
from htserve.planning.plan import Plan
from htserve.runtime.channel import ToFront
from htserve.scheduling.routing import Prefixes
from htserve.standby import Standby

MAX_RESTARTS = 3  # in a row
HEALTHY_SECONDS = 300.0  # ranks that served this long start a new row
BACKOFF_SECONDS = 3.0  # the wait after a restart that failed; it grows by as much each time
NODE_CHECK_SECONDS = 0.1

State = Literal["loading", "ready", "asleep"]


class Supervisor:
    """Its caller asks for one change of state at a time. `on_demand`, it starts no ranks until it is told to."""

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
        self.plan = plan
        self.state: State = "asleep" if on_demand else "loading"
        self.boot: Literal["cold", "restored"] | None = None
        self.ready_at: float | None = None  # of the present ranks
        self.end: str | None = None  # why nothing will be served any more
        self.awaited: str | None = None  # the nodes without which no ranks can start
        self.given_up = asyncio.Event()
        self.ranks: Ranks | None = None
        self.readings = Readings()
        self.requests = Requests(plan.total_running, self._send)
        self.prefixes = Prefixes(plan.page_tokens, plan.total_pages)
        self.tasks = Tasks(self.crash)

        self._model, self._hibernate_dir, self._log, self._on_demand = model, hibernate_dir, log, on_demand
        self._hub, self._standby = hub, standby
        self._journal = Journal(plan.page_tokens, Store(hibernate_dir) if hibernate_dir else None, log)
        self._watch: asyncio.Task[None] | None = None
        self._control_ids = itertools.count()
        self._answers: dict[int, asyncio.Future[None]] = {}
        self._settled = asyncio.Event()  # the ranks have loaded, or none are being started
        self._resting = on_demand  # it went to sleep, and no ranks have been ready since
        self._hibernating: Ranks | None = None  # those that have done nothing since they wrote a snapshot
        self._last_failure = ""  # why the latest ranks were lost

    def spawn(self) -> None:
        try:
            self.ranks = self.ranks or Ranks(self.plan, self._hibernate_dir, self._hub, self._standby)
        except (OSError, ZMQError) as error:
            raise UserError(f"The ranks cannot start: {error}.") from None

    def start(self) -> None:
        if self._on_demand:
            self._settled.set()
        else:
            self._watch = self.tasks.run(self._supervise())

    async def settle(self) -> None:
        """Waits for ranks that are loading. Raises `Unavailable`, as the next three do."""
        while not self._settled.is_set():
            await self._settled.wait()
        self.require_service()

    def require_service(self) -> None:
        """A request waits for ranks that load, but not for a node, which may never return."""
        if self.end:
            raise Unavailable(self.end)
        if self.awaited and self.boot:
            raise Unavailable(f"The cluster is waiting for {self.awaited} to return.")

    async def replace_lost_ranks(self) -> None:
        async with self._journal.recording("wake"):
            self.state = "loading"
            self._settled.clear()
            self._watch = self.tasks.run(self._supervise())
            await self.settle()
            if self._resting:
                raise Unavailable(self._last_failure)

    async def order(self, action: Action) -> None:
        with suppress(UserError):  # whether they can do without the model's files is for the ranks to say
            await self._model.verify()
        async with self._journal.recording(action):
            if not (ranks := self.ranks) or self.state == "loading":
                raise Unavailable(self._last_failure)
            control = Control(next(self._control_ids), action, self._model.stamps)
            answer = self._answers[control.id] = asyncio.get_running_loop().create_future()
            ranks.send(control)
            try:
                await answer
            finally:
                del self._answers[control.id]
            if self.ranks is not ranks:
                raise Unavailable(self._last_failure)
            self._hibernating = ranks if action == "hibernate" else None
            self._resting = action != "wake"
            self.state = "asleep" if self._resting else "ready"

    async def park(self) -> None:
        """Ends the ranks, after a snapshot if there is a folder for one."""
        await self._settled.wait()
        if self.ranks and self._hibernate_dir and self.ranks is not self._hibernating:
            try:
                await self.order("shutdown")
            except Unavailable as error:
                self._log.warning("Its latest conversations are lost. %s", error)
        await self._settled.wait()  # they may have died meanwhile
        if self.ranks and self._watch:
            self._watch.cancel()
            self._resting = True
            await self.drop_ranks("The model was parked.")
            self._settled.set()
            self._log.info("Its ranks have ended.")

    def refuse_all(self, reason: str) -> None:
        self.end = self.end or reason
        self.requests.fail(self.requests.sent + self.requests.held, reason)
        self._settled.set()

    def crash(self, error: BaseException) -> None:
        self._log.error("The engine failed.", exc_info=error)
        self._give_up(f"The engine failed: {error!r}.")

    async def drop_ranks(self, reason: str) -> None:
        ranks, self.ranks = self.ranks, None
        self.state = "asleep" if self._resting else "loading"
        self.ready_at, self._last_failure = None, reason
        self.readings.lose_ranks()
        if not self.end:
            self._settled.clear()
        whose = "" if self._log.replica is None else f"Replica {self._log.replica} failed. "
        self.requests.fail(self.requests.sent, whose + reason)
        for answer in self._answers.values():
            if not answer.done():
                answer.set_exception(Unavailable(reason))
        if ranks:
            await ranks.close()

    def _give_up(self, reason: str) -> None:
        self.refuse_all(reason)
        self.given_up.set()

    async def _supervise(self) -> None:
        """Replaces ranks that fail, unless the server sleeps: new ones would take the cards that it has handed back."""
        n_restarts = 0
        while True:
            n_lost_nodes = await self._await_nodes()
            reason = await self._run_ranks()
            ready_at = self.ready_at
            if ready_at is not None and time.monotonic() - ready_at > HEALTHY_SECONDS:
                n_restarts = 0
            self._resting |= self._on_demand
            await self.drop_ranks(reason)
            if self.end:
                return
            if self._resting:
                subject = "model" if self._on_demand else "server"
                self._log.error("%s The %s stays asleep, and starts new ranks when it wakes.", reason, subject)
                self._settled.set()
                return
            if self._hub and (self._hub.missing or self._hub.n_losses > n_lost_nodes):  # no fault of the ranks
                self._log.error("%s", reason)
                continue
            if self.boot is None or n_restarts == MAX_RESTARTS:
                self._give_up(reason if self.boot is None else f"The ranks keep failing. {reason}")
                return
            self._log.error("%s Restarting the ranks (%d of %d).", reason, n_restarts + 1, MAX_RESTARTS)
            if ready_at is None:
                await asyncio.sleep(n_restarts * BACKOFF_SECONDS)
            n_restarts += 1

    async def _await_nodes(self) -> int:
        """Returns how many have ever been lost."""
        while self._hub and (missing := self._hub.missing):
            if missing != self.awaited:
                self._log.info("Waiting for %s to return to %s.", missing, self._hub.address)
                self.awaited = missing
                if self.boot:
                    self._settled.set()
            await asyncio.sleep(NODE_CHECK_SECONDS)
        if self.awaited and not self.end:
            self.awaited = None
            self._settled.clear()
        return self._hub.n_losses if self._hub else 0

    async def _run_ranks(self) -> str:
        """Starts them, unless `spawn` has, and returns why they failed."""
        try:
            if not self.ranks:
                await self._model.verify()
                self.spawn()
            assert self.ranks
            return await self.ranks.watch(self._receive, lambda: bool(self.requests.sent))
        except LinkFailure as failure:
            self._log.warning("%s", failure)
            self.plan = replace(self.plan, sockets=True)  # for all later ranks too
            ranks, self.ranks = self.ranks, None
            self.readings.lose_ranks()
            assert ranks
            await ranks.close()
            return await self._run_ranks()
        except UserError as error:
            return str(error)

    def _send(self, message: Arrivals | Cancel) -> None:
        if self.ranks:
            self.ranks.send(message)

    def _receive(self, message: ToFront) -> None:
        readings = self.readings
        match message:
            case Progress():
                readings.follow(message.load)
                self._journal.follow(message.load)
                for output in message.outputs:
                    self.requests.deliver(output)
            case Done() if (answer := self._answers.get(message.id)) and not answer.done():
                if message.error is None:
                    answer.set_result(None)
                else:
                    answer.set_exception(Unavailable(message.error))
            case Loading():
                readings.loading[message.rank] = message
            case Ready():
                self._model.require_untouched()  # the file may have been replaced while they started
                self._model.start_hashing(message.file_hashes)  # only now, so that it takes no time from loading
                self.state, self.boot, self._resting = "ready", message.boot, False
                self.ready_at = time.monotonic()
                self.prefixes.reset(message.prefixes)
                self._settled.set()
            case Fetched():
                readings.fetched = total([readings.fetched, message])
            case Saturated():
                readings.n_saturated += message.n_values
            case Notice():
                self._log.info("%s", message.text)
