"""Every kind of split, as real processes behind a real server, against transformers and against itself."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.builders import models
from tests.builders.seeded import prompt_of
from tests.models.logprobs import SERVED, complete, completion_error
from tests.serving import placed, serving
from tests.tiers import slow_except
from tests.twins import unrounded

SPLITS = {
    "tensors": ("qwen35", "--rank-tp-ratio", "2,1,1"),
    "more ranks than heads": ("qwen35", "--rank-tp-ratio", "3,1,2,1,1"),
    "vocabulary": ("qwen2", "--rank-tp-ratio", "1,4", "--rank-vocab-ratio", "9,1"),
    "kv": ("qwen35", "--rank-tp-ratio", "30,1,1", "--rank-kv-ratio", "1,2,4"),
    "layers": ("qwen35", "--rank-layer-ratio", "1,2,1"),
    "grid": ("qwen35moe", "--rank-layer-ratio", "1,2", "--rank-tp-ratio", "1/1,2", "--speculative-algorithm", "mtp"),
}
REQUESTS = [
    (prompt_of(300), {"temperature": 0}),
    (prompt_of(40), {"top_k": 30, "top_p": 0.9, "frequency_penalty": 0.5, "logit_bias": {"599": 2}}),
    (prompt_of(1), {"seed": 2}),
]


def serving_split(path, *flags):
    return serving(path, *placed(*flags), "--max-running-requests", 4, command=unrounded(path))


@pytest.mark.parametrize("name", slow_except(SPLITS, "kv"))
def test_a_split_gives_the_models_logprobs(tmp_path, name):
    case, *flags = SPLITS[name]
    model = models.build(path=tmp_path / "model.gguf", **models.CASES[case])
    with serving_split(tmp_path / "model.gguf", *flags) as server, ThreadPoolExecutor() as pool:
        completions = [pool.submit(complete, server, prompt, **fields) for prompt, fields in REQUESTS]
    for (prompt, _), completion in zip(REQUESTS, completions, strict=True):
        assert completion_error(model, prompt, completion.result()) < SERVED


@pytest.mark.slow
def test_a_plan_repeats_its_tokens_with_drafts_or_without(tmp_path):
    models.build(path=tmp_path / "model.gguf", **models.CASES["qwen35"])
    runs = []
    for algorithm in "none", "mtp":
        flags = "--rank-tp-ratio", "2,1", "--speculative-algorithm", algorithm
        with serving_split(tmp_path / "model.gguf", *flags) as server:
            runs.append([complete(server, prompt, **fields)["choices"][0]["token_ids"] for prompt, fields in REQUESTS])
    assert runs[0] == runs[1]
