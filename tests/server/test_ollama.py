"""Ollama's API, through its official client."""

from datetime import UTC, datetime, timedelta

import ollama
import pytest

from htserve.server import wire
from tests.server.scripted import CONTEXT, call_text, scripted_front, wait_until

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def client(front):
    return ollama.Client(front.url, trust_env=False)


def add(a: int, b: int) -> int:
    """Adds two numbers."""


@pytest.mark.parametrize("stream", [False, True])
def test_a_chat_has_its_thought_text_calls_and_counts(front, client, stream):
    calls = call_text("add", '{"a": {"x": 1}, "b": 2}') + call_text("add", "{}")
    front.ranks.script = f"<think>\nHmm.\n</think>\n\nOne\u2028two.{calls}"
    reply = client.chat("any", HI, tools=[add], think="high", stream=stream)
    *_, last = parts = list(reply) if stream else [reply]
    assert "".join(part.message.thinking or "" for part in parts) == "Hmm."
    assert "".join(part.message.content for part in parts) == "One\u2028two."
    made = [call.function for part in parts for call in part.message.tool_calls or []]
    assert [(call.name, call.arguments) for call in made] == [("add", {"a": {"x": 1}, "b": 2}), ("add", {})]
    assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True] and last.done_reason == "stop"
    assert last.prompt_eval_count == len(front.ranks.submits[-1].prompt)
    assert last.eval_count == len(front.tokenizer.encode(front.ranks.script)) + 1
    assert front.prompt.startswith("Effort: high") and "Adds two numbers." in front.prompt


def test_a_reply_goes_back_into_the_history_as_the_model_wrote_it(front, client):
    front.ranks.script = said = "<think>\nHmm.\n</think>\n\n" + call_text("add", '{"a": 1, "b": 2}')
    reply = client.chat("any", HI, tools=[add])
    client.chat("any", [*HI, reply.message, {"role": "tool", "tool_name": "add", "content": "3"}], tools=[add])
    assert f"assistant\n{said}<|im_end|>\n<|im_start|>tool\n3" in front.prompt


def test_an_unfinished_call_is_left_out(front, client):
    front.ranks.script = call_text("add", '{"a": {"x": 1}, "b": 22222222222222222222}')
    n_tokens = len(front.tokenizer.encode(front.ranks.script)) - 15
    reply = client.chat("any", HI, tools=[add], options={"num_predict": n_tokens})
    assert (reply.done_reason, reply.message.tool_calls) == ("length", None)


def test_options_and_formats_reach_the_ranks(front, client):
    options = {"temperature": 0.25, "top_k": 3, "repeat_penalty": 1.5, "seed": 7, "num_ctx": 8192, "stop": ["there"]}
    assert client.chat("any", HI, options=options | {"num_predict": -2}, think=False).message.content == "Hello "
    submit = front.ranks.submits[-1]
    sampling = submit.sampling
    assert (sampling.temperature, sampling.top_k, sampling.repetition_penalty, sampling.seed) == (0.25, 3, 1.5, 7)
    assert submit.max_tokens == CONTEXT - len(submit.prompt) and submit.constraint is None
    assert front.prompt.endswith("</think>\n\n")
    for format, sign in ("json", "object"), ({"properties": {"colour": {"type": "string"}}}, "colour"):
        client.chat("any", HI, format=format)
        assert sign in front.ranks.submits[-1].constraint.grammar


def test_generate_takes_the_template_unless_it_is_raw(front, client):
    assert client.generate("any", "Hi", system="Be brief.").response == "Hello there."
    assert "system\nBe brief.<|im_end|>\n<|im_start|>user\nHi" in front.prompt
    assert "".join(part.response for part in client.generate("any", "Hi", raw=True, stream=True)) == "Hello there."
    assert front.prompt == "Hi"


def test_a_silent_stream_gets_empty_parts_and_a_failed_one_its_error(front, client, monkeypatch):
    monkeypatch.setattr(wire, "KEEP_ALIVE_SECONDS", 0.01)
    front.ranks.script, front.ranks.ending = "", "hang"
    parts = client.chat("any", HI, stream=True)
    assert (next(parts).message.content, next(parts).done) == ("", False)
    parts.close()
    front.ranks.ending = "error"
    with pytest.raises(ollama.ResponseError, match="too complex"):
        list(client.chat("any", HI, stream=True))


def test_models_are_listed_and_described(front, client, model):
    (tag,), (running,), shown = client.list().models, client.ps().models, client.show("any")
    assert (tag.model, tag.size, tag.details.family) == ("scripted", model.stat().st_size, "llama")
    assert (running.model, running.context_length, running.size_vram) == ("scripted", CONTEXT, 0)
    assert shown.capabilities == ["completion", "tools", "thinking"]
    assert shown.modelinfo["llama.context_length"] == CONTEXT


def test_keep_alive_loads_and_unloads(model):
    with scripted_front(model) as front:
        client = ollama.Client(front.url, trust_env=False)
        assert client.generate("any", keep_alive=0).done_reason == "unload" and not client.ps().models
        assert client.chat("any").done_reason == "load" and client.ps().models
        assert client.chat("any", HI, keep_alive="0s").message.content == "Hello there."
        wait_until(lambda: not client.ps().models)
        for given, hours in ("1h30m", 1.5), ("7200", 2), (10_800, 3), ("-1m", 876_000), (None, 876_000):
            client.chat("any", HI, keep_alive=given)
            left = client.ps().models[0].expires_at - datetime.now(UTC)
            assert left / timedelta(hours=1) == pytest.approx(hours, abs=0.1)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda client: client.chat("any", [HI[0] | {"images": [b"png"]}]), "reads text only"),
        (lambda client: client.generate("any", "Hi", images=[b"png"]), "reads text only"),
        (lambda client: client.generate("any", "Hi", suffix="end"), "no fill-in-the-middle"),
        (lambda client: client.chat("any", HI, keep_alive="soon"), "Give seconds"),
        (lambda client: client.embed("any", "Hi"), "and not for embedding"),
        (lambda client: client.pull("llama3"), "does not download"),
        (lambda client: client.delete("scripted"), "does not download, change or delete"),
    ],
)
def test_what_it_cannot_do_is_refused_in_ollamas_envelope(client, call, reason):
    with pytest.raises(ollama.ResponseError) as refusal:
        call(client)
    assert refusal.value.status_code == 400 and reason in refusal.value.error
