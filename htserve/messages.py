"""What the processes say to each other, as msgpack: the front to rank 0, rank 0 back, and rank 0 to every rank.

`req_index` is a running request's row in the device's request table. A *slot* holds one recurrent state, of a running
request or of a cached prefix. A *page* holds the KV of `Plan.page_tokens` tokens.
"""

from collections.abc import Iterable
from typing import Literal, TypeVar

from msgspec import Struct
from msgspec.structs import astuple, replace

MAX_END_TOKENS = 16
MAX_TOP_LOGPROBS = 20
GREEDY_BELOW = 1e-5  # a lower temperature or top_p changes no choice, and would overflow fp32 on the way


Counts = TypeVar("Counts", bound=Struct)


class Message(Struct, frozen=True, tag=True):
    pass


def total(counts: Iterable[Counts]) -> Counts:
    """Field by field, of at least one."""
    first, *others = counts
    return type(first)(*map(sum, zip(*map(astuple, (first, *others)), strict=True)))


# The front to rank 0


class Sampling(Struct, frozen=True):
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # 0 <= seed < 2**64
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    top_logprobs: int | None = None  # None asks for no logprobs, 0 for the chosen token's alone


class Constraint(Struct, frozen=True):
    grammar: str  # in llguidance's format
    after_token: int | None = None  # the output is free until it holds this token, which ends the thought


class ImageSpan(Struct, frozen=True):
    """The tokens of a prompt that stand for an image, row by row."""

    start: int
    n_rows: int
    n_columns: int

    @property
    def stop(self) -> int:
        return self.start + self.n_rows * self.n_columns

    @property
    def n_saved_positions(self) -> int:
        """Under M-RoPE an image takes only as many positions as its longer side has tokens."""
        return self.n_rows * self.n_columns - max(self.n_rows, self.n_columns)


class Image(Struct, frozen=True):
    span: ImageSpan
    key: int  # of its pixels; negative, as no token is
    pixels: bytes  # RGB, in the size that the tower takes


class Submit(Message, frozen=True):
    """The front has checked that the prompt is not empty and that prompt and `max_tokens` fit the context."""

    id: int
    prompt: list[int]
    max_tokens: int  # 0 only reads the prompt, which is all that a model with pooling does
    sampling: Sampling = Sampling()
    end_tokens: list[int] = []
    constraint: Constraint | None = None
    branch_points: list[int] = []  # lengths of the prompt's prefixes that later requests are likely to share
    scores: bool = False  # wants the logprobs of the prompt's own tokens, with `Sampling.top_logprobs`
    images: list[Image] = []  # in order

    @property
    def keyed_prompt(self) -> list[int]:
        """As the prefix cache knows it: all images have the same tokens, so their keys take those places."""
        keyed = list(self.prompt)
        for image in self.images:
            keyed[image.span.start : image.span.stop] = [image.key] * (image.span.stop - image.span.start)
        return keyed


class Arrivals(Message, frozen=True):
    """Requests that were made together travel together, so that the scheduler sees what they share."""

    submits: list[Submit]


class Cancel(Message, frozen=True):
    id: int
    n_kept: int | None = None  # after a stop string: how many output tokens the answer, and so the cache, keeps


# "discard" is a sleep that keeps no cache. "preload" fills a sleeper's weights, and a wake must follow it.
Action = Literal["sleep", "discard", "preload", "wake", "hibernate", "shutdown"]


class Stamp(Struct, frozen=True):
    """Changes whenever a file's content does, since no program can set a ctime. Manifests on disk hold these too."""

    inode: int
    n_bytes: int
    mtime_ns: int
    ctime_ns: int


class Control(Message, frozen=True):
    """Carried out by every rank once running requests have finished. Rank 0 answers with `Done`."""

    id: int
    action: Action
    stamps: list[Stamp] = []  # under which the model's files are known to hold what they held at the start


# Ranks to the front


LINK_TEST = "testing the link"  # the stage of loading in which NCCL is first used


class Loading(Message, frozen=True):
    rank: int
    stage: str
    fraction: float


class Ready(Message, frozen=True):
    boot: Literal["cold", "restored"]
    prefixes: list[int] = []  # the hashes of the restored pages, by which requests find this replica
    file_hashes: list[str] = []  # of the plan's files, if the ranks have needed them


class Heartbeat(Message, frozen=True):
    """Sent every second by a thread of each rank, however long its work takes."""

    rank: int
    computed: bool  # its main thread has used the processor since the last one


class Notice(Message, frozen=True):
    """A line for the log."""

    text: str


class Fetched(Message, frozen=True):
    """What a rank's steps have drawn from offloaded weights."""

    n_chosen: int = 0  # experts, by decoded tokens
    n_missed: int = 0
    n_bytes: int = 0  # of experts and streamed sublayers


class Saturated(Message, frozen=True):
    """Values that a rank has clipped to fit a matmul's fp16 input, since its last such message."""

    n_values: int


class Entry(Message, frozen=True):
    """For the store through which torch.distributed connects ranks on several hosts. The front tells them all."""

    key: str
    value: bytes


class Failed(Message, frozen=True):
    """A rank's last words."""

    rank: int
    reason: str
    traceback: str | None = None  # unless the fault is the user's to mend


class Done(Message, frozen=True):
    id: int
    error: str | None = None


class Logprobs(Struct, frozen=True):
    """Of the model's own distribution at one position, before penalties, bias and temperature."""

    chosen: float
    top: list[tuple[int, float]]  # (token, logprob), likeliest first


