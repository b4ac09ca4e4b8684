"""Tensor groups: tensors that a split cuts together, along one count of units such as heads, FFN columns or experts."""

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal, NamedTuple

from msgspec import Struct

from htserve.checkpoint import TensorInfo
from htserve.specs.span import Span

if TYPE_CHECKING:
    from htserve.specs.operator import Operator

ModelName = Literal["target", "draft", "vision"]
Kind = Literal[
    "embedding",  # a unit is a token
    "head",
    "replicated",  # one unit, which every rank of its block holds
    "table",  # the same, but no prompt is multiplied by it
    "sharded",  # an operator's own units
    "vision",  # one unit, the whole tower, which the first rank holds
]


class UnitSlice(NamedTuple):
    """Rows or columns that follow the units: unit u has `width` of them, from `start + u * (width + gap)` on."""

    width: int
    start: int = 0
    gap: int = 0
    most_units: int = sys.maxsize  # later ones have none

    def of(self, units: Span) -> list[Span]:
        stride, units = self.width + self.gap, Span(min(units.start, self.most_units), min(units.stop, self.most_units))
        if not self.gap:
            return [Span(self.start + units.start * stride, self.start + units.stop * stride)]
        starts = (self.start + unit * stride for unit in range(units.start, units.stop))
        return [Span(start, start + self.width) for start in starts]


Cut = tuple[UnitSlice | Span, ...]  # a Span is taken whole by every rank that has any unit


class Source(Struct, frozen=True):
    tensor: TensorInfo
    rows: Cut
    columns: Cut
    stacked: bool = False  # the tensor is one matrix for each unit


class TensorGroup(Struct, frozen=True):
    kind: Kind
    model: ModelName
    block: int | None  # None outside the blocks
    matrices: dict[str, tuple[Source, ...]]
    vectors: dict[str, Source]
    n_units: int = 1
    step: int = 1  # cuts fall on multiples of this many units
    operator: "Operator | None" = None  # of a sharded group

    @property
    def tensors(self) -> dict[str, TensorInfo]:
        parts = [source for sources in self.matrices.values() for source in sources]
        return {source.tensor.name: source.tensor for source in (*parts, *self.vectors.values())}

    @property
    def all_units(self) -> Span:
        return Span(0, self.n_units)

    @property
    def follows(self) -> int | None:
        return self.operator.follows if self.operator else None

    @property
    def active_share(self) -> float:
        """Of its units, for one token."""
        return self.operator.active_share if self.operator else 1.0


def spans(cut: Cut, units: Span) -> tuple[Span, ...]:
    """The rows or columns that `units` own, with neighbours joined."""
    joined: list[Span] = []
    for run in (run for each in cut for run in (each.of(units) if isinstance(each, UnitSlice) else [each])):
        if joined and joined[-1].stop == run.start:
            run = Span(joined.pop().start, run.stop)
        joined.append(run)
    return tuple(joined)


def file_bytes(groups: Iterable[TensorGroup]) -> int:
    """A tied tensor counts once."""
    return sum({name: tensor.n_bytes for group in groups for name, tensor in group.tensors.items()}.values())
