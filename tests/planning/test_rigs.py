"""The plans that the owners of common rigs would choose."""

import math
import random
from collections import Counter
from itertools import pairwise

import msgspec
import pytest
from msgspec.structs import replace

from htserve.errors import UserError
from htserve.planning import Options, find_cards, host, make_plan, parse_cards
from htserve.planning.cards import KNOWN_CARDS
from htserve.planning.figures import FRONT_RAM_BYTES, GIB, MIB, RANK_RAM_BYTES
from htserve.planning.plan import Sharing
from htserve.scheduling.chunks import MAX_STEP_SECONDS, cut
from tests.builders.synthetic import QWEN_35B_A3B, Shape
from tests.planning.nvml import Device, install, rtx_3060, rtx_5090
from tests.tiers import slow_except

QWEN_9B = Shape(32, 4096, 12288, 16, 4, 256, 16, 32, 128, 248_320, 262_144)
SUMMED_BYTES = 128 * 5120 * 2  # for a token of the 27B


@pytest.fixture
def plan_on(monkeypatch):
    def planned(checkpoint, devices, parked=(), wsl=False, **options):
        install(monkeypatch, devices, wsl=wsl)
        return make_plan(checkpoint, find_cards(), Options(**options), parked)

    return planned


def kind(plan):
    return "layers" if plan.pipeline_parallel else "tensors" if len(plan.ranks) > 1 else "alone"


def left_free(plan):
    (rank,) = plan.ranks
    return rank.card.free_bytes - rank.budget.total


@pytest.mark.parametrize(
    ("devices", "expected"),
    [
        ([Device(), Device()], "tensors"),
        ([Device(), Device(generation=3, lanes=4)], "layers"),
        ([Device(), rtx_3060(generation=3, lanes=4)], "tensors"),
        ([Device(), rtx_3060(generation=3, lanes=1)], "alone"),
        ([rtx_5090(), Device(lanes=4), Device(lanes=4)], "tensors"),
        ([rtx_5090(), Device(generation=3, lanes=4), Device(generation=3, lanes=4)], "layers"),
        ([rtx_3060() for _ in range(4)], "tensors"),
        ([rtx_3060(generation=3, lanes=1) for _ in range(4)], "layers"),
    ],
)
def test_the_slowest_link_decides_between_tensors_and_layers(header, plan_on, devices, expected):
    assert kind(plan_on(header(), devices)) == expected


@pytest.mark.parametrize(("dtype", "n_bytes"), [("auto", SUMMED_BYTES), ("f32", 2 * SUMMED_BYTES)])
def test_a_prefill_sum_costs_the_bytes_that_it_sends(header, dtype, n_bytes):
    options = Options(rank_tp_ratio=(1, 1), accumulation_dtype=dtype)
    fast, slow = (make_plan(header(), parse_cards(f"3090,3090@{n}"), options) for n in (6, 3))
    assert 1 / slow.estimate.prefill - 1 / fast.estimate.prefill == pytest.approx(n_bytes / 6e9)


def test_drafts_count_against_a_tensor_split(header):
    """Their rows cross the link, and cost the cards next to nothing."""
    cards = parse_cards("RTX 3090@2.5,RTX 3090@2.5")
    kinds = [kind(make_plan(header(), cards, Options(speculative_algorithm=name))) for name in ("none", "auto")]
    assert kinds == ["tensors", "layers"]


def test_no_chunk_outlasts_the_watchdog_over_a_riser(header, plan_on):
    plan = plan_on(header(), [Device(), Device(generation=2, lanes=1)], rank_tp_ratio=(1, 1))
    sizes = [stop - start for start, stop in pairwise([0, *(end.stop for end in cut(0, 250_000, plan))])]
    assert max(sizes) * SUMMED_BYTES / 0.375e9 < MAX_STEP_SECONDS < plan.chunk_tokens * SUMMED_BYTES / 0.375e9


