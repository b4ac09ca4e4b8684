"""A step's results on their way from the device to the host."""

import functools
import time
from dataclasses import dataclass, field

import torch
from msgspec.structs import replace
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
class Reading:
    """What a request gets from its chunks of a pass, apart from a token."""

    is_past_prompt: bool = False
    scores: list[Tensor] = field(default_factory=list)  # see `Head.logprobs`
    vector: Tensor | None = None

    def added_to(self, output: SeqOutput) -> SeqOutput:
        scores = [logprobs for table in self.scores for logprobs in _logprobs(table)]
        vector = b"" if self.vector is None else self.vector.numpy().tobytes()
        return replace(output, scores=scores, vector=vector, is_past_prompt=self.is_past_prompt)


@dataclass
class PendingStep:
    """A step that has been launched, and whose results the host has not read yet."""

    requests: list[HostRequestState | None]  # of each sequence; None where it samples no token
    outcomes: Tensor
    logprobs: Tensor | None
    readings: dict[int, Reading]  # by req_index
    start: Event
    end: Event

    @functools.cached_property
    def outputs(self) -> list[SeqOutput]:
        """Waits for the step, and advances its requests' grammars."""
        self.end.wait()
        outputs = {it.req_index: self._output(it, seq) for seq, it in enumerate(self.requests) if it}
        for req_index, reading in self.readings.items():
            outputs[req_index] = reading.added_to(outputs.get(req_index) or SeqOutput(req_index, []))
        return list(outputs.values())

    def _output(self, request: HostRequestState, seq: int) -> SeqOutput:
        n_tokens, n_drafted, window = self.outcomes.numpy().view(OUTCOME)[seq, 0].item()
        tokens, logprobs = window[:n_tokens].tolist(), None
        if self.logprobs is not None and request.top_logprobs is not None:
            rows = self.logprobs.unflatten(0, (len(self.outcomes), -1))[seq, :n_tokens, : 1 + request.top_logprobs]
            logprobs = _logprobs(rows)
        if request.matcher:
            try:
                request.matcher.advance(tokens)
            except UserError as error:
                request.fail(error)
        return SeqOutput(request.req_index, tokens, n_drafted, logprobs, request.error)


def _logprobs(table: Tensor) -> list[Logprobs]:
    return [Logprobs(row[0][1], [(int(token), odds) for token, odds in row[1:]]) for row in table.tolist()]
