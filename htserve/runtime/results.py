"""A step's results on their way from the device to the host."""

import functools
import time
from dataclasses import dataclass

import torch
from torch import Tensor

from htserve.errors import UserError
from htserve.layers.seats import OUTCOME
from htserve.messages import Logprobs, Yield
from htserve.text.masks import Matcher


class Mark:
    """The moment at which the device has done all that is queued now."""

    def __init__(self, device: torch.device) -> None:
        self._time = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event:
            self._event.record()

    def wait(self) -> None:
        if self._event:
            self._event.synchronize()

    def seconds_since(self, earlier: "Mark") -> float:
        if self._event and earlier._event:
            return float(earlier._event.elapsed_time(self._event)) / 1000
        return self._time - earlier._time


def download(tensor: Tensor) -> Tensor:
    """A copy on the host, valid once a later `Mark` is reached."""
    return tensor.to("cpu", non_blocking=True, copy=True)


@dataclass
class Guest:
    """What the host keeps of a seated request."""

    seat: int
    top_logprobs: int | None
    matcher: Matcher | None = None
    error: str | None = None

    def fail(self, error: UserError) -> None:
        self.matcher, self.error = None, str(error)


@dataclass
class Flight:
    """A launched step."""

    guests: list[Guest | None]  # of each run; None where it cannot yield
    outcomes: Tensor
    logprobs: Tensor | None
    start: Mark
    end: Mark

    @functools.cached_property
    def yields(self) -> list[Yield]:
        """Waits for the step, and advances its requests' grammars."""
        self.end.wait()
        return [self._yield(guest, run) for run, guest in enumerate(self.guests) if guest]

    def _yield(self, guest: Guest, run: int) -> Yield:
        n_tokens, n_drafted, window = self.outcomes.numpy().view(OUTCOME)[run, 0].item()
        tokens, logprobs = window[:n_tokens].tolist(), None
        if self.logprobs is not None and guest.top_logprobs is not None:
            rows = self.logprobs.unflatten(0, (len(self.outcomes), -1))[run, :n_tokens, : 1 + guest.top_logprobs]
            logprobs = [Logprobs(row[0][1], [(int(token), odds) for token, odds in row[1:]]) for row in rows.tolist()]
        if guest.matcher:
            try:
                guest.matcher.advance(tokens)
            except UserError as error:
                guest.fail(error)
        return Yield(guest.seat, tokens, n_drafted, logprobs, guest.error)
