"""Chunked prefill: where a prompt is cut, and after which chunks its recurrent state is saved."""

from collections.abc import Sequence
from typing import NamedTuple

from htserve.messages import ImageSpan
from htserve.planning.plan import Plan
from htserve.scheduling.cache import ReusePriority
from htserve.specs.gdn import CHUNK_TOKENS

MIN_GAIN = 48  # tokens; sparing a later request fewer is not worth another pass, a slot or a wait
MAX_STEP_SECONDS = 5.0  # by the planner's estimate; a fifth of what the watchdog allows
MIN_CHUNK_TOKENS = 64
CHECKPOINT_TOKENS = 4096
MAX_CHECKPOINTS = 4
LONG_PROMPT_TOKENS = 1024  # a shorter one costs little more to compute again than another pass does


class ChunkEnd(NamedTuple):
    stop: int
    saves: ReusePriority | None = None
    checkpoint: int | None = None  # a length within the chunk whose state is saved too


def cut(start: int, length: int, plan: Plan, whole: Sequence[ImageSpan] = ()) -> list[ChunkEnd]:
    """Halves a chunk for as long as the plan expects it to take too long: on a slow card, or deep in a context.

    No chunk ends inside one of the `whole` images, whose rows attend to their later ones too.
    """
    chunk_ends = []
    while start < length:
        size = plan.chunk_tokens
        while size > MIN_CHUNK_TOKENS and plan.prefill_cost.seconds(start, start + size) > MAX_STEP_SECONDS:
            size //= 2
        stop = min(start + size, length)
        if image := _around(stop, whole):
            stop = image.start if image.start > start else image.stop
        chunk_ends.append(ChunkEnd(start := stop))
    return chunk_ends


def _around(length: int, images: Sequence[ImageSpan]) -> ImageSpan | None:
    return next((image for image in images if image.start < length < image.stop), None)


def cut_for_states(
    start: int, length: int, plan: Plan, wanted: dict[int, ReusePriority], whole: Sequence[ImageSpan] = ()
) -> list[ChunkEnd]:
    """Also sees to a state before the last quarter of a long prompt, which serves the same with another ending."""
    chunk_ends = _cut_at(start, length, plan, wanted, whole)
    earliest, point = length * 5 // 8, length * 3 // 4 // CHUNK_TOKENS * CHUNK_TOKENS
    has_state = start >= earliest or any(end.saves and earliest <= end.stop < point + MIN_GAIN for end in chunk_ends)
    if length >= LONG_PROMPT_TOKENS and not has_state:
        index = next(index for index, end in enumerate(chunk_ends) if end.stop >= point)
        chunk_ends[index] = chunk_ends[index]._replace(checkpoint=point)
    return chunk_ends


def _cut_at(
    start: int, length: int, plan: Plan, wanted: dict[int, ReusePriority], whole: Sequence[ImageSpan]
) -> list[ChunkEnd]:
    """Adds a boundary at each wanted state that gains enough, and saves checkpoints at some of the other boundaries."""
    goals: dict[int, ReusePriority | None] = {}
    saved = start
    for point in sorted(wanted):
        if saved + MIN_GAIN <= point <= length and not _around(point, whole):
            goals[point], saved = wanted[point], point
    goals.setdefault(length, None)

    chunk_ends: list[ChunkEnd] = []
    spacing = max(CHECKPOINT_TOKENS, length // MAX_CHECKPOINTS)
    saved = start
    for goal, reuse in goals.items():
        for stop in (end.stop for end in cut(start, goal, plan, whole)):
            # A plain prompt's last two boundaries serve an exact repeat of it, and a longer prompt that starts with it.
            at_the_end = reuse is None and goal - stop <= plan.chunk_tokens
            if stop == goal and reuse:
                chunk_ends.append(ChunkEnd(stop, reuse))
            elif stop - saved >= (MIN_GAIN if at_the_end else spacing):
                chunk_ends.append(ChunkEnd(stop, ReusePriority.CHECKPOINT))
            else:
                chunk_ends.append(ChunkEnd(stop))
                continue
            saved = stop
        start = goal
    return chunk_ends
