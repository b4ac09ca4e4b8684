"""Every dense architecture against transformers, through chunked prefill and decoding."""

import pytest

from tests.builders import models
from tests.builders.seeded import prompt_of
from tests.driving import Driver
from tests.models.logprobs import KERNELS, TWINS, reply_error
from tests.tiers import slow_except


@pytest.mark.parametrize("name", models.DENSE)
def test_twins_match_transformers(tmp_path, name):
    model = models.build(path=tmp_path / "model.gguf", **models.CASES[name])
    driver, prompt = Driver(tmp_path / "model.gguf", changes={"chunk_tokens": 50}), prompt_of(125)
    reply = driver.generate(prompt, 8, temperature=1.0, top_logprobs=5)
    assert len(reply.logprobs) == 8 and reply_error(model, prompt, reply) < TWINS


@pytest.mark.parametrize(
    "name", slow_except(["llama-linear", "mistral3", "qwen2", "qwen3", "qwen35"], "mistral3", "qwen35")
)
def test_kernels_match_transformers(tmp_path, gpu, name):
    """The long prompt goes through cuBLAS, and the short ones share a pass of the fixed-order kernel."""
    model = models.build(path=tmp_path / "model.gguf", **models.CASES[name])
    driver = Driver(tmp_path / "model.gguf", gpu, changes={"chunk_tokens": 280})
    prompts = [prompt_of(length) for length in (290, 1, 21)]
    prompts = {driver.submit(prompt, 3, temperature=1.0, top_logprobs=5): prompt for prompt in prompts}
    replies = driver.finish()
    for id, prompt in prompts.items():
        assert reply_error(model, prompt, replies[id]) < KERNELS


def test_8_bit_kv_stays_close(tmp_path):
    model = models.build(path=tmp_path / "model.gguf", **models.CASES["qwen3"])
    prompt = prompt_of(100)
    reply = Driver(tmp_path / "model.gguf", kv_cache_dtype="q8_0").generate(prompt, 8, top_logprobs=5)
    assert 1e-3 < reply_error(model, prompt, reply) < 0.15
