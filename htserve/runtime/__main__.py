"""A rank's process: python -m htserve.runtime FRONT_PID FOLDER RANK [HIBERNATE_DIR]. The engine starts and ends it.

Without arguments it stands by: it reads its variables and arguments from its input as JSON, whenever they come.
"""

import ctypes
import gc
import os
import re
import shutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NoReturn

import zmq
from msgspec import json, msgpack

from htserve.errors import UserError
from htserve.hibernate.early import EarlyRestore
from htserve.messages import Failed, Heartbeat
from htserve.planning.plan import Plan
from htserve.runtime.channel import FRONT, PLAN_FILE, Inbox, Outbox, ToFollower, ToLeader, rank_name
from htserve.runtime.imports import import_rank

HEARTBEAT_SECONDS = 1.0
PR_SET_PDEATHSIG = 1


class Rank:
    """Only `serve` needs torch."""

    def __init__(self, clock: int, front_pid: str, folder: str, index: str, hibernate_dir: str | None = None) -> None:
        self._folder, self._index = Path(folder), int(index)
        self._hibernate_dir = Path(hibernate_dir) if hibernate_dir else None
        self._context = zmq.Context()
        self._front = Outbox(self._context, self._folder, FRONT)
        arguments = int(front_pid), self._folder, self._index, self._front, clock
        self._heart = threading.Thread(target=beat, args=arguments, daemon=True)
        self._heart.start()

    def prepare(self) -> tuple[Plan, EarlyRestore]:
        plan = msgpack.decode((self._folder / PLAN_FILE).read_bytes(), type=Plan)
        return plan, EarlyRestore(plan, plan.ranks[self._index], self._hibernate_dir)

    def serve(self, plan: Plan, restore: EarlyRestore) -> NoReturn:
        from htserve.runtime.loop import Leader, follow
        from htserve.runtime.worker import Worker

        context, folder, rank, report = self._context, self._folder, self._index, self._front.send
        worker = Worker(plan, rank, folder, self._hibernate_dir, report, restore)
        gc.freeze()  # a full collection over torch's objects would hold up the GPU for many steps
        gc.enable()
        if rank:
            follow(plan, rank, worker, Inbox(context, folder, rank_name(rank), ToFollower))
        followers = [Outbox(context, folder, rank_name(other.index)) for other in plan.ranks[1:]]
        Leader(plan, worker, Inbox(context, folder, rank_name(0), ToLeader), followers, report).run()

    def fail(self, error: Exception) -> None:
        rank = self._index
        if isinstance(error, UserError):
            self._front.send(Failed(rank, str(error)))
        else:
            reason = f"Rank {rank} failed: {type(error).__name__}: {error}"
            if re.search("LAUNCH_TIMEOUT|launch timed out", reason):  # in the driver's words, and in torch's
                reason = (
                    f"The driver's watchdog ended a kernel of rank {rank}, as it does on a card with a display. If "
                    "that happens again, leave the card out with --rank-gpu-id."
                )
            self._front.send(Failed(rank, reason, "".join(traceback.format_exception(error))))
        self._heart.join()  # the front ends all ranks together; leaving first would make the others fail wrongly


def main(arguments: Sequence[str]) -> None:
    # A service manager signals every process at once, and the front still needs its ranks in order to park.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGCONT)  # so that even a stopped rank sees the front die
    gc.disable()  # start-up makes many objects and little garbage

    clock = time.pthread_getcpuclockid(threading.get_ident())
    meanwhile = ThreadPoolExecutor(1, "start")  # for all that can be done while this thread imports torch
    rank = meanwhile.submit(lambda: Rank(clock, *(arguments or stand_by())))
    prepared = meanwhile.submit(lambda: rank.result().prepare())
    try:
        import_rank()
        rank.result().serve(*prepared.result())
    except Exception as error:
        rank.result().fail(error)


def stand_by() -> list[str]:
    if not (message := sys.stdin.buffer.read()):
        os._exit(0)  # the front has gone
    environment, arguments = json.decode(message, type=tuple[dict[str, str], list[str]])
    os.environ.update(environment)  # in time, since importing torch does not touch CUDA
    return arguments


def beat(front_pid: int, folder: Path, rank: int, front: Outbox, clock: int) -> NoReturn:
    """`clock` counts the main thread's time on a processor."""
    used_ns = 0
    while os.getppid() == front_pid:
        earlier_ns, used_ns = used_ns, time.clock_gettime_ns(clock)
        front.send(Heartbeat(rank, computed=used_ns > earlier_ns))
        time.sleep(HEARTBEAT_SECONDS)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    main(sys.argv[1:])
