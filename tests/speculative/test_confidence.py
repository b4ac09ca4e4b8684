"""Where a row's experts are costly, a drafter that goes a token at a time ends its drafts once it is unsure."""

import math

import pytest

from htserve.planning import Options, make_plan, parse_cards
from htserve.speculative.confidence import LEAST_CHANCE, N_RIVALS, has_costly_rows
from tests.builders.synthetic import QWEN_35B_A3B, build_quick
from tests.driving import ON_CPU, Driver, plan_for
from tests.offload.spilling import bound_by_misses
from tests.speculative.watching import watch_chances, watch_windows
from tests.threads import generate_together, split_drivers

DEPTH, PROMPT = 7, [300, 270, 281]
DRAFTING = {"speculative_algorithm": "mtp", "speculative_num_steps": DEPTH}
SAMPLED = {"temperature": 1.5, "seed": 3, "top_logprobs": 0}  # so the reply never loops, and no copy overrules


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    return build_quick(tmp_path_factory.mktemp("sparse") / "model.gguf", n_vocab=320, n_embd=64, ffn=64, n_experts=8)


def depths_of(driver, n_tokens=40):
    """The reply, and the drafts of those steps that are far from its end."""
    windows = watch_windows(driver, with_history=True)
    reply = driver.generate(PROMPT, n_tokens, **SAMPLED)
    return reply, [len(drafts) for history, drafts in windows if len(history) + DEPTH < len(PROMPT) + n_tokens]


def test_drafts_end_where_their_chance_runs_out_and_no_bit_changes(sparse, monkeypatch):
    plain = Driver(sparse, **ON_CPU).generate(PROMPT, 40, **SAMPLED)
    driver, chances = Driver(sparse, **ON_CPU, **DRAFTING), watch_chances(monkeypatch, N_RIVALS)
    reply, depths = depths_of(driver)
    assert reply == plain and len(set(depths)) > 1
    for step, depth in enumerate(depths):
        own = chances[step * DEPTH :][:DEPTH]
        assert depth == sum(math.prod(own[: index + 1]) >= LEAST_CHANCE for index in range(DEPTH))


@pytest.mark.slow
@pytest.mark.parametrize("split", [{"rank_tp_ratio": (2, 1, 1)}, {"rank_layer_ratio": (1, 1)}])
def test_a_split_ends_them_at_the_same_places(sparse, split):
    alone, drivers = Driver(sparse, **DRAFTING), split_drivers(sparse, **DRAFTING, **split)
    expected, *windows = map(watch_windows, [alone, *drivers])
    alone.generate(PROMPT, 24, **SAMPLED)
    generate_together(drivers, PROMPT, 24, **SAMPLED)
    assert windows == [expected] * len(drivers) and len(expected[0]) <= DEPTH


@pytest.mark.slow
def test_a_tree_ends_too(sparse):
    reply, depths = depths_of(driver := Driver(sparse, **ON_CPU, **DRAFTING, speculative_eagle_topk=2))
    assert reply == Driver(sparse, **ON_CPU).generate(PROMPT, 40, **SAMPLED)
    assert min(depths) < DEPTH and driver.scheduler.load.accepted


@pytest.mark.slow
def test_on_a_card_they_end_only_with_offload_which_then_fetches_less(sparse, gpu, monkeypatch):
    plan, n_tokens = plan_for(sparse, gpu, **DRAFTING), 60 if gpu.device.type == "cuda" else 16
    resident, all_depths = depths_of(Driver(sparse, gpu, plan=plan), n_tokens)
    runs = []
    for least_chance in LEAST_CHANCE, 1e-30:
        monkeypatch.setattr("htserve.speculative.confidence.LEAST_CHANCE", least_chance)
        reply, depths = depths_of(driver := Driver(sparse, gpu, plan=bound_by_misses(plan)), n_tokens)
        assert reply == resident
        runs.append((min(depths), driver.ctx.offloader.expert_cache.counters[0].item()))
    (ended, n_chosen), (whole, n_chosen_by_all) = runs
    assert ended < whole == min(all_depths) == DEPTH and n_chosen < n_chosen_by_all


@pytest.mark.slow
@pytest.mark.parametrize(
    ("card", "offloads", "is_costly"), [("RTX 3060", True, True), ("RTX 3090", True, False), ("RTX 5090", False, False)]
)
def test_a_few_offloaded_experts_do_not_make_rows_costly(header, card, offloads, is_costly):
    plan = make_plan(header(shape=QWEN_35B_A3B), parse_cards(card), Options(context_length=131072))
    assert (bool(plan.ranks[0].offload.expert_cache.blocks), has_costly_rows(plan)) == (offloads, is_costly)


def test_a_dense_model_drafts_its_whole_depth(tmp_path):
    path = build_quick(tmp_path / "model.gguf", n_vocab=320, n_embd=64, ffn=64)
    assert set(depths_of(Driver(path, **ON_CPU, **DRAFTING), 20)[1]) == {DEPTH}
