"""How the flagship models share a card in a library."""

import pytest

from htserve.engine.switching import Switcher, Tenant
from htserve.planning import Options, parse_cards
from htserve.planning.figures import GIB
from htserve.planning.room import Room, footprint
from tests.builders.synthetic import QWEN_35B_A3B


@pytest.mark.parametrize(
    ("card", "ram_gib", "offloads", "rest"),
    [
        ("RTX 5090", 60, [], "asleep"),
        ("RTX 3090:23552", 60, ["35B"], "asleep"),
        ("RTX 3060", 28, ["27B", "35B"], "parked"),
    ],
)
@pytest.mark.parametrize(("first", "second"), [("27B", "35B"), ("35B", "27B")])
def test_one_sleeps_beside_the_other_unless_that_would_slow_it(
    header, monkeypatch, card, ram_gib, offloads, rest, first, second
):
    monkeypatch.setattr("htserve.planning.room.with_measured_link", lambda card: card)
    room = Room(parse_cards(card), ram_gib * GIB)
    switcher = Switcher(room.capacity, max_running=4)
    for name, checkpoint in ("27B", header()), ("35B", header(shape=QWEN_35B_A3B)):
        plan = room.plan_beside_a_sleeper(checkpoint, Options())
        assert plan.offloads == (name in offloads) and plan.context_length >= 16_384
        switcher.tenants[name] = Tenant(footprint(plan))
    switcher.loaded(first, now=0, load_ms=0)
    switcher.arrive(0, second)
    assert [switcher.next_move(0) for _ in range(2)] == [(first, rest), (second, "running")]
