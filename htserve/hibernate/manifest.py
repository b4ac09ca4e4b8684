"""What a snapshot says of itself. This is a format on disk, which docs/hibernation.md describes.

Every later release must open it: a field may be added with a default, and none may go or change its meaning.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Literal, Self

from msgspec import Meta, Struct

from htserve.checkpoint.panels import PANELS_VERSION
from htserve.checkpoint.tiles import REPACK_VERSION
from htserve.errors import UserError
from htserve.hibernate.hashing import value_hash
from htserve.messages import Stamp
from htserve.planning.plan import Layout, Plan, RankPlan, Sharing
from htserve.specs.span import Span

BLOB_NAME = r"\A[\w-]+\.[0-9a-f]{16}\.(weights|pages|slots|tree|draft)\Z"  # owner, a random tag, kind


class Damaged(UserError):
    """A snapshot, or a file of one, cannot be used. The message is a clause that says why."""


class Blob(Struct, frozen=True):
    """A file of raw bytes. It is written once, under a name that is never used again."""

    name: Annotated[str, Meta(pattern=BLOB_NAME)]
    n_bytes: int
    hash: str


class ModelFile(Struct, frozen=True):
    """While a file keeps its stamp, its hash need not be taken again."""

    name: str
    stamp: Stamp
    hash: str


class Identity(Struct, frozen=True):
    """All that decides the bytes of the ranks' weights, and the cards they are for. No path or pool size is in it."""

    model: tuple[str, ...]  # each file's hash
    repack_version: int
    cards: tuple[str, ...]  # the ranks' keys, sorted, so that neither numbering nor order matters
    layouts: tuple[str, ...]  # the hash of each rank's layout

    @classmethod
    def of(cls, plan: Plan, files: Sequence[ModelFile]) -> Self:
        return cls(
            model=tuple(file.hash for file in files),
            repack_version=REPACK_VERSION,
            cards=tuple(sorted(rank.key for rank in plan.ranks)),
            layouts=tuple(_layout_hash(rank.layout) for rank in plan.ranks),
        )

    def difference(self, parked: "Identity") -> str:
        if parked.model != self.model:
            return "the model's content differs from the snapshot's"
        if parked.repack_version != self.repack_version:
            return "the snapshot is from a version of htserve that arranges weights differently"
        if parked.cards != self.cards:
            return f"the snapshot is for other cards or ranks ({', '.join(parked.cards)})"
        return "the snapshot has another weight layout: a ratio, the drafter, the kernels or a CPU stage have changed"


class Shard(Struct, frozen=True):
    """One rank's files. Row i of `pages` is the tree's page i, and `slots` alike."""

    card: str
    weights: Blob | None  # None in a library, once the budget has dropped them, or if the rank could not get them back
    pages: Blob
    slots: Blob


class Manifest(Struct, frozen=True):
    version: Literal[1]
    parked_at: Annotated[datetime, Meta(tz=True)]
    identity: Identity
    files: Annotated[tuple[ModelFile, ...], Meta(min_length=1)]
    shards: tuple[Shard, ...]  # in rank order
    split: Sharing
    cache_version: int
    cache_layout: str
    n_tokens: int  # in the prefix cache
    tree: Blob  # a CacheImage as msgpack

    def __post_init__(self) -> None:
        if not len(self.shards) == len(self.identity.cards) == len(self.identity.layouts):
            raise ValueError("it needs a shard for each rank")

    @property
    def blobs(self) -> list[Blob]:
        owned = (blob for shard in self.shards for blob in (shard.weights, shard.pages, shard.slots) if blob)
        return [self.tree, *owned]

    @property
    def n_bytes(self) -> int:
        return sum(blob.n_bytes for blob in self.blobs)


# The hashes spell their values out, so that a new or renamed field of the plan does not orphan what is parked.


def cache_layout(plan: Plan) -> str:
    """The hash of which heads and tokens lie where in each rank's pages and slots, and of how the keys were turned."""
    spread = "by request" if plan.dp_attention else plan.context_parallel
    layout = plan.kv_dtype, spread, plan.page_tokens, [_cache_places(rank) for rank in plan.ranks]
    return value_hash((*layout, plan.target.rope_choice) if plan.target.rope_choice else layout)


def _cache_places(rank: RankPlan) -> tuple[object, ...]:
    layers = [(it.index, *_bounds(it.cache.kv_heads, it.cache.state_heads), it.cache_offset) for it in rank.layers]
    return rank.page_bytes, rank.slot_bytes, _bounds(rank.page_share), layers


def _layout_hash(layout: Layout) -> str:
    parts = {
        (part.offset, part.tensor, _bounds(*part.rows), _bounds(*part.columns), _bounds(part.stack or Span()))
        for parts in layout.matrices.values()
        for part in parts
    }
    vectors = {(vector.offset, vector.tensor, _bounds(*vector.rows)) for vector in layout.vectors.values()}
    arrangement = f"panels {PANELS_VERSION}" if layout.in_panels else layout.repacked
    if layout.panel_runs:
        arrangement = f"tiles, and panels {PANELS_VERSION} in {_bounds(*layout.panel_runs)}"
    return value_hash((layout.n_bytes, arrangement, sorted(parts), sorted(vectors)))


def _bounds(*spans: Span) -> tuple[int, ...]:
    return tuple(bound for span in spans for bound in (span.start, span.stop))
