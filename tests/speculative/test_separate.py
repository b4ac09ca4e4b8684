"""Drafters in files of their own draft what llama.cpp drafts, and change no token."""

import json

import pytest

from tests.builders import models
from tests.builders.drafters import CASES, N_VOCAB, build_drafter
from tests.builders.seeded import prompt_of
from tests.builders.synthetic import build_quick
from tests.comparing import max_error
from tests.driving import ON_CPU, Driver
from tests.speculative import oracle
from tests.speculative.watching import watch_chances, watch_windows
from tests.threads import generate_together, split_drivers
from tests.tiers import slow_except

EXPECTED = json.loads(oracle.RECORD.read_text())
SAMPLED = {"temperature": 0.8, "seed": 1, "top_k": 20, "frequency_penalty": 0.2}
SPLITS = {"tensors": {"rank_tp_ratio": (2, 1, 1)}, "layers": {"rank_layer_ratio": (1, 2, 1)}}
SPLITS["kv"] = {"rank_tp_ratio": (1, 1), "rank_kv_ratio": (1, 2)}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return oracle.build_target(tmp_path_factory.mktemp("target") / "model.gguf")


def drafting(path, depth=oracle.DEPTH):
    return {"speculative_algorithm": "auto", "speculative_draft_model_path": str(path), "speculative_num_steps": depth}


def windows_of(steps):
    return [step["window"] for step in steps]


@pytest.mark.parametrize("case", slow_except(CASES, "eagle3", "dflash"))
def test_the_drafts_and_their_probabilities_are_llama_cpps(tmp_path, target, monkeypatch, case):
    driver = Driver(target, changes={"chunk_tokens": 32}, **drafting(build_drafter(tmp_path / "draft.gguf", case)))
    windows, chances = watch_windows(driver), watch_chances(monkeypatch)
    for prompt, steps in zip(oracle.PROMPTS, EXPECTED[case], strict=True):
        chances.clear(), windows.clear()
        driver.generate(prompt, 20)
        assert windows[: oracle.N_STEPS] == windows_of(steps)
        if expected := [chance for step in steps for chance in step["chances"]]:
            assert max_error(chances[: len(expected)], expected) < 0.003


@pytest.mark.parametrize("case", slow_except(CASES, "eagle3"))
@pytest.mark.parametrize("split", slow_except(SPLITS, "layers"))
def test_a_split_drafts_the_same(tmp_path, target, case, split):
    drivers = split_drivers(target, **drafting(build_drafter(tmp_path / "draft.gguf", case)), **SPLITS[split])
    windows = watch_windows(drivers[0])
    generate_together(drivers, oracle.PROMPTS[1], 15)
    assert windows[: oracle.N_STEPS] == windows_of(EXPECTED[case][1])


@pytest.mark.slow
@pytest.mark.parametrize("case", ["eagle3", "dflash-gemma", "dspark", "dspark-reduced", "dflash2"])
def test_kernels_draft_nearly_the_same_and_change_no_token(tmp_path, target, gpu, case):
    """They round more, which may flip a near tie, and then all that follows from it."""
    driver = Driver(target, gpu, **drafting(build_drafter(tmp_path / "draft.gguf", case)))
    windows, n_tokens = watch_windows(driver), 200 if gpu.device.type == "cuda" else 11
    tokens = driver.generate(oracle.PROMPTS[0], n_tokens).tokens
    assert tokens == Driver(target, gpu).generate(oracle.PROMPTS[0], n_tokens).tokens
    assert windows[0][:6] == EXPECTED[case][0][0]["window"][:6]


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """Models that differ in their layers. Their embedding rules, so they often agree."""
    folder = tmp_path_factory.mktemp("family")
    sizes = {"large": {"n_layers": 8}, "small": {"n_layers": 4}}
    return {name: build_quick(folder / f"{name}.gguf", n_vocab=N_VOCAB, noise=0.15, **it) for name, it in sizes.items()}


def replies(driver, together):
    got = {}
    for prompt, sampling in zip(oracle.PROMPTS, [{}, SAMPLED, {}], strict=True):
        driver.submit(prompt, 24, **sampling)
        got |= {} if together else driver.finish()
    return [reply.tokens for _, reply in sorted((got | driver.finish()).items())]


@pytest.mark.parametrize("case", slow_except(["small", *CASES], "small", "dspark"))
def test_the_cpus_kernels_give_the_same_tokens_with_15_drafts(tmp_path, family, case):
    drafter = family.get(case) or build_drafter(tmp_path / "draft.gguf", case, "Q8_0")
    driver = Driver(family["large"], **ON_CPU, **drafting(drafter, 15))
    assert replies(driver, together=True) == replies(Driver(family["large"], **ON_CPU), together=False)
    assert driver.scheduler.load.drafted and (case != "small" or driver.scheduler.load.accepted > 10)


@pytest.mark.parametrize("on_kernels", slow_except([False, True], False))
def test_a_small_hybrid_model_drafts_what_it_would_say_alone(tmp_path, gpu, on_kernels):
    """After accepted drafts and rejected ones, which its own recurrent state must follow."""
    small = build_quick(tmp_path / "small.gguf", n_vocab=N_VOCAB, noise=0.5, n_embd=64)
    large = build_quick(tmp_path / "large.gguf", n_vocab=N_VOCAB, noise=0.55, n_embd=64)
    device, prompt = gpu if on_kernels else None, oracle.PROMPTS[0]
    driver, alone = Driver(large, device, **drafting(small, 4)), Driver(small, device)
    windows = watch_windows(driver, with_history=True)
    driver.generate(prompt, 12 if on_kernels else 30)
    assert 0 < driver.scheduler.load.accepted < driver.scheduler.load.drafted
    for history, drafts in windows:
        assert drafts == alone.generate(history, 4).tokens[: len(drafts)]


@pytest.mark.parametrize("case", slow_except(["mtp", "eagle3", "dflash", "small"], "mtp", "eagle3"))
@pytest.mark.parametrize("n_shared", slow_except([37, 64, 65], 65))
def test_a_prefix_hit_changes_no_draft_of_a_model_without_slots(tmp_path, monkeypatch, case, n_shared):
    path = tmp_path / "model.gguf"
    model = models.build(path=path, **models.CASES["deepseek-v3" if case == "mtp" else "llama"])
    if case == "mtp":
        options = {"speculative_algorithm": "mtp"}
    elif case == "small":
        options = drafting(path, 3)
    else:
        sizes = {"n_vocab": model.config.vocab_size, "target_layers": [0, 1, 1][: 2 + (case == "eagle3")]}
        options = drafting(build_drafter(tmp_path / "draft.gguf", case, **sizes), 3)
    first, cold, warm = prompt_of(100), Driver(path, **options), Driver(path, **options)
    prompt = [*first[:n_shared], *reversed(first[-3:])]
    warm.generate(first, 1, branch_points=[n_shared])
    chances = watch_chances(monkeypatch)
    assert cold.generate(prompt, 5).n_cached == 0
    expected, chances[:] = list(chances), []
    assert warm.generate(prompt, 5).n_cached >= n_shared - 1
    assert max_error(chances, expected) < 0.002
