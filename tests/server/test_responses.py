"""OpenAI's Responses, through the official client, which validates every object and event."""

import itertools
import json

import openai
import pytest

from htserve.server import wire
from tests.server.scripted import N_CACHED, call_text

ADD = {"type": "function", "name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}}


def whole(front, input="Hi", **fields):
    return front.openai.responses.create(model="any", input=input, **fields)


def streamed(front, input="Hi", **fields):
    """Holds the deltas and the finished items to the final response."""
    events = list(whole(front, input, stream=True, **fields))
    response = events[-1].response
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.item for event in events if event.type == "response.output_item.done"] == response.output
    for item in response.output:
        own = [event for event in events if event.type.endswith(".delta") and event.item_id == item.id]
        deltas = "".join(event.delta for event in own if "summary" not in event.type)
        summary = "".join(event.delta for event in own if "summary" in event.type)
        assert summary == "".join(part.text for part in getattr(item, "summary", []))
        fields = item.model_dump()
        assert deltas == (item.content[0].text if "content" in fields else fields.get("arguments", fields.get("input")))
    return response


both = pytest.mark.parametrize("ask", [whole, streamed])


@both
def test_thought_text_and_call(front, ask):
    front.ranks.script = "<think>\nSums.\n</think>\n\nAdding.\n" + call_text("add", '{"a": 1}')
    reply = ask(front, tools=[ADD, {"type": "web_search"}])
    thought, _, call = reply.output
    assert (thought.content[0].text, reply.output_text, reply.status) == ("Sums.", "Adding.", "completed")
    assert (call.name, json.loads(call.arguments)) == ("add", {"a": 1})
    assert reply.usage.input_tokens_details.cached_tokens == N_CACHED
    assert 0 < reply.usage.output_tokens_details.reasoning_tokens < reply.usage.output_tokens / 2
    assert "web_search" not in front.prompt


@both
def test_a_thought_is_its_own_summary_if_one_is_asked_for(front, ask):
    front.ranks.script = "<think>\nSums.\n</think>\n\nFive."
    assert [part.text for part in ask(front, reasoning={"summary": "auto"}).output[0].summary] == ["Sums."]
    assert ask(front).output[0].summary == []


def test_real_events_come_before_the_first_token(front, monkeypatch):
    front.ranks.script, front.ranks.ending = "", "hang"
    monkeypatch.setattr(wire, "KEEP_ALIVE_SECONDS", 0.01)
    with front.http.stream("POST", "/v1/responses", json={"input": "Hi", "stream": True}) as reply:
        lines = list(itertools.islice(filter(None, reply.iter_lines()), 8))  # the SDK would skip comments for ever
    assert lines[::2] == ["event: response.created", *["event: response.in_progress"] * 3]
    assert [json.loads(line.removeprefix("data: "))["sequence_number"] for line in lines[1::2]] == [0, 1, 2, 3]


@both
@pytest.mark.parametrize("arguments", ['{"patch": "a b"}', '{"n": 1, "patch": "a b"}', '"a b"'])
def test_a_custom_tool_gets_the_only_string_under_any_key(front, ask, arguments):
    front.ranks.script = call_text("patch", arguments)
    assert ask(front, tools=[{"type": "custom", "name": "patch"}]).output[0].input == "a b"


@both
def test_the_response_lists_the_tools_that_the_model_was_offered(front, ask):
    formats = [{"type": "grammar", "syntax": "lark", "definition": "start: /a/"}, {"type": "text"}]
    custom = [{"type": "custom", "name": format["type"], "format": format} for format in formats]
    reply = ask(front, tools=[*custom, {"type": "file_search", "vector_store_ids": ["notes"]}])
    assert [tool.format.to_dict() for tool in reply.tools] == formats


@both
def test_a_cut_reply_is_incomplete(front, ask):
    reply = ask(front, max_output_tokens=3)
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert reply.output[0].status == "incomplete"


@both
def test_namespaced_and_custom_tools_round_trip(front, ask):
    front.ranks.script = call_text("home__add", '{"a": 1}') + call_text("patch", '{"input": "a\\nb"}')
    tools = [
        {"type": "namespace", "name": "home", "description": "", "tools": [ADD]},
        {"type": "custom", "name": "patch"},
    ]
    add, patch = ask(front, tools=tools).output
    assert (add.namespace, add.name, patch.type, patch.input) == ("home", "add", "custom_tool_call", "a\nb")

    history = [
        {"role": "user", "content": "Hi"},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hmm."}]},
        *(item.model_dump() for item in (add, patch)),
        {"type": "function_call_output", "call_id": add.call_id, "output": "One."},
        {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "Done."},
    ]
    said = front.ranks.script
    ask(front, history, tools=tools)
    assert f"assistant\n<think>\nHmm.\n</think>\n\n{said}<|im_end|>" in front.prompt, "one turn, as the model wrote it"
    assert "tool\nOne." in front.prompt and "tool\nDone." in front.prompt


@pytest.mark.parametrize(
    "fields",
    [{"background": True}, {"conversation": "c"}, {"input": [{"type": "item_reference", "id": "m"}]}],
)
def test_nothing_stored_is_silently_forgotten(front, fields):
    with pytest.raises(openai.BadRequestError, match="stores no conversations"):
        whole(front, **fields)


@pytest.mark.parametrize("stream", [False, True])
def test_a_previous_response_is_continued_without_its_instructions(front, stream):
    create, tools = front.openai.responses.create, [{"type": "function", "name": "add", "parameters": {}}]
    front.ranks.script = said = "Adding." + call_text("add", '{"a": 1}')
    first = create(model="m", input="One", instructions="Be brief.", tools=tools, stream=stream)
    first = list(first)[-1].response if stream else first
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "Two"}
    front.ranks.script = "Three"
    second = create(model="m", input=[result], tools=tools, previous_response_id=first.id)
    assert (
        create(model="m", input="Four", tools=tools, previous_response_id=second.id).previous_response_id == second.id
    )
    turns = "user\nOne", f"assistant\n{said}", "tool\nTwo", "assistant\nThree", "user\nFour"
    assert "<|im_end|>\n<|im_start|>".join(turns) in front.prompt and "Be brief." not in front.prompt


def test_a_response_that_was_not_kept_or_has_made_way_is_not_found(front, monkeypatch):
    monkeypatch.setattr("htserve.server.protocols.responses_store.MAX_STORED_BYTES", 3000)

    def create(**fields):
        return front.openai.responses.create(model="m", **{"input": "x" * 1000} | fields).id

    used, unused, unkept = create(), create(), create(store=False)
    create(input="Go on.", previous_response_id=used, store=False)
    create()
    create(input="Go on.", previous_response_id=used, store=False)
    for id in unused, unkept, "resp_1":
        with pytest.raises(openai.BadRequestError, match=id) as refusal:
            create(previous_response_id=id)
        assert refusal.value.code == "previous_response_not_found"


def test_a_failure_in_the_stream_is_a_failed_response(front):
    front.ranks.ending = "error"
    last = list(whole(front, stream=True))[-1]
    assert (last.type, last.response.error.message) == ("response.failed", "The grammar is too complex.")
