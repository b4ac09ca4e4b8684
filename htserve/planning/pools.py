"""Fits the state and KV pools into the memory that a split leaves."""

import bisect
import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from htserve.planning import figures
from htserve.planning.budget import RankNeeds, page_tokens
from htserve.planning.figures import PoolPreset
from htserve.planning.layout import CacheShape, lay_out_caches
from htserve.planning.offload import Offload
from htserve.planning.plan import FIRST_REVISION, Card, RankPlan
from htserve.planning.problem import Problem
from htserve.planning.splits import Split, apportion, consecutive, partition
from htserve.specs.span import Span


class Fit(Struct, frozen=True):
    split: Split
    ranks: tuple[RankPlan, ...]
    chunk_tokens: int
    max_running: int
    n_slots: int
    n_pages: int
    room_tokens: int  # the largest KV pool, up to what is of use, that would fit
    context: int  # the longest request
    tightest: Card | None  # the card that limits it
    spare_bytes: int  # on that card, before the KV pool; negative when even the rest does not fit


def fit(problem: Problem, split: Split) -> Fit:
    """The most comfortable pools that leave enough room for KV, or else the leanest, which may not fit."""
    needs = _needs(problem, split)
    *roomier, last = figures.POOL_PRESETS[problem.device]
    if problem.spills == "layers":
        roomier = [figures.SPARSE_PRESET if problem.is_sparse else figures.DENSE_PRESET]
    leanest = _fit_preset(problem, split, needs, last)
    if leanest.room_tokens < problem.goal_tokens:
        return leanest
    fit_preset = functools.cache(functools.partial(_fit_preset, problem, split, needs))
    is_steady = problem.spills == "nothing" and problem.revision != FIRST_REVISION and not problem.asked_tokens
    least = steady_context(problem, lambda each: fit_preset(each).room_tokens) if is_steady else problem.goal_tokens
    for preset in roomier:
        enough = min(preset.enough_tokens, figures.TOLERATED_ROOM * leanest.room_tokens)
        if fit_preset(preset).room_tokens >= max(enough, least):
            chosen = fit_preset(preset)
            break
    else:
        chosen = leanest
    return replace(chosen, context=least) if is_steady else chosen


def steady_context(problem: Problem, room_tokens: Callable[[PoolPreset], int]) -> int:
    """A context that never shrinks as memory grows.

    Under each preset it stops at a ceiling, and waits there until memory pays for the next preset with as much.
    """
    context, ceiling = 0, problem.wanted_context
    for preset in figures.POOL_PRESETS[problem.device]:
        if context >= ceiling:
            break
        context = max(context, min(room_tokens(preset), ceiling))
        ceiling = min(ceiling, max(int(figures.CEILING * preset.enough_tokens), problem.goal_tokens))
    return context


def held_tokens(problem: Problem, fitted: Fit) -> int:
    """What a fit is judged by: its context, or its pool if the user asked for a size."""
    return fitted.room_tokens if problem.asked_tokens else fitted.context


def most_room(problem: Problem, split: Split) -> int:
    """The tokens that fit beside the leanest pools. Unlike a `Fit`'s, they never grow as memory shrinks."""
    return _fit_preset(problem, split, _needs(problem, split), figures.POOL_PRESETS[problem.device][-1]).room_tokens


def _needs(problem: Problem, split: Split) -> list[RankNeeds]:
    return [
        RankNeeds(problem, split, assignment)
        for assignment in partition(problem.groups, split, problem.target.n_layers)
    ]