def test_a_link_slower_than_its_slot_lengthens_deadlines_and_cuts_no_prompt_differently(header):
    nominal = parse_cards("RTX 3090@24,RTX 3090@24")
    measured = [nominal[0], replace(nominal[1], link=0.4e9, slot_link=24e9)]
    before, after = (make_plan(header(), cards, Options(rank_tp_ratio=(1, 1))) for cards in (nominal, measured))
    assert before.leans_on_links and before.prefill_cost == after.prefill_cost
    assert before.link_allowance == 0 and after.link_allowance > after.chunk_tokens * SUMMED_BYTES / 0.4e9
    assert replace(before, sockets=True).link_allowance > before.chunk_tokens * SUMMED_BYTES / 1e9


@pytest.mark.parametrize(
    ("device", "wsl", "gib"),
    [
        (Device(), False, 0),
        (Device(drawing_mib=(4,)), False, 0),
        (Device(display=True), False, 1),
        (Device(drawing_mib=(4, 300)), False, 1),
        (Device(drawing_mib=(None,)), True, 2),
    ],
)
def test_a_desktop_keeps_room_unless_the_user_sets_the_reserve(header, plan_on, device, wsl, gib):
    plan = plan_on(header(), [device], wsl=wsl)
    assert 0 <= left_free(plan) - gib * GIB < 8 * MIB
    assert any(f"{gib} GiB of card 0 stay free" in reason for reason in plan.reasons) == bool(gib)
    assert left_free(plan_on(header(), [device], wsl=wsl, rank_auto_reserve_mib=1000)) < 8 * MIB


def test_a_refusal_names_the_desktops_share(header, plan_on):
    devices = [Device(mib=18_400, display=True)]
    with pytest.raises(UserError, match=r"beside the desktop's share.*--rank-auto-reserve-mib 1000"):
        plan_on(header(), devices, cpu_offload_gb=0)
    assert plan_on(header(), devices, cpu_offload_gb=0, rank_auto_reserve_mib=1000).context_length >= 1024


def test_two_3090s_give_the_sparse_model_its_whole_context(header, plan_on):
    plan = plan_on(header(shape=QWEN_35B_A3B), [Device(), Device()])
    assert (len(plan.ranks), plan.context_length) == (2, 262_144)


@pytest.mark.parametrize(("link", "expected"), [(24, "tensors"), (12, "tensors"), (6, "tensors"), (3, "layers")])
def test_a_5090_with_a_third_of_the_context_does_not_leave_two_3080s_idle(header, link, expected):
    cards = parse_cards(f"RTX 5090@24,RTX 3080:20480@{link},RTX 3080:20480@{link}")
    plan = make_plan(header(quant="Q6_K"), cards, Options())
    assert kind(plan) == expected and plan.context_length > 250_000
    chosen = plan.reasons[0].removeprefix("Chose ").partition(",")[0]
    assert not any(reason.startswith(f"Not {chosen}:") for reason in plan.reasons)


@pytest.mark.parametrize("name", ["RTX 4060 Laptop", "RTX 2080 Ti"])
def test_a_laptop_and_a_turing_card_get_a_plan(header, name):
    assert make_plan(header(shape=QWEN_9B), parse_cards(name), Options()).context_length >= 16_384


def first_release(uuids, ratio=(1,), staged=False):
    """A manifest's `split`, as that release wrote it."""
    return msgspec.convert({"uuids": uuids, "ratio": ratio, "staged": staged, "kv_ratio": None}, Sharing)


def pools(plan):
    return plan.context_length, plan.n_pages, plan.n_slots, plan.max_running, plan.chunk_tokens, plan.drafter


@pytest.mark.parametrize("display", [False, True])
def test_a_snapshot_of_the_first_release_on_one_of_two_3090s_keeps_its_plan(header, display):
    checkpoint = header(shape=QWEN_35B_A3B)
    cards = [replace(card, headroom_bytes=display * GIB) for card in parse_cards("RTX 3090,RTX 3090")]
    plan = make_plan(checkpoint, cards, Options(), [first_release([cards[0].uuid])])
    assert [rank.key for rank in plan.ranks] == [cards[0].uuid]
    assert pools(plan) == (52480, 820, 8, 4, 2048, "mtp"), "what that release planned"
    assert "with 262,144 tokens of context" in plan.reasons[0]
    assert make_plan(checkpoint, cards, Options(), [plan.sharing]) == plan, "and after it has parked again"
    for options in {"cpu_offload_gb": "auto"}, {"rank_gpu_id": ("0", "1")}, {"rank_layer_ratio": (1, 1)}:
        left = make_plan(checkpoint, cards, Options(**options), [plan.sharing])
        assert len(left.ranks) == 2
    assert len(make_plan(checkpoint, cards, Options(), [left.sharing, plan.sharing]).ranks) == 2


