"""Chunked prefill: where a prompt is cut, and after which chunks its recurrent state is saved."""

from typing import NamedTuple

from htserve.scheduling.cache import ReusePriority

MIN_GAIN = 48  # tokens; sparing a later request fewer is not worth another pass, a slot or a wait
CHECKPOINT_TOKENS = 4096
MAX_CHECKPOINTS = 4
LONG_PROMPT_TOKENS = 1024  # a shorter one costs little more to compute again than another pass does


class ChunkEnd(NamedTuple):
    stop: int
    saves: ReusePriority | None = None


def cut(start: int, length: int, chunk_tokens: int) -> list[ChunkEnd]:
    return [ChunkEnd(stop) for stop in (*range(start + chunk_tokens, length, chunk_tokens), length)]


def cut_for_states(start: int, length: int, chunk_tokens: int, wanted: dict[int, ReusePriority]) -> list[ChunkEnd]:
    """Also sees to a state before the last quarter of a long prompt, which serves the same with another ending.

    A border that is there anyway will do for that, up to an eighth earlier: a new one may cost a pass over the weights.
    """
    chunk_ends = _cut_at(start, length, chunk_tokens, wanted)
    earliest, latest = length * 5 // 8, length * 3 // 4
    has_state = start >= earliest or any(saves and earliest <= stop < latest + MIN_GAIN for stop, saves in chunk_ends)
    if has_state or length < LONG_PROMPT_TOKENS:
        return chunk_ends
    point = max((stop for stop, _ in chunk_ends if earliest + MIN_GAIN <= stop <= latest), default=latest)
    return _cut_at(start, length, chunk_tokens, wanted | {point: ReusePriority.CHECKPOINT})


def _cut_at(start: int, length: int, chunk_tokens: int, wanted: dict[int, ReusePriority]) -> list[ChunkEnd]:
    """Adds a border at each wanted state that gains enough, and saves checkpoints at some of the other borders."""
    goals: dict[int, ReusePriority | None] = {}
    saved = start
    for point in sorted(wanted):
        if saved + MIN_GAIN <= point <= length:
            goals[point], saved = wanted[point], point
    goals.setdefault(length, None)

    chunk_ends: list[ChunkEnd] = []
    spacing = max(CHECKPOINT_TOKENS, length // MAX_CHECKPOINTS)
    saved = start
    for goal, reuse in goals.items():
        for stop, _ in cut(start, goal, chunk_tokens):
            # A plain prompt's last two borders serve an exact repeat of it, and a longer prompt that starts with it.
            at_the_end = reuse is None and goal - stop <= chunk_tokens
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
