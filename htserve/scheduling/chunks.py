"""Where a prompt is cut into passes, and at which of those borders its recurrent state is saved."""

from typing import NamedTuple

from htserve.scheduling.cache import Weight

MIN_GAIN = 48  # tokens; sparing a later request fewer is not worth another pass, a slot or a wait
CHECKPOINT_TOKENS = 4096
MAX_CHECKPOINTS = 4


class Border(NamedTuple):
    stop: int
    saves: Weight | None = None


def cut(start: int, length: int, chunk_tokens: int) -> list[Border]:
    return [Border(stop) for stop in (*range(start + chunk_tokens, length, chunk_tokens), length)]


def cut_for_states(start: int, length: int, chunk_tokens: int, wanted: dict[int, Weight]) -> list[Border]:
    """Adds a border at each wanted state that gains enough. Checkpoints use only borders that are there anyway."""
    goals: dict[int, Weight | None] = {}
    saved = start
    for point in sorted(wanted):
        if saved + MIN_GAIN <= point <= length:
            goals[point], saved = wanted[point], point
    goals.setdefault(length, None)

    borders: list[Border] = []
    spacing = max(CHECKPOINT_TOKENS, length // MAX_CHECKPOINTS)
    saved = start
    for goal, weight in goals.items():
        for stop, _ in cut(start, goal, chunk_tokens):
            # A plain prompt's last two borders serve an exact repeat of it, and a longer prompt that starts with it.
            at_the_end = weight is None and goal - stop <= chunk_tokens
            if stop == goal and weight:
                borders.append(Border(stop, weight))
            elif stop - saved >= (MIN_GAIN if at_the_end else spacing):
                borders.append(Border(stop, Weight.CHECKPOINT))
            else:
                borders.append(Border(stop))
                continue
            saved = stop
        start = goal
    return borders
