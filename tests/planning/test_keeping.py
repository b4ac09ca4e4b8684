"""A snapshot's split outlasts small changes of free memory, and nothing else."""

import msgspec
import pytest
from msgspec.structs import replace

from htserve.planning import make_plan, parse_cards
from htserve.planning.plan import REVISION, Sharing
from tests.planning.resident import Options

PAIR = parse_cards("RTX 5080,RTX 3060")
TWINS = parse_cards("RTX 3060,RTX 3060")


def less(cards, *mibs):
    return [replace(card, free_bytes=card.free_bytes - (mib << 20)) for card, mib in zip(cards, mibs, strict=True)]


def placement(plan):
    return [(rank.key, rank.layout, rank.layers, rank.page_share) for rank in plan.ranks]


@pytest.mark.parametrize(
    ("cards", "options"),
    [
        (PAIR, {"context_length": 32_768}),
        (TWINS, {"context_length": 32_768}),
        (PAIR, {"rank_tp_ratio": (3, 2), "rank_kv_ratio": "auto"}),
    ],
)
def test_a_browser_on_one_card_does_not_move_the_split(header, cards, options):
    parked = make_plan(header(), cards, Options(**options))
    now = less(cards, 400, 0)
    assert placement(make_plan(header(), now, Options(**options))) != placement(parked)
    plan = make_plan(header(), now, Options(**options), [parked.sharing])
    assert placement(plan) == placement(parked) and plan.sharing == parked.sharing
    assert all(rank.budget.total <= rank.card.free_bytes for rank in plan.ranks)
    assert "Kept the snapshot's split" in plan.reasons[0]


@pytest.mark.parametrize("cards", [PAIR, TWINS])
def test_nor_does_it_without_a_snapshot_or_flags(header, cards):
    idle, busy = (make_plan(header(), each, Options()) for each in (cards, less(cards, 200, 0)))
    assert placement(busy) == placement(idle)


@pytest.mark.parametrize(
    ("then", "cards", "options"),
    [
        ({}, PAIR, {}),  # it is the best anyway
        ({}, less(PAIR, 2500, 0), {}),  # it has become cramped
        ({}, parse_cards("RTX 5080,RTX 3060,RTX 5090"), {}),
        ({}, PAIR, {"rank_tp_ratio": (3, 2)}),
        ({}, PAIR, {"rank_kv_ratio": "auto"}),
        ({"rank_tp_ratio": (1, 1)}, PAIR, {}),  # an experiment that was slower
        ({"rank_layer_ratio": (3, 2)}, PAIR, {}),
        ({"rank_kv_ratio": (1, 1)}, PAIR, {"rank_kv_ratio": (2, 3)}),
    ],
)
def test_flags_cards_and_a_clearly_better_split_come_first(header, then, cards, options):
    parked = make_plan(header(), PAIR, Options(**then)).sharing
    assert make_plan(header(), cards, Options(**options), [parked]) == make_plan(header(), cards, Options(**options))


def second_revision(uuids, ratio):
    """A manifest's `split`, as it was written under those rules."""
    fields = {"uuids": uuids, "ratio": ratio, "staged": False, "kv_ratio": None, "revision": 2}
    return msgspec.convert(fields, Sharing)


def test_a_cheaper_exchange_does_not_spread_what_was_parked_on_one_card(header):
    cards = parse_cards("RTX 3090,RTX 3060@3")
    parked = second_revision([cards[0].uuid], [1])
    fresh, plan = (make_plan(header(), cards, Options(), each) for each in ([], [parked]))
    assert len(fresh.ranks) == 2 and "earlier release" in plan.reasons[0]
    assert (plan.sharing, plan.context_length, plan.n_pages, plan.n_slots) == (parked, 62_720, 980, 12)
    assert make_plan(header(), cards, Options(), [fresh.sharing, parked]) == fresh
    both = Options(rank_gpu_id=("0", "1"))
    assert make_plan(header(), cards, both, [parked]) == make_plan(header(), cards, both)


def test_cheaper_prefill_sums_do_not_split_by_tensors_what_was_parked_in_stages(header):
    cards = parse_cards("RTX 3090@4,RTX 3090@4")
    parked = Sharing((cards[1].uuid, cards[0].uuid), (33, 31), True, None, revision=4)
    fresh, plan = (make_plan(header(), cards, Options(), each) for each in ([], [parked]))
    assert not fresh.pipeline_parallel and "earlier release" in plan.reasons[0]
    assert (plan.sharing, plan.context_length, plan.n_pages, plan.n_slots) == (parked, 262_144, 4752, 32)


def test_keeping_prefills_sums_to_fp32_moves_no_split(header):
    cards = parse_cards("RTX 3090@4,RTX 3090@4")
    usual, exact = (make_plan(header(), cards, Options(accumulation_dtype=dtype)) for dtype in ("auto", "f32"))
    assert placement(usual) == placement(exact)


@pytest.mark.parametrize("revision", [2, 3, 4])
def test_a_split_that_both_revisions_choose_moves_on_to_the_later(header, revision):
    fresh = make_plan(header(), PAIR, Options())
    plan = make_plan(header(), PAIR, Options(), [msgspec.structs.replace(fresh.sharing, revision=revision)])
    assert plan == fresh and plan.revision == REVISION
