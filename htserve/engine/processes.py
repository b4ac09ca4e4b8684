"""The rank processes of one host, and the private folder that holds their plan and their sockets."""

import os
import shutil
import signal
import subprocess
import tempfile
import weakref
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path

from msgspec import msgpack

from htserve.children import child_environment, unless_set
from htserve.planning.host import usable_cores
from htserve.planning.nccl import nccl_environment
from htserve.planning.plan import Plan, RankPlan
from htserve.runtime.channel import PLAN_FILE
from htserve.standby import IMPORT_DEFAULTS, RANK_COMMAND, Standby

EXIT_SECONDS = 10.0
MAX_TEMP_DIR_BYTES = 64  # a socket's whole path must fit in 107


class Processes:
    """`kill` waits until they are gone, and happens at the latest when Python exits."""

    def __init__(self, plan: Plan, node: int, hibernate_dir: Path | None, standby: Standby | None = None) -> None:
        """Raises `OSError` if the system refuses, and then leaves nothing behind."""
        fits = len(os.fsencode(tempfile.gettempdir())) <= MAX_TEMP_DIR_BYTES
        self.folder = Path(tempfile.mkdtemp(prefix="htserve-", dir=None if fits else "/tmp"))
        self._by_rank: dict[int, subprocess.Popen[bytes]] = {}
        self._standby = standby
        ranks = [rank for rank in plan.ranks if rank.node == node]
        self._cards = {rank.card.uuid for rank in ranks if rank.card}
        self.kill = weakref.finalize(self, _kill, self._by_rank.values(), self.folder)
        with ExitStack() as on_failure:
            on_failure.callback(self.kill)
            (self.folder / PLAN_FILE).write_bytes(msgpack.encode(plan))
            for rank in ranks:
                arguments = [str(it) for it in (os.getpid(), self.folder, rank.index, hibernate_dir) if it is not None]
                own = _environment(plan, rank)
                waiting = standby and standby.take(RANK_COMMAND, own, arguments)
                self._by_rank[rank.index] = waiting or _spawn(own, arguments)
            on_failure.pop_all()

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._by_rank.values()]

    def prepare_successors(self) -> None:
        """For once these are ready, so that the two do not compete. The next model is likely to use the same cards."""
        if self._standby:
            self._standby.prepare(RANK_COMMAND, self._cards)

    def death(self) -> str | None:
        for rank, process in self._by_rank.items():
            code = process.poll()
            if code == -signal.SIGKILL:
                return f"Rank {rank} was killed, perhaps because the machine ran out of memory."
            if code is not None:
                return f"Rank {rank} died ({signal.strsignal(-code) if code < 0 else f'exit status {code}'})."
        return None


def _spawn(environment: dict[str, str], arguments: list[str]) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [*RANK_COMMAND, *arguments],
        env=child_environment(**environment),
        stdin=subprocess.DEVNULL,
        process_group=0,  # out of Ctrl-C's reach
    )


def _environment(plan: Plan, rank: RankPlan) -> dict[str, str]:
    if rank.card:
        return {"CUDA_VISIBLE_DEVICES": rank.card.uuid} | nccl_environment(plan.sockets, plan.interface)
    n_threads = max(1, usable_cores() // plan.n_ranks_beside(rank))
    return unless_set({"OMP_NUM_THREADS": str(n_threads), **IMPORT_DEFAULTS}) | {"CUDA_VISIBLE_DEVICES": ""}


def _kill(processes: Collection[subprocess.Popen[bytes]], folder: Path) -> None:
    for process in processes:
        process.kill()
    for process in processes:
        try:
            process.wait(EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            continue  # stuck inside the driver; it dies as soon as it comes out
    shutil.rmtree(folder, ignore_errors=True)
