import io
import json
import random
import re
import shlex
from collections import Counter

import msgspec
import pytest
from msgspec.structs import replace
from rich.console import Console

from htserve.cli.plan_view import plan_json, print_plan
from htserve.errors import UserError
from htserve.planning import make_plan, parse_cards
from htserve.planning.cards import KNOWN_CARDS
from htserve.planning.plan import Plan
from tests.builders.synthetic import QWEN_35B_A3B, Shape
from tests.planning.resident import Options
from tests.tiers import slow_except

RIG = parse_cards("RTX 5090,RTX 3080:20480,RTX 3080:20480")
GIB = 1 << 30


@pytest.fixture
def small(header):
    return header(shape=Shape(), quant="Q8_0")


def total_tokens(plan):
    return plan.n_pages * plan.page_tokens


def options_from(flags):
    words = shlex.split(flags)
    fields = {flag[2:].replace("-", "_"): value for flag, value in zip(words[::2], words[1::2], strict=True)}
    return {
        name: value if value == "auto" else tuple(map(str if name == "rank_gpu_id" else float, value.split(",")))
        for name, value in fields.items()
    }


def check_memory(plan, options):
    used = Counter()
    for rank in plan.ranks:
        budget = rank.budget
        assert (budget.weights, budget.kv) == (rank.layout.n_bytes, plan.n_pages * rank.page_bytes)
        assert budget.states == plan.n_slots * rank.slot_bytes
        used[rank.card] += sum(msgspec.structs.astuple(budget))
    assert all(n_bytes <= card.free_bytes for card, n_bytes in used.items())
    assert len({rank.key for rank in plan.ranks}) == len(plan.ranks)
    assert plan.context_length == (options.context_length or plan.context_length) <= total_tokens(plan)
    assert 0 <= total_tokens(plan) - (options.max_total_tokens or total_tokens(plan)) < plan.page_tokens
    assert plan.buckets[-1] == plan.max_running == (options.max_running_requests or plan.max_running) < plan.n_slots


@pytest.mark.parametrize("seed", slow_except(range(50), *range(1, 9)))
def test_no_card_is_overfilled_and_a_split_that_a_refusal_names_fits(header, seed):
    rng = random.Random(seed)
    checkpoint = header(**rng.choice([{}, {"quant": "Q6_K"}, {"shape": QWEN_35B_A3B}]))
    named = parse_cards(",".join(rng.choices(list(KNOWN_CARDS), k=rng.randint(1, 4))))
    cards = [replace(card, free_bytes=int(card.free_bytes * rng.choice([1, 1, rng.random()]))) for card in named]
    plain = Options(
        kv_cache_dtype=rng.choice(["f16", "q8_0", "q4_0"]),
        max_running_requests=rng.choice([None, None, 1, 13]),
        **rng.choice([{}, {}, {"context_length": 100_000}, {"max_total_tokens": 300_001}]),
    )
    ids = tuple(str(rng.randrange(len(cards))) for _ in range(rng.randint(1, 4)))
    ratio = tuple(rng.uniform(0.1, 3) for _ in ids)
    splits = [{}, {"rank_tp_ratio": ratio}, {"rank_layer_ratio": ratio}, {"rank_kv_ratio": rng.choice([ratio, "auto"])}]
    options = rng.choice([plain, replace(plain, rank_gpu_id=ids, **rng.choice(splits))])
    try:
        plan = make_plan(checkpoint, cards, options)
    except UserError as error:
        _, named_one, flags = str(error).partition("This would fit: ")
        if not named_one:
            with pytest.raises(UserError, match=r"does not fit|room for"):
                make_plan(checkpoint, cards, plain)
            return
        plan = make_plan(checkpoint, cards, replace(plain, **options_from(flags)))
    check_memory(plan, options)


