"""The context that some cards can surely hold together, and a split into stages that holds it.

Each layer is priced by itself, and each stage at the overhead of the whole model. Filling card after card is then exact
for those prices, so unlike any real split's, this context never falls as a card's free memory grows.
"""

import bisect
from collections.abc import Sequence
from itertools import accumulate

from htserve.planning.budget import RankNeeds
from htserve.planning.figures import PAGE_TOKENS, POOL_PRESETS, PoolPreset
from htserve.planning.layout import CacheShape, lay_out_caches, lay_out_weights
from htserve.planning.options import MAX_RANKS
from htserve.planning.plan import Card
from htserve.planning.pools import chunk_tokens, slots, steady_context
from htserve.planning.problem import Problem
from htserve.planning.splits import Split, most_stages, partition


class Stages:
    def __init__(self, problem: Problem, cards: Sequence[Card]) -> None:
        self._problem, n_layers = problem, problem.target.n_layers
        self._cards = sorted(cards, key=lambda card: (-card.bandwidth, -card.total_bytes))[:MAX_RANKS]
        n_stages = most_stages(problem.groups, n_layers)
        self._n_bound = n_layers - n_stages  # those that count as one with the layer whose cache they read
        by_layer = Split((None,) * n_stages, (*[1] * (n_stages - 1), 1 + self._n_bound), pipeline_parallel=True)
        shape = CacheShape(problem.options.kv_cache_dtype, False, problem.max_window)
        self._layers = [  # from the last, which goes to the fastest card; the ends bring the embedding and the head
            (lay_out_weights(layer, problem.device).n_bytes, lay_out_caches(problem.models, layer, shape, PAGE_TOKENS))
            for layer in reversed(partition(problem.groups, by_layer, n_layers))
        ]
        self._whole = RankNeeds(problem, by_layer, [(group, group.all_units) for group in problem.groups])

    def context(self) -> int:
        return steady_context(self._problem, self._room_tokens)

    def splits(self, n_tokens: int) -> list[Split]:
        """Those that hold so many tokens, beside the most comfortable pools first."""
        packed = (self._packed(n_tokens, preset) for preset in POOL_PRESETS[self._problem.device])
        return [split for split in dict.fromkeys(packed) if split]

    def _packed(self, n_tokens: int, preset: PoolPreset) -> Split | None:
        max_running, n_slots = slots(self._problem, preset)
        budget = self._whole.budget(chunk_tokens(self._problem, self._whole.split, preset), max_running, 0)
        n_pages = -(-n_tokens // PAGE_TOKENS)
        left = [size + n_pages * cache.page_bytes + n_slots * cache.slot_bytes for size, cache in self._layers]
        stages: list[tuple[Card, int]] = []
        for card in self._cards:
            room = self._problem.usable_bytes(card) // self._cards.count(card) - (budget.total - budget.weights)
            if n_layers := bisect.bisect(list(accumulate(left)), room):
                stages.insert(0, (card, n_layers if stages else n_layers + self._n_bound))
                del left[:n_layers]
        if left:
            return None
        cards, ratio = zip(*stages, strict=True)
        return Split(cards, ratio, pipeline_parallel=True) if len(cards) > 1 else Split(cards, (1,))

    def _room_tokens(self, preset: PoolPreset) -> int:
        sizes = range(PAGE_TOKENS, self._problem.wanted_context + PAGE_TOKENS, PAGE_TOKENS)
        return PAGE_TOKENS * bisect.bisect(sizes, False, key=lambda size: self._packed(size, preset) is None)
