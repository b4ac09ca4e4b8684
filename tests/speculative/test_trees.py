"""A tree changes no token and, on kernels, no bit: a leaf's own row, and all that later reads what it left."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from htserve.checkpoint import open_checkpoint
from htserve.errors import UserError
from htserve.hibernate.manifest import cache_layout
from htserve.messages import Constraint
from htserve.text.lark import Rules
from htserve.text.masks import MaskFactory
from htserve.text.tokenizer import load_tokenizer
from tests.builders import models
from tests.builders.drafters import N_VOCAB, build_drafter
from tests.builders.gemma4 import build_assistant, build_gemma4
from tests.builders.seeded import prompt_of
from tests.builders.synthetic import build_quick, change_attention
from tests.comparing import max_error
from tests.driving import ON_CPU, Driver, plan_for
from tests.offload.spilling import spilling
from tests.speculative.watching import watch_grafts
from tests.threads import generate_together, split_drivers
from tests.tiers import slow_except

# Among so few tokens even a random drafter is often right, by its draft or by a leaf.
FEW = {"logit_bias": dict.fromkeys(range(270, 274), 60.0), "top_logprobs": 2}
SAMPLINGS = [
    FEW | {"temperature": 3.0, "seed": 1},
    FEW | {"frequency_penalty": 0.3, "repetition_penalty": 1.05},
    FEW | {"temperature": 2.0, "seed": 2, "top_k": 3, "presence_penalty": 1.0},
]
PROMPTS = [[256 + (7 * index + length) % 60 for index in range(length)] for length in (58, 27, 1)]  # near tiles' ends
SPLITS = {"tensors": {"rank_tp_ratio": (2, 1, 1)}, "layers": {"rank_layer_ratio": (1, 2, 1)}}
SPLITS["kv"] = {"rank_tp_ratio": (1, 1), "rank_kv_ratio": (1, 2)}


def tree(depth=3, topk=3, drafter=None):
    path = drafter and str(drafter)
    chosen = {"speculative_algorithm": "auto", "speculative_draft_model_path": path}
    return chosen | {"speculative_num_steps": depth, "speculative_eagle_topk": topk}


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    return build_quick(tmp_path_factory.mktemp("quick") / "model.gguf", n_vocab=N_VOCAB, noise=1.0)


def replies(driver, n_tokens, n_requests=3):
    """Each prompt has a pass of its own, since prefill is not batch-invariant. Then they decode together."""
    for prompt, sampling in list(zip(PROMPTS, SAMPLINGS, strict=True))[:n_requests]:
        driver.submit(prompt, n_tokens, **sampling)
        driver.runner.launch(driver.scheduler.prefill())
    return [reply for _, reply in sorted(driver.finish().items())]


def assert_same(got, expected, exactly):
    assert [reply.tokens for reply in got] == [reply.tokens for reply in expected]
    chosen = [[step.chosen for reply in each for step in reply.logprobs] for each in (got, expected)]
    assert got == expected if exactly else max_error(*chosen) < 0.02


def assert_like_plain(path, gpu, options, n_tokens, exactly=True, n_requests=3, **common):
    driver = Driver(path, gpu, **common, **options)
    grafts = watch_grafts(driver)
    plain = replies(Driver(path, gpu, **common), n_tokens, n_requests)
    assert_same(replies(driver, n_tokens, n_requests), plain, exactly)
    assert len(grafts) > 1
    return grafts


@pytest.mark.parametrize(("depth", "topk"), slow_except([(3, 3), (7, 2), (1, 15)], (3, 3)))
@pytest.mark.parametrize("on_cpu", [False, True])
def test_a_hybrid_model_says_the_same_on_the_twins_and_the_cpu(quick, on_cpu, depth, topk):
    grafts = assert_like_plain(quick, None, tree(depth, topk), 24, exactly=on_cpu, **ON_CPU if on_cpu else {})
    assert len(set(grafts)) >= min(depth, 2)


@pytest.mark.slow
def test_steps_of_any_depth_follow_each_other(quick):
    driver = Driver(quick, changes={"draft_depths": (0, 1, 3)}, **ON_CPU, **tree())
    driver.scheduler.choose_depth = itertools.cycle([3, 0, 1, 1, 3]).__next__
    grafts = watch_grafts(driver)
    assert_same(replies(driver, 40), replies(Driver(quick, **ON_CPU), 40), exactly=True)
    assert len(grafts) > 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("depth", "topk", "kv_dtype", "window", "shape"),
    [
        (3, 3, "f16", None, {}),
        (7, 2, "q4_0", 20, {}),
        (5, 3, "q8_0", None, {"n_heads": 12, "n_kv_heads": 1, "n_experts": 4}),  # its queries fill two blocks
        (3, 2, "f16", None, {"n_heads": 2, "n_kv_heads": 1, "head_dim": 512, "gdn_dim": 64}),
    ],
)
def test_so_it_does_on_a_cards_kernels(tmp_path, monkeypatch, gpu, depth, topk, kv_dtype, window, shape):
    change_attention(monkeypatch, window=window)
    path = build_quick(tmp_path / "model.gguf", n_vocab=N_VOCAB, noise=1.0, n_embd=64, ffn=64, **shape)
    n_tokens = 200 if gpu.device.type == "cuda" else 14
    assert_like_plain(path, gpu, tree(depth, topk), n_tokens, kv_cache_dtype=kv_dtype)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["twins", "cpu", "kernels"])
def test_so_does_latent_attention_with_experts(tmp_path, gpu, device):
    models.build(path=tmp_path / "model.gguf", config={"num_hidden_layers": 2}, **models.CASES["deepseek-v3"])
    common, card = ON_CPU if device == "cpu" else {}, gpu if device == "kernels" else None
    assert_like_plain(tmp_path / "model.gguf", card, tree(), 12, exactly=device != "twins", **common)


@pytest.mark.slow
@pytest.mark.parametrize("on_cpu", [False, True])
def test_so_do_sliding_windows(quick, monkeypatch, on_cpu):
    change_attention(monkeypatch, window=16)
    common = {"kv_cache_dtype": "q8_0"} | (ON_CPU if on_cpu else {})
    assert_like_plain(quick, None, tree(7, 2), 40, exactly=on_cpu, **common)


@pytest.mark.slow
@pytest.mark.parametrize("on_kernels", [False, True])
def test_so_do_layers_that_share_their_kv_under_gemmas_assistant(tmp_path, gpu, on_kernels):
    path, options = build_gemma4(tmp_path / "model.gguf"), tree(drafter=build_assistant(tmp_path / "draft.gguf"))
    assert_like_plain(path, gpu if on_kernels else None, options, 10, n_requests=2, **{} if on_kernels else ON_CPU)


@pytest.mark.parametrize("kind", slow_except(["eagle3-normed", "small"], "eagle3-normed"))
def test_separate_drafters_make_trees(tmp_path, quick, kind):
    path = tmp_path / "draft.gguf"
    drafter = build_quick(path, n_vocab=N_VOCAB, seed=1) if kind == "small" else build_drafter(path, kind)
    assert_like_plain(quick, None, tree(drafter=drafter), 16, **ON_CPU)


@pytest.mark.parametrize("on_cpu", slow_except([False, True], True))
@pytest.mark.parametrize("split", slow_except(SPLITS, "kv"))
def test_a_split_says_the_same_with_a_tree(quick, split, on_cpu):
    runs = []
    for options in {}, tree():
        drivers = split_drivers(quick, **SPLITS[split], **options, **ON_CPU if on_cpu else {})
        grafts = watch_grafts(drivers[0])
        with ThreadPoolExecutor(len(drivers)) as threads:
            runs.append(next(threads.map(lambda driver: replies(driver, 16, 2), drivers)))
    assert_same(*runs, exactly=on_cpu)
    assert len(grafts) > 1


@pytest.mark.slow
def test_kernels_put_a_leaf_on_the_rank_that_caches_its_position(quick, gpu):
    runs = []
    for options in {}, tree():
        drivers = split_drivers(quick, gpu, **SPLITS["kv"], **options)
        grafts, length = watch_grafts(drivers[0]), drivers[0].plan.ranks[1].page_share.start - 6
        runs.append([generate_together(drivers, (PROMPTS[0] * 4)[:length], 14, **SAMPLINGS[0])])
    assert_same(*runs, exactly=True)
    assert len(grafts) > 1


@pytest.mark.slow
def test_offloaded_experts_change_no_bit_of_a_tree(tmp_path, gpu):
    path = build_quick(tmp_path / "model.gguf", n_vocab=N_VOCAB, noise=1.0, n_embd=64, ffn=64, n_experts=8)
    driver = Driver(path, gpu, plan=spilling(plan_for(path, gpu, **tree(2, 4)), 1.0))
    grafts = watch_grafts(driver)
    assert_same(replies(driver, 14), replies(Driver(path, gpu), 14), exactly=True)
    assert grafts and driver.plan.ranks[0].offload.expert_cache.blocks


@pytest.mark.slow
def test_guesses_are_ranked_as_transformers_layers_rank_them(tmp_path):
    """After a graft too, which must leave the MTP layer the leaf's KV and hidden state."""
    model = models.build(path=tmp_path / "model.gguf", **models.CASES["qwen35"])
    driver, seen = Driver(tmp_path / "model.gguf", **tree(2, 3)), []
    grafts, requests, window = watch_grafts(driver), driver.ctx.requests, driver.ctx.batches.window

    def spy(req_indices, drafts, start, stop):
        record = requests.host_records[req_indices[0]]
        if stop == 3 and record["length"] + 2 < record["limit"]:
            tokens = requests.history[req_indices[0], : record["length"] + 1].tolist()
            seen.append((tokens, drafts[0, [0, 2, 3]].tolist()))
        return window(req_indices, drafts, start, stop)

    driver.ctx.batches.window = spy
    driver.generate(prompt_of(5), 16, **FEW)
    assert len(grafts) > 1 and seen
    for tokens, guesses in seen:
        assert guesses == (270 + models.draft_logits(model, tokens)[-1, 270:274].topk(3).indices).tolist()


