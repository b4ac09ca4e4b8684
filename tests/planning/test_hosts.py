import pytest
from msgspec.structs import replace

from htserve.errors import UserError
from htserve.planning import Options, parse_cards
from htserve.planning.figures import GIB
from htserve.planning.hosts import Host, plan_hosts

RIG = "RTX 3060,RTX 3060", "RTX 3090"


def hosts(*cards, ram_gib=(256, 256)):
    return [
        Host([replace(it, uuid=f"{it.uuid}-{node}") for it in parse_cards(own)] if own else [], gib * GIB, gib * GIB)
        for node, (own, gib) in enumerate(zip(cards, ram_gib, strict=True))
    ]


def places(plan):
    return [[(plan.ranks[rank].node, plan.ranks[rank].card.name[-4:]) for rank in stage] for stage in plan.stages]


def test_only_stages_cross_hosts(header):
    fast_links = hosts("RTX 3090@60", "RTX 3090@60")  # on one host, these would split by tensors
    assert places(plan_hosts(header(), fast_links, Options(context_length=8192))) == [[(0, "3090")], [(1, "3090")]]
    grid = plan_hosts(header(), hosts(*RIG), Options(rank_layer_ratio=(1, 1), rank_tp_ratio=((1, 1), (1,))))
    assert places(grid) == [[(0, "3060"), (0, "3060")], [(1, "3090")]]
    assert [grid.n_ranks_beside(rank) for rank in grid.ranks] == [2, 2, 1]


@pytest.mark.parametrize(
    ("rig", "options", "refusal"),
    [
        (hosts(*RIG), {"rank_tp_ratio": (1, 1, 1)}, "needs at least 2 entries"),
        (hosts(*RIG), {"rank_layer_ratio": (1, 3), "rank_tp_ratio": ((1,), (1, 1))}, "Stage 1 would have cards of"),
        (hosts(*RIG), {"rank_gpu_id": ("2", "0"), "rank_layer_ratio": (2, 1)}, "on nodes 1,0"),
        (hosts(*RIG), {"rank_gpu_id": ("2",)}, "cards of all 2 nodes"),
        (hosts("RTX 3090", ""), {}, "Node 1 has no card"),
        (hosts("", "", ram_gib=(256, 4)), {}, "Node 1 would need"),
    ],
)
def test_refusals(header, rig, options, refusal):
    with pytest.raises(UserError, match=refusal):
        plan_hosts(header(), rig, Options(**options))
