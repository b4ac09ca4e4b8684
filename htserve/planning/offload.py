"""The part of a plan that says which weights lie in RAM, and how they reach the card. spill.py chooses them."""

from msgspec import Struct

from htserve.specs.span import Span


def sublayer_position(block: int, is_ffn: bool) -> int:
    return 2 * block + is_ffn


class Lines(Struct, frozen=True):
    """A block's share of the expert cache. A *line* holds one of its routed experts."""

    n_own: int
    n_lent: int


class ExpertCachePlan(Struct, frozen=True):
    """The pool is every block's own lines, then the buffers through which a long prefill takes whole layers.

    Outside such a prefill, the buffers are lent to the blocks as more lines.
    """

    blocks: dict[int, Lines] = {}
    own_bytes: int = 0
    n_buffers: int = 0
    buffer_bytes: int = 0
    host_bytes: int = 0
    token_bytes: float = 0.0  # what the misses of a decoded token are expected to fetch

    @property
    def n_bytes(self) -> int:
        return self.own_bytes + self.n_buffers * self.buffer_bytes


class Streamed(Struct, frozen=True):
    position: int  # of its sublayer
    run: Span  # of the layout's bytes


class StreamingPlan(Struct, frozen=True):
    """Sublayers whose matrices cross the link in every pass. They take turns in a ring of buffers."""

    sublayers: tuple[Streamed, ...] = ()
    n_buffers: int = 0
    buffer_bytes: int = 0

    @property
    def n_bytes(self) -> int:
        return self.n_buffers * self.buffer_bytes

    @property
    def runs(self) -> tuple[Span, ...]:
        return tuple(sublayer.run for sublayer in self.sublayers)

    @property
    def host_bytes(self) -> int:
        return sum(map(len, self.runs))


class CpuStagePlan(Struct, frozen=True):
    """In decoding, the CPU multiplies by the streamed sublayers' matrices, which then cross the link only in prefill.

    All else of those sublayers stays with the card, and so do their KV and states.
    """

    n_threads: int
    first_row_seconds: float  # of a step, if the CPU does nothing else
    row_seconds: float  # for each further row
    measured: bool

    def seconds(self, n_rows: int) -> float:
        return self.first_row_seconds + (n_rows - 1) * self.row_seconds


class Offload(Struct, frozen=True):
    """What of a rank's weights lives in pinned host memory. Only a CPU stage changes the layout's bytes."""

    host: tuple[Span, ...] = ()  # runs of the layout's bytes; an embedding among them is read in place
    expert_cache: ExpertCachePlan = ExpertCachePlan()
    streaming: StreamingPlan = StreamingPlan()
    cpu_stage: CpuStagePlan | None = None

    @property
    def host_bytes(self) -> int:
        return sum(map(len, self.host))

    @property
    def freed_bytes(self) -> int:
        """Of the card."""
        return self.host_bytes - self.expert_cache.n_bytes - self.streaming.n_bytes

    @property
    def pass_bytes(self) -> int:
        """What crosses the link for a long prefill pass."""
        return self.expert_cache.host_bytes - self.expert_cache.own_bytes + self.streaming.host_bytes