def test_one_24_gb_card_holds_a_long_context_with_no_flags(header):
    plan = make_plan(header(), parse_cards("RTX 4090"), Options())
    assert plan.context_length > 45_000
    assert (plan.drafter, plan.chunk_tokens) == ("mtp", 2048)
    assert plan.n_slots - plan.max_running >= 4


def test_spread_kv_gives_the_reference_rig_900_000_tokens(header):
    options = Options(kv_cache_dtype="q8_0", rank_kv_ratio="auto")
    plan = make_plan(header(quant="Q6_K"), RIG, options)
    check_memory(plan, options)
    assert plan.drafter == "mtp"
    assert total_tokens(plan) >= 900_000
    assert all(rank.budget.total > 0.98 * rank.card.free_bytes for rank in plan.ranks)


def test_kv_is_spread_unasked_only_when_the_tokens_asked_for_need_it(header):
    one_head = header(shape=Shape(n_kv_heads=1, mtp=False), quant="Q8_0")  # 128 bytes a token, which one card holds
    cards = parse_cards("RTX 3060,RTX 3060")
    assert not make_plan(one_head, cards, Options(max_total_tokens=8 * GIB // 128)).context_parallel
    assert make_plan(one_head, cards, Options(max_total_tokens=16 * GIB // 128)).context_parallel


def test_a_dense_model_is_weighed_by_bandwidth_and_its_reason_gives_the_same_plan(header):
    rig = [replace(card, link=200e9) for card in RIG]
    plan = make_plan(header(quant="Q6_K"), rig[::-1], Options())
    flags = plan.reasons[0].partition(": ")[2]
    assert re.fullmatch(r"--rank-gpu-id 0,[12],[12] --rank-tp-ratio 54,23,23", flags)
    assert make_plan(header(quant="Q6_K"), rig, Options(**options_from(flags))).ranks == plan.ranks


def test_a_share_is_capped_by_free_memory(header):
    cards = parse_cards("RTX 5090:8192,RTX 3090")
    fast, large = make_plan(header(), cards, Options(rank_gpu_id=("0", "1"), rank_vocab_ratio=(1, 3))).ranks
    assert fast.budget.weights < large.budget.weights


def test_cards_that_would_not_help_are_left_alone(header, small):
    assert [rank.card.index for rank in make_plan(small, RIG, Options()).ranks] == [0]
    assert len(make_plan(header(shape=QWEN_35B_A3B), RIG, Options()).ranks) == 1
    assert len(make_plan(header(), parse_cards("RTX 4060,RTX 5090"), Options()).ranks) == 1


def test_a_sparse_model_too_large_for_one_card_is_pipelined_with_the_fastest_card_last(header):
    plan = make_plan(header(shape=QWEN_35B_A3B), parse_cards("RTX 5080,RTX 3060"), Options())
    assert plan.pipeline_parallel
    assert [rank.card.name for rank in plan.ranks] == ["RTX 3060", "RTX 5080"]


def test_the_mtp_layer_is_dropped_if_only_it_does_not_fit_and_was_not_asked_for(header):
    (card,) = parse_cards("RTX 4090")
    with pytest.raises(UserError) as refusal:
        make_plan(header(), [replace(card, free_bytes=GIB)], Options())
    needed = float(re.search(r"needs ([\d.]+) GiB", str(refusal.value))[1])
    tight = [replace(card, free_bytes=int((needed + 0.125) * GIB))]  # for the rounding, and the least context
    plan = make_plan(header(), tight, Options())
    assert (plan.drafter, plan.ranks[0].layers_of("draft")) == ("ngram", [])
    assert any("left out" in reason for reason in plan.reasons)
    with pytest.raises(UserError, match=r"does not fit|room for"):
        make_plan(header(), tight, Options(speculative_algorithm="mtp"))
    with pytest.raises(UserError, match=r"This would fit: --rank-gpu-id 0$"):
        make_plan(header(), tight, Options(rank_gpu_id=("0", "0")))


@pytest.mark.parametrize(
    ("options", "measured_mib"),
    [
        ({"rank_tp_ratio": (3, 1), "max_total_tokens": 65536}, [21_474, 8638]),
        ({"rank_tp_ratio": (3, 1), "rank_kv_ratio": (1, 2), "max_total_tokens": 131_072}, [21_268, 13_502]),
        ({"rank_layer_ratio": (3, 2), "max_total_tokens": 65536}, [16_222, 13_638]),
    ],
)
def test_a_plan_is_at_most_3_percent_above_what_ranks_took_on_an_h100(header, options, measured_mib):
    plan = make_plan(header(), parse_cards("H100"), Options(rank_gpu_id=("0", "0"), **options))
    for rank, measured in zip(plan.ranks, measured_mib, strict=True):
        assert measured <= rank.budget.total >> 20 <= 1.03 * measured


def test_the_reserve_flag_replaces_each_ranks_reserve(header):
    plan = make_plan(header(), RIG, Options(rank_gpu_id=("0", "GPU-planned-0"), rank_auto_reserve_mib=3072))
    assert [rank.budget.reserve for rank in plan.ranks] == [3 * GIB] * 2
    assert [rank.key for rank in plan.ranks] == ["GPU-planned-0", "GPU-planned-0-1"]


def test_automatic_shares_leave_room_for_a_large_reserve(header):
    plan = make_plan(header(), parse_cards("RTX 5090:16384,RTX 3090"), Options(rank_auto_reserve_mib=7000))
    assert plan.context_length >= 32_768


def test_cpu_plans_are_modest_and_bounded_by_the_host(header):
    checkpoint = header(shape=Shape(context_length=100_000), quant="Q8_0")
    plan = make_plan(checkpoint, [], Options())
    assert (plan.device, plan.context_length, plan.max_running, plan.chunk_tokens) == ("cpu", 8192, 4, 256)
    assert plan.ranks[0].budget.workspace == 0
    assert make_plan(checkpoint, [], Options(context_length=50_000)).context_length == 50_000
    with pytest.raises(UserError, match=r"the host has 12\.0 GiB.*GiB of it for weights.*smaller than this"):
        make_plan(header(), [], Options(), host_bytes=12 * GIB)


@pytest.mark.parametrize(
    ("mtp", "options", "drafter", "depths"),
    [
        (True, {}, "mtp", (0, 1, 3, 5, 7)),
        (True, {"device": "cpu"}, "mtp", (0, 3)),
        (False, {}, "ngram", (0, 3, 7)),
        (False, {"device": "cpu"}, "none", (0,)),
        (True, {"speculative_algorithm": "NEXTN"}, "mtp", (3,)),
        (True, {"speculative_algorithm": "ngram", "speculative_num_steps": 7}, "ngram", (7,)),
        (False, {"speculative_num_steps": 2, "device": "cpu"}, "ngram", (2,)),
        (True, {"speculative_algorithm": "none"}, "none", (0,)),
    ],
)
def test_drafting(header, mtp, options, drafter, depths):
    plan = make_plan(header(shape=Shape(mtp=mtp), quant="Q8_0"), RIG, Options(**options))
    assert (plan.drafter, plan.draft_depths, bool(plan.ranks[0].layers_of("draft"))) == (
        drafter,
        depths,
        drafter == "mtp",
    )


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"rank_tp_ratio": (1, 1, 1, 1)}, "4 entries for 3 cards.*This would fit: --rank-gpu-id"),
        ({"rank_tp_ratio": (2, 1), "rank_gpu_id": ("0", "1", "2")}, "has 2 entries and --rank-gpu-id has 3.*would fit"),
        ({"rank_tp_ratio": (2, 1), "rank_kv_ratio": (1,)}, "--rank-kv-ratio has 1 entries and --rank-tp-ratio has 2"),
        ({"rank_gpu_id": ("0", "7")}, r"'7'; the cards are 0 \(RTX 5090\).*would fit"),
        ({"rank_tp_ratio": (1, 50)}, r"card 1 \(RTX 3080\).*would fit"),
        ({"rank_tp_ratio": (1, 0)}, "positive"),
        ({"rank_tp_ratio": (1, float("nan"))}, "positive"),
        ({"rank_tp_ratio": (1,) * 9}, "1 to 8"),
        ({"rank_layer_ratio": (1, 1), "rank_kv_ratio": "auto"}, "no other ratio than --rank-tp-ratio"),
        ({"rank_tp_ratio": ((1,), (1, 1))}, "make 2 stages"),
        ({"rank_layer_ratio": (1, 1, 1), "rank_tp_ratio": (1, 1, 1)}, "has 9 entries"),
        ({"rank_layer_ratio": (1, 0), "rank_tp_ratio": (1, 1)}, "--rank-layer-ratio takes positive"),
        ({"rank_gpu_id": ("0",), "device": "cpu"}, "--device is cpu"),
        ({"max_running_requests": 65}, "1 to 64"),
        ({"speculative_num_steps": 16}, "1 to 15"),
        ({"speculative_algorithm": "eagle"}, "Choose from auto, none, mtp, ngram, eagle3"),
        ({"context_length": 300_000}, "at most 262,144"),
        ({"context_length": 9000, "max_total_tokens": 8000}, "more than --max-total-tokens"),
        ({"max_total_tokens": 10**7}, "not 10,000,000: card .* is full. Lower --max-total-tokens, or pass --kv"),
        ({"max_total_tokens": 10**7, "kv_cache_dtype": "q8_0"}, r"or pass --kv-cache-dtype q4_0\."),
        ({"max_total_tokens": 10**7, "kv_cache_dtype": "q4_0"}, r"is full. Lower --max-total-tokens\."),
    ],
)
def test_refusals(header, options, complaint):
    with pytest.raises(UserError, match=complaint):
        make_plan(header(quant="Q6_K"), RIG, Options(**options))


