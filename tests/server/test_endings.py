"""How a call or a thought ends, alike in every protocol, whole and streamed, through the official clients."""

import json
from typing import NamedTuple

import pytest

from tests.server.scripted import N_CACHED, call_text

HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "properties": {"cmd": {"type": "string"}}}
CALL = "<tool_call>\n<function=run>\n<parameter=cmd>\nls"
THOUGHT = "<think>\n" + "0123456789" * 5  # a token a digit


class Reply(NamedTuple):
    thought: str
    text: str
    calls: list
    is_finished: bool


def chat(front, stream, budget=None):
    tools = [{"type": "function", "function": {"name": "run", "parameters": SCHEMA}}]
    fields = {"model": "any", "messages": HI, "tools": tools, "extra_body": {"thinking_budget_tokens": budget}}
    if stream:
        with front.openai.chat.completions.stream(**fields) as events:
            choice = events.until_done().current_completion_snapshot.choices[0]
    else:
        choice = front.openai.chat.completions.create(**fields).choices[0]
    calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or []]
    thought = getattr(choice.message, "reasoning_content", "")
    return Reply(thought, choice.message.content or "", calls, choice.finish_reason != "length")


def responses(front, stream, budget=None):
    tools = [{"type": "function", "name": "run", "parameters": SCHEMA}]
    fields = {"model": "any", "input": HI, "tools": tools, "extra_body": {"reasoning_budget_tokens": budget}}
    reply = front.openai.responses.create(**fields, stream=stream)
    reply = list(reply)[-1].response if stream else reply
    calls = [(item.name, item.arguments) for item in reply.output if item.type == "function_call"]
    thought = "".join(item.content[0].text for item in reply.output if item.type == "reasoning")
    return Reply(thought, reply.output_text, calls, reply.status == "completed")


def messages(front, stream, budget=None):
    fields = {"model": "any", "messages": HI, "tools": [{"name": "run", "input_schema": SCHEMA}], "max_tokens": 500}
    fields |= {"thinking": {"type": "enabled", "budget_tokens": budget}}
    if stream:
        with front.anthropic.messages.stream(**fields) as events:
            reply = events.get_final_message()
    else:
        reply = front.anthropic.messages.create(**fields)
    calls = [(block.name, json.dumps(block.input)) for block in reply.content if block.type == "tool_use"]
    thought, text = ("".join(getattr(block, key, "") for block in reply.content) for key in ("thinking", "text"))
    return Reply(thought, text, calls, reply.stop_reason != "max_tokens")


@pytest.fixture(params=[(protocol, stream) for protocol in (chat, responses, messages) for stream in (False, True)])
def ask(front, request):
    protocol, stream = request.param
    return lambda **fields: protocol(front, stream, **fields)


def think_on(answer):
    """A model that answers only once its thought has been closed for it."""
    return lambda prompt: answer if prompt.endswith("\n</think>\n\n") else THOUGHT


def test_a_call_is_finished_only_with_valid_arguments(front, ask):
    front.ranks.script = CALL + "\n</parameter>"
    assert ask() == ("", "", [("run", '{"cmd": "ls"}')], True)
    for script in (CALL, call_text("run", '{"cmd": "echo "hi""}')):
        front.ranks.script = script
        reply = ask()
        assert (reply.text, reply.is_finished) == ("", False)


def test_a_stop_string_inside_a_call_does_not_finish_it(front):
    front.ranks.script = CALL + " -l\n</parameter>\n</function>"
    tools = [{"type": "function", "function": {"name": "run"}}]
    reply = front.openai.chat.completions.create(model="any", messages=HI, tools=tools, stop=" -l")
    assert reply.choices[0].finish_reason == "length"
    fields = {"tools": [{"name": "run", "input_schema": SCHEMA}], "stop_sequences": [" -l"], "max_tokens": 500}
    assert front.anthropic.messages.create(model="any", messages=HI, **fields).stop_reason == "max_tokens"


def test_a_call_to_a_tool_that_was_not_offered_reaches_the_client(front, ask):
    front.ranks.script = call_text("walk", '{"to": 1}')
    assert ask() == ("", "", [("walk", '{"to": 1}')], True)


@pytest.mark.parametrize("n_digits", [8, 9, 10])  # at each place in a run of tokens
def test_a_thought_is_closed_at_its_budget_and_an_answer_follows(front, ask, n_digits):
    front.ranks.script = think_on("Five.")
    budget = len(front.tokenizer.encode("<think>\n")) + n_digits
    assert ask(budget=budget) == ("0123456789"[:n_digits], "Five.", [], True)
    first, second = front.ranks.submits
    reply = front.tokenizer.encode(THOUGHT)[:budget] + front.tokenizer.encode("\n</think>\n\n")
    assert (second.prompt, second.max_tokens) == (first.prompt + reply, first.max_tokens - len(reply))
    assert front.ranks.cancels[0].n_kept == budget


@pytest.mark.parametrize("script", ["<think>\n1\n</think>\n\n" + "0123456789" * 5, "0123456789" * 5])
def test_a_budget_leaves_the_answer_alone(front, script):
    front.ranks.script = script
    assert chat(front, stream=False, budget=30).text == "0123456789" * 5
    assert len(front.ranks.submits) == 1


def test_a_budget_splits_neither_the_opener_nor_a_character(front):
    front.ranks.script = lambda prompt: "Five." if prompt.endswith("</think>\n\n") else "<think>" + "🦩" * 9
    for budget in range(1, 14):
        reply = chat(front, stream=False, budget=budget)
        assert reply.text == "Five." and reply.thought in ("", "🦩", "🦩🦩", "🦩🦩🦩")


def test_after_a_budget_the_format_the_stops_and_the_counts_still_hold(front):
    front.ranks.script = think_on("1234")
    fields = {"model": "any", "messages": HI, "logprobs": True, "stop": "3"}
    fields |= {"extra_body": {"thinking_budget_tokens": 16, "regex": "[0-9]+"}}
    reply = front.openai.chat.completions.create(**fields)
    n_forced = 16 + len(front.tokenizer.encode("\n</think>\n\n"))
    assert (reply.choices[0].message.content, reply.usage.prompt_tokens_details.cached_tokens) == ("12", N_CACHED)
    assert reply.usage.completion_tokens == len(reply.choices[0].logprobs.content) == n_forced + 3
    assert [cancel.n_kept for cancel in front.ranks.cancels] == [16, 3]
    first, second = (submit.constraint.grammar for submit in front.ranks.submits)
    assert "think" in first and "think" not in second and "[0-9]+" in second

    reply = front.openai.chat.completions.create(**fields, max_tokens=18)
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("length", 18)
