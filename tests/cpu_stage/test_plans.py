"""When the planner gives the CPU a stage, for the flagship models on small cards."""

import json

import pytest
from msgspec import to_builtins

from htserve.cli.plan_view import plan_json
from htserve.errors import UserError
from htserve.hibernate.manifest import Identity, cache_layout
from htserve.planning import Options, make_plan, parse_cards, processor
from htserve.planning.figures import GIB
from htserve.planning.hosts import Host, plan_hosts
from htserve.planning.processor import Pace, Processor, measured_processor
from htserve.planning.room import Room
from tests.builders.synthetic import QWEN_35B_A3B
from tests.offload.test_plans import printed

USUAL = Processor()
QUICK, SLOW = (Processor(8, {"Q4_K": Pace(1 / rate, 0.1 / rate)}) for rate in (500e9, 5e9))


def plan_on(checkpoint, cards, cpu=USUAL, parked=(), **options):
    return make_plan(checkpoint, parse_cards(cards), Options(**options), parked, processor=cpu)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def staged(plan):
    return [it.position for rank in plan.ranks if rank.offload.cpu_stage for it in rank.offload.streaming.sublayers]


def test_a_thin_link_gets_a_stage_in_the_same_memory(header):
    plan, streaming = plan_on(header(), "RTX 3060@12"), plan_on(header(), "RTX 3060@12", device="cuda")
    assert staged(plan) and not staged(streaming)
    assert (plan.ranks[0].budget, plan.pinned_bytes) == (streaming.ranks[0].budget, streaming.pinned_bytes)
    assert plan.estimate.decode > 2 * streaming.estimate.decode and plan.estimate.prefill < streaming.estimate.prefill
    assert plan.link_allowance > streaming.link_allowance
    for words in "sublayers, decoded by the CPU", "GB/s (assumed) with 7 threads", "Chose a CPU stage: an estimated":
        assert words in printed(plan)
    assert plan_json(plan)["ranks"][0]["cpu_stage_bytes"] == plan.ranks[0].offload.streaming.host_bytes


@pytest.mark.parametrize(
    ("cards", "cpu"), [("RTX 3060@25", USUAL), slow("RTX 3060@12", SLOW), slow("RTX 3060@6", Processor(2))]
)
def test_streaming_stays_unless_the_cpu_is_clearly_quicker(header, cards, cpu):
    plan = plan_on(header(), cards, cpu, context_length=4096)
    assert plan.ranks == plan_on(header(), cards, None, context_length=4096).ranks
    assert "Not a CPU stage: an estimated" in printed(plan)


@pytest.mark.parametrize(
    ("shape", "cards"), [({}, "RTX 3060@45"), slow({}, "RTX 3090@3"), slow({"shape": QWEN_35B_A3B}, "RTX 2060@3")]
)
def test_a_fast_link_a_large_card_and_a_sparse_model_weigh_none(header, shape, cards):
    assert plan_on(header(**shape), cards, QUICK) == plan_on(header(**shape), cards, None)


@pytest.mark.parametrize(
    "drafts",
    [{"speculative_algorithm": "none"}, slow({"speculative_algorithm": "ngram"}), slow({"speculative_num_steps": 2})],
)
def test_drafts_move_no_sublayer(header, drafts):
    """Though they take memory, and make streaming cheaper."""
    usual, other = (plan_on(header(), "RTX 3060", **flags) for flags in ({}, drafts))
    assert staged(usual) == staged(other) != [] and usual.chunk_tokens == other.chunk_tokens
    assert "follows the memory" not in printed(other) and not staged(plan_on(header(), "RTX 3060@25", **drafts))


@pytest.mark.slow
def test_drafts_that_need_more_than_the_usual_say_so(header):
    usual, deep = (plan_on(header(), "RTX 3060", max_running_requests=8, speculative_num_steps=n) for n in (None, 15))
    assert set(staged(usual)) < set(staged(deep)) and "follows the memory that these drafts take" in printed(deep)


