"""Chooses which of a rank's weights go to host memory when its card is too small.

First what kernels read in place: the embedding, of which a token takes one row, and a vision tower, which only an image
needs. Then routed experts, behind a cache. Last whole sublayers, which cross the link at every step.
"""

import bisect
import math
from collections.abc import Sequence
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

from msgspec.structs import replace

from htserve.planning import figures
from htserve.planning.layout import WEIGHT_ALIGNMENT
from htserve.planning.offload import ExpertCachePlan, Lines, Offload, Streamed, StreamingPlan, sublayer_position
from htserve.planning.plan import Layout
from htserve.planning.splits import Assignment
from htserve.specs import Models
from htserve.specs.span import Span
from htserve.specs.tensors import TensorGroup


class _Movable(NamedTuple):
    """A group's matrices, which lie back to back in the layout."""

    group: TensorGroup
    n_units: int
    run: Span
    unit_bytes: int  # without the padding between matrices


class _Step(NamedTuple):
    """The first few of some movables, in RAM."""

    n_taken: int
    host_bytes: int
    freed_bytes: int  # of the card, which keeps buffers for them


class Spiller:
    def __init__(self, models: Models, assignment: Assignment, layout: Layout) -> None:
        self._models = models
        self._n_bytes = layout.n_bytes
        held = [_movable(group, len(units), layout) for group, units in assignment if units and group.matrices]
        heads = [it.run for it in held if it.group.kind == "head"]
        self._embeddings = [it for it in held if it.group.kind in ("embedding", "vision") and it.run not in heads]
        # A draft model's weights are read once for every draft, so its experts go last and the rest stays.
        routed = _spread([it for it in held if it.group.active_share < 1])
        self._experts = sorted(routed, key=lambda it: it.group.model == "draft")
        # An FFN's copy hides behind the mixer before it, so mixers go only when no FFN is left.
        whole = [it for it in held if it.group.operator and it.group.active_share == 1 and it.group.model == "target"]
        # A position has one copy. It has two groups where a token uses all routed experts and a shared one.
        whole = [next(groups) for _, groups in groupby(whole, self._position)]
        ffns, mixers = ([it for it in whole if self._position(it) % 2 == odd] for odd in (True, False))
        self._sublayers = _spread(ffns) + _spread(mixers)
        # A buffer is free again two sublayers after its use, so neighbours need a third to keep the link busy.
        self._n_buffers = [2] * len(ffns) + [3] * len(mixers)
        self._expert_steps = _steps(self._experts, [1] * len(self._experts))
        self._sublayer_steps = _steps(self._sublayers, self._n_buffers)

    def __call__(self, n_bytes: int, ram_bytes: float, embedding_only: bool) -> Offload:
        """Frees `n_bytes` of the card, or as many as it can with `ram_bytes`."""
        offload = Offload(tuple(it.run for it in _within(self._embeddings, ram_bytes)))
        if embedding_only:
            return offload
        experts = _within(self._experts, ram_bytes - offload.host_bytes)
        best = offload
        # Experts need larger buffers on the card than sublayers, so scarce RAM may free more with fewer of them.
        for n_layers in range(len(experts), -1, -1):
            cached = _cache_experts(offload, experts[:n_layers], n_bytes - offload.freed_bytes)
            sublayers = _within(self._sublayers, ram_bytes - cached.host_bytes)
            streamed = self._stream(cached, len(sublayers), n_bytes - cached.freed_bytes)
            best = max(best, streamed, key=lambda it: it.freed_bytes)
            if best.freed_bytes >= n_bytes or len(sublayers) == len(self._sublayers):
                break
        return best

    def least_ram(self, n_bytes: int, embedding_only: bool) -> float:
        """With which `n_bytes` are freed. If nothing would do, it is as much as all the weights."""
        embeddings = accumulate((len(it.run) for it in self._embeddings), initial=0)
        for taken, with_next in pairwise([*embeddings, math.inf]):
            needs = [
                taken + experts.host_bytes + sublayers.host_bytes
                for experts in self._expert_steps[: 1 if embedding_only else None]
                for sublayers in [_first_to_free(self._sublayer_steps, n_bytes - taken - experts.freed_bytes)]
                if taken + experts.freed_bytes + (0 if embedding_only else sublayers.freed_bytes) >= n_bytes
            ]
            if needs and min(needs) < with_next:
                return min(needs)
        return self._n_bytes

    def _stream(self, offload: Offload, n_sublayers: int, n_bytes: int) -> Offload:
        """With as few of the first `n_sublayers` as will do."""
        n_taken = _first_to_free(self._sublayer_steps[: n_sublayers + 1], n_bytes).n_taken
        if not n_taken:
            return offload
        streamed = [Streamed(self._position(it), it.run) for it in self._sublayers[:n_taken]]
        streamed.sort(key=lambda it: it.position)
        streaming = StreamingPlan(tuple(streamed), self._n_buffers[n_taken - 1], max(len(it.run) for it in streamed))
        return replace(offload, host=(*offload.host, *(it.run for it in streamed)), streaming=streaming)

    def _position(self, movable: _Movable) -> int:
        group = movable.group
        assert group.block is not None
        mixer = self._models.block(group.model, group.block).mixer.operator
        return sublayer_position(group.block, is_ffn=group.operator != mixer)


