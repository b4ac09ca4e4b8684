"""The frozen result of planning: every slice, offset and byte budget. Ranks load it and decide nothing."""

import math
from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Annotated, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import astuple, replace

from htserve.checkpoint.tiles import row_tiles
from htserve.planning.offload import CpuStagePlan, Offload
from htserve.specs import Models, ModelSpec
from htserve.specs.caches import CacheShare, KvDtype
from htserve.specs.span import Span
from htserve.specs.tensors import ModelName

Device = Literal["cuda", "cpu"]
Ratio = tuple[Annotated[float, Meta(gt=0)], ...]

SHORTLIST_TILES = 4096  # rows of tiles, of 16 tokens each
SOCKET_LINK = 1e9  # bytes a second that NCCL is taken to move over loopback
# Of the planner's rules; keeping.py says what they are for.
FIRST_REVISION, SECOND_REVISION, THIRD_REVISION, FOURTH_REVISION, REVISION = 1, 2, 3, 4, 5


def stages_of(n_ranks: int, pipeline_parallel: bool, stage_ratios: tuple[Ratio, ...] | None) -> list[range]:
    """The ranks of each stage. A tensor split is one stage."""
    widths = list(map(len, stage_ratios)) if stage_ratios else [1] * n_ranks if pipeline_parallel else [n_ranks]
    return [range(start, stop) for start, stop in pairwise(accumulate(widths, initial=0))]


def max_window_of(draft_depths: tuple[int, ...]) -> int:
    return draft_depths[-1] + 1


def max_rows_of(draft_depths: tuple[int, ...], draft_topk: int) -> int:
    """Of a request in a decode step: its window, and a tree's leaves."""
    return draft_depths[-1] * draft_topk + 1


class Part(Struct, frozen=True):
    """The slice of one GGUF matrix that a rank holds: these runs of rows and of columns, each joined in order."""

    tensor: str
    type: str  # GGUF's name for it, such as "Q4_K"
    rows: tuple[Span, ...]
    columns: tuple[Span, ...]  # on quant-block boundaries
    offset: int  # in the flat buffer
    n_bytes: int
    stack: Span | None = None  # of a 3-D tensor: which of its matrices (experts or heads), back to back

    @property
    def n_rows(self) -> int:
        return sum(map(len, self.rows))

    @property
    def n_columns(self) -> int:
        return sum(map(len, self.columns))

    def lies_in(self, runs: Iterable[Span]) -> bool:
        """They are runs of the flat buffer's bytes."""
        return any(run.start <= self.offset < run.stop for run in runs)


class Vector(Struct, frozen=True):
    """A small tensor (norm, bias, conv kernel), stored as fp32. `rows` cut its first dimension."""

    tensor: str
    rows: tuple[Span, ...]
    shape: tuple[int, ...]
    offset: int


class Layout(Struct, frozen=True):
    """A rank's flat weight buffer. A matrix is the parts that share one input; one that the rank lacks is absent."""

    matrices: dict[str, tuple[Part, ...]]
    vectors: dict[str, Vector]
    n_bytes: int
    repacked: bool = True  # on a GPU: parts lie in tiles, and not as GGUF's own rows of blocks
    in_panels: bool = False  # on a CPU: they lie in panels, and not as the twins' fp32 matrices
    panel_runs: tuple[Span, ...] = ()  # on a GPU: the bytes of a CPU stage, where panels lie in the place of tiles

    def is_staged(self, part: Part) -> bool:
        return part.lies_in(self.panel_runs)

    def matrices_in(self, *runs: Span) -> list[tuple[Part, ...]]:
        return [parts for parts in self.matrices.values() if parts[0].lies_in(runs)]


class LayerShare(Struct, frozen=True):
    """A rank's units of one block's operators, perhaps none, and where their cache lies."""

    model: ModelName
    index: int
    mixer: Span
    ffn: Span
    cache: CacheShare
    cache_offset: int  # bytes into a page for KV, and into a slot for a state or a ring


class Card(Struct, frozen=True):
    index: int  # nvidia-smi's
    uuid: str
    name: str
    total_bytes: int
    free_bytes: int
    bandwidth: float  # of its memory, in bytes a second
    link: float  # from pinned host memory, in bytes a second
    slot_link: float | None = None  # what its slot should carry, once `link` is a measurement
    headroom_bytes: int = 0  # of the free ones, which a plan leaves to a desktop or to Windows
    node: int = 0

    @property
    def link_measured(self) -> bool:
        return self.slot_link is not None

    @property
    def nominal_link(self) -> float:
        return self.slot_link or self.link


