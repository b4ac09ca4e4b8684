"""A step's results on their way from the device to the host."""

import functools
import time
from dataclasses import dataclass

import torch
from torch import Tensor

from htserve.errors import UserError
from htserve.layers.verification import OUTCOME
from htserve.messages import Logprobs, SeqOutput
from htserve.text.masks import Matcher


class Event:
    """A CUDA event, recorded now. On the CPU, where work is done as it is launched, it is the time."""

    def __init__(self, device: torch.device) -> None:
        self._time = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event:
            self._event.record()

    def wait(self) -> None:
        if self._event:
            self._event.synchronize()

    def seconds_since(self, earlier: "Event") -> float:
        if self._event and earlier._event:
            return float(earlier._event.elapsed_time(self._event)) / 1000
        return self._time - earlier._time


def download(tensor: Tensor) -> Tensor:
    """A copy on the host, valid once a later `Event` is reached."""
    return tensor.to("cpu", non_blocking=True, copy=True)


@dataclass
class HostRequestState:
    """What the host keeps of a running request."""

    req_index: int
    top_logprobs: int | None
    matcher: Matcher | None = None
    error: str | None = None

    def fail(self, error: UserError) -> None:
        self.matcher, self.error = None, str(error)


@dataclass
class PendingStep:
    """A step that has been launched, and whose results the host has not read yet."""

    requests: list[HostRequestState | None]  # of each sequence; None where it samples no token
    outcomes: Tensor
    logprobs: Tensor | None
    start: Event
    end: Event

    @functools.cached_property
    def outputs(self) -> list[SeqOutput]:
        """Waits for the step, and advances its requests' grammars."""
        self.end.wait()
        return [self._output(request, seq) for seq, request in enumerate(self.requests) if request]

    def _output(self, request: HostRequestState, seq: int) -> SeqOutput:
        n_tokens, n_drafted, window = self.outcomes.numpy().view(OUTCOME)[seq, 0].item()
        tokens, logprobs = window[:n_tokens].tolist(), None
        if self.logprobs is not None and request.top_logprobs is not None:
            rows = self.logprobs.unflatten(0, (len(self.outcomes), -1))[seq, :n_tokens, : 1 + request.top_logprobs]
            logprobs = [Logprobs(row[0][1], [(int(token), odds) for token, odds in row[1:]]) for row in rows.tolist()]
        if request.matcher:
            try:
                request.matcher.advance(tokens)
            except UserError as error:
                request.fail(error)
        return SeqOutput(request.req_index, tokens, n_drafted, logprobs, request.error)