@pytest.mark.parametrize("awaits", slow_except([False, True], False))
def test_a_grammar_holds_leaves_too(quick, awaits):
    """Each digit allows few after it, so a leaf without a mask of its own would go astray."""
    tokenizer = load_tokenizer(open_checkpoint(quick))
    digits = [tokenizer.encode(digit)[0] for digit in "1234"]
    constraint = Constraint(Rules({}).compile("/((12|21)(34|43))+/"), after_token=digits[2] if awaits else None)
    biases = {"logit_bias": dict.fromkeys(digits, 90.0), "temperature": 3.0, "constraint": constraint}
    drivers = Driver(quick, **ON_CPU), Driver(quick, **ON_CPU, **tree(3, 4))
    grafts = watch_grafts(drivers[1])
    for driver in drivers:
        for seed in range(15):
            driver.submit([260 + seed], 8, seed=seed, **biases)
    plain, drafted = ({id: reply.tokens for id, reply in driver.finish().items()} for driver in drivers)
    assert drafted == plain and len(grafts) > 5


def test_a_leafs_mask_is_that_of_a_chain_that_ends_in_it(quick):
    """Also where the leaf is the token after which the grammar binds."""
    tokenizer, rng = load_tokenizer(checkpoint := open_checkpoint(quick)), random.Random(0)
    tokens = [*(tokenizer.encode(digit)[0] for digit in "123"), tokenizer.eos]
    factory, grammar = MaskFactory(checkpoint), Rules({}).compile("/(12|21|3)+/")
    for after_token in [None, tokens[2]] * 20:
        matcher, drafts = factory.matcher(Constraint(grammar, after_token=after_token), []), rng.choices(tokens, k=3)
        leaves = [[token for token in tokens if token != draft] for draft in drafts]
        of_chain, of_path, of_leaves = (np.full((*rows, N_VOCAB // 32), -1, np.int32) for rows in ([4], [4], [3, 3]))
        matcher.fill(drafts, of_chain, leaves, of_leaves)
        for level, sibling in np.ndindex(3, 3):
            matcher.fill([*drafts[:level], leaves[level][sibling]], of_path[: level + 2])
            assert (of_path[: level + 1] == of_chain[: level + 1]).all()
            assert (of_path[level + 1] == of_leaves[level, sibling]).all()


@pytest.mark.slow
def test_a_cpu_stage_takes_a_trees_rows(quick, gpu):
    assert_like_plain(quick, gpu, tree(2, 4), 10, n_requests=2, device="cuda+cpu", cpu_offload_gb=1.0)


def test_the_next_turn_starts_from_a_grafted_leaf(quick):
    """Some of these replies end just after one, which the cached state then has yet to replay."""
    plain, driver = Driver(quick, **ON_CPU), Driver(quick, **ON_CPU, **tree(1, 4))
    grafts = watch_grafts(driver)
    for seed in range(4):
        turns, prompt = [], [300 + seed, *PROMPTS[0], *PROMPTS[1]]
        for each in plain, driver:
            answer = each.generate(prompt, 3, **SAMPLINGS[0] | {"seed": seed}).tokens
            turns.append(each.generate([*prompt, *answer, 300], 2, **FEW))
        assert turns[0] == turns[1] and turns[1].n_cached == len(prompt) + 2
    assert grafts


def test_a_tree_moves_no_cache_and_the_plan_counts_its_leaves(quick):
    driver, chain = Driver(quick, **tree()), plan_for(quick, **tree(topk=1))
    assert cache_layout(driver.plan) == cache_layout(chain)
    n_bytes = sum(home.leaves.nbytes for home in driver.ctx.caches.leaf_rows.homes)
    assert driver.plan.ranks[0].budget.tables - chain.ranks[0].budget.tables == n_bytes > 0


def test_depths_shrink_to_what_a_window_holds(quick, gpu):
    assert plan_for(quick, gpu, **tree(None, 3)).draft_depths == (0, 1, 3, 5)
    assert plan_for(quick, **tree(None, 7) | {"speculative_algorithm": "mtp"}).draft_depths == (2,)


def test_what_cannot_be_a_tree_is_refused(tmp_path, quick):
    refused = {
        "makes 16 guesses": tree(4, 4),
        "1 to 15": tree(1, 16),
        "this one is dflash": tree(drafter=build_drafter(tmp_path / "draft.gguf", "dflash")),
        "this one is ngram": tree() | {"speculative_algorithm": "ngram"},
        "there is none": tree() | {"speculative_algorithm": "none"},
    }
    for reason, options in refused.items():
        with pytest.raises(UserError, match=reason):
            plan_for(quick, **options)
