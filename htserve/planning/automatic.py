"""Chooses the cards and the split when the user has not, and says why."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from htserve.planning import figures
from htserve.planning.options import MAX_RANKS
from htserve.planning.plan import Card, Ratio
from htserve.planning.pools import Fit, fit, held_tokens
from htserve.planning.problem import Problem
from htserve.planning.speed import turn_seconds
from htserve.planning.splits import Split, apportion
from htserve.specs.tensors import file_bytes

Cards = tuple[Card, ...]


class Choice(NamedTuple):
    fit: Fit  # the roomiest that was tried, if none fits
    reasons: list[str]


def choose(problem: Problem, cards: Cards, fixed: bool) -> Choice:
    """The fastest split with room for a useful context, or one nearly as fast with much more.

    With `fixed`, `cards` are the ranks' own, in order.
    """
    splits = list(
        dict.fromkeys(split for chosen in _card_sets(cards, fixed) for split in _splits(problem, chosen, fixed))
    )
    if len(splits) == 1:
        return Choice(fit(problem, splits[0]), [])

    if problem.spills != "nothing":
        return _choose_spilling(problem, splits)

    seconds = {split: turn_seconds(problem, split) for split in splits}
    splits.sort(key=lambda split: seconds[split] * figures.GAIN_PER_CARD ** len(split.cards))
    least_bytes = file_bytes(problem.groups) + problem.cache_bytes(problem.least_tokens, 1)
    hopeful = [split for split in splits if _free_bytes(split) > least_bytes] or [max(splits, key=_free_bytes)]
    useful = max(problem.least_tokens, min(problem.wanted_context, figures.USEFUL_CONTEXT))
    tried = []
    for split in hopeful:
        tried.append(fit(problem, split))
        if held_tokens(problem, tried[-1]) >= useful:
            break
    best = max(tried, key=lambda candidate: (held_tokens(problem, candidate), candidate.spare_bytes))
    cramped = dict.fromkeys({split for split in splits if split not in hopeful} | {it.split for it in tried}, useful)
    least_seconds = seconds[best.split]
    for split in hopeful[len(tried) :]:
        gains = [gain for slowdown, gain in figures.ROOMIER_TRADES if seconds[split] <= slowdown * least_seconds]
        if gains and (enough := min(gains) * best.context) <= problem.wanted_context:
            tried.append(rival := fit(problem, split))
            if rival.context >= enough and held_tokens(problem, rival) >= useful:
                best = rival
                cramped |= {it.split: best.context for it in tried if held_tokens(problem, it) >= useful}
    return Choice(best, list(_reasons(best.split, {split: seconds[split] for split in splits}, cramped)))


def _choose_spilling(problem: Problem, splits: list[Split]) -> Choice:
    """A split's speed now depends on how much it spills, so all are fitted before they are compared."""
    fits = {split: fit(problem, split) for split in splits}
    seconds = {split: turn_seconds(problem, split, fits[split]) for split in splits}
    splits.sort(key=lambda split: seconds[split] * figures.GAIN_PER_CARD ** len(split.cards))
    goal = problem.spill_tokens
    best = max(splits, key=lambda split: (min(fits[split].room_tokens, goal), min(fits[split].spare_bytes, 0)))
    cramped = {split: goal for split in splits if fits[split].room_tokens < goal}
    return Choice(fits[best], list(_reasons(best, {split: seconds[split] for split in splits}, cramped)))


def _card_sets(cards: Cards, fixed: bool) -> Iterator[Cards]:
    if fixed:
        yield cards
        return
    fastest = sorted(cards, key=lambda card: (-card.bandwidth, -card.free_bytes))
    largest = sorted(fastest, key=lambda card: -card.free_bytes)
    yield from ((card,) for card in fastest)
    for n_cards in range(2, min(len(cards), MAX_RANKS) + 1):
        yield tuple(fastest[:n_cards])
        yield tuple(card for card in fastest if card in largest[:n_cards])


def _splits(problem: Problem, cards: Cards, fixed: bool) -> Iterator[Split]:
    options = problem.options
    if len(cards) == 1:
        yield Split(cards, (1,))
        return
    by_tensors = Split(cards, (), vocab_ratio=options.rank_vocab_ratio)
    if not options.rank_kv_ratio:
        n_tokens = max(problem.least_tokens, min(problem.wanted_context, figures.SHARE_CONTEXT))
        yield replace(by_tensors, ratio=_tensor_ratio(problem, cards, n_tokens))
        if not options.rank_vocab_ratio and len(cards) <= problem.target.n_layers:
            stages = cards if fixed else cards[::-1]  # the fastest card is last, where the head and the drafter run
            for room in n_tokens, max(n_tokens, problem.wanted_context):
                yield Split(stages, _layer_ratio(problem, stages, room), pipeline_parallel=True)
    if options.rank_kv_ratio or problem.asked_tokens:
        yield replace(by_tensors, ratio=_tensor_ratio(problem, cards, 0), kv_ratio=options.rank_kv_ratio or "auto")


