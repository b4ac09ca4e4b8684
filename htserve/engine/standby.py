"""Rank processes that have imported torch and wait for a plan. That import is half of a parked model's start."""

import subprocess
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress

from msgspec import json

Process = subprocess.Popen[bytes]
Environment = Mapping[str, str]

CARD = "CUDA_VISIBLE_DEVICES"  # empty for a rank on the CPU


class Standby:
    """A library's. They hold nothing of a card, and each serves only the environment that it was started in."""

    def __init__(self) -> None:
        self._waiting: dict[str, tuple[Environment, Process]] = {}  # by card
        self.close = weakref.finalize(self, _end, self._waiting)

    def prepare(self, command: Sequence[str], environments: Sequence[Environment]) -> None:
        """One for each card of ranks like these. Without them a start is only slower, so this never fails."""
        for card, environment in {it[CARD]: it for it in environments}.items():
            if self.close.alive and not self._has(environment):
                _end(self._waiting, card)
                with suppress(OSError):
                    process = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, process_group=0)
                    self._waiting[card] = environment, process

    def take(self, environment: Environment, arguments: Sequence[str]) -> Process | None:
        """It goes on as if it had been started with these arguments."""
        if not self._has(environment):
            return None
        _, process = self._waiting.pop(environment[CARD])
        assert process.stdin
        with suppress(BrokenPipeError), process.stdin:
            process.stdin.write(json.encode(arguments))
        return process if process.poll() is None else None

    def _has(self, environment: Environment) -> bool:
        card = environment[CARD]
        return card in self._waiting and self._waiting[card][0] == environment


def _end(waiting: dict[str, tuple[Environment, Process]], only: str | None = None) -> None:
    for card in [card for card in waiting if only in (None, card)]:
        _, process = waiting.pop(card)
        process.kill()
        process.communicate()
