"""A request, as the scheduler tracks it."""

from dataclasses import dataclass, field

from htserve.messages import Image, Logprobs, Submit
from htserve.scheduling.cache import Lease
from htserve.scheduling.chunks import ChunkEnd
from htserve.scheduling.depth import Acceptance
from htserve.scheduling.tree import State


@dataclass(eq=False, slots=True)
class Request:
    submit: Submit
    tokens: list[int]  # the keyed prompt, and the output that has come back from the device
    n_cached: int | None = None  # at its first admission
    acceptance: Acceptance = field(default_factory=Acceptance)
    scores: list[Logprobs] | None = None  # so far, while its prompt is being scored

    @property
    def limit(self) -> int:
        return len(self.submit.prompt) + self.submit.max_tokens

    @property
    def n_reusable(self) -> int:
        """The most tokens that may come from the prefix cache. Scores take every row, and a sample the last."""
        return len(self.tokens) - 1 if self.scores is None else 0


@dataclass(eq=False, slots=True)
class RunningRequest:
    """A request from its admission until it ends or is preempted."""

    request: Request
    req_index: int
    slot: int
    lease: Lease
    base: State | None  # the saved state that it started from
    n_prefilled: int  # launched chunks included
    chunk_ends: list[ChunkEnd]  # of the chunks still to launch
    unencoded: list[Image] = field(default_factory=list)
    n_steps_ahead: int = 0  # launched and uncollected steps that sample for it
    n_tokens_ahead: int = 0  # the most tokens that they can add
    n_decodes_ahead: int = 0

    @property
    def n_written(self) -> int:
        """The known tokens that its KV and slot hold after the launched steps. Decodes ahead may add unknown ones."""
        return max(self.n_prefilled, 0 if self.chunk_ends else len(self.request.tokens) - 1)

    @property
    def can_decode(self) -> bool:
        return not self.chunk_ends and len(self.request.tokens) + self.n_steps_ahead < self.request.limit

    def reach(self, n_drafts: int) -> int:
        """How many positions need a page for one more window, however the steps ahead turn out."""
        return min(len(self.request.tokens) + self.n_tokens_ahead + n_drafts, self.request.limit - 1)
