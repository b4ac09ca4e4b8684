"""The splits that are worth comparing: which cards, by tensors or by layers, and in what shares."""

import math
from collections.abc import Iterator

from msgspec.structs import replace

from htserve.planning import figures
from htserve.planning.options import MAX_RANKS
from htserve.planning.plan import THIRD_REVISION, Card, Ratio
from htserve.planning.problem import Problem
from htserve.planning.splits import Split, apportion
from htserve.specs.tensors import file_bytes

Cards = tuple[Card, ...]


def candidates(problem: Problem, cards: Cards, fixed: bool, least_tokens: int = 0) -> list[Split]:
    """With `fixed`, `cards` are the ranks' own, in order."""
    n_tokens = max(least_tokens, problem.least_tokens, min(problem.wanted_context, figures.SHARE_CONTEXT))
    splits = (split for chosen in _card_sets(cards, fixed) for split in _splits(problem, chosen, fixed, n_tokens))
    return list(dict.fromkeys(splits))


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


def _splits(problem: Problem, cards: Cards, fixed: bool, n_tokens: int) -> Iterator[Split]:
    options = problem.options
    if len(cards) == 1:
        yield Split(cards, (1,))
        return
    by_tensors = Split(cards, (), vocab_ratio=options.rank_vocab_ratio)
    on_one_host = len({card.node for card in cards}) == 1  # only stages cross hosts
    if not options.rank_kv_ratio:
        if on_one_host:
            yield replace(by_tensors, ratio=_tensor_ratio(problem, cards, n_tokens))
        if not options.rank_vocab_ratio and len(cards) <= problem.target.n_layers:
            stages = cards if fixed else cards[::-1]  # the fastest card is last, where the head and the drafter run
            for room in n_tokens, max(n_tokens, problem.wanted_context):
                yield Split(stages, _layer_ratio(problem, stages, room), pipeline_parallel=True)
    if on_one_host and (options.rank_kv_ratio or problem.asked_tokens):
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
    # Per-layer embeddings follow the tokens'. Up to the third revision, splits are chosen without them.
    n_embeddings = 2 if problem.target.n_layer_inputs and problem.revision > THIRD_REVISION else 1
    embedding = file_bytes(problem.groups[:n_embeddings])
    tower = file_bytes(group for group in problem.groups if group.kind == "vision")
    ending = (
        file_bytes(problem.groups[n_embeddings + len(trunk) :]) - tower + (embedding if problem.models.draft else 0)
    )
    rooms = _rooms(problem, cards)
    rooms[0] -= embedding + tower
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
    frees = problem.usable_shares(cards)
    return [max(free - reserve - figures.SHARE_OVERHEAD_BYTES, free / 10, 1) for free in frees]
