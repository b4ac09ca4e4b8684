"""The part of a large vocabulary that drafts are drawn from: a pass over the whole head is most of their cost.

It is a list of the head's tiles. Three quarters are the lowest ids, which in a BPE vocabulary are the commonest
tokens, and the rest follow the conversations. A token outside it costs a draft, and never changes the output.
"""

from collections.abc import Iterable

from htserve.checkpoint.tiles import TILE_ROWS
from htserve.messages import ListTiles

MAX_MISS_RATE = 0.04  # about where the lost drafts cost what the smaller head saves
PACE = 0.005  # how far one token moves the rate


class Shortlist:
    def __init__(self, n_tiles: int) -> None:
        self._n_fixed = n_tiles * 3 // 4
        self._recent = dict.fromkeys(range(self._n_fixed, n_tiles))  # the longest unused first
        self._miss_rate = 0.0 if n_tiles else 1.0
        self._changed = True

    @property
    def pays(self) -> bool:
        """Not in a language whose tokens have high ids, say."""
        return self._miss_rate <= MAX_MISS_RATE

    def follow_prompt(self, tokens: Iterable[int]) -> None:
        if self._recent:
            for tile in dict.fromkeys(token // TILE_ROWS for token in tokens):
                self._use(tile)

    def follow_output(self, tokens: Iterable[int]) -> None:
        if self._recent:
            for token in tokens:
                self._miss_rate += PACE * (self._use(token // TILE_ROWS) - self._miss_rate)

    def news(self) -> list[ListTiles]:
        """What the ranks must hear before they next draft from it."""
        changed, self._changed = self._changed, False
        return [ListTiles([*range(self._n_fixed), *self._recent])] if changed else []

    def _use(self, tile: int) -> bool:
        """Returns whether it was missing."""
        if tile < self._n_fixed:
            return False
        missing = tile not in self._recent
        del self._recent[next(iter(self._recent)) if missing else tile]
        self._recent[tile] = None
        self._changed |= missing
        return missing
