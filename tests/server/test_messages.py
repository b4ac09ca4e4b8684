"""Anthropic's Messages, through the official client."""

import anthropic
import pytest

from tests.server.scripted import CONTEXT, N_CACHED, call_text

HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"name": "add", "input_schema": {"type": "object", "properties": {"a": {"type": "integer"}}}}]
THINK = {"type": "enabled", "budget_tokens": 1024}


def whole(front, messages=HI, max_tokens=500, **fields):
    return front.anthropic.messages.create(model="any", messages=messages, max_tokens=max_tokens, **fields)


def streamed(front, messages=HI, max_tokens=500, **fields):
    with front.anthropic.messages.stream(model="any", messages=messages, max_tokens=max_tokens, **fields) as stream:
        return stream.get_final_message()


both = pytest.mark.parametrize("ask", [whole, streamed])


@both
def test_thought_text_and_calls(front, ask):
    front.ranks.script = "<think>\nSums.\n</think>\n\nAdding.\n" + call_text("add", '{"a": 1}') + call_text("add", "{}")
    reply = ask(front, tools=TOOLS, thinking=THINK)
    thought, text, first, second = reply.content
    assert (thought.thinking, text.text, first.input, second.input) == ("Sums.", "Adding.", {"a": 1}, {})
    assert thought.signature and first.id != second.id and reply.stop_reason == "tool_use"
    n_prompt = len(front.ranks.submits[0].prompt)
    assert (reply.usage.input_tokens, reply.usage.cache_read_input_tokens) == (n_prompt - N_CACHED, N_CACHED)
    counted = front.anthropic.messages.count_tokens(model="any", messages=HI, tools=TOOLS, thinking=THINK)
    assert counted.input_tokens == n_prompt


@both
def test_every_stop_reason(front, ask):
    assert ask(front).stop_reason == "end_turn"
    assert ask(front, max_tokens=2).stop_reason == "max_tokens"
    reply = ask(front, stop_sequences=["never", " the"])
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("Hello", "stop_sequence", " the")


def test_results_come_before_the_rest_of_the_users_turn(front):
    use = {"type": "tool_use", "id": "t1", "name": "add", "input": {"a": 7}}
    result = {"type": "tool_result", "tool_use_id": "t1", "content": [{"type": "text", "text": "Seven."}]}
    turns = [
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hmm.", "signature": "x"}, use]},
        {"role": "user", "content": [{"type": "text", "text": "Go on."}, result]},
    ]
    whole(front, HI + turns, tools=TOOLS, system=[{"type": "text", "text": "Be brief."}])
    places = [front.prompt.index(text) for text in ("Be brief.", "Hmm.", '{"a": 7}', "tool\nSeven.", "user\nGo on.")]
    assert places == sorted(places)


def test_thinking_is_off_unless_asked_for(front):
    whole(front)
    assert front.prompt.endswith("</think>\n\n")
    whole(front, thinking={"type": "adaptive"})
    assert front.prompt.endswith("assistant\n")
    for switch in ("thinking", "enable_thinking"):
        whole(front, extra_body={"chat_template_kwargs": {switch: True}})
        assert front.prompt.endswith("assistant\n")


def test_a_last_assistant_message_is_continued(front):
    whole(front, [*HI, {"role": "assistant", "content": "The answer is"}])
    assert front.prompt.endswith("The answer is")


def test_counting_goes_beyond_the_context(front):
    long = [{"role": "user", "content": "7" * 3 * CONTEXT}]
    assert front.anthropic.messages.count_tokens(model="any", messages=long).input_tokens > 3 * CONTEXT


def test_a_failure_in_the_stream_is_an_error_event(front):
    front.ranks.ending = "error"
    with pytest.raises(anthropic.APIStatusError, match="too complex"):
        streamed(front)


def test_the_list_of_models_validates(front):
    page = front.anthropic.models.list()
    assert [model.display_name for model in page] == ["scripted"] and page.has_more is False
    assert front.anthropic.models.retrieve("any").created_at.timestamp() == front.service.created