class Budget(Struct, frozen=True):
    """A rank's bytes on its card."""

    weights: int
    workspace: int
    activations: int  # the peak of one prefill pass
    graphs: int
    tables: int  # the requests' tokens, page tables, penalty counts and biases
    states: int
    kv: int
    reserve: int  # the CUDA context, libraries and slack
    expert_cache: int = 0
    stream_buffers: int = 0

    @property
    def total(self) -> int:
        return sum(astuple(self))

    def with_offload(self, offload: Offload) -> "Budget":
        buffers = {"expert_cache": offload.expert_cache.n_bytes, "stream_buffers": offload.streaming.n_bytes}
        return replace(self, weights=self.weights - offload.host_bytes, **buffers)


class Speed(Struct, frozen=True):
    """Tokens a second for one request with a short context and no drafts, by the planner's cost model."""

    decode: float
    prefill: float


class PrefillCost(Struct, frozen=True):
    """What a prompt takes by the planner's cost model, which sizes its chunks so that no step takes long."""

    token_seconds: float = 0.0
    pair_seconds: float = 0.0  # for a query and a key that it attends to
    token_bytes: float = 0.0  # that a rank sends to the others; `token_seconds` has them at the nominal link

    def seconds(self, start: int, stop: int) -> float:
        return (stop - start) * (self.token_seconds + self.pair_seconds * (start + stop) / 2)


class Sharing(Struct, frozen=True, omit_defaults=True):
    """A split in terms that outlast the cards' numbering and their free memory. Snapshots store it."""

    uuids: tuple[str, ...]  # of each rank's card; none on the CPU
    ratio: Ratio
    pipeline_parallel: bool = field(name="staged")
    kv_ratio: Ratio | None  # the tokens of a page that each rank caches, under context parallelism
    offloads: bool = False
    revision: int = FIRST_REVISION
    stage_ratios: tuple[Ratio, ...] | None = None
    dp_attention: bool = False
    cpu_stage: bool = False

    def __post_init__(self) -> None:
        n_ranks = sum(map(len, self.stage_ratios or [self.ratio]))
        if any(entries and len(entries) != n_ranks for entries in (self.uuids, self.kv_ratio)):
            raise ValueError("its split needs one entry for each rank")


class Parking(Struct, frozen=True):
    """What goes into the hibernation folder."""

    weights: bool = True  # or only the conversations
    budget_bytes: int | None = None  # for all snapshots; None is the store's default


class RankPlan(Struct, frozen=True):
    index: int
    key: str  # names its snapshot shard: the card's UUID, with a suffix for a co-located rank; or "cpu-N"
    card: Card | None  # None on the CPU
    layers: tuple[LayerShare, ...]  # of the blocks that it takes part in, of all models
    vocab: Span  # its rows of the embedding and the head, where its layout has them
    page_share: Span  # which tokens of every page it caches: all, unless the plan is context parallel
    page_bytes: int
    slot_bytes: int
    layout: Layout
    budget: Budget
    offload: Offload = Offload()
    node: int = 0  # its host, by --node-rank

    def layers_of(self, model: ModelName) -> list[LayerShare]:
        return [share for share in self.layers if share.model == model]


