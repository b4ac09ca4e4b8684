"""Keeps a snapshot's split, since shares that follow the cards' free memory would never quite match it again.

Nor may an upgrade cost conversations. A snapshot says which revision of the planner's rules it was planned by, and one
of the first revision keeps its split and those rules: no headroom, and pools that may come before context. One of the
second keeps the split that came first while the exchange was taken to send 8 bytes a value. Up to the third,
the stages' shares ignored per-layer embeddings, and up to the fourth, prefill's sums were fp32.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from htserve.planning.options import Options
from htserve.planning.plan import FIRST_REVISION, REVISION, Card, Plan, Sharing
from htserve.planning.pools import Fit, fit, most_room
from htserve.planning.problem import Problem
from htserve.planning.speed import turn_seconds
from htserve.planning.splits import Split

MAX_SLOWDOWN = 1.05
LEAST_ROOM = 0.75


def keep_parked(problem: Problem, fresh: Fit, parked: Iterable[Sharing]) -> Fit | None:
    """The first of `parked` that is nearly as fast and as roomy as the fresh choice, if that is another split."""
    for sharing in parked:
        split = _in_place_of(fresh.split, sharing, problem.options)
        if split is None:
            continue
        kept = fit(problem, split)
        if kept.ranks == fresh.ranks:
            return None
        seconds, fresh_seconds = (turn_seconds(problem, each.split, each) for each in (kept, fresh))
        least_room = max(problem.least_tokens, LEAST_ROOM * most_room(problem, fresh.split))
        if seconds <= MAX_SLOWDOWN * fresh_seconds and most_room(problem, split) >= least_room:
            return kept
    return None


def parked_without_offload(cards: Sequence[Card], parked: Sequence[Sharing]) -> bool:
    """Whether the newest snapshot on these cards has all its weights on them, and so other pools and maybe drafts."""
    newest = _newest(cards, parked)
    return newest is not None and not newest.offloads


def parked_without_cpu_stage(cards: Sequence[Card], parked: Sequence[Sharing]) -> bool:
    """Whether the newest snapshot on these cards has tiles for all its weights, and replies that a card rounded."""
    newest = _newest(cards, parked)
    return newest is not None and not newest.cpu_stage


def earlier_split(fresh: Split, cards: Sequence[Card], parked: Sequence[Sharing], options: Options) -> Split | None:
    """That of the newest snapshot on these cards, if it is of the first revision and no flag asks for another."""
    sharing = _newest(cards, parked)
    if not sharing or sharing.revision != FIRST_REVISION or sharing.offloads or options.cpu_offload_gb == "auto":
        return None
    if fresh.dp_attention:
        return None
    by_uuid = {card.uuid: card for card in cards}
    own = tuple(by_uuid[uuid] for uuid in sharing.uuids)
    if options.n_ranks or options.rank_kv_ratio:
        if not options.ratios and not options.rank_kv_ratio:  # only the cards are named, so any kind of split will do
            fresh = replace(fresh, pipeline_parallel=sharing.pipeline_parallel, kv_ratio=sharing.kv_ratio)
        return _in_place_of(fresh if options.n_ranks else replace(fresh, cards=own), sharing, options)
    return Split(own, sharing.ratio, sharing.pipeline_parallel, kv_ratio=sharing.kv_ratio)


def keep_revision(plan_under: Callable[[int], Plan], cards: Sequence[Card], parked: Sequence[Sharing]) -> Plan:
    """The fresh plan, unless the newest snapshot on these cards has a split that only its own revision's rules give."""
    fresh, sharing = plan_under(REVISION), _newest(cards, parked)
    if not sharing or not FIRST_REVISION < sharing.revision < REVISION:
        return fresh
    if fresh.sharing == replace(sharing, revision=REVISION):
        return fresh
    if (kept := plan_under(sharing.revision)).sharing != sharing:
        return fresh
    reason = "Kept the split of a snapshot from an earlier release. Deleting the snapshot leaves it for another."
    return replace(kept, reasons=(reason, *kept.reasons))


def _newest(cards: Sequence[Card], parked: Sequence[Sharing]) -> Sharing | None:
    uuids = {card.uuid for card in cards}
    return next((sharing for sharing in parked if sharing.uuids and uuids.issuperset(sharing.uuids)), None)


def _in_place_of(fresh: Split, sharing: Sharing, options: Options) -> Split | None:
    """None unless it is the same kind of split over the same cards, and differs only in what no flag has fixed."""
    by_uuid = {card.uuid: card for card in fresh.cards if card}
    cards = tuple(map(by_uuid.get, sharing.uuids))
    if not by_uuid or Counter(cards) != Counter(fresh.cards):
        return None
    if (sharing.pipeline_parallel, bool(sharing.kv_ratio)) != (fresh.pipeline_parallel, bool(fresh.kv_ratio)):
        return None
    if sharing.dp_attention != fresh.dp_attention:
        return None
    if sharing.stage_ratios != fresh.stage_ratios or (options.n_ranks and cards != fresh.cards):
        return None
    if {"--rank-tp-ratio", "--rank-layer-ratio"} & options.ratios.keys() and sharing.ratio != fresh.ratio:
        return None
    kv_ratio = sharing.kv_ratio if fresh.kv_ratio == "auto" else fresh.kv_ratio
    return replace(fresh, cards=cards, ratio=sharing.ratio, kv_ratio=kv_ratio)
