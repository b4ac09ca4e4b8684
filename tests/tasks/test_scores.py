"""The logprobs of a prompt's own tokens, against transformers."""

import json

import httpx
import pytest

from htserve.planning import Options, make_plan, parse_cards
from htserve.planning.budget import logprob_rows
from htserve.runtime import model as runtime_model
from tests.builders import models
from tests.builders.seeded import prompt_of
from tests.driving import Driver
from tests.models.logprobs import KERNELS, SERVED, TWINS, logprob_error, serving_split

MANY_ROWS = 2  # the worst of hundreds of rows is further off than the worst of a short reply's


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    path = tmp_path_factory.mktemp("scores") / "model.gguf"
    return path, models.build(path=path, **models.CASES["qwen35"])


def scores_error(model, prompt, scores):
    steps = [[(token, step.chosen), *step.top] for token, step in zip(prompt[1:], scores, strict=True)]
    return logprob_error(model, prompt[:1], prompt[1:], steps)


@pytest.mark.parametrize("pass_chunks", [1, 3])
def test_prompts_are_scored_across_chunks_and_tiles_whatever_is_cached(hybrid, monkeypatch, pass_chunks):
    path, model = hybrid
    monkeypatch.setattr(runtime_model, "logprob_rows", lambda plan: 7)
    driver = Driver(path, changes={"chunk_tokens": 50, "pass_chunks": pass_chunks}, speculative_algorithm="mtp")
    long = prompt_of(151)
    plain = driver.generate(long, 4)
    asked = [(long, 4), (long, 0), (prompt_of(9), 0), (prompt_of(20), 1)]
    ids = [driver.submit(prompt, n_tokens, scores=True, top_logprobs=3) for prompt, n_tokens in asked]
    replies = driver.finish()
    for id, (prompt, n_tokens) in zip(ids, asked, strict=True):
        assert (len(replies[id].tokens), replies[id].finish, replies[id].n_cached) == (n_tokens, "length", 0)
        assert scores_error(model, prompt, replies[id].scores) < MANY_ROWS * TWINS
    assert replies[ids[0]].tokens == plain.tokens
    assert driver.generate([300], 0, scores=True).scores == []


@pytest.mark.slow
def test_kernels_score_a_prompt_that_fills_the_context(hybrid, gpu):
    path, model = hybrid
    driver, prompt = Driver(path, gpu, context_length=64), prompt_of(64)
    scored = driver.submit(prompt, 0, scores=True, top_logprobs=3)
    sampled = driver.submit(prompt_of(5), 2)
    replies = driver.finish()
    assert scores_error(model, prompt, replies[scored].scores) < MANY_ROWS * KERNELS
    assert len(replies[sampled].tokens) == 2


@pytest.mark.parametrize("cards", ["RTX 3060:12288", "RTX 5090", "RTX 5090,RTX 3080:20480"])
def test_a_tile_of_logits_fits_the_planned_activations(header, cards):
    plan = make_plan(header(), parse_cards(cards), Options())
    assert 8 <= logprob_rows(plan) < min(rank.budget.activations for rank in plan.ranks) / (12 * plan.target.n_vocab)


@pytest.mark.slow
@pytest.mark.parametrize("split", ["--rank-layer-ratio", "--rank-tp-ratio"])
def test_a_split_echoes_logprobs_whole_and_streamed(hybrid, split):
    path, model = hybrid
    prompts = [prompt_of(300), prompt_of(2)]
    body = {"prompt": prompts, "echo": True, "logprobs": 2, "return_tokens_as_token_ids": True, "ignore_eos": True}
    with serving_split(path, split, "2,1") as server, httpx.Client(base_url=server.url, trust_env=False) as http:
        whole = http.post("/v1/completions", json=body | {"max_tokens": 0}, timeout=300).json()
        lines = http.post("/v1/completions", json=body | {"max_tokens": 1, "stream": True}, timeout=300).text
    streamed = [json.loads(line.removeprefix("data: "))["choices"][0] for line in lines.split("\n\n") if "{" in line]
    assert whole["usage"]["completion_tokens"] == 0 and len(streamed) == 2
    for choice in whole["choices"] + streamed:
        logprobs, prompt = choice["logprobs"], prompts[choice["index"]]
        tokens = [int(key.removeprefix("token_id:")) for key in logprobs["tokens"]]
        assert tokens[: len(prompt)] == prompt and len(tokens) == len(prompt) + (choice in streamed)
        tops = logprobs["top_logprobs"][1:]
        steps = [[(int(key.removeprefix("token_id:")), logprob) for key, logprob in top.items()] for top in tops]
        assert logprob_error(model, tokens[:1], tokens[1:], steps) < MANY_ROWS * SERVED