class Plan(Struct, frozen=True):
    files: tuple[str, ...]  # the model's parts, then its companions
    models: Models
    device: Device
    ranks: tuple[RankPlan, ...]
    pipeline_parallel: bool  # ranks form stages, each with some of the layers
    context_parallel: bool  # a rank caches all KV heads of its `page_share`, not its own heads of every token
    kv_dtype: KvDtype
    context_length: int
    page_tokens: int
    n_pages: int
    max_running: int
    n_slots: int  # equals `max_running` for a model without recurrent state
    chunk_tokens: int  # the most tokens that go through a layer at once
    buckets: tuple[int, ...]  # decode batches are padded to one of these sizes; the last is `max_running`
    drafter: str  # "none", "ngram", or the kind of `models.draft`
    draft_depths: tuple[int, ...]  # what a step may draft, ascending; a single one when the user fixed it
    draft_topk: int = 1  # guesses at each draft's token: the draft, and the leaves that make its chain a tree
    kernels: Literal["htserve", "sgl", "twins"] = "htserve"
    revision: int = REVISION
    sockets: bool = False  # NCCL keeps to loopback, since its faster transports have failed here
    allow_low_precision: bool = True  # prefill's fp16 sums between ranks, and on a card where they are faster, and int8
    reasons: tuple[str, ...] = ()  # why these cards and this split, a line each
    estimate: Speed | None = None  # None on the CPU
    prefill_cost: PrefillCost = PrefillCost()
    pass_chunks: int = 1  # a prompt's chunks that may go through each layer before the next, and so share its copy
    ratio: Ratio = (1,)  # of the tensors, or of the layers if `pipeline_parallel`
    stage_ratios: tuple[Ratio, ...] | None = None  # of the tensors within each stage, if any has several ranks
    dp_attention: bool = False  # each rank has requests and pools of its own, and `ratio` deals out only the experts
    parking: Parking = Parking()
    n_replicas: int = 1  # that share the host, this one included
    interface: str = "lo"  # on which this host's ranks reach the others

    @property
    def target(self) -> ModelSpec:
        return self.models.target

    @property
    def n_nodes(self) -> int:
        return self.ranks[-1].node + 1

    @property
    def stages(self) -> list[range]:
        return stages_of(len(self.ranks), self.pipeline_parallel, self.stage_ratios)

    @property
    def n_pools(self) -> int:
        """Of `n_pages`, `n_slots` and `max_running` each."""
        return len(self.ranks) if self.dp_attention else 1

    @property
    def total_pages(self) -> int:
        return self.n_pools * self.n_pages

    @property
    def total_running(self) -> int:
        return self.n_pools * self.max_running

    @property
    def recurrent(self) -> bool:
        """Whether a request has a state or rings beside its pages, which a prefix hit then needs too."""
        return any(share.cache.slot_bytes(self.kv_dtype) for rank in self.ranks for share in rank.layers)

    @property
    def n_shortlist_tiles(self) -> int:
        """Of the head, for a draft model to draft from; none unless that is under half of it."""
        return SHORTLIST_TILES if self.models.draft and row_tiles(self.target.n_vocab) > 2 * SHORTLIST_TILES else 0

    def n_ranks_beside(self, rank: RankPlan) -> int:
        """That share its host's cores, itself and those of other replicas included."""
        return self.n_replicas * sum(other.node == rank.node for other in self.ranks)

    def bucket(self, batch_size: int) -> int:
        """The size that a decode batch of so many is padded to."""
        return next(bucket for bucket in self.buckets if bucket >= batch_size)

    @property
    def offloads(self) -> bool:
        return any(rank.offload.host for rank in self.ranks)

    @property
    def cpu_stages(self) -> list[CpuStagePlan]:
        return [rank.offload.cpu_stage for rank in self.ranks if rank.offload.cpu_stage]

    @property
    def pinned_bytes(self) -> int:
        return sum(rank.offload.host_bytes for rank in self.ranks)

    @property
    def card_bytes(self) -> int:
        return sum(rank.budget.total for rank in self.ranks if rank.card)

    @property
    def ram_bytes(self) -> int:
        """Of offloaded weights, and of ranks on the CPU."""
        return sum(rank.offload.host_bytes if rank.card else rank.budget.total for rank in self.ranks)

    @property
    def leans_on_links(self) -> bool:
        """Only then is a link worth measuring."""
        return self.offloads or len(set(self.sharing.uuids)) > 1

    @property
    def link_allowance(self) -> float:
        """The seconds that deadlines add for what chunks are not sized by.

        That is the copy of offloaded weights, which no smaller chunk would shorten, a link slower than its slot, and
        a CPU stage's largest step.
        """
        cards = [rank.card for rank in self.ranks if rank.card]
        if not cards:
            return 0.0
        copying = sum(rank.offload.pass_bytes / card.link for rank, card in zip(self.ranks, cards, strict=True))
        link = min(*(card.link for card in cards), SOCKET_LINK if self.sockets else math.inf)
        lag = max(0.0, 1 / link - 1 / min(card.nominal_link for card in cards))
        on_cpu = sum(stage.seconds(self.max_decoded_rows) for stage in self.cpu_stages)
        return 3 * (copying + on_cpu + lag * self.prefill_cost.token_bytes * self.chunk_tokens * self.pass_chunks)

    @property
    def max_window(self) -> int:
        return max_window_of(self.draft_depths)

    @property
    def max_rows(self) -> int:
        return max_rows_of(self.draft_depths, self.draft_topk)

    @property
    def max_decoded_rows(self) -> int:
        return self.max_running * self.max_rows

    @property
    def sharing(self) -> Sharing:
        kv_ratio = tuple(len(rank.page_share) for rank in self.ranks) if self.context_parallel else None
        uuids = tuple(rank.card.uuid for rank in self.ranks if rank.card)
        revision = self.revision if uuids else FIRST_REVISION  # no rule moves a split on the CPU
        return Sharing(
            uuids=uuids,
            ratio=self.ratio,
            pipeline_parallel=self.pipeline_parallel,
            kv_ratio=kv_ratio,
            offloads=self.offloads,
            revision=revision,
            stage_ratios=self.stage_ratios,
            dp_attention=self.dp_attention,
            cpu_stage=bool(self.cpu_stages),
        )
