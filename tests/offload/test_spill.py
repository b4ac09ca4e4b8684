"""What a rank frees of its card with so much RAM."""

import random

import pytest

from htserve.planning import Options, make_plan, parse_cards
from htserve.planning.figures import GIB, MIB
from htserve.planning.spill import Spiller
from htserve.planning.splits import Split, partition
from htserve.specs import Header
from tests.builders.synthetic import QWEN_35B_A3B


@pytest.fixture(params=[{}, {"shape": QWEN_35B_A3B}], ids=["dense", "sparse"])
def spill(header, request):
    checkpoint = header(**request.param)
    plan = make_plan(checkpoint, parse_cards("H100"), Options())
    (rank,), groups = plan.ranks, plan.models.groups(Header(checkpoint))
    (assignment,) = partition(groups, Split((rank.card,), (1,)), plan.target.n_layers)
    return Spiller(plan.models, assignment, rank.layout)


def test_more_ram_never_frees_less(spill):
    freed = [spill(8 * GIB, ram, False).freed_bytes for ram in range(0, 4 * GIB, 32 * MIB)]
    assert freed == sorted(freed) and freed[-1] > 3 * GIB


def test_the_least_ram_is_enough_and_a_byte_less_is_not(spill):
    rng = random.Random(0)
    for n_bytes in (int(2 ** rng.uniform(26, 33.5)) for _ in range(60)):
        ram = spill.least_ram(n_bytes, False)
        assert spill(n_bytes, ram - 1, False).freed_bytes < n_bytes <= spill(n_bytes, ram, False).freed_bytes
