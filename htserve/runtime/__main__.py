"""A rank's process: python -m htserve.runtime FRONT_PID FOLDER RANK [HIBERNATE_DIR]. The engine starts and ends it.

Without arguments it makes its slow imports, and then reads them from its input as JSON.
"""

import ctypes
import gc
import importlib
import os
import re
import shutil
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import NoReturn

import zmq
from msgspec import json, msgpack

from htserve.errors import UserError
from htserve.messages import Failed, Heartbeat
from htserve.planning.plan import Plan
from htserve.runtime.channel import FRONT, PLAN_FILE, Inbox, Outbox, ToFollower, ToLeader, rank_name

HEARTBEAT_SECONDS = 1.0
PR_SET_PDEATHSIG = 1


def main(front_pid: str, folder_name: str, rank_number: str, hibernate_dir: str | None = None) -> None:
    # A service manager signals every process at once, and the front still needs its ranks in order to park.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGCONT)  # so that even a stopped rank sees the front die

    folder, rank = Path(folder_name), int(rank_number)
    context = zmq.Context()
    front = Outbox(context, folder, FRONT)
    clock = time.pthread_getcpuclockid(threading.get_ident())
    heart = threading.Thread(target=beat, args=(int(front_pid), folder, rank, front, clock), daemon=True)
    heart.start()
    try:
        serve(context, folder, rank, Path(hibernate_dir) if hibernate_dir else None, front)
    except UserError as error:
        front.send(Failed(rank, str(error)))
    except Exception as error:
        reason = f"Rank {rank} failed: {type(error).__name__}: {error}"
        if re.search("LAUNCH_TIMEOUT|launch timed out", reason):  # in the driver's words, and in torch's
            reason = (
                f"The driver's watchdog ended a kernel of rank {rank}, as it does on a card with a display. If that "
                "happens again, leave the card out with --rank-gpu-id."
            )
        front.send(Failed(rank, reason, traceback.format_exc()))
    heart.join()  # the front ends all ranks together; leaving first would make the others fail for the wrong reason


def beat(front_pid: int, folder: Path, rank: int, front: Outbox, clock: int) -> NoReturn:
    """`clock` counts the main thread's time on a processor."""
    used_ns = 0
    while os.getppid() == front_pid:
        earlier_ns, used_ns = used_ns, time.clock_gettime_ns(clock)
        front.send(Heartbeat(rank, computed=used_ns > earlier_ns))
        time.sleep(HEARTBEAT_SECONDS)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def open_card() -> None:
    """Makes the context that torch will use, while torch is being imported. If this fails, torch will say why."""
    driver = ctypes.CDLL("libcuda.so.1")
    driver.cuInit(0)
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)


def serve(
    context: "zmq.Context[zmq.Socket[bytes]]", folder: Path, rank: int, hibernate_dir: Path | None, front: Outbox
) -> NoReturn:
    plan = msgpack.decode((folder / PLAN_FILE).read_bytes(), type=Plan)
    if plan.device == "cuda":
        threading.Thread(target=open_card, daemon=True).start()
    gc.disable()  # start-up makes many objects and little garbage
    from htserve.runtime.loop import Leader, follow  # these import torch, which takes seconds
    from htserve.runtime.worker import Worker

    worker = Worker(plan, rank, folder, hibernate_dir, front.send)
    gc.freeze()  # a full collection over torch's objects would hold up the GPU for many steps
    gc.enable()
    if rank:
        follow(plan, rank, worker, Inbox(context, folder, rank_name(rank), ToFollower))
    followers = [Outbox(context, folder, rank_name(other.index)) for other in plan.ranks[1:]]
    Leader(plan, worker, Inbox(context, folder, rank_name(0), ToLeader), followers, front.send).run()


def stand_by() -> list[str]:
    gc.disable()  # as in `serve`
    importlib.import_module("htserve.runtime.loop")
    return json.decode(sys.stdin.buffer.read() or os._exit(0), type=list[str])  # with none, the front has gone


if __name__ == "__main__":
    main(*sys.argv[1:] or stand_by())
