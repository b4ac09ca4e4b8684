"""What the planner spills, for the flagship models on small cards."""

import io
import random
import re
from itertools import pairwise

import pytest
from rich.console import Console

from htserve.cli.plan_view import plan_json, print_plan
from htserve.errors import UserError
from htserve.planning import Options, host, make_plan, parse_cards
from htserve.planning.figures import FRONT_RAM_BYTES, GIB, RANK_RAM_BYTES
from tests.builders.synthetic import QWEN_35B_A3B, Shape
from tests.offload.spilling import spilling

QWEN_122B = Shape(48, 3072, 1024, 32, 2, 256, 16, 64, 128, 248_320, 262_144, n_experts=256)


def plan_on(checkpoint, cards, ram_gib=1e3, parked=(), **options):
    return make_plan(checkpoint, parse_cards(cards), Options(**options), parked, ram_bytes=ram_gib * GIB)


def ram_needed(plan):
    return FRONT_RAM_BYTES + sum(RANK_RAM_BYTES + rank.offload.host_bytes for rank in plan.ranks)


def in_host(rank):
    matrices = rank.layout.matrices.items()
    return {name for name, parts in matrices if any(it.start <= parts[0].offset < it.stop for it in rank.offload.host)}


def printed(plan):
    print_plan(plan, console := Console(file=io.StringIO(), width=200))
    return console.file.getvalue()


@pytest.mark.parametrize("card", ["RTX 4060", "RTX 3060", "RTX 5060 Ti"])
def test_both_flagships_reach_their_context_with_no_flags(header, card):
    sparse, dense = plan_on(header(shape=QWEN_35B_A3B), card), plan_on(header(), card)
    assert (sparse.context_length, dense.context_length) == (32_768, 16_384)
    assert sparse.drafter == dense.drafter == "mtp"
    assert all(name == "token_embd" or name.endswith("_exps") for name in in_host(sparse.ranks[0]))
    assert "token_embd" in in_host(dense.ranks[0]) and dense.ranks[0].offload.streaming.sublayers


def test_a_model_that_has_its_context_on_the_card_is_planned_as_without_offload(header):
    for checkpoint in header(), header(shape=QWEN_35B_A3B):
        assert plan_on(checkpoint, "RTX 3090") == plan_on(checkpoint, "RTX 3090", cpu_offload_gb=0)


def test_the_embedding_goes_first_and_a_longer_context_spills_more(header):
    assert in_host(plan_on(header(), "RTX 3090:18900").ranks[0]) == {"token_embd"}
    plans = [plan_on(header(), "RTX 3090:18900", context_length=n) for n in (4096, 40_000, 100_000)]
    assert [plan.context_length for plan in plans] == [4096, 40_000, 100_000]
    assert 0 == plans[0].ranks[0].offload.host_bytes < plans[1].ranks[0].offload.host_bytes
    assert plans[1].estimate.decode > plans[2].estimate.decode


@pytest.mark.parametrize(("shape", "cards", "ram_gib"), [(QWEN_122B, "RTX 3090", 59.5), (QWEN_35B_A3B, "RTX 3060", 16)])
def test_ram_and_cards_together_need_hold_the_file_only_once(header, shape, cards, ram_gib):
    plan = plan_on(header(shape=shape), cards, ram_gib)
    assert ram_needed(plan) <= ram_gib * GIB < plan.ranks[0].layout.n_bytes
    assert plan.context_length >= 32_768


def test_few_large_experts_leave_little_of_the_cache_unused(header):
    """As in Mixtral, one line for every layer is gigabytes."""
    (rank,) = plan_on(header(shape=QWEN_35B_A3B, n_experts=8, ffn=14336, mtp=False), "RTX 5060 Ti").ranks
    cache = rank.offload.expert_cache
    n_lines = sum(lines.n_own + lines.n_lent for lines in cache.blocks.values())
    assert n_lines / (8 * len(cache.blocks)) == pytest.approx(cache.n_bytes / cache.host_bytes, rel=0.03)


def test_the_plan_says_what_lives_where(header):
    plan = plan_on(header(shape=QWEN_35B_A3B), "RTX 3060@25")
    assert "the embedding; the experts of 41 layers" in printed(plan) and "25 GB/s (assumed)" in printed(plan)
    assert f"Needs {ram_needed(plan) / GIB:.1f} GiB of free RAM" in printed(plan)
    (rank,) = plan_json(plan)["ranks"]
    assert rank["host_bytes"] + rank["bytes"]["weights"] == plan.ranks[0].layout.n_bytes
    assert plan.estimate.decode > plan_on(header(shape=QWEN_35B_A3B), "RTX 3060@6").estimate.decode


@pytest.mark.parametrize(
    ("ram_gib", "options", "complaint"),
    [
        (8, {}, r"about 9\.\d GiB of its weights need RAM, and 8\.0 GiB are available.*at most 15\.\d GiB"),
        (64, {"cpu_offload_gb": 4.0}, r"--cpu-offload-gb allows 4\. Raise it, or use a file of at most 13\.\d GiB"),
        (64, {"cpu_offload_gb": 0.0}, "does not fit: card 0.*in RAM, which --cpu-offload-gb 0 rules out"),
        (64, {"gguf_kernels": "sgl"}, "in RAM, which --gguf-kernels sgl rules out"),
        (14, {"context_length": 262_144}, "lower --context-length, or use a file"),
        (64, {"cpu_offload_gb": -1.0}, "--cpu-offload-gb is -1"),
    ],
)
def test_too_little_ram_is_refused_with_the_figures(header, ram_gib, options, complaint):
    with pytest.raises(UserError, match=complaint):
        plan_on(header(shape=QWEN_35B_A3B), "RTX 3060", ram_gib, **options)


