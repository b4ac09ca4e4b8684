"""Sparse models behind a real server, under every kind of split. Ranks share the first card if there is one."""

import pytest

from tests.builders import models
from tests.models.sparse import assert_server_matches, complete, prompt_of, serving_split

SPLITS = {
    "qwen3moe": ("qwen3moe", "--rank-tp-ratio", "2,1,1"),
    "qwen35moe": ("qwen35moe", "--rank-tp-ratio", "2,1,1"),
    "deepseek": ("deepseek-v3", "--rank-tp-ratio", "2,1,1"),
    "spread latents": ("deepseek-v3-joined", "--rank-tp-ratio", "1,40,14", "--rank-kv-ratio", "1,2,4"),
    "stages": ("deepseek-v3", "--rank-layer-ratio", "1,1"),
}


@pytest.mark.parametrize("name", SPLITS)
def test_a_split_gives_the_models_logprobs(tmp_path, name):
    case, *flags = SPLITS[name]
    model = models.build(path=tmp_path / "model.gguf", **models.CASES[case])
    with serving_split(tmp_path / "model.gguf", *flags) as server:
        for length in 300, 1:
            assert_server_matches(server, model, prompt_of(length))


@pytest.mark.parametrize("case", ["qwen35moe", "deepseek-v3"])
def test_a_conversation_goes_on_after_a_restart(tmp_path, case):
    path, prompt = tmp_path / "model.gguf", prompt_of(150)
    model = models.build(path=path, **models.CASES[case])
    flags = "--rank-tp-ratio", "2,1", "--hibernate-dir", tmp_path / "parked"
    with serving_split(path, *flags) as server:
        next_turn = [*prompt, *complete(server, prompt)["choices"][0]["token_ids"], 500, 501]
        assert server.stop() == 0
    with serving_split(path, *flags) as server:
        assert complete(server, next_turn)["usage"]["prompt_tokens_details"]["cached_tokens"] >= 128
        assert_server_matches(server, model, next_turn)
