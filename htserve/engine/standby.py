"""Rank processes that have imported torch and wait for a plan. That import is half of a parked model's start."""

import subprocess
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress

from msgspec import json

Process = subprocess.Popen[bytes]
Environment = Mapping[str, str]


class Standby:
    """A library's. They hold nothing of a card, and each serves only the environment that it was started in."""

    def __init__(self) -> None:
        self._waiting: list[tuple[Environment, Process]] = []
        self.close = weakref.finalize(self, _end, self._waiting)

    def prepare(self, command: Sequence[str], environments: Sequence[Environment]) -> None:
        """For ranks like these, in the place of others. Without them a start is only slower, so this never fails."""
        if [environment for environment, _ in self._waiting] != list(environments) and self.close.alive:
            _end(self._waiting)
            with suppress(OSError):
                for environment in environments:
                    process = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, process_group=0)
                    self._waiting.append((environment, process))

    def take(self, environment: Environment, arguments: Sequence[str]) -> Process | None:
        """It goes on as if it had been started with these arguments."""
        index = next((index for index, (own, _) in enumerate(self._waiting) if own == environment), None)
        if index is None:
            return None
        _, process = self._waiting.pop(index)
        assert process.stdin
        with suppress(BrokenPipeError), process.stdin:
            process.stdin.write(json.encode(arguments))
        return process if process.poll() is None else None


def _end(waiting: list[tuple[Environment, Process]]) -> None:
    while waiting:
        _, process = waiting.pop()
        process.kill()
        process.communicate()
