"""Bad requests, and callers that are not welcome."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Struct

from htserve.server.intake import MAX_BODY_BYTES, MAX_NESTING, parse_body
from tests.server.scripted import CONTEXT, N_VOCAB, scripted_front

CHAT = "/v1/chat/completions"
HI = {"messages": [{"role": "user", "content": "Hi"}], "input": "Hi", "prompt": "Hi"}
GENERATING = [CHAT, "/v1/completions", "/v1/responses", "/v1/messages"]


def nested(depth):
    return b'{"prompt": "Hi", "extra": ' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        (CHAT, b'{"messages": [', 400, "not valid JSON"),
        (CHAT, b'{"a": "caf\xe9"}', 400, "not valid JSON"),
        (CHAT, b"[]", 400, "JSON object"),
        (CHAT, b'{"temperature": 1e999}', 400, "infinite"),
        (CHAT, {"temperature": "nan"}, 400, "temperature"),
        (CHAT, {"max_tokens": 1.5}, 400, "max_tokens"),
        (CHAT, {"top_p": 1.5}, 400, "top_p"),
        (CHAT, {"temperature": 10**400}, 400, "temperature"),
        (CHAT, {"max_tokens": 0}, 400, "at least 1"),
        (CHAT, {"logit_bias": {str(N_VOCAB): 1}}, 400, f"0 to {N_VOCAB - 1}"),
        (CHAT, {"functions": [{"name": "add"}]}, 400, "as tools"),
        (CHAT, {"regex": "a", "grammar": "b"}, 400, "only one"),
        (CHAT, {"response_format": {"type": "json_schema"}}, 400, "needs a schema"),
        (CHAT, {"response_format": {"json_schema": {"schema": {}}}}, 400, "needs the type"),
        (CHAT, {"guided_json": {"type": "array"}}, 400, "takes response_format"),
        ("/v1/completions", {"json_schema": {"type": "array"}}, 400, "takes response_format"),
        (CHAT, {"text": {"format": {"type": "json_object"}}}, 400, "takes response_format"),
        ("/v1/responses", {"response_format": {"type": "json_object"}}, 400, "takes text.format"),
        ("/v1/messages", {"regex": "a"}, 400, "takes output_config.format"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "images"),
        ("/v1/responses", {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, 400, "images"),
        ("/v1/messages", {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, 400, "images"),
        ("/v1/responses", {"tool_choice": {"type": "allowed_tools", "mode": "required"}}, 400, "allows no"),
        ("/v1/completions", {"prompt": ""}, 400, "empty"),
        ("/v1/completions", {"prompt": [1, N_VOCAB]}, 400, "unknown token"),
        ("/v1/completions", {"prompt": [1, "a"]}, 400, "mixture"),
        ("/v1/completions", {"prompt": ["a", "b"], "n": 100}, 400, "at most 128"),
        ("/v1/completions", {"max_tokens": 0}, 400, "at least 1"),
        ("/v1/messages", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, 400, "input_schema"),
        ("/v1/responses", {"input": [{"content": "Hi"}]}, 400, "needs the role"),
        ("/v1/responses", {"tools": [{"type": "function"}]}, 400, "needs a name"),
        ("/v1/responses", {"tools": [{"type": "local_shell"}]}, 400, "as a function"),
        ("/detokenize", {"tokens": [-1]}, 400, "-1"),
        ("/hibernate", {}, 400, "--hibernate-dir"),
        ("/v1/v1/models", {}, 404, "/openapi.json"),
        ("/health", {}, 405, "POST /health"),
        pytest.param("/tokenize", nested(MAX_NESTING + 1), 400, "nested", id="deep"),
        pytest.param("/tokenize", nested(100_000), 400, "nested", id="deeper than Python goes"),
        pytest.param("/v1/messages", b" " * (MAX_BODY_BYTES + 1), 413, "16 MiB", id="large"),
    ],
)
def test_a_refusal_names_its_cause(front, path, body, status, words):
    reply = front.http.post(path, content=body if isinstance(body, bytes) else json.dumps(HI | body))
    assert reply.status_code == status and words in reply.json()["error"]["message"]
    assert (reply.json().get("type") == "error") == (path == "/v1/messages"), "each protocol has its own envelope"
    assert not front.ranks.submits


@pytest.mark.parametrize("path", GENERATING)
def test_another_protocols_field_is_ignored_if_it_asks_for_no_format(front, path):
    fields = {"response_format": {"type": "text"}, "text": {"verbosity": "low"}, "output_config": {"effort": "low"}}
    assert front.http.post(path, json=HI | fields | {"grammar": ""}).is_success


def test_an_ignored_field_is_logged_once(front, caplog, monkeypatch):
    monkeypatch.setattr("htserve.server.intake._ignored", set())  # as at the start; other tests fill it
    with caplog.at_level("INFO", "htserve"):
        for _ in range(2):
            front.http.post(CHAT, json=HI | {"model": "any", "dry_base": 2, "stream_options": {"dry_run": 1}, "n": 1})
    logged = [record.args[0] for record in caplog.records if "is ignored" in record.message]
    assert logged.count("dry_base") == logged.count("dry_run") == 1 and {"model", "n"}.isdisjoint(logged)


def test_numbers_may_be_spelled_loosely_but_text_stays_text(front):
    front.http.post("/v1/completions", json={"prompt": ["12"], "max_tokens": 3.0, "temperature": "0.25"})
    (submit,) = front.ranks.submits
    assert (front.prompt, submit.max_tokens, submit.sampling.temperature) == ("12", 3, 0.25)
    front.http.post(CHAT, json={"messages": [{"role": "user", "content": "null"}]})
    assert "user\nnull" in front.prompt


@pytest.mark.parametrize("path", [CHAT, "/v1/responses", "/v1/messages"])
def test_a_null_field_is_left_out_at_any_depth_but_a_null_value_stays(front, path):
    function, arguments = {"name": "f", "parameters": {"default": None}}, {"a": None}
    call = {"name": "f", "arguments": arguments}
    turns = [*HI["messages"], {"role": "assistant", "content": None, "type": None}]
    use = {"type": "tool_use", "id": None, "name": "f", "input": arguments, "thinking": None}
    body = {
        CHAT: {
            "messages": [*turns, {"role": "assistant", "tool_calls": [{"function": call}]}],
            "tools": [{"type": None, "function": function}],
        },
        "/v1/responses": {
            "input": [*turns, {"type": "function_call"} | call],
            "tools": [{"type": "function", "tools": None} | function],
        },
        "/v1/messages": {
            "messages": [*turns, {"role": "assistant", "content": [use]}],
            "tools": [{"name": "f", "input_schema": function["parameters"]}],
            "tool_choice": {"type": "auto", "name": None, "disable_parallel_tool_use": None},
        },
    }[path]
    front.http.post(path, json=body).raise_for_status()
    assert '"parameters": {"default": null}' in front.prompt and '"arguments": {"a": null}' in front.prompt


def test_what_is_within_the_limits_is_served(front):
    assert front.http.post("/tokenize", content=nested(MAX_NESTING)).is_success
    assert front.http.post("/v1/completions", json={"prompt": [1] * (CONTEXT - 1), "seed": None}).is_success
    assert not front.http.post("/v1/completions", json={"prompt": [1] * CONTEXT}).is_success


@pytest.mark.parametrize(
    ("path", "words"),
    list(
        zip(
            GENERATING,
            [*["maximum context length"] * 2, "exceeds the context window", "prompt is too long"],
            strict=True,
        )
    ),
)
def test_overflow_is_in_each_protocols_words(front, path, words):
    text = "7" * CONTEXT
    body = {"messages": [{"role": "user", "content": text}], "input": text, "prompt": text, "stream": True}
    reply = front.http.post(path, json=body)
    assert reply.status_code == 400 and words in reply.json()["error"]["message"]
    assert path == "/v1/messages" or reply.json()["error"]["code"] == "context_length_exceeded"


class Text(Struct):
    text: str


@settings(derandomize=True, database=None, deadline=None)
@given(st.text(), st.text(), st.sampled_from(["\ud83d", "\udc00"]))
def test_half_an_emoji_is_replaced_and_the_rest_is_kept(before, after, half):
    assert parse_body(json.dumps({"text": before + half + after}).encode(), Text).text == f"{before}\ufffd{after}"


@pytest.fixture(scope="module")
def guarded(model):
    with scripted_front(model, api_key="secret", allowed_hosts=["Chat.Example"]) as front:
        yield front


def test_the_key_guards_every_route_but_health_and_the_pages_files(guarded):
    paths = guarded.http.get("/openapi.json", headers={"x-api-key": "secret"}).json()["paths"]
    assert set(GENERATING) < set(paths)
    for path in [*paths, "/", "/page/chat.js", "/markdown", "/openapi.json", "/health/"]:
        method = next(iter(paths.get(path, ["get"])))
        for wrong in ({}, {"Authorization": "Bearer secre"}, {"Authorization": "Basic ="}, {"x-api-key": b"s\xe9cret"}):
            status = guarded.http.request(method, path, json=HI, headers=wrong).status_code
            assert status == (200 if path in ("/health", "/", "/page/chat.js") else 401), path


def test_each_kind_of_client_can_give_the_key(guarded):
    assert guarded.openai.models.list().data[0].id == "scripted"
    assert guarded.anthropic.messages.count_tokens(model="any", messages=HI["messages"]).input_tokens
    assert guarded.http.get("/status", auth=("anyone", "secret")).is_success


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "192.168.1.5"}, 200),
        ({"Host": "chat.example"}, 200),
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, 200),
        ({"Origin": "https://chat.example:3000"}, 200),
        ({"Host": "other.example", "Origin": "http://other.example"}, 403),
        ({"Host": "localhost.other.example"}, 403),
        ({"Host": "localhost:8000", "Origin": "http://localhost:3000"}, 403),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://["}, 403),
    ],
)
def test_host_and_origin(guarded, headers, status):
    """The headers only name these hosts: every request goes to the test's own server."""
    reply = guarded.http.get("/health", headers=headers)
    assert reply.status_code == status
    assert reply.headers.get("Access-Control-Allow-Origin") == (headers.get("Origin") if status == 200 else None)


def test_an_allowed_page_passes_its_preflight_without_the_key(guarded):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    assert guarded.http.options(CHAT, headers=asking | {"Origin": "https://chat.example"}).status_code == 200
    assert guarded.http.options(CHAT, headers=asking | {"Origin": "https://other.example"}).status_code == 403
