"""Keeps the ranks running, routes requests to them, and puts them to sleep."""

import asyncio
import itertools
import logging
import time
from collections.abc import Coroutine
from pathlib import Path
from typing import Any, Literal

from msgspec.structs import replace

from htserve.engine.generation import Generation, QueueFull, Unavailable
from htserve.engine.ranks import Ranks
from htserve.errors import UserError
from htserve.messages import Action, Arrivals, Cancel, Control, Done, Load, Loading, Notice, Progress, Ready, Submit
from htserve.planning.plan import Plan
from htserve.runtime.channel import ToFront

MAX_WAITING = 256  # requests beyond those that are running
MAX_RESTARTS = 3  # in a row
HEALTHY_SECONDS = 300.0  # ranks that served this long start a new row

State = Literal["loading", "ready", "asleep"]

log = logging.getLogger("htserve")


class Engine:
    """Use it from one event loop. Only `spawn` may come before that loop runs."""

    def __init__(self, plan: Plan, hibernate_dir: Path | None = None, sleep_idle_seconds: float | None = None) -> None:
        self.plan = plan
        self.hibernate_dir = hibernate_dir
        self.state: State = "loading"
        self.boot: Literal["cold", "restored"] | None = None
        self.loading: dict[int, Loading] = {}  # each rank's latest report
        self.load = Load()

        self._sleep_idle_seconds = sleep_idle_seconds
        self._ranks: Ranks | None = None
        self._ids = itertools.count()
        self._generations: dict[int, Generation] = {}
        self._held: dict[int, Submit] = {}  # of those, the ones not yet sent, as while the ranks load or wake
        self._answers: dict[int, asyncio.Future[None]] = {}
        self._turn = asyncio.Lock()  # held while the ranks change state; requests queue behind it
        self._settled = asyncio.Event()  # the ranks have loaded, or never will
        self._given_up = asyncio.Event()
        self._end: str | None = None  # why nothing will be served any more
        self._ready_at: float | None = None
        self._active_at = time.monotonic()
        self._earlier_load = Load()  # the totals of ranks that are gone
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def pids(self) -> list[int]:
        return self._ranks.pids if self._ranks else []

    def spawn(self) -> None:
        """Starts the processes, so that they load while the caller does its own imports."""
        self._ranks = self._ranks or Ranks(self.plan, self.hibernate_dir)

    async def start(self) -> None:
        """Returns once the ranks are ready. Raises `UserError` with the reason if they fail first."""
        self.spawn()
        self._run(self._supervise())
        await self._settled.wait()
        if self._end:
            raise UserError(self._end)
        if self._sleep_idle_seconds is not None:
            self._run(self._sleep_when_idle(self._sleep_idle_seconds))

    async def failed(self) -> str:
        """Returns the reason once the ranks keep failing and will not be restarted."""
        await self._given_up.wait()
        assert self._end
        return self._end

    async def stop(self) -> None:
        """Ends the requests, parks if there is a folder for it, and leaves no process. Cancel it to skip parking."""
        parks = self.hibernate_dir and self.state != "loading" and not self._end
        self._refuse_all("The server is shutting down.")
        try:
            if parks:
                async with self._turn:
                    await self._order("shutdown")
        except Unavailable as error:
            log.warning("Could not park: %s", error)
        finally:
            for task in self._tasks:
                task.cancel()
            await self._drop_ranks("The server is shutting down.")

    def generate(self, submit: Submit) -> Generation:
        """Queues a request under an id of the engine's choosing, waking the ranks if they sleep."""
        if self._end:
            raise Unavailable(self._end)
        if len(self._generations) >= self.plan.max_running + MAX_WAITING:
            raise QueueFull(f"{MAX_WAITING} requests are already waiting, which is the limit. Try again shortly.")
        submit = replace(submit, id=next(self._ids))
        generation = self._generations[submit.id] = Generation(submit.id, self._cancel)
        self._active_at = time.monotonic()
        if not self._held:
            self._run(self._release_held())
        self._held[submit.id] = submit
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
        await self._change("hibernate")

    # Changes of state

    async def _change(self, action: Action) -> None:
        async def in_turn() -> None:
            async with self._turn:
                await self._reach(action)

        await asyncio.shield(in_turn())  # the ranks go through with it even if the caller leaves

    async def _reach(self, action: Action) -> None:
        while not self._settled.is_set():
            await self._settled.wait()
        if self._end:
            raise Unavailable(self._end)
        goal: State = "ready" if action == "wake" else "asleep"
        if self.state != goal or action == "hibernate":
            await self._order(action)
            if self.state == "loading":
                raise Unavailable("The ranks are restarting.")
            self.state = goal
        self._active_at = time.monotonic()

    async def _order(self, action: Action) -> None:
        if not self._ranks or self.state == "loading":
            raise Unavailable("The ranks are restarting.")
        control = Control(next(self._ids), action)
        answer = self._answers[control.id] = asyncio.get_running_loop().create_future()
        self._ranks.send(control)
        try:
            await answer
        finally:
            del self._answers[control.id]

    async def _release_held(self) -> None:
        async with self._turn:
            try:
                if self._held:
                    await self._reach("wake")
            except Unavailable as error:
                self._fail(list(self._held), str(error))
            if self._held:
                assert self._ranks
                self._ranks.send(Arrivals(list(self._held.values())))
                self._held.clear()

    async def _sleep_when_idle(self, seconds: float) -> None:
        while True:
            async with self._turn:
                if self.state != "ready" or self._generations:
                    self._active_at = time.monotonic()
                elif time.monotonic() >= self._active_at + seconds:
                    self._active_at = time.monotonic()
                    try:
                        await self._reach("sleep")
                    except Unavailable as error:
                        log.warning("Could not go to sleep: %s", error)
            await asyncio.sleep(max(0.05, self._active_at + seconds - time.monotonic()))

    # Requests

    def _cancel(self, cancel: Cancel) -> None:
        unfinished = self._forget(cancel.id) is not None
        if self._held.pop(cancel.id, None) is None and self._ranks and (unfinished or cancel.n_kept is not None):
            self._ranks.send(cancel)

    def _forget(self, id: int) -> Generation | None:
        self._active_at = time.monotonic()
        return self._generations.pop(id, None)

    def _fail(self, ids: list[int], reason: str) -> None:
        for id in ids:
            self._generations[id].end(Unavailable(reason))
            self._cancel(Cancel(id))

    def _refuse_all(self, reason: str) -> None:
        self._end = self._end or reason
        self._fail(list(self._generations), reason)
        self._settled.set()

    # The ranks

    async def _supervise(self) -> None:
        n_restarts = 0
        while True:
            assert self._ranks
            reason = await self._ranks.watch(self._receive, lambda: len(self._generations) > len(self._held))
            if self._ready_at is not None and time.monotonic() - self._ready_at > HEALTHY_SECONDS:
                n_restarts = 0
            await self._drop_ranks(reason)
            if self._end:
                return
            if self.boot is None or n_restarts == MAX_RESTARTS:
                self._refuse_all(reason if self.boot is None else f"The ranks keep failing. {reason}")
                self._given_up.set()
                return
            n_restarts += 1
            log.error("%s Restarting the ranks (%d of %d).", reason, n_restarts, MAX_RESTARTS)
            self.spawn()

    async def _drop_ranks(self, reason: str) -> None:
        ranks, self._ranks = self._ranks, None
        self.state, self.loading, self._ready_at = "loading", {}, None
        self.load = self._earlier_load = replace(self.load, running=0, waiting=0, used_pages=0, cached_pages=0)
        if not self._end:
            self._settled.clear()
        self._fail([id for id in self._generations if id not in self._held], reason)
        for answer in self._answers.values():
            if not answer.done():
                answer.set_exception(Unavailable(reason))
        if ranks:
            await ranks.close()

    def _receive(self, message: ToFront) -> None:
        match message:
            case Progress():
                self.load = _with_totals(message.load, self._earlier_load)
                for output in message.outputs:
                    if generation := self._generations.get(output.id):
                        generation.deliver(output)
                        if output.finish or output.error is not None:
                            generation.end()
                            self._forget(output.id)
            case Done() if (answer := self._answers.get(message.id)) and not answer.done():
                if message.error is None:
                    answer.set_result(None)
                else:
                    answer.set_exception(Unavailable(message.error))
            case Loading():
                self.loading[message.rank] = message
            case Ready():
                self.state, self.boot = "ready", message.boot
                self._ready_at = self._active_at = time.monotonic()
                self._settled.set()
            case Notice():
                log.info("%s", message.text)

    def _run(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def _with_totals(load: Load, earlier: Load) -> Load:
    return replace(
        load,
        preempted=load.preempted + earlier.preempted,
        drafted=load.drafted + earlier.drafted,
        accepted=load.accepted + earlier.accepted,
        busy_seconds=load.busy_seconds + earlier.busy_seconds,
        stalled_seconds=load.stalled_seconds + earlier.stalled_seconds,
    )
