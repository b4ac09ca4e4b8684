"""Every kind of split, as real processes behind a real server, against transformers and against itself."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
import torch

from tests.builders import models
from tests.serving import serving

SPLITS = {
    "tensors": ("qwen35", "--rank-tp-ratio", "2,1,1"),
    "more ranks than heads": ("qwen35", "--rank-tp-ratio", "3,1,2,1,1"),
    "vocabulary": ("qwen2", "--rank-tp-ratio", "1,4", "--rank-vocab-ratio", "9,1"),
    "kv": ("qwen35", "--rank-tp-ratio", "30,1,1", "--rank-kv-ratio", "1,2,4"),
    "layers": ("qwen35", "--rank-layer-ratio", "1,2,1"),
}
REQUESTS = [
    (300, {"temperature": 0}),
    (40, {"temperature": 1, "top_k": 30, "top_p": 0.9, "seed": 1, "frequency_penalty": 0.5, "logit_bias": {"599": 2}}),
    (1, {"temperature": 1, "seed": 2}),
]


def serving_split(path, *flags):
    """Ranks share the first card if there is one."""
    n_ranks = flags[1].count(",") + 1
    place = ("--rank-gpu-id", ",".join("0" * n_ranks)) if torch.cuda.is_available() else ("--device", "cpu")
    return serving(path, *flags, *place, "--max-running-requests", 4)


def complete(url, length, fields):
    prompt = np.random.default_rng(length).integers(0, 590, length).tolist()
    body = {"prompt": prompt, "max_tokens": 10, "ignore_eos": True, "logprobs": 3, **fields}
    body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
    reply = httpx.post(f"{url}/v1/completions", json=body, timeout=300).raise_for_status().json()
    return prompt, reply["choices"][0]


@pytest.mark.parametrize("name", SPLITS)
def test_a_split_gives_the_models_logprobs(tmp_path, name):
    case, *flags = SPLITS[name]
    model = models.build(path=tmp_path / "model.gguf", **models.CASES[case])
    with serving_split(tmp_path / "model.gguf", *flags) as server, ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda request: complete(server.url, *request), REQUESTS))
    for prompt, choice in replies:
        expected = models.logits(model, prompt + choice["token_ids"]).log_softmax(-1)[len(prompt) - 1 : -1]
        for row, top in zip(expected, choice["logprobs"]["top_logprobs"], strict=True):
            assert max(top.values()) == pytest.approx(row.max().item(), abs=0.06)
            assert top == pytest.approx({key: row[int(key.removeprefix("token_id:"))].item() for key in top}, abs=0.06)


def test_a_plan_repeats_its_tokens_with_drafts_or_without(tmp_path):
    models.build(path=tmp_path / "model.gguf", **models.CASES["qwen35"])
    runs = []
    for algorithm in "none", "mtp":
        flags = "--rank-tp-ratio", "2,1", "--speculative-algorithm", algorithm
        with serving_split(tmp_path / "model.gguf", *flags) as server:
            runs.append([complete(server.url, *request)[1]["token_ids"] for request in REQUESTS])
    assert runs[0] == runs[1]
