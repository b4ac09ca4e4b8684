"""Keeps the ranks running, routes requests to them, and puts them to sleep."""

import asyncio
import itertools
import math
import operator
import time
from collections.abc import Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from msgspec.structs import astuple, replace
from zmq import ZMQError

from htserve.engine.generation import Generation, Unavailable
from htserve.engine.journal import Journal, ModelLog
from htserve.engine.pinning import PinnedModel
from htserve.engine.prognosis import Prognosis
from htserve.engine.ranks import LinkFailure, Ranks
from htserve.engine.requests import Requests
from htserve.engine.switching import Residence
from htserve.errors import UserError
from htserve.hibernate.store import Store
from htserve.messages import (
    Action,
    Arrivals,
    Cancel,
    Control,
    Done,
    Fetched,
    Load,
    Loading,
    Notice,
    Progress,
    Ready,
    Saturated,
    Submit,
)
from htserve.planning.plan import Plan
from htserve.runtime.channel import ToFront

MAX_RESTARTS = 3  # in a row
HEALTHY_SECONDS = 300.0  # ranks that served this long start a new row
BACKOFF_SECONDS = 3.0  # the wait after a restart that failed; it grows by as much each time
IDLE_CHECK_SECONDS = 1.0  # a request may shorten the idle time while it is being waited out
SHUTTING_DOWN = "The server is shutting down."

State = Literal["loading", "ready", "asleep"]