def _fit_preset(problem: Problem, split: Split, needs: Sequence[RankNeeds], preset: PoolPreset) -> Fit:
    models, n_tokens = problem.models, page_tokens(split)
    max_running, n_slots = slots(problem, preset)
    chunk = chunk_tokens(problem, split, preset)
    shape = CacheShape(problem.options.kv_cache_dtype, bool(split.kv_ratio), problem.max_window)

    # CPU ranks have None for a card, and share the host's memory as co-located ranks share a card's.
    spare = {card: problem.usable_bytes(card) for card in split.cards}
    budgets = []
    for card, rank in zip(split.cards, needs, strict=True):
        slot_bytes = lay_out_caches(models, rank.assignment, shape, n_tokens).slot_bytes
        budgets.append(rank.budget(chunk, max_running, n_slots * slot_bytes))
        spare[card] -= budgets[-1].total

    shares = _page_shares(split, spare)
    caches = [
        lay_out_caches(models, rank.assignment, shape, len(share)) for rank, share in zip(needs, shares, strict=True)
    ]
    page_bytes: Counter[Card | None] = Counter()
    for card, cache in zip(split.cards, caches, strict=True):
        page_bytes[card] += cache.page_bytes
    offloads = _offloads(problem, split, needs, spare, page_bytes)
    for index, (card, offload) in enumerate(zip(split.cards, offloads, strict=True)):
        spare[card] += offload.freed_bytes
        budgets[index] = budgets[index].with_offload(offload)
    room = {card: n_bytes // max(page_bytes[card], 1) for card, n_bytes in spare.items()}
    tightest = min(spare, key=spare.__getitem__ if min(spare.values()) < 0 else room.__getitem__)
    n_pages = max(0, min(room[tightest], math.ceil(problem.most_tokens / n_tokens)))

    ranks = tuple(
        RankPlan(
            index=index,
            key=_key(split.cards, index),
            card=split.cards[index],
            layers=cache.layers,
            vocab=needs[index].vocab,
            page_share=shares[index],
            page_bytes=cache.page_bytes,
            slot_bytes=cache.slot_bytes,
            layout=needs[index].layout,
            budget=replace(budgets[index], kv=n_pages * cache.page_bytes),
            offload=offloads[index],
        )
        for index, cache in enumerate(caches)
    )
    room_tokens = n_pages * n_tokens
    pools = chunk, max_running, n_slots, n_pages, room_tokens, min(room_tokens, problem.most_context)
    return Fit(split, ranks, *pools, tightest, spare[tightest])


def chunk_tokens(problem: Problem, split: Split, preset: PoolPreset) -> int:
    usual = min(preset.chunk_tokens, figures.STAGE_CHUNK_TOKENS) if split.pipeline_parallel else preset.chunk_tokens
    if split.dp_attention:  # the experts take a chunk of every rank at once
        usual = max(usual >> (len(split.cards) - 1).bit_length(), min(usual, figures.STAGE_CHUNK_TOKENS))
    if (vision := problem.models.vision) and vision.bidirectional:  # an image goes through in one chunk
        usual = max(usual, vision.framing.max_tokens)
    return max(usual, problem.wanted_context) if problem.target.reads_whole else usual


def slots(problem: Problem, preset: PoolPreset) -> tuple[int, int]:
    """How many requests may run, and the slots that they share with the saved states."""
    most = problem.most_slots
    max_running = problem.options.max_running_requests or min(preset.max_running, most)
    if not any(cache.slot_bytes(problem.options.kv_cache_dtype) for cache in problem.caches):
        crowd = figures.POOLING_CROWD if problem.target.pooling and not problem.options.max_running_requests else 1
        return crowd * max_running, crowd * max_running
    return max_running, max(max_running, min(max_running + preset.n_saved_states, most))


def _offloads(
    problem: Problem,
    split: Split,
    needs: Sequence[RankNeeds],
    spare: dict[Card | None, int],
    page_bytes: Counter[Card | None],
) -> list[Offload]:
    """Ranks on one card spill by the size of their weights.

    Each gets the RAM that it needs for the most pages that all can reach, and of the rest by what it has to spill.
    """
    if problem.spills == "nothing":
        return [Offload()] * len(needs)
    ram_bytes, embedding_only = problem.pinnable_bytes(len(needs)), problem.spills == "embedding"
    weights: Counter[Card | None] = Counter()
    for card, rank in zip(split.cards, needs, strict=True):
        weights[card] += rank.layout.n_bytes

    def excesses(n_pages: int) -> list[int]:
        return [
            max(0, math.ceil((n_pages * page_bytes[card] - spare[card]) * rank.layout.n_bytes / weights[card]))
            for card, rank in zip(split.cards, needs, strict=True)
        ]

    def least_ram(n_pages: int) -> list[float]:
        pairs = zip(needs, excesses(n_pages), strict=True)
        return [rank.spill.least_ram(excess, embedding_only) if n_pages else 0 for rank, excess in pairs]

    goal = math.ceil(problem.spill_tokens / page_tokens(split))
    reached = bisect.bisect(range(1, goal + 1), ram_bytes, key=lambda n_pages: sum(least_ram(n_pages)))
    shares, wanted = least_ram(reached), excesses(goal)
    for index, n_bytes in enumerate(problem.least_freed):
        wanted[index] = max(wanted[index], int(min(n_bytes, needs[index].layout.n_bytes)))
    rest = ram_bytes - sum(shares)
    return [
        rank.spill(excess, share + rest * excess / sum(wanted), embedding_only) if excess else Offload()
        for rank, excess, share in zip(needs, wanted, shares, strict=True)
    ]


def _page_shares(split: Split, spare: dict[Card | None, int]) -> list[Span]:
    n_tokens = page_tokens(split)
    if split.kv_ratio is None:
        return [Span(0, n_tokens)] * len(split.cards)
    by_memory = [max(spare[card], 1) / split.cards.count(card) for card in split.cards]
    return consecutive(apportion(n_tokens, by_memory if split.kv_ratio == "auto" else split.kv_ratio, least=1))


def _key(cards: Sequence[Card | None], index: int) -> str:
    card = cards[index]
    if card is None:
        return f"cpu-{index}"
    n_before = cards[:index].count(card)
    return f"{card.uuid}-{n_before}" if n_before else card.uuid