def test_refusals_of_what_the_model_or_the_machine_lacks(header, small):
    with pytest.raises(UserError, match=r"has none\. Choose auto, ngram or none"):
        make_plan(header(shape=Shape(mtp=False), quant="Q8_0"), [], Options(speculative_algorithm="mtp"))
    with pytest.raises(UserError, match="5 stages of 4 layers"):
        make_plan(small, [], Options(rank_layer_ratio=(1,) * 5))
    with pytest.raises(UserError, match="No NVIDIA GPU"):
        make_plan(small, [], Options(device="cuda"))
    with pytest.raises(UserError, match=r"15\.6 GiB free.*quantization smaller"):
        make_plan(header(), parse_cards("RTX 5080"), Options())


def test_a_plan_survives_its_trip_to_the_ranks(header):
    plan = make_plan(header(), RIG, Options(rank_kv_ratio=(1, 2, 2)))
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(plan), type=Plan) == plan


def test_the_views_show_every_card_and_mark_the_estimate(header):
    cards = [replace(RIG[0], name="[red]RTX"), *RIG[1:]]
    plan = make_plan(header(), cards, Options(rank_layer_ratio=(2, 1, 1)))
    console = Console(file=io.StringIO(), width=80)
    print_plan(plan, console)
    text = console.file.getvalue()
    assert re.search(rf"0: \[red\]RTX +{plan.ranks[0].budget.weights / GIB:.2f}", text)
    assert all(words in text for words in ("2: RTX 3080", "stages of 32, 16, 16", "Estimated, not measured"))

    summary = json.loads(json.dumps(plan_json(plan)))
    assert (summary["split"], summary["max_total_tokens"]) == ("layers", total_tokens(plan))
    assert [sum(rank["bytes"].values()) for rank in summary["ranks"]] == [rank.budget.total for rank in plan.ranks]
