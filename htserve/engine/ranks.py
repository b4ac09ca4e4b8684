"""One set of rank processes, from their start to their first fault."""

import asyncio
import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Literal

import zmq
import zmq.asyncio
from msgspec import msgpack

from htserve.messages import LINK_TEST, Failed, Heartbeat, Loading, Progress, Ready
from htserve.planning.nccl import nccl_environment, shared_memory_advice
from htserve.planning.plan import Plan, RankPlan
from htserve.runtime.channel import FRONT, PLAN_FILE, Outbox, ToFront, ToLeader, address, rank_name

RANK_COMMAND = (sys.executable, "-P", "-m", "htserve.runtime")  # -P: it imports what the front would, and no more
TICK_SECONDS = 0.25
SILENCE_SECONDS = 15.0
LOADING_SILENCE_SECONDS = 180.0  # loading CUDA's libraries from a slow disk holds the GIL, and so the heartbeat
STALL_SECONDS = 25.0  # a hung kernel or a deadlock leaves the heartbeats going
LINK_TEST_SECONDS, SOCKET_TEST_SECONDS = 45.0, 120.0  # a broken transport usually hangs, and does not fail
EXIT_SECONDS = 10.0
MAX_TEMP_DIR_BYTES = 64  # a socket's whole path must fit in 107

log = logging.getLogger("htserve")


class LinkFailure(Exception):
    """The ranks failed in their link test, and others that keep to sockets may not."""


class Ranks:
    def __init__(self, plan: Plan, hibernate_dir: Path | None) -> None:
        """Raises `OSError` or `ZMQError` if the system refuses, and then leaves nothing behind."""
        self._stall_seconds = STALL_SECONDS + plan.link_allowance
        self._plan = plan
        fits = len(os.fsencode(tempfile.gettempdir())) <= MAX_TEMP_DIR_BYTES
        self._folder = Path(tempfile.mkdtemp(prefix="htserve-", dir=None if fits else "/tmp"))
        self._processes: list[subprocess.Popen[bytes]] = []
        self._kill = weakref.finalize(self, _kill, self._processes, self._folder)  # at the latest when Python exits
        with ExitStack() as on_failure:
            on_failure.callback(self._kill)
            (self._folder / PLAN_FILE).write_bytes(msgpack.encode(plan))
            self._processes.extend(_spawn(plan, rank, self._folder, hibernate_dir) for rank in plan.ranks)
            self._context = zmq.Context()
            on_failure.callback(self._context.destroy, linger=0)
            self._leader = Outbox(self._context, self._folder, rank_name(0))
            self._inbox = zmq.asyncio.Context.shadow(self._context).socket(zmq.PULL)
            on_failure.callback(self._inbox.close, linger=0)
            self._inbox.bind(address(self._folder, FRONT))
            on_failure.pop_all()

        # Silences are counted in ticks rather than read off a clock: a front that was suspended blames no rank.
        self._silences = [0.0] * len(plan.ranks)
        self._is_ready = False
        self._since_progress = 0.0
        self._link_test: Literal["ahead", "running", "passed"] = "ahead" if plan.device == "cuda" else "passed"

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._processes]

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
        if self._link_test == "running" and not self._plan.sockets:
            advice = shared_memory_advice(self._plan) or "NCCL_DEBUG=WARN may show why."
            raise LinkFailure(
                f"The link test failed, so NCCL falls back to sockets, which slows long prompts. {reason} {advice}"
            )
        return reason

    async def close(self) -> None:
        """Kills the ranks and waits until they are gone, since their successors need the memory."""
        self._inbox.close(linger=0)
        self._context.destroy(linger=0)
        await asyncio.to_thread(self._kill)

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
                    await asyncio.sleep(TICK_SECONDS)  # it may only have lost a peer, whose death is the real news
                    if death := self._death():
                        return death
                    if message.traceback:
                        log.error("%s", message.traceback)
                    return message.reason
                case Loading() if self._link_test != "passed":  # no rank goes on before all have passed
                    self._link_test = "running" if message.stage == LINK_TEST else "passed"
                case Ready():
                    self._silences = [0.0] * len(self._silences)
                    self._is_ready = True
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
        for rank, process in enumerate(self._processes):
            code = process.poll()
            if code == -signal.SIGKILL:
                return f"Rank {rank} was killed, perhaps because the machine ran out of memory."
            if code is not None:
                return f"Rank {rank} died ({signal.strsignal(-code) if code < 0 else f'exit status {code}'})."
        return None


def _spawn(plan: Plan, rank: RankPlan, folder: Path, hibernate_dir: Path | None) -> subprocess.Popen[bytes]:
    arguments = [str(value) for value in (os.getpid(), folder, rank.index, hibernate_dir) if value is not None]
    return subprocess.Popen(
        [*RANK_COMMAND, *arguments],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | _environment(plan, rank),
        stdin=subprocess.DEVNULL,
        process_group=0,  # out of Ctrl-C's reach
    )


def _environment(plan: Plan, rank: RankPlan) -> dict[str, str]:
    if rank.card:
        return {"CUDA_VISIBLE_DEVICES": rank.card.uuid} | nccl_environment(plan.sockets)  # before torch is imported
    n_threads = max(1, len(os.sched_getaffinity(0)) // plan.n_ranks_beside(rank))
    # Threads that spin while they wait are five times slower as soon as another program takes one core.
    defaults = {"OMP_NUM_THREADS": str(n_threads), "OMP_WAIT_POLICY": "passive"}
    return {name: os.environ.get(name) or value for name, value in defaults.items()} | {"CUDA_VISIBLE_DEVICES": ""}


def _kill(processes: list[subprocess.Popen[bytes]], folder: Path) -> None:
    for process in processes:
        process.kill()
    for process in processes:
        try:
            process.wait(EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            continue  # stuck inside the driver; it dies as soon as it comes out
    shutil.rmtree(folder, ignore_errors=True)
