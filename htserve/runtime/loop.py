"""What a rank does for ever: rank 0 schedules and tells the others, and all of them run its steps."""

import time
from collections.abc import Callable
from typing import NoReturn

from msgspec.structs import replace

from htserve.errors import UserError
from htserve.messages import (
    Arrivals,
    Cancel,
    Collect,
    Compile,
    Control,
    Done,
    Message,
    Progress,
    Ready,
    Step,
    StepResult,
)
from htserve.planning.plan import Plan
from htserve.runtime.channel import Inbox, Outbox, ToFollower, ToLeader
from htserve.runtime.grammars import GrammarGate, start_compiling
from htserve.runtime.worker import Worker
from htserve.scheduling.data_parallel import DataParallelScheduler
from htserve.scheduling.image import CacheImage
from htserve.scheduling.scheduler import Scheduler, max_steps_ahead

COMPILE_POLL_SECONDS = 0.001


class Leader:
    def __init__(
        self,
        plan: Plan,
        worker: Worker,
        inbox: Inbox[ToLeader],
        followers: list[Outbox],
        report: Callable[[Message], None],
    ) -> None:
        self._plan, self._worker = plan, worker
        self._inbox = inbox
        self._followers = followers
        self._report = report
        self._scheduler = DataParallelScheduler(plan) if plan.dp_attention else Scheduler(plan)
        self._gate = GrammarGate(worker.grammars, plan.total_running, self._broadcast)
        self._control: Control | None = None  # the front sends the next only after this one's answer

    def run(self) -> NoReturn:
        scheduler, gate = self._scheduler, self._gate
        boot, image = self._worker.boot()
        scheduler.import_cache(image)
        self._report(Ready(boot, image.prefix_hashes(), self._worker.residency.file_hashes))
        self._report(Progress([], scheduler.load))
        while True:
            while self._inbox.has_mail() or (scheduler.is_idle and not gate.held and not self._control):
                self._take(self._inbox.receive())
            for submit in gate.release():
                scheduler.submit(submit)
            if step := scheduler.next_step():
                self._launch(step)
            elif not scheduler.is_idle:
                outputs = scheduler.complete(self._collect())
                self._report(Progress(outputs, scheduler.load))
                for output in outputs:
                    if output.finish or output.error is not None:
                        gate.end(output.id)
            elif gate.held:
                time.sleep(COMPILE_POLL_SECONDS)
            elif self._control:
                self._obey(self._control)

    def _launch(self, step: Step) -> None:
        for rank, follower in enumerate(self._followers, 1):
            follower.send(step.of(rank))
        self._worker.launch(step.of(0))

    def _collect(self) -> StepResult:
        if self._plan.dp_attention:
            self._broadcast(Collect())
        return self._worker.collect()

    def _take(self, message: ToLeader) -> None:
        match message:
            case Arrivals():
                for submit in message.submits:
                    if submit.constraint:
                        self._gate.hold(submit)
                    else:
                        self._scheduler.submit(submit)
            case Cancel():
                self._gate.end(message.id)
                self._scheduler.cancel(message)
                if self._scheduler.is_idle:  # no step will follow to correct the gauges
                    self._report(Progress([], self._scheduler.load))
            case Control():
                self._control = message

    def _obey(self, control: Control) -> None:
        self._control = None
        self._broadcast(control)
        error = _carry_out(self._worker, control, self._scheduler)
        self._report(Progress([], self._scheduler.load))
        self._report(Done(control.id, error))

    def _broadcast(self, message: ToFollower) -> None:
        for follower in self._followers:
            follower.send(message)


def follow(plan: Plan, rank: int, worker: Worker, inbox: Inbox[ToFollower]) -> NoReturn:
    """Collects a step only once rank 0 must have done so, which means that it never waits with work in its inbox."""
    worker.boot()
    n_launched = 0
    while True:
        message = inbox.receive()
        if isinstance(message, Compile):
            start_compiling(worker.grammars, message)
            continue
        if isinstance(message, Collect):
            worker.collect()
            n_launched -= 1
            continue
        while n_launched > (max_steps_ahead(plan) - 1 if isinstance(message, Step) else 0):
            worker.collect()
            n_launched -= 1
        if isinstance(message, Step):
            worker.launch(message)
            n_launched += 1
        else:  # the front's stamps say nothing of another host's files
            _carry_out(worker, replace(message, stamps=[]) if plan.ranks[rank].node else message, None)


def _carry_out(worker: Worker, control: Control, scheduler: Scheduler | DataParallelScheduler | None) -> str | None:
    """Returns why it could not be done. The ranks agree on that, and are then as they were before."""
    image = scheduler.export_cache() if scheduler else None
    worker.model_files.accept(control.stamps)
    try:
        match control.action:
            case "sleep":
                worker.residency.sleep(image)
            case "discard":
                worker.residency.sleep(CacheImage())
            case "preload":
                worker.residency.preload()
            case "wake":
                image = worker.residency.wake()
                if scheduler:
                    scheduler.import_cache(image, worker.residency.n_pages)
            case "hibernate":
                worker.residency.hibernate(image)
            case "shutdown":
                worker.residency.park(image)
    except UserError as error:
        return str(error)
    return None
