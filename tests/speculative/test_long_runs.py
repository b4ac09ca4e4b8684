"""On a card and in its graphs, no drafter changes a token of a long run, alone, in a batch or in a split."""

import functools

import httpx
import pytest

from tests.builders.drafters import N_VOCAB, build_drafter
from tests.builders.gemma4 import build_assistant, build_gemma4
from tests.builders.synthetic import build_quick
from tests.driving import Driver, plan_for
from tests.models.logprobs import complete
from tests.offload.spilling import bound_by_misses
from tests.serving import placed, serving

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

N_REQUESTS, N_TOKENS = 8, 1250
N_SPLIT_TOKENS = 20  # ranks that share a card take about 4 ms an exchange, and a draft has several
POOLS = {"context_length": 2048, "max_total_tokens": 2048 * N_REQUESTS, "max_running_requests": N_REQUESTS}

FEW = dict.fromkeys(range(270, 274), 100.0)  # among so few tokens even a random drafter is often right
SAMPLINGS = [
    {"temperature": 2.0, "logit_bias": FEW},
    {"temperature": 0.0, "logit_bias": FEW, "frequency_penalty": 0.3},
    {"temperature": 0.0},
    {"temperature": 1.0, "logit_bias": FEW, "top_k": 3, "repetition_penalty": 1.1},
    {"temperature": 0.8, "top_k": 20, "top_p": 0.9},
    {"temperature": 0.0, "logit_bias": FEW},
    {"temperature": 2.0, "logit_bias": FEW, "min_p": 0.05},
    {"temperature": 0.0, "presence_penalty": 0.5},
]
# Short, so that every plan takes a prompt through the same matmul.
REQUESTS = [(list(range(280 + index, 281 + 2 * index)), it | {"seed": index}) for index, it in enumerate(SAMPLINGS)]

FILES = {
    "hybrid": functools.partial(build_quick, n_vocab=N_VOCAB, noise=0.4),
    "sparse": functools.partial(build_quick, n_vocab=N_VOCAB, noise=0.4, ffn=64, n_experts=16),
    "small": functools.partial(build_quick, n_vocab=N_VOCAB, noise=0.3, mtp=False),
    "gemma4": build_gemma4,
    "assistant": build_assistant,
    **{it: functools.partial(build_drafter, case=it, quant="Q8_0") for it in ("dflash", "dspark", "dflash2")},
    "eagle3": functools.partial(build_drafter, case="eagle3-normed", quant="Q8_0"),
}
CASES = {  # the model, the algorithm, the drafter's file, the drafts, and the guesses at each
    "mtp": ("hybrid", "mtp", None, 15, 1),
    "ngram": ("hybrid", "ngram", None, 15, 1),
    "eagle3": ("hybrid", "eagle3", "eagle3", 15, 1),
    "dflash": ("hybrid", "dflash", "dflash", 15, 1),
    "dspark": ("hybrid", "dspark", "dspark", 15, 1),
    "dflash2": ("hybrid", "dflash", "dflash2", 15, 1),
    "standalone": ("hybrid", "standalone", "small", 15, 1),
    "assistant": ("gemma4", "mtp", "assistant", 15, 1),
    "mtp-tree": ("hybrid", "mtp", None, 7, 2),
    "auto-tree": ("hybrid", "auto", None, None, 2),
    "eagle3-tree": ("hybrid", "eagle3", "eagle3", 5, 3),
    "standalone-tree": ("hybrid", "standalone", "small", 3, 4),
    "assistant-tree": ("gemma4", "mtp", "assistant", 5, 3),
    "offloaded-tree": ("sparse", "mtp", None, 7, 2),
}
SPLITS = {
    "tensors": ("--rank-tp-ratio", "2,1,1"),
    "stages": ("--rank-layer-ratio", "1,2,1"),
    "kv": ("--rank-tp-ratio", "1,1", "--rank-kv-ratio", "1,15"),
}
SPLIT_CASES = [
    (split, case) for split in ("tensors", "stages") for case in ("mtp", "dflash", "mtp-tree", "eagle3-tree")
]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return functools.cache(lambda name: FILES[name](tmp_path_factory.mktemp(name) / "model.gguf"))


def options_of(case, file):
    _, algorithm, drafter, depth, topk = CASES[case]
    chosen = {"speculative_algorithm": algorithm, "speculative_draft_model_path": drafter and str(file(drafter))}
    return chosen | {"speculative_num_steps": depth, "speculative_eagle_topk": topk}


def tokens_of(driver, together):
    replies = {}
    for prompt, sampling in REQUESTS:
        driver.submit(prompt, N_TOKENS, **sampling)
        driver.runner.launch(driver.scheduler.prefill())  # a pass of its own, since prefill is not batch-invariant
        replies |= {} if together else driver.finish()
    return [reply.tokens for _, reply in sorted((replies | driver.finish()).items())]


@pytest.fixture(scope="module")
def plain(file, gpu):
    return functools.cache(lambda model: tokens_of(Driver(file(model), gpu, **POOLS), together=False))


@pytest.mark.parametrize("together", [False, True], ids=["alone", "together"])
@pytest.mark.parametrize("case", CASES)
def test_ten_thousand_tokens_are_those_of_plain_decoding(file, plain, gpu, case, together):
    expected, path = plain(model := CASES[case][0]), file(model)
    plan = plan_for(path, gpu, **POOLS, **options_of(case, file))
    driver = Driver(path, gpu, plan=bound_by_misses(plan) if case.startswith("offloaded") else plan)
    assert tokens_of(driver, together) == expected
    assert sum(map(len, expected)) == N_REQUESTS * N_TOKENS
    assert 0 < driver.scheduler.load.accepted < driver.scheduler.load.drafted


def served(path, split, **options):
    """The tokens of three requests, and how many of them were drafts."""
    flags = [it for name, value in options.items() if value for it in ("--" + name.replace("_", "-"), value)]
    with serving(path, *placed(*SPLITS[split]), "--max-running-requests", 1, "--context-length", 256, *flags) as server:
        completions = [complete(server, prompt, max_tokens=N_SPLIT_TOKENS, **it) for prompt, it in REQUESTS[:3]]
        n_accepted = httpx.get(f"{server.url}/status", trust_env=False).json()["speculation"]["accepted"]
    return [completion["choices"][0]["token_ids"] for completion in completions], n_accepted


@pytest.fixture(scope="module")
def served_plainly(file):
    return functools.cache(lambda split: served(file("hybrid"), split, speculative_algorithm="none")[0])


@pytest.mark.parametrize(("split", "case"), [*SPLIT_CASES, ("kv", "mtp-tree")])
def test_so_are_those_of_a_split(file, served_plainly, split, case):
    tokens, n_accepted = served(file("hybrid"), split, **options_of(case, file))
    assert tokens == served_plainly(split) and n_accepted
