import pytest

from htserve.cli import main
from htserve.errors import UserError
from htserve.planning import Options, make_plan, parse_cards
from htserve.planning.figures import GIB, server_ram_bytes
from htserve.planning.replicas import plan_replicas
from htserve.planning.room import Room

MIXED = "RTX 3080:20480,RTX 5090,RTX 3080:20480"


@pytest.fixture
def planned(header):
    def plans(cards, ram_gib=256, host_gib=None, **options):
        def plan(room, own):
            return make_plan(header(), room.cards, own, (), room.host_bytes, room.ram_bytes)

        room = Room(parse_cards(cards) if cards else [], ram_gib * GIB, host_gib and host_gib * GIB)
        return plan_replicas(room, Options(**options), plan)

    return plans


def cards_of(plans):
    return [sorted(rank.card.index for rank in plan.ranks) for plan in plans]


def test_unequal_cards_are_dealt_by_size_and_share_one_context(planned):
    plans = planned(MIXED, dp_size=2)
    assert cards_of(plans) == [[1], [0, 2]]
    assert plans[0].context_length == plans[1].context_length <= min(it.n_pages * it.page_tokens for it in plans)


def test_the_flags_place_replicas(planned):
    assert cards_of(planned(MIXED, dp_size=2, rank_gpu_id=("0", "2/1"))) == [[0, 2], [1]]
    four = ",".join(["RTX 3090"] * 4)
    assert cards_of(planned(four, dp_size=2, rank_tp_ratio=(1, 1))) == [[0, 1], [2, 3]]
    assert cards_of(planned(four, dp_size=2, rank_gpu_id=("3", "1"))) == [[3], [1]]


def test_replicas_on_one_card_share_its_memory_and_no_snapshot(planned):
    plans = planned("H100", dp_size=2, rank_gpu_id=("0/0", "0"), rank_auto_reserve_mib=1024)
    assert sum(plan.card_bytes for plan in plans) <= parse_cards("H100")[0].free_bytes
    assert [rank.key.removeprefix("GPU-planned-0") for plan in plans for rank in plan.ranks] == ["", "-1", "-2"]


def test_replicas_share_the_ram(planned):
    plans = planned("RTX 3060,RTX 3060", ram_gib=24, dp_size=2)
    assert 0 < sum(plan.pinned_bytes for plan in plans) <= 24 * GIB - server_ram_bytes(2)
    planned("RTX 3060", ram_gib=14)
    with pytest.raises(UserError, match=r"Replica 0 of 2: .*RAM"):
        planned("RTX 3060,RTX 3060", ram_gib=14, dp_size=2)
    (alone,) = planned("", host_gib=1024)
    with pytest.raises(UserError, match="Replica 0 of 2"):
        planned("", host_gib=alone.ranks[0].layout.n_bytes * 3 // 2 // GIB, dp_size=2)


@pytest.mark.parametrize(
    ("options", "refusal"),
    [
        ({"dp_size": 4}, "needs 4 cards, and there are 3"),
        ({"dp_size": 2, "rank_tp_ratio": (1, 1)}, "needs 4 cards"),
        ({"dp_size": 2, "rank_gpu_id": ("0", "1", "2")}, "does not make the 2 of --dp-size"),
        ({"dp_size": 2, "rank_gpu_id": ("0",)}, "does not make the 2"),
        ({"rank_gpu_id": ("0/1",)}, "does not make the 1"),
        ({"dp_size": 2, "rank_gpu_id": ("1", "7")}, "Replica 1 of 2: --rank-gpu-id names '7'"),
        ({"dp_size": 9}, "Give 1 to 8"),
    ],
)
def test_refusals(planned, options, refusal):
    with pytest.raises(UserError, match=refusal):
        planned(MIXED, **options)


@pytest.mark.parametrize(("cards", "advised"), [("RTX 5090,RTX 5090", True), ("RTX 3060,RTX 3060", False)])
def test_plan_advises_replicas_only_where_each_holds_the_model(header, capsys, cards, advised):
    main(["plan", str(header().files[0]), "--cards", cards])
    assert ("--dp-size 2 would serve" in capsys.readouterr().out) == advised
