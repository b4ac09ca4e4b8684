"""One set of rank processes, from their start to their first fault."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Literal

import zmq
import zmq.asyncio
from msgspec import msgpack

from htserve.engine.hosts.hub import Hub
from htserve.engine.processes import Processes
from htserve.messages import LINK_TEST, Entry, Failed, Heartbeat, Loading, Progress, Ready
from htserve.planning.nccl import shared_memory_advice
from htserve.planning.plan import Plan
from htserve.runtime.channel import FRONT, Outbox, ToFront, ToLeader, address, post_entry, rank_name
from htserve.standby import Standby

TICK_SECONDS = 0.25
SILENCE_SECONDS = 15.0
LOADING_SILENCE_SECONDS = 180.0  # loading CUDA's libraries from a slow disk holds the GIL, and so the heartbeat
STALL_SECONDS = 25.0  # a hung kernel or a deadlock leaves the heartbeats going
LINK_TEST_SECONDS, SOCKET_TEST_SECONDS = 45.0, 120.0  # a broken transport usually hangs, and does not fail

log = logging.getLogger("htserve")


class LinkFailure(Exception):
    """The ranks failed in their link test, and others that keep to sockets may not."""


class Ranks:
    """Those of other hosts are reached through `hub`."""

    def __init__(self, plan: Plan, hibernate_dir: Path | None, hub: Hub | None, standby: Standby | None) -> None:
        """Raises `OSError` or `ZMQError` if the system refuses, and then leaves nothing behind."""
        self._stall_seconds = STALL_SECONDS + plan.link_allowance
        self._plan, self._hub = plan, hub
        self._processes = Processes(plan, 0, hibernate_dir, standby)
        self._folder = self._processes.folder
        with ExitStack() as on_failure:
            on_failure.callback(self._processes.kill)
            self._context = zmq.Context()
            on_failure.callback(self._context.destroy, linger=0)
            self._leader = Outbox(self._context, self._folder, rank_name(0))
            self._inbox = zmq.asyncio.Context.shadow(self._context).socket(zmq.PULL)
            on_failure.callback(self._inbox.close, linger=0)
            self._inbox.bind(address(self._folder, FRONT))
            on_failure.pop_all()
        self._session = hub.start(plan, self._folder) if hub else None

        # Silences are counted in ticks rather than read off a clock: a front that was suspended blames no rank.
        self._silences = [0.0] * len(plan.ranks)
        self._is_ready = False
        self._since_progress = 0.0
        self._link_test: Literal["ahead", "running", "passed"] = "ahead" if plan.device == "cuda" else "passed"

    @property
    def pids(self) -> list[int]:
        """Of this host's, which come first."""
        return self._processes.pids

    def send(self, message: ToLeader) -> None:
        self._leader.send(message)

    async def watch(self, receive: Callable[[ToFront], None], has_work: Callable[[], bool]) -> str:
        """Passes on what the ranks say until one fails, dies or stalls, and returns what happened.

        Raises `LinkFailure` instead, at most once for a plan and its successor with `sockets`.
        """
        watchers = [asyncio.create_task(self._listen(receive)), asyncio.create_task(self._patrol(has_work))]
        try:
            reason = await next(asyncio.as_completed(watchers))
        finally:
            for watcher in watchers:
                watcher.cancel()
        if self._link_test == "running" and not self._plan.sockets and not (self._hub and self._hub.missing):
            advice = shared_memory_advice(self._plan) or "NCCL_DEBUG=WARN may show why."
            raise LinkFailure(
                f"The link test failed, so NCCL falls back to sockets, which slows long prompts. {reason} {advice}"
            )
        return reason

    async def close(self) -> None:
        """Kills the ranks and waits until they are gone, since their successors need the memory."""
        self._inbox.close(linger=0)
        self._context.destroy(linger=0)
        if self._hub:
            self._hub.stop()
        await asyncio.to_thread(self._processes.kill)

    async def _listen(self, receive: Callable[[ToFront], None]) -> str:
        decoder: msgpack.Decoder[ToFront] = msgpack.Decoder(ToFront)
        while True:
            message = decoder.decode(await self._inbox.recv())
            match message:
                case Heartbeat():
                    self._silences[message.rank] = 0.0
                    if message.computed and self._plan.device == "cpu":  # a CPU step has no honest upper bound
                        self._since_progress = 0.0
                case Failed():
                    # It may only have lost a peer, whose death is the real news. That of another host takes longer.
                    await asyncio.sleep(TICK_SECONDS * (4 if self._hub else 1))
                    if death := self._death():
                        return death
                    if message.traceback:
                        log.error("%s", message.traceback)
                    return message.reason
                case Loading() if self._link_test == "ahead" and message.stage == LINK_TEST:
                    self._link_test = "running"
                case Loading() if self._link_test == "running" and message.stage != LINK_TEST:
                    self._link_test = "passed"  # no rank goes on before all have passed
                case Entry() if self._hub:
                    post_entry(self._folder, message)
                    self._hub.publish(message)
                case Ready():
                    self._silences = [0.0] * len(self._silences)
                    self._is_ready = True
                    self._processes.prepare_successors()
                case Progress():
                    self._since_progress = 0.0
            receive(message)

    async def _patrol(self, has_work: Callable[[], bool]) -> str:
        testing, max_testing = 0.0, SOCKET_TEST_SECONDS if self._plan.sockets else LINK_TEST_SECONDS
        while True:
            await asyncio.sleep(TICK_SECONDS)
            if death := self._death():
                return death
            if not self._is_ready and not self._folder.exists():  # later, all sockets are connected
                return f"The ranks cannot start: {self._folder} was removed."
            testing += TICK_SECONDS * (self._link_test == "running")
            if testing > max_testing and self._link_test == "running":
                return f"A test message between the cards did not arrive in {max_testing:.0f} s."
            max_silence = SILENCE_SECONDS if self._is_ready else LOADING_SILENCE_SECONDS
            for rank in range(len(self._silences)):
                self._silences[rank] += TICK_SECONDS
                if self._silences[rank] > max_silence:
                    return f"Rank {rank} stalled: it has not answered for {max_silence:.0f} s."
            self._since_progress = self._since_progress + TICK_SECONDS if has_work() else 0.0
            if self._since_progress > self._stall_seconds:
                if self._plan.device == "cuda":
                    return f"The GPU stalled: it has finished no step for {self._stall_seconds:.0f} s."
                return f"The ranks stalled: none has computed anything for {self._stall_seconds:.0f} s."

    def _death(self) -> str | None:
        return (self._session and self._session.fault) or self._processes.death()
