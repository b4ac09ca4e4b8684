"""A model as the server sees it: its replicas, usually one, which share its requests and sleep together."""

import asyncio
import math
from collections.abc import Awaitable, Iterable, Sequence
from pathlib import Path
from typing import Literal

from htserve.engine.generation import Generation, Unavailable
from htserve.engine.hosts.hub import Hub
from htserve.engine.journal import ModelLog
from htserve.engine.pinning import PinnedModel
from htserve.engine.replica import Replica
from htserve.engine.requests import MAX_WAITING
from htserve.engine.supervisor import State
from htserve.engine.switching import Residence
from htserve.engine.tasks import Tasks
from htserve.errors import UserError
from htserve.hibernate.store import Store
from htserve.messages import Fetched, Load, Submit, total
from htserve.planning.plan import Plan
from htserve.scheduling.routing import Bid, best
from htserve.standby import Standby

IDLE_CHECK_SECONDS = 1.0  # a request may shorten the idle time while it is being waited out
STATES: tuple[State, ...] = "ready", "asleep", "loading"  # by how soon a replica could serve
RESIDENCES: tuple[Residence, ...] = "running", "asleep", "parked"


class Engine:
    """Use it from one event loop. Only `spawn` may come before that loop runs.

    It has a replica for each of `plans`. A library's engines have a `name`, and run on demand: they start parked, and
    ranks that fail leave them parked. They share a `standby`. `hub` has the other nodes of a plan over several hosts.
    """

    def __init__(
        self,
        plans: Plan | Sequence[Plan],
        hibernate_dir: Path | None = None,
        sleep_idle_seconds: float | None = None,
        name: str | None = None,
        hub: Hub | None = None,
        standby: Standby | None = None,
    ) -> None:
        plans = [plans] if isinstance(plans, Plan) else plans
        self.on_demand = name is not None
        self.log = ModelLog(name)
        self.hibernate_dir = hibernate_dir
        self._model = PinnedModel(plans[0], Store(hibernate_dir) if hibernate_dir else None)
        logs = [ModelLog(name, index) for index in range(len(plans))] if len(plans) > 1 else [self.log]
        self.replicas = [
            Replica(plan, self._model, hibernate_dir, log, self.on_demand, hub, standby)
            for plan, log in zip(plans, logs, strict=True)
        ]
        self._usual_idle_seconds = self._idle_seconds = sleep_idle_seconds or math.inf
        self._tasks = Tasks(self._crash)

    @property
    def plan(self) -> Plan:
        """The first replica's. They all have its model and its context."""
        return self.replicas[0].plan

    @property
    def plans(self) -> list[Plan]:
        return [replica.plan for replica in self.replicas]

    @property
    def state(self) -> State:
        return min((replica.state for replica in self._living), key=STATES.index)

    @property
    def residence(self) -> Residence:
        return min((replica.residence for replica in self._living), key=RESIDENCES.index)

    @property
    def boot(self) -> Literal["cold", "restored"] | None:
        boots = {replica.supervisor.boot for replica in self.replicas} - {None}
        return "cold" if "cold" in boots else next(iter(boots), None)

    @property
    def pids(self) -> list[int]:
        return [pid for replica in self.replicas for pid in replica.pids]

    @property
    def max_running(self) -> int:
        return sum(plan.total_running for plan in self.plans)

    @property
    def n_pages(self) -> int:
        return sum(replica.n_pages for replica in self.replicas)

    @property
    def load(self) -> Load:
        return total(replica.load for replica in self.replicas)

    @property
    def fetched(self) -> Fetched:
        """By all ranks, since the server started."""
        return total(replica.readings.fetched for replica in self.replicas)

    @property
    def n_saturated(self) -> int:
        return sum(replica.readings.n_saturated for replica in self.replicas)

    @property
    def sleeps_in(self) -> float:
        """The seconds until it goes to sleep if no request comes, which may be infinite."""
        return self._idle_seconds - (self.state == "ready") * min(replica.idle_for for replica in self._living)

    @property
    def _living(self) -> list[Replica]:
        """Once all have been given up, all of them again, so that a request hears why."""
        return [replica for replica in self.replicas if not replica.supervisor.end] or self.replicas

    def spawn(self) -> None:
        """Starts the processes, so that they load while the caller does its own imports."""
        for replica in self.replicas:
            replica.supervisor.spawn()

    async def start(self) -> None:
        """Unless on demand, returns once all ranks are ready, or raises `UserError` with why some failed first."""
        await asyncio.gather(*(replica.start() for replica in self.replicas))
        self._tasks.run(self._sleep_when_idle())

    async def failed(self) -> str:
        """Returns the reason once the ranks of every replica keep failing, and will not be restarted."""

        async def given_up(replica: Replica) -> str:
            await replica.supervisor.given_up.wait()
            reason = replica.supervisor.end or ""
            if replica not in self._living:
                replica.log.error("%s The other replicas serve on without it.", reason)
            return reason

        return " ".join(dict.fromkeys(await asyncio.gather(*map(given_up, self.replicas))))

    async def fault(self) -> str | None:
        """Why a server that sleeps would fail to wake, as far as that is known."""
        faults = await asyncio.gather(*(replica.fault() for replica in self._living))
        return faults[0] if all(faults) else None

    async def stop(self) -> None:
        """Ends the requests, parks if there is a folder for it, and leaves no process.

        Raises `UserError` at the end if the parking failed. Cancel it to skip the parking.
        """
        self._tasks.cancel()
        await _all_of(replica.stop() for replica in self.replicas)

    def generate(self, submit: Submit) -> Generation:
        """Queues a request under an id of the engine's choosing, waking the ranks if they sleep."""
        if len(self.replicas) == 1:
            return self.replicas[0].generate(submit)
        candidates = self._candidates()
        chosen = candidates[best([_bid(replica, submit) for replica in candidates])]
        generation = chosen.generate(submit)
        chosen.supervisor.prefixes.add(submit.keyed_prompt)
        for replica in self._living:
            if replica is not chosen:
                replica.rouse()
        return generation

    async def sleep(self) -> None:
        """Frees the cards once the requests made so far have finished. Raises `Unavailable`, as the next two do."""
        await _all_of(replica.change("sleep") for replica in self._living)

    async def wake(self) -> None:
        """One replica that wakes is enough, since another program may have taken the card of another."""
        replicas = self._living
        faults = await asyncio.gather(*(replica.change("wake") for replica in replicas), return_exceptions=True)
        for replica, fault in zip(replicas, faults, strict=True):
            if fault and (all(faults) or not isinstance(fault, Unavailable)):
                raise fault
            if fault:
                replica.log.warning("It stays asleep while the other replicas serve. %s", fault)

    async def hibernate(self) -> None:
        """Like `sleep`, but parks the weights and the prefix cache on disk first."""
        if not self.hibernate_dir:
            raise UserError("There is nowhere to hibernate to. Start the server with --hibernate-dir.")
        await (self.park() if self.on_demand else _all_of(replica.change("hibernate") for replica in self._living))

    async def park(self) -> None:
        """Ends the ranks, which frees the cards and RAM entirely. Their conversations last only in a snapshot."""
        await _all_of(replica.park() for replica in self.replicas)

    async def vacate(self) -> None:
        """The quick first part of a `park` without weights. It then holds what a sleeper does. Raises `Unavailable`."""
        await _all_of(replica.vacate() for replica in self.replicas)

    async def preload(self) -> None:
        """The slow first part of a `wake` from sleep, which must follow. It takes only the memory of the weights."""
        await _all_of(replica.preload() for replica in self._living)

    def keep_awake(self, seconds: float | None) -> None:
        """Sets the idle time after which it sleeps. None is the server's own.

        It is never 0, or the ranks would sleep again between a wake and the request that they woke for.
        """
        self._idle_seconds = self._usual_idle_seconds if seconds is None else max(seconds, IDLE_CHECK_SECONDS)

    def _candidates(self) -> list[Replica]:
        """The replicas that can serve soonest, without those whose queue is full unless all are."""
        state = self.state
        alike = [replica for replica in self._living if replica.state == state]
        return [it for it in alike if len(it.requests) < it.plan.total_running + MAX_WAITING] or alike

    async def _sleep_when_idle(self) -> None:
        while True:
            if self.sleeps_in <= 0:
                self.log.info("No request has come for %g s.", self._idle_seconds)
                try:
                    await self.sleep()
                except Unavailable as error:
                    self.log.warning("Could not go to sleep: %s", error)
            await asyncio.sleep(min(max(0.05, self.sleeps_in), IDLE_CHECK_SECONDS))

    def _crash(self, error: BaseException) -> None:
        for replica in self.replicas:
            replica.supervisor.crash(error)


def _bid(replica: Replica, submit: Submit) -> Bid:
    plan, requests = replica.plan, replica.requests
    n_uncached = len(submit.prompt) - replica.supervisor.prefixes.n_cached(submit.keyed_prompt)
    speed = plan.estimate.decode if plan.estimate else 1.0
    return Bid(n_uncached, len(requests), plan.total_running, speed, requests.active_at)


async def _all_of(changes: Iterable[Awaitable[None]]) -> None:
    """Waits for every one before it raises the first error."""
    for error in await asyncio.gather(*changes, return_exceptions=True):
        if error:
            raise error
