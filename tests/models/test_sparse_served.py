"""Sparse models behind a real server, under every kind of split. Ranks share the first card if there is one."""

import pytest

from tests.builders import models
from tests.builders.seeded import prompt_of
from tests.models.logprobs import SERVED, complete, completion_error, serving_split
from tests.models.sparse import same_experts

SPLITS = {
    "qwen3moe": ("qwen3moe", "--rank-tp-ratio", "2,1,1"),
    "qwen35moe": ("qwen35moe", "--rank-tp-ratio", "2,1,1"),
    "deepseek": ("deepseek-v3", "--rank-tp-ratio", "2,1,1"),
    "spread latents": ("deepseek-v3-joined", "--rank-tp-ratio", "1,40,14", "--rank-kv-ratio", "1,2,4"),
    "stages": ("deepseek-v3", "--rank-layer-ratio", "1,1"),
}


def assert_completion_matches(model, routers, prompt, completion):
    with same_experts(model, routers, SERVED):
        assert completion_error(model, prompt, completion) < SERVED


@pytest.mark.slow
@pytest.mark.parametrize("name", SPLITS)
def test_a_split_gives_the_models_logprobs(tmp_path, routers, name):
    case, *flags = SPLITS[name]
    model = models.build(path=tmp_path / "model.gguf", **models.CASES[case])
    with serving_split(tmp_path / "model.gguf", *flags, command=routers.command()) as server:
        for prompt in prompt_of(300), prompt_of(1):
            assert_completion_matches(model, routers, prompt, complete(server, prompt))


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("name", SPLITS)
def test_graphs_change_no_bit_of_a_split(tmp_path, routers, name):
    """Ranks whose routers are recorded run without them."""
    case, *flags = SPLITS[name]
    models.build(path=tmp_path / "model.gguf", **models.CASES[case])
    choices = []
    for options in {"command": routers.command()}, {}:
        with serving_split(tmp_path / "model.gguf", *flags, **options) as server:
            choices.append(complete(server, prompt_of(1))["choices"])
    assert choices[0] == choices[1]


@pytest.mark.slow
@pytest.mark.parametrize("case", ["qwen35moe", "deepseek-v3"])
def test_a_conversation_goes_on_after_a_restart(tmp_path, routers, case):
    path, prompt = tmp_path / "model.gguf", prompt_of(150)
    model = models.build(path=path, **models.CASES[case])
    flags = "--rank-tp-ratio", "2,1", "--hibernate-dir", tmp_path / "parked"
    with serving_split(path, *flags, command=routers.command()) as server:
        next_turn = [*prompt, *complete(server, prompt)["choices"][0]["token_ids"], 500, 501]
        assert server.stop() == 0
    with serving_split(path, *flags, command=routers.command()) as server:
        completion = complete(server, next_turn)
    assert completion["usage"]["prompt_tokens_details"]["cached_tokens"] >= 128
    assert_completion_matches(model, routers, next_turn, completion)
