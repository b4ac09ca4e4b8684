"""Every dense architecture against transformers, through chunked prefill and decoding."""

import numpy as np
import pytest

from tests.builders import models
from tests.driving import Driver

DENSE = [name for name, case in models.CASES.items() if case["architecture"] in ("llama", "qwen2", "qwen3", "qwen35")]


def worst_error(model, prompt, reply):
    expected = models.logits(model, prompt + reply.tokens).log_softmax(-1)[len(prompt) - 1 :]
    return max(
        abs(logprob - row[token].item())
        for row, chosen, step in zip(expected, reply.tokens, reply.logprobs, strict=False)
        for token, logprob in [(chosen, step.chosen), *step.top]
    )


def prompt_of(length, seed=0):
    return np.random.default_rng(seed).integers(0, 600, length).tolist()


@pytest.mark.parametrize("name", DENSE)
def test_twins_match_transformers(tmp_path, name):
    model = models.build(path=tmp_path / "model.gguf", **models.CASES[name])
    driver, prompt = Driver(tmp_path / "model.gguf", changes={"chunk_tokens": 50}), prompt_of(125)
    reply = driver.generate(prompt, 8, temperature=1.0, top_logprobs=5)
    assert len(reply.logprobs) == 8 and worst_error(model, prompt, reply) < 0.02


@pytest.mark.parametrize("name", ["llama-linear", "qwen2", "qwen3", "qwen35"])
def test_kernels_match_transformers(tmp_path, gpu, name):
    """The long prompt goes through cuBLAS, and the short ones share a pass of the fixed-order kernel."""
    model = models.build(path=tmp_path / "model.gguf", **models.CASES[name])
    driver = Driver(tmp_path / "model.gguf", gpu, changes={"chunk_tokens": 280})
    prompts = [prompt_of(length, seed=length) for length in (290, 1, 21)]
    prompts = {driver.submit(prompt, 3, temperature=1.0, top_logprobs=5): prompt for prompt in prompts}
    for id, reply in driver.finish().items():
        assert worst_error(model, prompts[id], reply) < 0.06


def test_8_bit_kv_stays_close(tmp_path):
    model = models.build(path=tmp_path / "model.gguf", **models.CASES["qwen3"])
    prompt = prompt_of(100)
    reply = Driver(tmp_path / "model.gguf", kv_cache_dtype="q8_0").generate(prompt, 8, top_logprobs=5)
    assert 1e-3 < worst_error(model, prompt, reply) < 0.15