class Engine:
    """Use it from one event loop. Only `spawn` may come before that loop runs.

    A library's engines have a `name`, and run on demand: they start parked, and ranks that fail leave them parked.
    """

    def __init__(
        self,
        plan: Plan,
        hibernate_dir: Path | None = None,
        sleep_idle_seconds: float | None = None,
        name: str | None = None,
    ) -> None:
        self.on_demand = name is not None
        self.log = ModelLog(name)
        self.plan = plan
        self.hibernate_dir = hibernate_dir
        self.state: State = "asleep" if self.on_demand else "loading"
        self.boot: Literal["cold", "restored"] | None = None
        self.loading: dict[int, Loading] = {}  # each rank's latest report
        self.load = Load()
        self.fetched = Fetched()  # by all ranks, since the server started
        self.n_saturated = 0  # likewise

        store = Store(hibernate_dir) if hibernate_dir else None
        self._model = PinnedModel(plan, store)
        self._prognosis = Prognosis(self._model)
        self._journal = Journal(plan.page_tokens, store, self.log)
        self._usual_idle_seconds = self._idle_seconds = sleep_idle_seconds or math.inf
        self._supervisor: asyncio.Task[None] | None = None
        self._ranks: Ranks | None = None
        self._requests = Requests(plan.max_running, self._send)
        self._control_ids = itertools.count()
        self._answers: dict[int, asyncio.Future[None]] = {}
        self._turn = asyncio.Lock()  # held while the ranks change state; requests queue behind it
        self._settled = asyncio.Event()  # the ranks have loaded, or none are being started
        self._given_up = asyncio.Event()
        self._end: str | None = None  # why nothing will be served any more
        self._resting = self.on_demand  # it went to sleep, and no ranks have been ready since
        self._last_failure = ""  # why the latest ranks were lost
        self._ready_at: float | None = None
        self._changed_at = time.monotonic()  # when it last changed state, or was told to
        self._earlier_load = Load()  # the totals of ranks that are gone
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def pids(self) -> list[int]:
        return self._ranks.pids if self._ranks else []

    @property
    def n_pages(self) -> int:
        return self.plan.n_pages - self.load.missing_pages

    @property
    def residence(self) -> Residence:
        """While its ranks change state, it counts as running."""
        if self.state != "asleep" or self._turn.locked():
            return "running"
        return "asleep" if self._ranks else "parked"

    @property
    def sleeps_in(self) -> float:
        """The seconds until it goes to sleep if no request comes, which may be infinite."""
        return self._idle_seconds - self._idle_for

    @property
    def _idle_for(self) -> float:
        return 0 if self._requests else time.monotonic() - max(self._changed_at, self._requests.active_at)

    def spawn(self) -> None:
        """Starts the processes, so that they load while the caller does its own imports."""
        try:
            self._ranks = self._ranks or Ranks(self.plan, self.hibernate_dir)
        except (OSError, ZMQError) as error:
            raise UserError(f"The ranks cannot start: {error}.") from None

    async def start(self) -> None:
        """Unless on demand, returns once the ranks are ready, or raises `UserError` with why they failed first."""
        if self.on_demand:
            self._settled.set()
        else:
            self._supervisor = self._run(self._supervise())
        await self._settled.wait()
        if self._end:
            raise UserError(self._end)
        self._run(self._sleep_when_idle())

    async def failed(self) -> str:
        """Returns the reason once the ranks keep failing and will not be restarted."""
        await self._given_up.wait()
        assert self._end
        return self._end

    async def fault(self) -> str | None:
        """Why a server that sleeps would fail to wake, as far as that is known."""
        return await self._prognosis.fault(has_ranks=bool(self._ranks)) if self.state == "asleep" else None

    async def stop(self) -> None:
        """Ends the requests, parks if there is a folder for it, and leaves no process.

        Raises `UserError` at the end if the parking failed. Cancel it to skip the parking.
        """
        parks = self.hibernate_dir and self._ranks and self.state != "loading" and not self._end
        self._refuse_all(SHUTTING_DOWN)
        try:
            if parks:
                async with self._turn:
                    await self._order("shutdown")
        except Unavailable as error:
            raise UserError(f"The server stopped without parking. {error}") from None
        finally:
            for task in self._tasks:
                task.cancel()
            await self._drop_ranks(SHUTTING_DOWN)

    def generate(self, submit: Submit) -> Generation:
        """Queues a request under an id of the engine's choosing, waking the ranks if they sleep."""
        if self._end:
            raise Unavailable(self._end)
        generation = self._requests.hold(submit)
        if len(self._requests.held) == 1:
            self._run(self._release_held())
        return generation

    async def sleep(self) -> None:
        """Frees the cards once the requests made so far have finished. Raises `Unavailable`, as the next two do."""
        await self._change("sleep")

    async def wake(self) -> None:
        await self._change("wake")

    async def hibernate(self) -> None:
        """Like `sleep`, but parks the weights and the prefix cache on disk first."""
        if not self.hibernate_dir:
            raise UserError("There is nowhere to hibernate to. Start the server with --hibernate-dir.")
        await (self.park() if self.on_demand else self._change("hibernate"))

    async def park(self) -> None:
        """Ends the ranks, which frees the cards and RAM entirely. Their conversations last only in a snapshot."""
        await asyncio.shield(self._park())

    def keep_awake(self, seconds: float | None) -> None:
        """Sets the idle time after which it sleeps. None is the server's own.

        It is never 0, or the ranks would sleep again between a wake and the request that they woke for.
        """
        self._idle_seconds = self._usual_idle_seconds if seconds is None else max(seconds, IDLE_CHECK_SECONDS)

    # Changes of state

    async def _change(self, action: Action) -> None:
        async def in_turn() -> None:
            async with self._turn:
                await self._reach(action)

        await asyncio.shield(in_turn())  # the ranks go through with it even if the caller leaves

    async def _reach(self, action: Action) -> None:
        await self._settle()
        if action == "wake":
            await self._wake()
        elif action == "hibernate" or self.state != "asleep":
            if not self._ranks:  # they died asleep, and it takes ranks to park
                await self._wake()
            await self._order(action)
        self._changed_at = time.monotonic()

    async def _park(self) -> None:
        async with self._turn:
            await self._settled.wait()
            if self._ranks and self.hibernate_dir:
                try:
                    await self._order("shutdown")
                except Unavailable as error:
                    self.log.warning("Its latest conversations are lost. %s", error)
            await self._settled.wait()  # they may have died meanwhile
            if self._ranks and self._supervisor:
                self._supervisor.cancel()
                self._resting = True
                await self._drop_ranks("The model was parked.")
                self._settled.set()
                self.log.info("Its ranks have ended.")

    async def _settle(self) -> None:
        while not self._settled.is_set():
            await self._settled.wait()
        if self._end:
            raise Unavailable(self._end)

    async def _wake(self) -> None:
        if self.state == "ready":
            return
        try:
            await (self._order("wake") if self._ranks else self._replace_lost_ranks())
        except Unavailable as error:
            await self._prognosis.record_failure(str(error), has_ranks=bool(self._ranks))
            raise
        self._prognosis.record_success()

    async def _replace_lost_ranks(self) -> None:
        async with self._journal.recording("wake"):
            self.state = "loading"
            self._settled.clear()
            self._supervisor = self._run(self._supervise())
            await self._settle()
            if self._resting:
                raise Unavailable(self._last_failure)

    async def _order(self, action: Action) -> None:
        with suppress(UserError):  # whether they can do without the model's files is for the ranks to say
            await self._model.verify()
        async with self._journal.recording(action):
            if not (ranks := self._ranks) or self.state == "loading":
                raise Unavailable(self._last_failure)
            control = Control(next(self._control_ids), action, self._model.stamps)
            answer = self._answers[control.id] = asyncio.get_running_loop().create_future()
            ranks.send(control)
            try:
                await answer
            finally:
                del self._answers[control.id]
            if self._ranks is not ranks:
                raise Unavailable(self._last_failure)
            self._resting = action != "wake"
            self.state = "asleep" if self._resting else "ready"

    async def _sleep_when_idle(self) -> None:
        while True:
            async with self._turn:
                if self.state != "ready":
                    self._changed_at = time.monotonic()
                elif not self._requests and self.sleeps_in <= 0:
                    self._changed_at = time.monotonic()
                    self.log.info("No request has come for %g s.", self._idle_seconds)
                    try:
                        await self._reach("sleep")
                    except Unavailable as error:
                        self.log.warning("Could not go to sleep: %s", error)
            await asyncio.sleep(min(max(0.05, self.sleeps_in), IDLE_CHECK_SECONDS))

    # Requests

    async def _release_held(self) -> None:
        async with self._turn:
            try:
                if self._requests.held:
                    await self._reach("wake")
                    await self._fit_held()
            except Unavailable as error:
                self._requests.fail(self._requests.held, str(error))
            self._requests.release()

    async def _fit_held(self) -> None:
        """After a wake that found memory taken. A request that needs it makes the ranks try for it once more."""
        if self.load.missing_pages and self._requests.too_long(self.n_pages * self.plan.page_tokens):
            await self._reach("sleep")
            await self._reach("wake")
        if self.load.missing_pages:
            n_tokens = self.n_pages * self.plan.page_tokens
            self._requests.fail(
                self._requests.too_long(n_tokens),
                f"Another program holds some of the memory, which leaves {n_tokens:,} tokens for a prompt and its "
                "reply. Close that program and try again.",
            )
            self._requests.shorten(n_tokens)

    def _send(self, message: Arrivals | Cancel) -> None:
        if self._ranks:
            self._ranks.send(message)

    def _refuse_all(self, reason: str) -> None:
        self._end = self._end or reason
        self._requests.fail(self._requests.sent + self._requests.held, reason)
        self._settled.set()

    def _give_up(self, reason: str) -> None:
        self._refuse_all(reason)
        self._given_up.set()

    # The ranks

    async def _supervise(self) -> None:
        """Replaces ranks that fail, unless the server sleeps: new ones would take the cards that it has handed back."""
        n_restarts = 0
        while True:
            reason = await self._run_ranks()
            ready_at = self._ready_at
            if ready_at is not None and time.monotonic() - ready_at > HEALTHY_SECONDS:
                n_restarts = 0
            self._resting |= self.on_demand
            await self._drop_ranks(reason)
            if self._end:
                return
            if self._resting:
                subject = "model" if self.on_demand else "server"
                self.log.error("%s The %s stays asleep, and starts new ranks when it wakes.", reason, subject)
                self._settled.set()
                return
            if self.boot is None or n_restarts == MAX_RESTARTS:
                self._give_up(reason if self.boot is None else f"The ranks keep failing. {reason}")
                return
            self.log.error("%s Restarting the ranks (%d of %d).", reason, n_restarts + 1, MAX_RESTARTS)
            if ready_at is None:
                await asyncio.sleep(n_restarts * BACKOFF_SECONDS)
            n_restarts += 1

    async def _run_ranks(self) -> str:
        """Starts them, unless `spawn` has, and returns why they failed."""
        try:
            if not self._ranks:
                await self._model.verify()
                self.spawn()
            assert self._ranks
            return await self._ranks.watch(self._receive, lambda: bool(self._requests.sent))
        except LinkFailure as failure:
            self.log.warning("%s", failure)
            self.plan = replace(self.plan, sockets=True)  # for all later ranks too
            ranks, self._ranks, self.loading = self._ranks, None, {}
            assert ranks
            await ranks.close()
            return await self._run_ranks()
        except UserError as error:
            return str(error)

    async def _drop_ranks(self, reason: str) -> None:
        ranks, self._ranks = self._ranks, None
        self.state = "asleep" if self._resting else "loading"
        self.loading, self._ready_at, self._last_failure = {}, None, reason
        self.load = replace(self.load, running=0, waiting=0, used_pages=0, cached_pages=0, missing_pages=0)
        self._earlier_load = self.load
        if not self._end:
            self._settled.clear()
        self._requests.fail(self._requests.sent, reason)
        for answer in self._answers.values():
            if not answer.done():
                answer.set_exception(Unavailable(reason))
        if ranks:
            await ranks.close()

    def _receive(self, message: ToFront) -> None:
        match message:
            case Progress():
                self.load = _with_totals(message.load, self._earlier_load)
                self._journal.follow(message.load)
                for output in message.outputs:
                    self._requests.deliver(output)
            case Done() if (answer := self._answers.get(message.id)) and not answer.done():
                if message.error is None:
                    answer.set_result(None)
                else:
                    answer.set_exception(Unavailable(message.error))
            case Loading():
                self.loading[message.rank] = message
            case Ready():
                self._model.require_untouched()  # the file may have been replaced while they started
                self._model.start_hashing()  # only now, so that it takes no time from loading
                self.state, self.boot, self._resting = "ready", message.boot, False
                self._ready_at = self._changed_at = time.monotonic()
                self._settled.set()
            case Fetched():
                self.fetched = Fetched(*map(operator.add, astuple(self.fetched), astuple(message)))
            case Saturated():
                self.n_saturated += message.n_values
            case Notice():
                self.log.info("%s", message.text)

    def _run(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: asyncio.Task[None]) -> None:
        """Without one of its tasks the server would only seem to run."""
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.log.error("The engine failed.", exc_info=error)
            self._give_up(f"The engine failed: {error!r}.")


def _with_totals(load: Load, earlier: Load) -> Load:
    return replace(
        load,
        preempted=load.preempted + earlier.preempted,
        drafted=load.drafted + earlier.drafted,
        accepted=load.accepted + earlier.accepted,
        busy_seconds=load.busy_seconds + earlier.busy_seconds,
        stalled_seconds=load.stalled_seconds + earlier.stalled_seconds,
    )