@pytest.mark.slow
def test_a_flag_asks_for_a_stage_and_another_sizes_it(header):
    assert staged(plan_on(header(), "RTX 3060@60", None, device="cuda+cpu")) == staged(plan_on(header(), "RTX 3060"))
    assert "No sublayer is in RAM" in printed(plan_on(header(), "H100", device="cuda+cpu"))
    roomy, tight = (plan_on(header(), card, device="cuda+cpu", cpu_offload_gb=9.0) for card in ("H100", "RTX 3060"))
    assert staged(roomy) == staged(tight) != [] and 8.8 * GIB < roomy.pinned_bytes <= 9 * GIB


@pytest.mark.slow
@pytest.mark.parametrize(("split", "n_threads"), [("rank_tp_ratio", 3), ("rank_layer_ratio", 6)])
def test_ranks_share_the_cores_unless_they_take_turns(header, split, n_threads):
    plan = plan_on(header(), "RTX 2060,RTX 2060", device="cuda+cpu", **{split: (1, 1)})
    assert [stage.n_threads for stage in plan.cpu_stages] == [n_threads] * 2


def test_a_snapshot_keeps_its_plan_and_its_conversations_outlast_the_change(header):
    old = plan_on(header(), "RTX 3060", None)
    assert "cpu_stage" not in to_builtins(old.sharing)
    kept = plan_on(header(), "RTX 3060", parked=[old.sharing])
    assert kept.ranks == old.ranks and "--cpu-offload-gb auto leaves it" in printed(kept)
    left = plan_on(header(), "RTX 3060", parked=[old.sharing], cpu_offload_gb="auto")
    assert staged(left) and plan_on(header(), "RTX 3060", parked=[left.sharing, old.sharing]).ranks == left.ranks
    assert cache_layout(left) == cache_layout(old) and Identity.of(left, []) != Identity.of(old, [])


@pytest.mark.parametrize(
    ("shape", "cards", "options", "complaint"),
    [
        (
            {"shape": QWEN_35B_A3B},
            parse_cards("RTX 3060"),
            {},
            "does not suit this model: a CPU stage takes no experts",
        ),
        (
            {},
            parse_cards("RTX 3060"),
            {"cpu_offload_gb": 0.0},
            "needs weights in RAM, which --cpu-offload-gb 0 rules out",
        ),
        ({}, [], {}, "No NVIDIA GPU was found"),
    ],
)
def test_a_stage_that_cannot_be_had_is_refused(header, shape, cards, options, complaint):
    with pytest.raises(UserError, match=complaint):
        make_plan(header(**shape), cards, Options(device="cuda+cpu", **options))


def test_several_hosts_have_none(header):
    with pytest.raises(UserError, match="is for one host"):
        plan_hosts(header(), [Host(parse_cards("RTX 2060"), 1 << 40, 1 << 40)] * 2, Options(device="cuda+cpu"))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(processor, "user_cache_path", lambda name: tmp_path)


def test_a_server_measures_once_and_says_when_it_cannot(header, cache, monkeypatch):
    def plan_with(command):
        monkeypatch.setattr(processor, "PACE_COMMAND", ["sh", "-c", command])
        return Room(parse_cards("RTX 3060"), 64 * GIB, n_cores=8).plan(header(), Options())

    monkeypatch.setattr("htserve.planning.room.with_measured_link", lambda card: card)
    unmeasured = plan_with("exit 1")
    assert not staged(unmeasured) and "the CPU could not be measured" in printed(unmeasured)
    plan = plan_with(f"echo '{json.dumps([[1e-11, 1e-12]] * 2)}'")
    assert staged(plan) and "GB/s (measured) with 7 threads" in printed(plan)
    assert plan_with("exit 1") == plan


@pytest.mark.slow
def test_the_real_measurement_has_a_pace_for_each_type(cache):
    paces = measured_processor(2, 1, ["Q4_K", "F32"]).paces
    assert paces.keys() == {"Q4_K", "F32"} and all(pace.first_row > 0 for pace in paces.values())


def test_a_librarys_stage_has_the_machines_threads(header, monkeypatch):
    monkeypatch.setattr("htserve.planning.room.with_measured_link", lambda card: card)
    monkeypatch.setattr("htserve.planning.room.measured_processor", lambda n, *_: Processor(n, SLOW.paces))
    room = Room(parse_cards("RTX 3060"), 64 * GIB, n_cores=4)
    (stage,) = room.plan_beside_a_sleeper(header(), Options(device="cuda+cpu")).cpu_stages
    assert (stage.n_threads, stage.measured) == (3, True)
