"""Chunked prefill: where a prompt is cut, and after which chunks its recurrent state is saved."""

from typing import NamedTuple

from htserve.scheduling.cache import ReusePriority

MIN_GAIN = 48  # tokens; sparing a later request fewer is not worth another pass, a slot or a wait
CHECKPOINT_TOKENS = 4096
MAX_CHECKPOINTS = 4


class ChunkEnd(NamedTuple):
    stop: int
    saves: ReusePriority | None = None


def cut(start: int, length: int, chunk_tokens: int) -> list[ChunkEnd]:
    return [ChunkEnd(stop) for stop in (*range(start + chunk_tokens, length, chunk_tokens), length)]


def cut_for_states(start: int, length: int, chunk_tokens: int, wanted: dict[int, ReusePriority]) -> list[ChunkEnd]:
    """Adds a border at each wanted state that gains enough. Checkpoints use only borders that are there anyway."""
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
