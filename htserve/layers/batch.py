"""The rows of one forward pass."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor


class SeqSpan(NamedTuple):
    """One request's consecutive rows. Rows from `n_live` on are padding, which writes no KV and no state."""

    first_row: int
    n_rows: int
    n_live: int
    position: int  # of its first row, in the request's tokens and so in its cache
    req_index: int
    slot: int

    @property
    def live_rows(self) -> slice:
        return slice(self.first_row, self.first_row + self.n_live)


class Save(NamedTuple):
    """A copy of a request's state as it is after one of its rows."""

    row: int
    length: int  # the tokens that the state then holds
    source: int
    target: int


class ImageRows(NamedTuple):
    """What a prefill pass has of images. Only the target sees it."""

    rows: Tensor  # int64 [n]: which of the batch's they are
    values: Tensor  # fp32 [n, planes, n_embd]: their embeddings, and then what is added after each first block
    pair_positions: Tensor | None  # M-RoPE: int32 [all rows, pairs], in the place of `rope_positions`
    horizons: Tensor | None  # int32 [all rows]: the last position that each sees where attention is bidirectional


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # int32 [rows]
    rope_positions: Tensor  # int32 [rows]: what RoPE turns a row by, which need not be its place in the cache
    seqs: Tensor  # int32 [sequences, fields of SeqSpan]
    width: int  # rows in the longest sequence
    decoding: bool  # rows after a sequence's first are drafts, and no row's result may depend on the batch
    tiled: bool  # matmuls take the fixed-order kernel, not cuBLAS
    drafts: Tensor | None = None  # int32 [sequences, MAX_DRAFTS]: what follows each request's last token, or -1
    resumes: bool = False  # it follows rows of the same pass, which left the states at its first row
    tentative: bool = False  # a drafter's own guesses, none of which may enter a recurrent state
    saves: Sequence[Save] = ()
    rounds: Sequence["Batch"] = ()  # if it has saves: its rows cut at them, for a recurrence to take in turn
    lengths: tuple[int, ...] = ()  # in prefill, where the host knows them: each sequence's rows
    rank_rows: tuple[int, ...] = ()  # under data-parallel attention: each rank's rows, unless all have as many
    images: ImageRows | None = None
    nodes: Tensor | None = None  # of a tree (see tree.py): int32 [rows, fields of SeqSpan], each row as a sequence
    paths: Tensor | None = None  # of a tree: int32 [rows, MAX_DRAFTS], which start with the drafts that lead to each

    @property
    def n_rows(self) -> int:
        return self.tokens.shape[0]

    @property
    def n_seqs(self) -> int:
        return self.seqs.shape[0]

    @property
    def is_tree(self) -> bool:
        return self.nodes is not None

    @property
    def n_leaves(self) -> int:
        return self.n_rows - self.n_seqs * self.width if self.is_tree else 0

    @property
    def n_nodes(self) -> int:
        """The most rows of a sequence, with its leaves."""
        return self.width + self.n_leaves // self.n_seqs

    def leaves_beside(self, seq_index: int, level: int) -> range:
        """Their rows. Level 0 is the request's last token, which has none."""
        if not (level and self.is_tree):
            return range(0)
        n_siblings = self.n_leaves // (self.n_seqs * (self.width - 1))
        first = (seq_index * (self.width - 1) + level - 1) * n_siblings
        return range(first, first + n_siblings)

    @property
    def by_row(self) -> "Batch":
        """A batch whose spans cover all rows, for what takes each row by itself."""
        if self.nodes is None:
            return self
        return replace(self, seqs=self.nodes, width=1, drafts=self.paths, nodes=None, paths=None)

    @property
    def n_certain(self) -> int:
        """How many of each sequence's rows, at most, can never be taken back."""
        return 0 if self.tentative else 1 if self.decoding else self.width

    @property
    def pair_positions(self) -> Tensor | None:
        return self.images.pair_positions if self.images else None

    def column(self, field: str) -> Tensor:
        return self.seqs[:, SeqSpan._fields.index(field)]

    @functools.cached_property
    def memo(self) -> dict[object, Any]:
        """What one layer works out for the others. A tensor kept beyond its pass would hold memory through a sleep."""
        return {}

    @functools.cached_property
    def host_seqs(self) -> list[SeqSpan]:
        """For the plain twins only: on a GPU this would wait for the device."""
        return [SeqSpan(*fields) for fields in self.seqs.tolist()]

    @property
    def live_seqs(self) -> list[SeqSpan]:
        return [seq for seq in self.host_seqs if seq.n_live]
