"""Partitions every group's units among the ranks, for tensor parallelism, pipeline parallelism, or both."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Literal

from msgspec import Struct

from htserve.errors import UserError
from htserve.planning.plan import Card, Ratio, stages_of
from htserve.specs import Experts, FeedForward
from htserve.specs.span import Span
from htserve.specs.tensors import TensorGroup, file_bytes

Assignment = list[tuple[TensorGroup, Span]]  # the groups that a rank takes part in, and its units of each: perhaps none


class Split(Struct, frozen=True):
    cards: tuple[Card | None, ...]  # one for each rank
    ratio: Ratio
    pipeline_parallel: bool = False
    vocab_ratio: Ratio | None = None
    kv_ratio: Ratio | Literal["auto"] | None = None
    stage_ratios: tuple[Ratio, ...] | None = None  # a grid: of the tensors within each stage
    dp_attention: bool = False  # `ratio` deals out the experts, and every rank has all the rest

    @property
    def stages(self) -> list[range]:
        return stages_of(len(self.cards), self.pipeline_parallel, self.stage_ratios)

    def flags(self) -> str:
        """What asks for this split."""
        ratio_flag = "--rank-layer-ratio" if self.pipeline_parallel else "--rank-tp-ratio"
        values = {
            "--rank-gpu-id": [card.index for card in self.cards if card],
            ratio_flag: self.ratio if len(self.cards) > 1 else (),
            "--rank-vocab-ratio": self.vocab_ratio,
        }
        words = [f"{flag} {_listed(numbers)}" for flag, numbers in values.items() if numbers]
        if self.stage_ratios:
            words.append(f"--rank-tp-ratio {'/'.join(map(_listed, self.stage_ratios))}")
        if self.kv_ratio:
            words.append(f"--rank-kv-ratio {'auto' if self.kv_ratio == 'auto' else _listed(self.kv_ratio)}")
        return " ".join(words + ["--enable-dp-attention"] * self.dp_attention)


def partition(groups: Sequence[TensorGroup], split: Split, n_layers: int) -> list[Assignment]:
    if not split.pipeline_parallel:
        return _by_tensors(groups, split.ratio, split.vocab_ratio, split.dp_attention)
    stages = _by_layers(groups, split.ratio, n_layers)
    if not split.stage_ratios:
        return stages
    return [
        assignment
        for stage, ratio in zip(stages, split.stage_ratios, strict=True)
        for assignment in _by_tensors([group for group, _ in stage], ratio)
    ]


def is_expert(group: TensorGroup) -> bool:
    """The target's, routed or shared. A drafter keeps its own, so that drafting needs no other rank."""
    operator = group.operator
    is_shared = isinstance(operator, FeedForward) and operator.suffix == "_shexp"
    return group.model == "target" and (is_shared or isinstance(operator, Experts))


def apportion(n_units: int, ratio: Sequence[float], least: int = 0) -> list[int]:
    """Whole numbers of at least `least` that add up to `n_units`, as near to `ratio` as they can be."""
    return _rounded([n_units * share for share in shares(ratio)], n_units, least)


def shares(ratio: Sequence[float]) -> list[float]:
    scaled = [weight / max(ratio) for weight in ratio]  # the plain sum of two finite weights may be infinite
    return [weight / sum(scaled) for weight in scaled]


def consecutive(counts: Sequence[int]) -> list[Span]:
    return [Span(start, stop) for start, stop in pairwise(accumulate(counts, initial=0))]


def _by_tensors(
    groups: Sequence[TensorGroup], ratio: Ratio, vocab_ratio: Ratio | None = None, only_experts: bool = False
) -> list[Assignment]:
    """What rounding keeps from a rank in one layer, it is owed in the next layer with that operator.

    Operators do not make up for each other: every sublayer ends in a sum over the ranks, so each should be level.
    """
    n_ranks, rank_shares = len(ratio), shares(ratio)
    owed_bytes: dict[type, list[float]] = defaultdict(lambda: [0.0] * n_ranks)
    assignments: list[Assignment] = [[] for _ in range(n_ranks)]
    given: dict[tuple[int | None, type], list[Span]] = {}
    for group in groups:
        n_steps = math.ceil(group.n_units / group.step)
        if group.kind in ("replicated", "table") or (only_experts and not is_expert(group)):
            units = [group.all_units] * n_ranks
        elif group.kind == "vision":
            units = [Span(0, 1)] + [Span()] * (n_ranks - 1)
        elif group.kind in ("embedding", "head"):
            units = _units(group, apportion(n_steps, vocab_ratio or ratio))
        elif group.follows is not None:
            units = given[group.follows, type(group.operator)]
        else:
            step_bytes = file_bytes([group]) / n_steps
            due = [
                owed / step_bytes + share * n_steps
                for owed, share in zip(owed_bytes[type(group.operator)], rank_shares, strict=True)
            ]
            counts = _rounded(due, n_steps)
            owed_bytes[type(group.operator)] = [
                (exact - count) * step_bytes for exact, count in zip(due, counts, strict=True)
            ]
            units = given[group.block, type(group.operator)] = _units(group, counts)
        for assignment, span in zip(assignments, units, strict=True):
            assignment.append((group, span))
    return assignments


def most_stages(groups: Sequence[TensorGroup], n_layers: int) -> int:
    """The last stage has every block from the first whose cache another one reads."""
    return 1 + min((group.follows for group in groups if group.follows is not None), default=n_layers - 1)


def _by_layers(groups: Sequence[TensorGroup], ratio: Ratio, n_layers: int) -> list[Assignment]:
    stage_of = [stage for stage, count in enumerate(apportion(n_layers, ratio, least=1)) for _ in range(count)]
    last = len(ratio) - 1
    first_lent = most_stages(groups, n_layers) - 1
    if first_lent < last:
        raise UserError(f"This model's later layers share KV, which leaves room for {first_lent + 1} stages at most.")
    stage_of = [min(last, max(stage, last - first_lent + index)) for index, stage in enumerate(stage_of)]
    has_draft = any(group.model == "draft" for group in groups)
    assignments: list[Assignment] = [[] for _ in ratio]
    for group in groups:
        if group.model == "target" and group.block is not None:
            stages = {stage_of[group.block]}
        elif group.model == "target" and group.kind == "embedding":
            stages = {0, last} if has_draft else {0}
        else:
            stages = {0 if group.kind == "vision" else last}
        for stage in stages:
            assignments[stage].append((group, group.all_units))
    return assignments


def _units(group: TensorGroup, n_steps: Sequence[int]) -> list[Span]:
    boundaries = (min(n * group.step, group.n_units) for n in accumulate(n_steps, initial=0))
    return [Span(start, stop) for start, stop in pairwise(boundaries)]


def _rounded(exact: Sequence[float], total: int, least: int = 0) -> list[int]:
    counts = [max(least, math.floor(amount)) for amount in exact]
    ranks = range(len(exact))
    while sum(counts) < total:
        counts[max(ranks, key=lambda rank: exact[rank] - counts[rank])] += 1
    while sum(counts) > total:
        counts[min((rank for rank in ranks if counts[rank] > least), key=lambda rank: exact[rank] - counts[rank])] -= 1
    return counts


def _listed(numbers: Sequence[float]) -> str:
    return ",".join(f"{number:g}" for number in numbers)
