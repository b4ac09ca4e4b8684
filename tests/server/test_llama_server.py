"""What llama-server's clients ask."""

import json

import pytest

from htserve.server.protocols.llama_server import OTHER_PATHS
from tests.server.scripted import CONTEXT, N_CACHED, TEMPLATE, scripted_front

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}


def test_timings_are_in_a_reply_and_in_a_streams_last_chunk(front):
    whole = front.http.post("/chat/completions", json=CHAT).json()
    *_, last, _ = filter(None, front.http.post("/chat/completions", json=CHAT | {"stream": True}).text.split("\n\n"))
    usage = whole["usage"]
    for timings in whole["timings"], json.loads(last.removeprefix("data: "))["timings"]:
        counts = timings["cache_n"], timings["prompt_n"], timings["predicted_n"]
        assert counts == (N_CACHED, usage["prompt_tokens"] - N_CACHED, usage["completion_tokens"])
        assert timings["prompt_per_second"] * timings["prompt_ms"] == pytest.approx(1000 * timings["prompt_n"])
        assert timings["predicted_per_second"] * timings["predicted_per_token_ms"] == pytest.approx(1000)


def test_the_applied_template_is_what_the_model_reads(front):
    body = CHAT | {"chat_template_kwargs": {"enable_thinking": False}}
    front.http.post("/v1/chat/completions", json=body)
    prompt = front.http.post("/apply-template", json=body).json()["prompt"]
    tokens = front.http.post("/tokenize", json={"content": prompt}).json()["tokens"]
    assert prompt == front.prompt and tokens == front.ranks.submits[-1].prompt
    assert front.http.post("/detokenize", json={"tokens": tokens}).json()["content"] == prompt


def test_props_describe_the_model(front):
    props = front.http.get("/props").json()
    settings = props["default_generation_settings"]
    assert (settings["n_ctx"], settings["params"]["top_k"], props["chat_template"]) == (CONTEXT, 20, TEMPLATE)


def test_the_key_and_the_site_checks_cover_every_route(model):
    with scripted_front(model, api_key="secret") as front:
        key = {"x-api-key": "secret"}
        paths = {*front.http.get("/openapi.json", headers=key).json()["paths"], *OTHER_PATHS, "/api/pull"}
        assert {"/api/chat", "/api/tags", "/props", "/models"} < paths
        assert {path for path in paths if front.http.get(path).status_code != 401} == {"/health", "/v1/health"}
        for foreign in {"Host": "other.example"}, {"Origin": "http://other.example"}:
            assert {front.http.post(path, headers=key | foreign).status_code for path in paths} == {403}
        assert front.http.get("/models", headers=key).json()["data"][0]["id"] == "scripted"