@pytest.mark.parametrize("cards", ["RTX 3060", "RTX 4060,RTX 4060"])
@pytest.mark.parametrize("shape", [{}, {"shape": QWEN_35B_A3B}])
def test_the_ram_that_a_refusal_names_is_enough(header, shape, cards):
    with pytest.raises(UserError) as refusal:
        plan_on(header(**shape), cards, ram_gib=2)
    (needed,) = re.findall(r"about ([\d.]+) GiB of its weights", str(refusal.value))
    assert plan_on(header(**shape), cards, cpu_offload_gb=float(needed)).offloads


def test_a_context_that_ram_cuts_short_comes_with_what_would_restore_it(header):
    short = plan_on(header(shape=QWEN_35B_A3B), "RTX 3060", 12.7)
    (more,) = re.findall(r"About ([\d.]+) GiB more RAM", printed(short))
    longer = plan_on(header(shape=QWEN_35B_A3B), "RTX 3060", 12.7 + float(more))
    assert short.context_length < 32_768 <= longer.context_length


def test_cache_lines_stay_aligned_when_the_stacks_are_padded(header):
    """Nine experts of two Q6_K tiles end off the layout's alignment. The copying kernel needs 16."""
    shape = Shape(n_layers=12, n_embd=256, ffn=32, n_experts=9)
    plan = plan_on(header(shape=shape, types=lambda name, dims: "F16" if dims[-1] % 256 else "Q6_K"), "RTX 3090")
    for share in 0.1, 0.15, 0.2:
        cache = spilling(plan, share).ranks[0].offload.expert_cache
        assert cache.own_bytes and cache.own_bytes % 16 == 0


def test_a_snapshot_without_offload_keeps_its_plan_until_the_user_leaves_it(header):
    old = plan_on(header(), "RTX 3090:18400", cpu_offload_gb=0)
    assert old.context_length < 16_384 <= plan_on(header(), "RTX 3090:18400").context_length
    kept = plan_on(header(), "RTX 3090:18400", parked=[old.sharing])
    assert (kept.ranks, kept.drafter) == (old.ranks, old.drafter)
    assert "--cpu-offload-gb auto leaves it" in printed(kept)
    left = plan_on(header(), "RTX 3090:18400", parked=[old.sharing], cpu_offload_gb="auto")
    assert left.offloads and plan_on(header(), "RTX 3090:18400", parked=[left.sharing, old.sharing]).offloads


@pytest.mark.parametrize("seed", range(12))
def test_any_rig_gets_a_plan_within_its_memory_or_a_refusal(header, seed):
    rng = random.Random(seed)
    n_cards, ram_gib = rng.choice([1, 1, 2, 3]), rng.choice([14, 24, 64])
    cards = ",".join(f"RTX 3060:{rng.randint(5000, 20_000 // n_cards + 1000)}" for _ in range(n_cards))
    ratio = tuple(rng.randint(1, 3) for _ in range(n_cards))
    options = rng.choice([{}, {"rank_tp_ratio": ratio}, {"rank_layer_ratio": ratio}, {"rank_kv_ratio": ratio}])
    try:
        plan = plan_on(header(**rng.choice([{}, {"shape": QWEN_35B_A3B}])), cards, ram_gib, **options)
    except UserError as refusal:
        assert ram_gib == 14 and "GiB" in str(refusal)
        return
    assert plan.context_length >= 16_384 and ram_needed(plan) <= ram_gib * GIB
    for rank in plan.ranks:
        assert rank.budget.total <= rank.card.free_bytes
        assert rank.budget.weights + rank.offload.host_bytes == rank.layout.n_bytes
        runs = sorted((run.start, run.stop) for run in rank.offload.host)
        assert all(stop <= start for (_, stop), (start, _) in pairwise(runs))
        assert not any(start <= it.offset < stop for it in rank.layout.vectors.values() for start, stop in runs)


@pytest.mark.parametrize(
    ("line", "files", "expected"),
    [
        ("0::/", {}, 50_000 << 10),
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "9000", "a/memory.current": "7000"}, 2000 + 300 + 40),
        ("0::/", {"memory.max": "9000", "memory.current": "1000"}, 8000 + 300 + 40),
        ("4:memory:/docker/x", {"memory/memory.limit_in_bytes": "9000", "memory/memory.usage_in_bytes": "5000"}, 4005),
    ],
)
def test_a_containers_limit_counts(tmp_path, monkeypatch, line, files, expected):
    statistics = "anon 1\nactive_file 300\ninactive_file 40\ntotal_active_file 2\ntotal_inactive_file 3\n"
    files = files | {"meminfo": "MemFree: 1 kB\nMemAvailable:   50000 kB\n", "self/cgroup": f"1:cpu:/x\n{line}\n"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        (tmp_path / name).with_name("memory.stat").write_text(statistics)
    monkeypatch.setattr(host, "PROC", tmp_path)
    monkeypatch.setattr(host, "CGROUPS", tmp_path)
    assert host.available_host_bytes() == expected