@pytest.mark.parametrize("options", [{}, {"rank_gpu_id": ("0", "1")}])
def test_a_split_of_the_first_release_outlasts_the_price_of_its_link(header, options):
    cards = parse_cards("RTX 3090,RTX 3090@3")
    parked = first_release([card.uuid for card in cards], (1, 1))
    assert kind(make_plan(header(), cards, Options(**options))) == "layers"
    assert kind(make_plan(header(), cards, Options(**options), [parked])) == "tensors"


def test_a_cpu_plan_keeps_within_a_containers_limit(header, monkeypatch):
    checkpoint = header(shape=Shape(), quant="Q8_0")
    assert make_plan(checkpoint, [], Options()).device == "cpu"
    monkeypatch.setattr(host, "_cgroups", lambda: [(GIB // 4, 0)])
    with pytest.raises(UserError, match=r"the host has 0\.2 GiB"):
        make_plan(checkpoint, [], Options())


def context(checkpoint, cards, options, ram_bytes=math.inf):
    """0 if it is refused. A plan must fit."""
    try:
        plan = make_plan(checkpoint, cards, options, ram_bytes=ram_bytes)
    except UserError:
        return 0
    used = Counter()
    for rank in plan.ranks:
        used[rank.card] += rank.budget.total
    assert all(n_bytes <= card.free_bytes - card.headroom_bytes for card, n_bytes in used.items())
    assert plan.context_length <= plan.n_pages * plan.page_tokens
    pinned = sum(rank.offload.host_bytes for rank in plan.ranks)
    assert not pinned or FRONT_RAM_BYTES + len(plan.ranks) * RANK_RAM_BYTES + pinned <= ram_bytes
    return plan.context_length


@pytest.mark.parametrize("cpu_offload_gb", [0, None])
def test_200_mib_more_on_a_cramped_card_give_no_less_context(header, cpu_offload_gb):
    options = Options(speculative_algorithm="none", cpu_offload_gb=cpu_offload_gb)
    less, more = (context(header(), parse_cards(f"RTX 3090:{mib}"), options) for mib in (18_400, 18_600))
    assert 11_200 <= less <= more


def growing_rig(rng, checkpoint, n_cards, steps_mib):
    """From about the file's size on, each rig has more free memory than the last on one of its cards."""
    named = parse_cards(",".join(f"{rng.choice(list(KNOWN_CARDS))}@{rng.choice([1, 6, 24])}" for _ in range(n_cards)))
    share = checkpoint.files[0].stat().st_size // n_cards + GIB
    cards = [replace(card, free_bytes=share, headroom_bytes=rng.choice([0, 0, GIB])) for card in named]
    for step in steps_mib:
        index = rng.randrange(n_cards)
        cards[index] = replace(cards[index], free_bytes=cards[index].free_bytes + int(rng.uniform(1, 2) * step * MIB))
        yield list(cards)


def any_model(rng, header):
    return header(**rng.choice([{}, {"shape": QWEN_35B_A3B}, {"shape": QWEN_9B}]))


@pytest.mark.parametrize("cpu_offload_gb", [0, None])
@pytest.mark.parametrize("seed", slow_except(range(6), 0))
def test_for_one_split_more_memory_or_no_drafts_never_give_less_context(header, seed, cpu_offload_gb):
    rng, n_cards = random.Random(seed), 1 + seed % 3 // 2
    checkpoint = any_model(rng, header)
    split = {rng.choice(["rank_tp_ratio", "rank_layer_ratio"]): (1,) * n_cards}
    options = Options(cpu_offload_gb=cpu_offload_gb, kv_cache_dtype=rng.choice(["f16", "q8_0"]), **split)
    rigs = list(growing_rig(rng, checkpoint, n_cards, [150 * n_cards] * 14 + [600 * n_cards] * 8))
    contexts = [context(checkpoint, cards, options) for cards in rigs]
    assert contexts == sorted(contexts) and len(set(contexts)) > 4
    for cards, with_drafts in rng.sample(list(zip(rigs, contexts, strict=True)), 6):
        assert context(checkpoint, cards, replace(options, speculative_algorithm="none")) >= with_drafts


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_for_one_split_in_scarce_ram_more_of_either_or_no_drafts_never_give_less_context(header, seed):
    """From a rig that is just refused, in steps smaller than a layer."""
    rng, n_cards = random.Random(seed), 1 + seed % 3
    checkpoint = header(shape=QWEN_35B_A3B) if seed % 2 else header()
    split = {rng.choice(["rank_tp_ratio", "rank_layer_ratio"]): (1,) * n_cards}
    options, without_drafts = Options(**split), Options(speculative_algorithm="none", **split)
    share = (checkpoint.files[0].stat().st_size >> 20) // n_cards
    cards = parse_cards(",".join(f"RTX 3090:{share + rng.randint(-1500, 500)}" for _ in range(n_cards)))
    ram_bytes = FRONT_RAM_BYTES + n_cards * RANK_RAM_BYTES
    for step in 4 * GIB, 2 * GIB, GIB, GIB // 2, GIB // 4:
        ram_bytes += step * (context(checkpoint, cards, options, ram_bytes + step) == 0)
    contexts = []
    for _ in range(12):
        if (index := rng.randrange(2 * n_cards)) < n_cards:
            cards[index] = replace(cards[index], free_bytes=cards[index].free_bytes + rng.randint(1, 120) * MIB)
        else:
            ram_bytes += rng.randint(1, 120 * n_cards) * MIB
        contexts.append(context(checkpoint, cards, options, ram_bytes))
    assert contexts == sorted(contexts) and contexts[0] < contexts[-1]
    assert context(checkpoint, cards, without_drafts, ram_bytes) >= contexts[-1]


def test_a_3090_that_gains_memory_beside_a_3060_in_a_slow_slot_loses_no_context(header):
    plans = [make_plan(header(), parse_cards(f"3060@1.5,3090:{mib}"), Options()) for mib in (21_000, 22_000)]
    assert [(kind(plan), plan.context_length) for plan in plans] == [("layers", 32_768), ("alone", 40_960)]
    assert any("also fits --context-length" in reason for reason in plans[0].reasons)


@pytest.mark.parametrize("seed", slow_except(range(6), 0))
def test_left_to_itself_the_planner_never_gives_less_context_for_more_memory(header, seed):
    """From cards that the model does not fit to idle ones, in steps of all sizes."""
    rng, n_cards, n_steps = random.Random(seed), 2 + seed % 3, 16
    checkpoint = any_model(rng, header)
    options = Options(cpu_offload_gb=rng.choice([0, None]), kv_cache_dtype=rng.choice(["f16", "q8_0"]))
    n_bytes, idle = checkpoint.files[0].stat().st_size, []
    while not 1.3 * n_bytes + 2 * n_cards * GIB < sum(card.free_bytes for card in idle) < 4 * n_bytes + 12 * GIB:
        names = (f"{rng.choice(list(KNOWN_CARDS))}@{rng.choice([1, 6, 24])}" for _ in range(n_cards))
        idle = [replace(card, headroom_bytes=rng.choice([0, 0, GIB])) for card in parse_cards(",".join(names))]
    share = (n_bytes + n_cards * GIB) / sum(card.free_bytes for card in idle)
    cards, contexts = [replace(card, free_bytes=int(share * card.free_bytes)) for card in idle], []
    for step in range(n_steps):
        index = rng.randrange(n_cards)
        gain = int((idle[index].free_bytes - cards[index].free_bytes) * rng.random() ** 2 * (step + 4) / (n_steps + 4))
        cards[index] = replace(cards[index], free_bytes=cards[index].free_bytes + gain)
        contexts.append(context(checkpoint, cards, options))
    contexts.append(context(checkpoint, idle, options))
    assert contexts == sorted(contexts) and contexts[0] < contexts[-1]