class Output(Struct, frozen=True):
    """A request's new tokens. With `finish` "stop", the last of them is the end token."""

    id: int
    tokens: list[int]
    logprobs: list[Logprobs] | None = None
    n_cached: int = 0  # prompt tokens that came from the prefix cache
    finish: Literal["stop", "length"] | None = None
    error: str | None = None  # the request ends here, through a fault of its own such as its grammar
    scores: list[Logprobs] | None = None  # in the first output: of the prompt's tokens, from its second on
    vector: bytes = b""  # fp32, from a model with pooling


class Load(Struct, frozen=True):
    """The scheduler's gauges, and its totals since the ranks started."""

    running: int = 0
    waiting: int = 0
    used_pages: int = 0
    cached_pages: int = 0
    missing_pages: int = 0  # of the plan's, since another program had their memory at the last wake
    evicted_pages: int = 0  # since the cache was last filled, at the start or on waking
    preempted: int = 0
    drafted: int = 0
    accepted: int = 0
    busy_seconds: float = 0.0  # the device's time in decode steps
    stalled_seconds: float = 0.0  # its time waiting for the host between two decode steps


class Progress(Message, frozen=True):
    """Sent after every step, so its absence while requests run means that a rank has stalled."""

    outputs: list[Output]
    load: Load


# Rank 0 to every rank


class Compile(Message, frozen=True):
    """Starts compiling a grammar in the background, ahead of the steps that admit requests with it."""

    grammar: str
    evicted: str | None  # a grammar to forget, which no request has any more


class Admit(Message, frozen=True):
    """Enters a new or resumed request into the request table. With `n_cached` 0 its slot starts from zero."""

    req_index: int
    slot: int  # equals `req_index` for a model without recurrent state
    tokens: list[int]  # the prompt and, after a preemption, the output so far
    n_prompt: int
    n_cached: int  # less than len(tokens)
    limit: int  # the request ends when prompt and output reach this length
    sampling: Sampling
    end_tokens: list[int]
    constraint: Constraint | None
    rope_offset: int = 0  # a token's RoPE position less its place in the cache, after the last image
    images: list[ImageSpan] = []


class Encode(Message, frozen=True):
    """Runs the vision tower on an image, some of whose rows this step's chunks hold."""

    req_index: int
    span: ImageSpan
    pixels: bytes


class MapPages(Message, frozen=True):
    """Writes `pages` into the request's page table from index `first` on."""

    req_index: int
    first: int
    pages: list[int]


class CopyPage(Message, frozen=True):
    source: int
    target: int


class CopySlot(Message, frozen=True):
    source: int
    target: int


class ListTiles(Message, frozen=True):
    """Replaces the shortlist: the `Plan.n_shortlist_tiles` tiles of the head that drafts may be drawn from."""

    tiles: list[int]


Change = Admit | Encode | MapPages | CopyPage | CopySlot | ListTiles


class SaveState(Struct, frozen=True):
    """Puts a request's state, as it is after `length` tokens, into a slot. That may be in the middle of a chunk."""

    length: int
    slot: int


class Chunk(Struct, frozen=True):
    req_index: int
    start: int
    stop: int
    samples: bool  # it reaches the end of the admitted tokens, and the first new token is drawn
    saves: list[SaveState] = []  # by length; no two of a step have one slot
    scores: bool = False  # each row gives the logprobs of the admitted token after it
    pools: bool = False  # it is the last of an input, whose pooled vector is wanted


class Prefill(Message, frozen=True):
    """With `earlier` chunks of its one request, it has the effect of a step for each, and one for `chunks`.

    But all go through each layer before the next, so offloaded weights cross the link once for them all.
    """

    chunks: list[Chunk]
    earlier: list[Chunk] = []


class Decode(Message, frozen=True):
    """Drafts `n_drafts` tokens for each request, verifies them, and yields 1 to `n_drafts` + 1 tokens a request.

    Lengths live on the device. It stops a request at an end token or at the limit, and from then on that one yields
    nothing and writes nothing. No position at or beyond `limit` - 1 is ever written, so none needs a page.
    """

    req_indices: list[int]
    n_drafts: int
    shortlisted: bool = False


class Step(Message, frozen=True, omit_defaults=True):
    """Ranks run steps in order, and within one: `setup` in order, then the pass.

    Under data-parallel attention each rank has a step of its own. All are of one kind and depth, and may be empty.
    """

    setup: list[Change]
    work: Prefill | Decode
    sizes: tuple[int, ...] = ()  # then each rank's tokens of a prefill, or its requests of a decode
    others: "list[Step]" = []  # then, in the scheduler's step, those of the ranks after 0

    def of(self, rank: int) -> "Step":
        if not self.others:
            return self
        return self.others[rank - 1] if rank else replace(self, others=[])


class Collect(Message, frozen=True):
    """Under data-parallel attention: rank 0 waits for each rank's result of the oldest step."""


class SeqOutput(Struct, frozen=True):
    """What one request got from a step. Afterwards its KV and its slot hold every token but the last."""

    req_index: int
    tokens: list[int]
    n_drafted: int = 0  # drafts that were really offered
    logprobs: list[Logprobs] | None = None
    error: str | None = None
    scores: list[Logprobs] = []
    vector: bytes = b""
    is_past_prompt: bool = True  # or more chunks follow, and it has only scores


class StepResult(Struct, frozen=True):
    outputs: list[SeqOutput]  # one for each decoded request and each whose chunk scores or is its last
    seconds: float  # the device's time in this step
    stalled_seconds: float  # the device's time between the previous step and this one
    miss_seconds: float = 0.0  # of `seconds`, for fetching the experts that decoding missed
    others: "list[StepResult]" = []  # under data-parallel attention, those of the ranks after 0
