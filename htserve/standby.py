"""Rank processes that import torch before they have a plan. That import is half of a model's start."""

import re
import subprocess
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import json

from htserve.children import child_command, child_environment, unless_set

Process = subprocess.Popen[bytes]

RANK_COMMAND = child_command("htserve.runtime")
# The defaults that torch needs by the time it is imported. CUDA and NCCL read theirs when they are first used.
# Threads that spin while they wait are five times slower as soon as another program takes one core.
IMPORT_DEFAULTS = {"OMP_WAIT_POLICY": "passive", "TORCH_DIST_USE_NCCL2": "0"}


class Standby:
    """They hold nothing of a card, and any of them can become any rank."""

    def __init__(self) -> None:
        self._waiting: list[Process] = []
        self._cards: set[str] = set()
        self.close = weakref.finalize(self, _end, self._waiting)

    @property
    def n_bytes(self) -> int:
        """The RAM that they have taken so far, and that would be free without them."""
        statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in self._waiting)
        return sum(int(kib) << 10 for status in statuses for kib in re.findall(r"RssAnon:\s*(\d+) kB", status))

    def prepare(self, command: Sequence[str] = RANK_COMMAND, cards: Iterable[str] = ()) -> None:
        """One for each card named so far, or else one. Without them a start is only slower, so this never fails."""
        self._cards.update(cards)
        environment = child_environment(**unless_set(IMPORT_DEFAULTS))
        with suppress(OSError):
            while self.close.alive and len(self._waiting) < max(1, len(self._cards)):
                self._waiting.append(subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, process_group=0))

    def take(self, command: Sequence[str], environment: Mapping[str, str], arguments: Sequence[str]) -> Process | None:
        """It goes on as if it had been started with this command, these variables and these arguments."""
        if not self._waiting or self._waiting[0].args != command:
            return None
        process = self._waiting.pop(0)
        assert process.stdin
        with suppress(BrokenPipeError), process.stdin:
            process.stdin.write(json.encode([environment, arguments]))
        return process if process.poll() is None else None


def _end(waiting: list[Process]) -> None:
    while waiting:
        process = waiting.pop()
        process.kill()
        process.communicate()
