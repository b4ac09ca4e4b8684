"""Nothing in a history fails a request. The kinds of items, blocks and parts are taken from the official clients."""

import collections.abc
import types
import typing
from typing import Literal, get_args, get_origin

import pytest
from anthropic.types import ContentBlockParam
from anthropic.types.beta import BetaContentBlockParam
from openai.types.chat import ChatCompletionMessageParam
from openai.types.responses import ResponseInputItemParam
from typing_extensions import get_type_hints, is_typeddict

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
HI, BYE = ({"role": "user", "content": text} for text in ("Hi", "Bye"))
PIXELS = "iVBORw0KGgo"


def examples(kind, depth=0):
    """Values of a type: with every field set, and between them with every option of every union."""
    origin, inner = get_origin(kind), get_args(kind)
    if is_typeddict(kind):
        fields = {name: examples(each, depth + 1) for name, each in get_type_hints(kind).items() if depth < 5}
        n_examples = max(map(len, fields.values()), default=1)
        return [{name: values[n % len(values)] for name, values in fields.items()} for n in range(n_examples)]
    if origin in (typing.Union, types.UnionType):
        return [value for option in inner for value in examples(option, depth)]
    if origin is Literal:
        return list(inner)
    if origin in (list, collections.abc.Iterable, collections.abc.Sequence):
        return [examples(inner[0], depth)]
    return [{str: "a", int: 1, float: 0.5, bool: True, types.NoneType: None}.get(kind, {})]


def send(front, path, history, **fields):
    body = {"input" if path == RESPONSES else "messages": [HI, *history, BYE], "n_predict": 1}
    reply = front.http.post(path, json=body | fields)
    assert reply.is_success, (history, reply.text)
    return front.prompt


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "kind", "role"),
    [
        (CHAT, ChatCompletionMessageParam, None),
        (RESPONSES, ResponseInputItemParam, None),
        *((MESSAGES, ContentBlockParam | BetaContentBlockParam, role) for role in ("user", "assistant")),
    ],
    ids=["chat", "responses", "user's blocks", "assistant's blocks"],
)
def test_whatever_the_clients_can_send_is_taken(front, path, kind, role):
    # The clients' replies are unions too, of classes that say nothing new.
    values = [value for value in examples(kind) if value]
    assert len(values) > 10
    for value in values:
        send(front, path, [{"role": role, "content": [value]} if role else value])


@pytest.mark.parametrize(
    ("path", "part"),
    [
        (CHAT, {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PIXELS}"}, "text": None}),
        (RESPONSES, {"type": "input_image", "image_url": f"data:image/png;base64,{PIXELS}"}),
        (MESSAGES, {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PIXELS}}),
        *((path, {"type": "hologram", "data": PIXELS}) for path in (CHAT, RESPONSES, MESSAGES)),
    ],
)
def test_an_earlier_image_becomes_a_note(front, path, part):
    prompt = send(front, path, [{"role": "user", "content": [{"type": "text", "text": "Look."}, part]}])
    assert f"Look.\n[{part['type']} left out" in prompt and PIXELS not in prompt


def test_so_does_an_agents_newest_image(front):
    messages = [{"role": "user", "content": [{"type": "image"}]}]
    front.http.post(MESSAGES, json={"messages": messages, "tools": [{"name": "f", "input_schema": {}}]})
    assert "[image left out" in front.prompt


def turn(role, *blocks):
    return {"role": role, "content": list(blocks)}


def text(words):
    return {"type": "text", "text": words}


USE = turn("assistant", {"type": "tool_use", "id": "t", "name": "f", "input": {}})
RESULT = {"type": "tool_result", "tool_use_id": "t"}
FOUND = {"type": "search_result", "title": "Cats", "source": "notes", "content": [text("They purr.")]}


@pytest.mark.parametrize(
    ("path", "history", "shown"),
    [
        (CHAT, [{"role": "user", "name": "Ann", "content": "Yes."}], ["user\nAnn: Yes."]),
        (CHAT, [{"role": "assistant", "refusal": "No."}], ["assistant\nNo."]),
        (CHAT, [turn("assistant", {"type": "thinking", "thinking": [text("Hm.")]}, text("So."))], ["<think>\nHm."]),
        (
            CHAT,
            [
                {"role": "assistant", "function_call": {"name": "f", "arguments": '{"a": 7}'}},
                {"role": "function", "name": "f", "content": "Seven."},
            ],
            ['"f", "arguments": {"a": 7}', "tool\nSeven."],
        ),
        (MESSAGES, [USE, turn("user", RESULT | {"is_error": True})], ["tool\nError: the tool failed."]),
        (MESSAGES, [USE, turn("user", RESULT | {"is_error": True, "content": "Gone."})], ["tool\nError: Gone."]),
        (MESSAGES, [USE, turn("user", RESULT | {"content": [FOUND]})], ["tool\nCats\nThey purr."]),
        (MESSAGES, [turn("user", {"type": "document", "source": {"type": "text", "data": "Plain."}})], ["Plain."]),
        (MESSAGES, [turn("assistant", {"type": "compaction", "content": "So far."})], ["assistant\nSo far."]),
        (
            MESSAGES,
            [
                turn(
                    "assistant",
                    {"type": "mcp_tool_use", "id": "t", "name": "f", "input": {"a": 7}},
                    {"type": "mcp_tool_result", "tool_use_id": "t", "content": "Seven."},
                    text("So."),
                )
            ],
            ['"f", "arguments": {"a": 7}', "tool\nSeven.", "assistant\nSo."],
        ),
        (
            RESPONSES,
            [{"type": "mcp_call", "id": "m", "name": "f", "arguments": '{"a": 7}', "output": "Seven."}],
            ['"f", "arguments": {"a": 7}', "tool\nSeven."],
        ),
        (
            RESPONSES,
            [{"type": "web_search_call", "action": {"type": "search", "query": "cats"}}],
            ['"web_search"', '"query": "cats"', "tool\n[result left out"],
        ),
        (RESPONSES, [{"type": "item_reference", "id": "m"}], ["[item_reference left out"]),
    ],
)
def test_what_can_be_read_is_shown(front, path, history, shown):
    prompt = send(front, path, history)
    assert [words for words in shown if words not in prompt] == []
    assert sorted(shown, key=prompt.index) == shown


def test_items_add_and_remove_tools(front):
    first, second, third = ({"type": "function", "name": name} for name in ("first", "second", "third"))
    history = [
        {"type": "additional_tools", "role": "developer", "tools": [first, second, {"type": "shell"}]},
        {"type": "configuration_update", "tools": {"add": [third], "remove": [second]}},
    ]
    assert send(front, RESPONSES, history, tools=[first]) == send(front, RESPONSES, [], tools=[first, third])


def test_blocks_add_and_remove_tools(front):
    first, second = ({"name": name, "input_schema": {}} for name in ("first", "second"))
    addition = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": second}}
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "first"}}
    changed = send(front, MESSAGES, [turn("system", addition, removal)], tools=[first])
    assert changed == send(front, MESSAGES, [], tools=[second])


@pytest.mark.parametrize(
    ("path", "history", "fields"),
    [
        (CHAT, [], {"reasoning_effort": "low"}),
        (RESPONSES, [], {"reasoning": {"effort": "low"}}),
        (
            RESPONSES,
            [{"type": "configuration_update", "reasoning": {"effort": "low"}}],
            {"reasoning": {"effort": "max"}},
        ),
        (MESSAGES, [], {"output_config": {"effort": "low"}}),
    ],
)
def test_the_effort_reaches_the_template(front, path, history, fields):
    assert send(front, path, history, **fields).startswith("Effort: low")