def _tensor_ratio(problem: Problem, cards: Cards, n_tokens: int) -> Ratio:
    """Percentages that follow bandwidth as far as each card's memory lets them."""
    demand = file_bytes(problem.groups) + problem.cache_bytes(n_tokens, figures.SHARE_STATES)
    caps = [room / demand for room in _rooms(problem, cards)]
    speeds = [card.bandwidth / cards.count(card) for card in cards]
    shares, left = [0.0] * len(cards), min(1.0, sum(caps))
    ranks = sorted(range(len(cards)), key=lambda rank: caps[rank] / speeds[rank])  # those that fill first
    for position, rank in enumerate(ranks):
        shares[rank] = min(caps[rank], left * speeds[rank] / sum(speeds[later] for later in ranks[position:]))
        left -= shares[rank]
    if max(shares) < 1.01 * min(shares):
        return (1,) * len(cards)
    percentages = apportion(100, shares, least=1)
    return tuple(percentage // math.gcd(*percentages) for percentage in percentages)


def _layer_ratio(problem: Problem, cards: Cards, n_tokens: int) -> Ratio:
    """Layers for each stage. Stages decode one after another, so the fastest cards are filled first."""
    n_layers = problem.target.n_layers
    trunk = [group for group in problem.groups if group.model == "target" and group.block is not None]
    embedding = file_bytes(problem.groups[:1])
    ending = file_bytes(problem.groups[1 + len(trunk) :]) + (embedding if problem.models.draft else 0)
    rooms = _rooms(problem, cards)
    rooms[0] -= embedding
    rooms[-1] -= ending
    demand = file_bytes(trunk) + problem.cache_bytes(n_tokens, figures.SHARE_STATES)
    shares = [max(room, 1) / demand for room in rooms]
    if sum(shares) > 1:
        left = 1.0
        for speed in sorted({card.bandwidth for card in cards}, reverse=True):
            equals = [rank for rank, card in enumerate(cards) if card.bandwidth == speed]
            cap = sum(shares[rank] for rank in equals)
            for rank in equals:
                shares[rank] *= min(1.0, left / cap)
            left -= min(left, cap)
    return tuple(apportion(n_layers, shares, least=1))


def _rooms(problem: Problem, cards: Cards) -> list[float]:
    """Each rank's bytes for weights and caches, roughly."""
    reserve_mib = problem.options.rank_auto_reserve_mib
    reserve = figures.CUDA_CONTEXT_BYTES + figures.NCCL_BYTES if reserve_mib is None else reserve_mib * figures.MIB
    frees = [problem.usable_bytes(card) / cards.count(card) for card in cards]
    return [max(free - reserve - figures.SHARE_OVERHEAD_BYTES, free / 10, 1) for free in frees]


def _free_bytes(split: Split) -> int:
    return sum(card.free_bytes for card in set(split.cards) if card)


def _reasons(chosen: Split, ranked: dict[Split, float], cramped: dict[Split, int]) -> Iterator[str]:
    """The choice, then the best-ranked split of each other kind, and one over the most cards.

    `ranked` has their seconds, and `cramped` the tokens that they lack room for.
    """
    how = (
        "filling the fastest card first"
        if chosen.pipeline_parallel
        else "weighed by bandwidth and capped by free memory"
    )
    yield f"Chose {_name(chosen)}{f', {how}' * (len(chosen.cards) > 1)}: {chosen.flags()}"
    leaders = {(len(split.cards) == 1, split.pipeline_parallel): split for split in reversed(ranked)}
    widest = max(ranked, key=lambda split: len(split.cards))
    for rival, seconds in ranked.items():
        if _name(rival) == _name(chosen) or (rival != widest and rival not in leaders.values()):
            continue
        slower = seconds / ranked[chosen] - 1
        if rival in cramped:
            yield f"Not {_name(rival)}: no room for {cramped[rival]:,} tokens of context."
        elif slower > 0:
            yield f"Not {_name(rival)}: an estimated {slower:.0%} more time for a turn."
        else:
            yield f"Not {_name(rival)}: an estimated gain of {-slower:.0%} is not worth more cards."


def _name(split: Split) -> str:
    first, n_ranks = split.cards[0], len(split.cards)
    if first and n_ranks == 1:
        return f"card {first.index} ({first.name}) alone"
    if split.pipeline_parallel:
        return f"{n_ranks} layer stages"
    return f"a tensor split over {n_ranks} ranks{' with KV spread' if split.kv_ratio else ''}"
