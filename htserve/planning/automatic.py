"""Chooses the cards and the split when the user has not, and says why."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from htserve.planning import figures
from htserve.planning.candidates import Cards, candidates
from htserve.planning.cards import when_idle
from htserve.planning.pools import Fit, fit, held_tokens
from htserve.planning.problem import Problem
from htserve.planning.speed import turn_seconds
from htserve.planning.splits import Split
from htserve.planning.stages import Stages
from htserve.specs.tensors import file_bytes


class Choice(NamedTuple):
    fit: Fit  # the roomiest that was tried, if none fits
    reasons: list[str]


def choose(problem: Problem, cards: Cards, fixed: bool) -> Choice:
    """With `fixed`, `cards` are the ranks' own, in order."""
    if len(splits := candidates(problem, cards, fixed)) == 1:
        return Choice(fit(problem, splits[0]), [])
    if problem.spills != "nothing":
        return _choose_spilling(problem, splits)
    if problem.asked_tokens:
        return _choose_holding(problem, cards, fixed, problem.asked_tokens)
    return _choose_steadily(problem, cards, fixed)


def _choose_steadily(problem: Problem, cards: Cards, fixed: bool) -> Choice:
    """The split that is best when the cards are idle, or another if that one has lost most of its context.

    Were the best split chosen by free memory, a little more would let a faster one with less context take over. This
    way the context is the greater of two that never fall as memory grows.
    """
    idle = {card: when_idle(card) for card in cards}
    usual, reasons = _choose_best(problem, candidates(problem, tuple(map(idle.__getitem__, cards)), fixed))
    own = tuple(next(card for card in cards if idle[card] == each) for each in usual.split.cards)
    kept = fit(problem, replace(usual.split, cards=own))
    wanted = max(int(figures.KEPT_CONTEXT * usual.context), min(usual.context, figures.USEFUL_CONTEXT))
    if kept.context >= wanted:
        return Choice(kept, reasons)
    context = max(min(wanted, Stages(problem, cards).context()), problem.least_tokens)
    if kept.context >= context:
        return Choice(kept, reasons)
    chosen, reasons = _choose_holding(problem, cards, fixed, context)
    if chosen.context > context:
        reasons.append(f"Other programs hold memory. This split also fits --context-length {chosen.context}.")
    return Choice(replace(chosen, context=min(chosen.context, context)), reasons)


def _choose_holding(problem: Problem, cards: Cards, fixed: bool, n_tokens: int) -> Choice:
    """The fastest split with room for so many tokens, or else the roomiest."""
    seconds = _ranked(problem, candidates(problem, cards, fixed, n_tokens))
    tried = _try_until(problem, _hopeful(problem, list(seconds)), n_tokens)
    cramped = _cramped(problem, seconds, tried, n_tokens)
    if held_tokens(problem, tried[-1]) < n_tokens and not (fixed or problem.options.rank_vocab_ratio):
        packed = Stages(problem, cards).splits(n_tokens)
        seconds |= _ranked(problem, packed)
        tried += _try_until(problem, packed, n_tokens)
    best = _roomiest(problem, tried)
    return Choice(best, list(_reasons(best.split, seconds, cramped)))


def _choose_best(problem: Problem, splits: list[Split]) -> Choice:
    """The fastest split with room for a useful context, or one nearly as fast with much more."""
    seconds = _ranked(problem, splits)
    hopeful, useful = _hopeful(problem, list(seconds)), min(problem.wanted_context, figures.USEFUL_CONTEXT)
    tried = _try_until(problem, hopeful, useful)
    best, cramped = _roomiest(problem, tried), _cramped(problem, seconds, tried, useful)
    least_seconds = seconds[best.split]
    for split in hopeful[len(tried) :]:
        gains = [gain for slowdown, gain in figures.ROOMIER_TRADES if seconds[split] <= slowdown * least_seconds]
        if gains and (enough := min(gains) * best.context) <= problem.wanted_context:
            tried.append(rival := fit(problem, split))
            if rival.context >= max(enough, useful):
                best = rival
                cramped |= {it.split: best.context for it in tried if it.context >= useful}
    return Choice(best, list(_reasons(best.split, seconds, cramped)))


def _choose_spilling(problem: Problem, splits: list[Split]) -> Choice:
    """A split's speed now depends on how much it spills, so all are fitted before they are compared."""
    fits = {split: fit(problem, split) for split in splits}
    seconds, goal = _ranked(problem, splits, fits), problem.spill_tokens
    best = max(seconds, key=lambda split: (min(fits[split].room_tokens, goal), min(fits[split].spare_bytes, 0)))
    cramped = {split: goal for split in splits if fits[split].room_tokens < goal}
    return Choice(fits[best], list(_reasons(best, seconds, cramped)))


def _ranked(problem: Problem, splits: list[Split], fits: Mapping[Split, Fit] = {}) -> dict[Split, float]:
    """The seconds of a turn, best first."""
    seconds = {split: turn_seconds(problem, split, fits.get(split)) for split in splits}
    return dict(sorted(seconds.items(), key=lambda item: item[1] * figures.GAIN_PER_CARD ** len(item[0].cards)))


def _hopeful(problem: Problem, splits: list[Split]) -> list[Split]:
    """Those that are worth fitting."""
    least_bytes = file_bytes(problem.groups) + problem.cache_bytes(problem.least_tokens, 1)
    return [split for split in splits if _free_bytes(split) > least_bytes] or [max(splits, key=_free_bytes)]


def _try_until(problem: Problem, splits: list[Split], n_tokens: int) -> list[Fit]:
    tried = []
    for split in splits:
        tried.append(fit(problem, split))
        if held_tokens(problem, tried[-1]) >= n_tokens:
            break
    return tried


def _roomiest(problem: Problem, fits: list[Fit]) -> Fit:
    return max(fits, key=lambda candidate: (held_tokens(problem, candidate), candidate.spare_bytes))


def _cramped(problem: Problem, ranked: dict[Split, float], tried: list[Fit], n_tokens: int) -> dict[Split, int]:
    """The splits that were tried or are plainly too small, each with the tokens that it was asked to hold."""
    untried = set(_hopeful(problem, list(ranked))) - {each.split for each in tried}
    return {split: n_tokens for split in ranked if split not in untried}


def _free_bytes(split: Split) -> int:
    return sum(card.free_bytes for card in set(split.cards) if card)


def _reasons(chosen: Split, ranked: dict[Split, float], cramped: dict[Split, int]) -> Iterator[str]:
    """The choice, then the best-ranked split of each other kind, and one over the most cards.

    `ranked` has their seconds, and `cramped` the tokens that they lack room for.
    """
    how = ""
    if chosen.pipeline_parallel:
        how = ", filling the fastest card first"
    elif len(chosen.cards) > 1:
        how = ", weighed by bandwidth and capped by free memory"
    yield f"Chose {_name(chosen)}{how}: {chosen.flags()}"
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