def _steps(movables: Sequence[_Movable], n_buffers: Sequence[int]) -> list[_Step]:
    """For each count from 0 on, the step of no more movables that frees the most. A buffer holds the largest."""
    steps, host_bytes, largest = [_Step(0, 0, 0)], 0, 0
    for index, movable in enumerate(movables):
        host_bytes, largest = host_bytes + len(movable.run), max(largest, len(movable.run))
        step = _Step(index + 1, host_bytes, host_bytes - n_buffers[index] * largest)
        steps.append(max(steps[-1], step, key=lambda it: it.freed_bytes))
    return steps


def _first_to_free(steps: Sequence[_Step], n_bytes: float) -> _Step:
    """Or the last, if none frees so much."""
    return steps[bisect.bisect_left(steps, n_bytes, hi=len(steps) - 1, key=lambda it: it.freed_bytes)]


def _cache_experts(offload: Offload, layers: Sequence[_Movable], n_bytes: int) -> Offload:
    """Takes more layers than it must: a larger cache misses less, and RAM is what there is to spare."""
    if n_bytes <= 0 or not layers:
        return offload
    staging_bytes = max(len(it.run) for it in layers)
    ample = max(n_bytes / (1 - figures.AMPLE_CACHED_SHARE), n_bytes + 2 * staging_bytes)
    layers = layers[: len(_within(layers, ample)) + 1]
    layers = sorted(layers, key=lambda it: it.run.start)
    host_bytes = sum(len(it.run) for it in layers)
    if host_bytes <= staging_bytes:
        return offload

    cache_bytes = max(host_bytes - n_bytes, staging_bytes)
    n_buffers = min(2, cache_bytes // staging_bytes)
    own = _share_lines(cache_bytes - n_buffers * staging_bytes, layers, [0] * len(layers))
    lent = _share_lines(n_buffers * staging_bytes, layers, own)
    lines = dict(zip((it.group.block or 0 for it in layers), map(Lines, own, lent), strict=True))
    misses = [
        (1 - _hit_rate((n_own + n_lent) / it.n_units)) * it.group.active_share * len(it.run)
        for it, n_own, n_lent in zip(layers, own, lent, strict=True)
    ]
    cache = ExpertCachePlan(
        blocks=lines,
        own_bytes=sum(it.unit_bytes * n_own for it, n_own in zip(layers, own, strict=True)),
        n_buffers=n_buffers,
        buffer_bytes=staging_bytes,
        host_bytes=host_bytes,
        token_bytes=sum(misses),
    )
    return replace(offload, host=(*offload.host, *(it.run for it in layers)), expert_cache=cache)


def _share_lines(n_bytes: int, layers: Sequence[_Movable], held: Sequence[int]) -> list[int]:
    """As many for each layer, then one more for those that hold the fewest: a Mixtral expert takes 100 MB."""
    n_each, n_bytes = divmod(n_bytes, sum(it.unit_bytes for it in layers))
    counts = [n_each] * len(layers)
    for index in sorted(range(len(layers)), key=held.__getitem__):
        if layers[index].unit_bytes <= n_bytes:
            n_bytes -= layers[index].unit_bytes
            counts[index] += 1
    return counts


def _hit_rate(cached_share: float) -> float:
    shares, rates = zip(*figures.HIT_RATES, strict=True)
    above = min(bisect.bisect(shares, cached_share), len(shares) - 1)
    slope = (rates[above] - rates[above - 1]) / (shares[above] - shares[above - 1])
    return float(min(1.0, rates[above] - slope * (shares[above] - cached_share)))


def _movable(group: TensorGroup, n_units: int, layout: Layout) -> _Movable:
    parts = [part for name in group.matrices for part in layout.matrices[name]]
    stop = max(part.offset + part.n_bytes for part in parts)
    run = Span(min(part.offset for part in parts), stop + -stop % WEIGHT_ALIGNMENT)
    return _Movable(group, n_units, run, sum(part.n_bytes for part in parts) // n_units)


def _within(movables: Sequence[_Movable], n_bytes: float) -> list[_Movable]:
    """The first ones that fit in so many bytes together."""
    taken = []
    for movable in movables:
        n_bytes -= len(movable.run)
        if n_bytes < 0:
            break
        taken.append(movable)
    return taken


def _spread(movables: Sequence[_Movable]) -> list[_Movable]:
    """In bit-reversed order, so that the first few, however many, lie evenly over the model."""
    return [movables[index] for index in sorted(range(len(movables)), key=lambda index: f"{index:016b}"[::-1])]
