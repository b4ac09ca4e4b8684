"""The requests that an engine has accepted, from when they are held for the ranks until their last output."""

import itertools
import time
from collections.abc import Callable

from msgspec.structs import replace

from htserve.engine.generation import Generation, QueueFull, Unavailable
from htserve.messages import Arrivals, Cancel, Output, Submit

MAX_WAITING = 256  # requests beyond those that are running
LEAST_REPLY_TOKENS = 1024  # that a KV pool which has shrunk must leave a request, unless it asks for fewer


def require_place(n_requests: int, max_running: int) -> None:
    if n_requests >= max_running + MAX_WAITING:
        raise QueueFull(f"{MAX_WAITING} requests are already waiting, which is the limit. Try again shortly.")


class Requests:
    """`send` passes a message to the ranks, if there are any."""

    def __init__(self, max_running: int, send: Callable[[Arrivals | Cancel], None]) -> None:
        self.active_at = time.monotonic()  # when one last came or went
        self._max_running, self._send = max_running, send
        self._ids = itertools.count()
        self._generations: dict[int, Generation] = {}
        self._held: dict[int, Submit] = {}  # of those, the ones not yet sent, as while the ranks load or wake

    def __len__(self) -> int:
        return len(self._generations)

    @property
    def held(self) -> list[int]:
        return list(self._held)

    @property
    def sent(self) -> list[int]:
        return [id for id in self._generations if id not in self._held]

    def hold(self, submit: Submit) -> Generation:
        """Gives it a new id."""
        require_place(len(self), self._max_running)
        submit = replace(submit, id=next(self._ids))
        generation = self._generations[submit.id] = Generation(submit.id, self._cancel)
        self._held[submit.id] = submit
        self.active_at = time.monotonic()
        return generation

    def too_long(self, n_tokens: int) -> list[int]:
        """The held ones that a KV pool of this size leaves no room to answer."""
        return [
            id
            for id, submit in self._held.items()
            if n_tokens - len(submit.prompt) < min(submit.max_tokens, LEAST_REPLY_TOKENS)
        ]

    def shorten(self, n_tokens: int) -> None:
        """Limits the held ones' replies to what a KV pool of this size leaves them."""
        for id, submit in self._held.items():
            self._held[id] = replace(submit, max_tokens=min(submit.max_tokens, n_tokens - len(submit.prompt)))

    def release(self) -> None:
        if self._held:
            self._send(Arrivals(list(self._held.values())))
            self._held.clear()

    def deliver(self, output: Output) -> None:
        if generation := self._generations.get(output.id):
            generation.deliver(output)
            if output.finish or output.error is not None:
                generation.end()
                self._forget(output.id)

    def fail(self, ids: list[int], reason: str) -> None:
        for id in ids:
            self._generations[id].end(Unavailable(reason))
            self._cancel(Cancel(id))

    def _cancel(self, cancel: Cancel) -> None:
        unfinished = self._forget(cancel.id) is not None
        if self._held.pop(cancel.id, None) is None and (unfinished or cancel.n_kept is not None):
            self._send(cancel)

    def _forget(self, id: int) -> Generation | None:
        self.active_at = time.monotonic()
        return self._generations.pop(id, None)
