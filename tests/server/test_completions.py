"""Chat and text completions, through the official client."""

import json

import openai
import pytest

from htserve.messages import Sampling
from tests.builders.synthetic import build_quick
from tests.server.scripted import CONTEXT, N_CACHED, N_VOCAB, call_text, scripted_front, wait_until

HI = [{"role": "user", "content": "Hi"}]
ADD = {"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}}
TOOLS = [{"type": "function", "function": ADD}]


def chat(front, messages=HI, **fields):
    return front.openai.chat.completions.create(model="any", messages=messages, **fields)


def chunks(front, path="/v1/completions", **fields):
    """Not validated, since the client's type for a text completion has no room for an unfinished chunk."""
    lines = front.http.post(path, json=fields | {"stream": True}).text.split("\n\n")
    assert lines[-2:] == ["data: [DONE]", ""]
    return [json.loads(line.removeprefix("data: ")) for line in lines[:-2]]


def test_thought_text_and_calls_are_the_same_whole_and_streamed(front):
    calls = call_text("add", '{"a": 1}') + call_text("add", '{"a": 2}')
    front.ranks.script = f"<think>\nTwo sums 🦩\n</think>\n\nAdding.\n{calls}"
    options = {"tools": TOOLS, "stream_options": {"include_usage": True}}
    with front.openai.chat.completions.stream(model="any", messages=HI, **options) as stream:
        streamed = stream.get_final_completion()
    for reply in (chat(front, tools=TOOLS), streamed):
        message = reply.choices[0].message
        assert (message.reasoning_content, message.content) == ("Two sums 🦩", "Adding.")
        assert [json.loads(call.function.arguments) for call in message.tool_calls] == [{"a": 1}, {"a": 2}]
        assert len({call.id for call in message.tool_calls}) == 2
        assert reply.choices[0].finish_reason == "tool_calls"
        assert reply.usage.completion_tokens == len(front.tokenizer.encode(front.ranks.script)) + 1
        assert reply.usage.prompt_tokens == len(front.ranks.submits[-1].prompt)
        assert reply.usage.prompt_tokens_details.cached_tokens == N_CACHED


def test_a_call_that_is_cut_short_says_length(front):
    front.ranks.script = call_text("add", '{"a": 1000000000}')
    assert chat(front, tools=TOOLS, max_tokens=50).choices[0].finish_reason == "length"


def test_a_custom_tool_round_trips(front):
    front.ranks.script = call_text("patch", '{"diff": "a\\nb"}')
    grammar = {"type": "grammar", "grammar": {"syntax": "lark", "definition": "start: /a/"}}
    tools = [{"type": "custom", "custom": {"name": "patch", "format": grammar}}]
    message = chat(front, tools=tools).choices[0].message
    assert message.tool_calls[0].custom.to_dict() == {"name": "patch", "input": "a\nb"}
    chat(front, [*HI, message.to_dict()], tools=tools)
    assert "start: /a/" in front.prompt and '{"input": "a\\nb"}' in front.prompt
    deltas = [part["choices"][0]["delta"] for part in chunks(front, "/v1/chat/completions", messages=HI, tools=tools)]
    assert "".join(call["custom"]["input"] for delta in deltas for call in delta.get("tool_calls", [])) == "a\nb"


def test_allowed_tools_stay_in_the_prompt_and_bind_the_calls(front):
    functions = [ADD, {"name": "subtract"}]
    allowed = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "add"}}]}
    tools = [{"type": "function", "function": function} for function in functions]
    chat(front, tools=tools, tool_choice={"type": "allowed_tools", "allowed_tools": allowed})
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "add"}, {"type": "mcp"}]}
    tools = [{"type": "function"} | function for function in functions]
    front.openai.responses.create(model="any", input="Hi", tools=tools, tool_choice=choice)
    first, second = front.ranks.submits
    assert (first.prompt, first.constraint) == (second.prompt, second.constraint) and "subtract" in front.prompt
    assert "add" in first.constraint.grammar and "subtract" not in first.constraint.grammar


def test_a_final_message_is_continued_when_that_is_asked_for(front):
    messages = [*HI, {"role": "assistant", "content": "The answer is"}]
    for asked in (True, False):
        chat(front, messages, extra_body={"continue_final_message": asked})
        assert front.prompt.endswith("The answer is") == asked
        front.openai.responses.create(model="any", input=messages, extra_body={"continue_final_message": asked})
        assert front.prompt.endswith("The answer is") == asked


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"])
def test_llama_cpps_names_are_honoured(front, path):
    front.http.post(path, json={"messages": HI, "input": "Hi", "prompt": "Hi", "repeat_penalty": 1.5, "n_predict": 40})
    (submit,) = front.ranks.submits
    assert (submit.sampling.repetition_penalty, submit.max_tokens) == (1.5, 40)


@pytest.mark.parametrize("at", range(1, 8))
def test_a_stop_string_cuts_text_usage_logprobs_and_cache_at_one_token(front, at):
    front.ranks.script = "0123456789"  # a token a digit, so the stop falls at every place in a run
    reply = chat(front, stop=f"{at}{at + 1}", logprobs=True)
    choice = reply.choices[0]
    assert (choice.message.content, choice.finish_reason) == ("0123456789"[:at], "stop")
    assert reply.usage.completion_tokens == len(choice.logprobs.content) == at + 2
    assert [cancel.n_kept for cancel in front.ranks.cancels] == [at + 2]


def test_chat_logprobs_spell_the_text_and_stay_finite(front):
    front.ranks.script = "é!"
    steps = chat(front, logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert [step.bytes for step in steps] == [[0xC3], [0xA9], [0x21]]
    assert [top.logprob for top in steps[0].top_logprobs] == [-0.5, -9999]


def test_a_history_reaches_the_template(front):
    call = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"a": 7}'}}
    picture = {"type": "image_url", "image_url": {"url": "data:,"}}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}]},
        *HI,
        {"role": "assistant", "content": None, "reasoning": "Hmm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": [picture]},
    ]
    chat(front, messages, tools=TOOLS, reasoning_effort="none")
    for expected in ("system\nOne.\nTwo.", "Hmm.", '{"a": 7}', "tool\n[image_url left out"):
        assert expected in front.prompt
    assert front.prompt.endswith("assistant\n<think>\n\n</think>\n\n")


@pytest.mark.parametrize(("effort", "thinks"), [("none", False), ("None", False), ("off", False), ("low", True)])
def test_an_effort_switches_thinking(front, effort, thinks):
    chat(front, reasoning_effort=effort)
    assert front.prompt.endswith("assistant\n") == thinks
    for reasoning in {"effort": effort}, {"enabled": thinks}, effort, thinks:
        chat(front, extra_body={"reasoning": reasoning})
        assert front.prompt.endswith("assistant\n") == thinks
    front.openai.responses.create(model="any", input="Hi", reasoning={"effort": effort})
    assert front.prompt.endswith("assistant\n") == thinks


def test_a_model_that_calls_no_tools_answers_without_them_unless_a_call_is_required(tmp_path, caplog):
    with scripted_front(build_quick(tmp_path / "plain.gguf", n_layers=1)) as front:
        front.ranks.script = "Hello"
        assert chat(front, tools=TOOLS).choices[0].message.content == "Hello"
        reply = front.http.post("/api/chat", json={"messages": HI, "tools": TOOLS, "stream": False}).json()
        assert reply["message"]["content"] == "Hello" and "add" not in front.prompt
        assert caplog.text.count("cannot call tools") == 1
        with pytest.raises(openai.BadRequestError, match="no way to call tools"):
            chat(front, tools=TOOLS, tool_choice="required")


def test_sampling_starts_from_the_files_recommendation(front):
    chat(front, seed=5)
    chat(front, seed=-2, temperature=1.5, logit_bias={"7": -3}, extra_body={"top_k": -1, "min_p": 0.25})
    chat(front, seed=0, temperature=1e-30)
    assert [submit.sampling for submit in front.ranks.submits] == [
        Sampling(temperature=0.5, top_k=20, seed=5),
        Sampling(temperature=1.5, min_p=0.25, seed=2**64 - 2, logit_bias={7: -3}),
        Sampling(temperature=0, top_k=20, seed=0),
    ]


def test_choices_and_unseeded_requests_get_seeds_of_their_own(front):
    reply = chat(front, n=3, seed=1)
    chat(front, seed=2), chat(front), chat(front, seed=-1), chat(front, seed=-1)
    assert len({submit.sampling.seed for submit in front.ranks.submits}) == 7
    assert [choice.index for choice in reply.choices] == [0, 1, 2]
    assert reply.usage.prompt_tokens == len(front.ranks.submits[0].prompt)
    assert reply.usage.prompt_tokens_details.cached_tokens == N_CACHED


@pytest.mark.parametrize("limit", [None, -1, 10**30])
def test_the_token_limit_is_clamped_to_the_context(front, limit):
    chat(front, max_tokens=limit)
    assert len(front.ranks.submits[0].prompt) + front.ranks.submits[0].max_tokens == CONTEXT


def test_each_kind_of_format_becomes_a_constraint(front):
    for fields in ({"response_format": {"type": "json_object"}}, {"regex": "a+"}, {"grammar": 'root ::= "a"'}, {}):
        chat(front, extra_body=fields)
    assert [submit.constraint is not None for submit in front.ranks.submits] == [True, True, True, False]


def test_a_schema_beside_the_formats_type_is_enforced_too(front):
    schema = {"const": "this alone"}
    chat(front, response_format={"type": "json_schema", "json_schema": {"name": "s", "schema": schema}})
    chat(front, response_format={"type": "json_object", "schema": schema})
    chat(front, response_format={"type": "json_object", "json_schema": {"name": "s"}, "schema": schema})
    nested, beside, beside_a_name = (submit.constraint for submit in front.ranks.submits)
    assert beside == nested == beside_a_name and "this alone" in beside.grammar


@pytest.mark.parametrize("strict", [True, False, None])
def test_a_strict_tool_is_bound_by_a_grammar_in_every_protocol(front, strict):
    function = ADD | {"strict": strict}
    chat(front, tools=[{"type": "function", "function": function}])
    front.openai.responses.create(model="any", input="Hi", tools=[function | {"type": "function"}])
    tool = {"name": "add", "input_schema": ADD["parameters"], "strict": strict}
    front.anthropic.messages.create(model="any", messages=HI, max_tokens=9, tools=[tool])
    assert [submit.constraint is not None for submit in front.ranks.submits] == [bool(strict)] * 3


def test_text_completion_of_token_ids(front):
    front.ranks.script = "12"
    ids = [*front.tokenizer.encode("12"), N_VOCAB - 1]
    extra = {"return_token_ids": True, "return_tokens_as_token_ids": True}
    reply = front.http.post("/v1/completions", json={"prompt": [5, 6], "logprobs": 1} | extra)
    choice = openai.types.Completion.model_validate(reply.json()).choices[0]
    assert front.ranks.submits[0].prompt == [5, 6]
    assert (choice.text, choice.finish_reason, choice.token_ids) == ("12", "stop", ids)
    assert choice.logprobs.top_logprobs == [{f"token_id:{token}": -0.5} for token in ids]
    assert choice.logprobs.text_offset == [0, 1, 2]


def test_a_stop_string_that_spells_a_control_token_ends_the_text(front):
    front.ranks.script = "return x<|im_start|>other.py"
    reply = front.http.post("/v1/completions", json={"prompt": "A", "stop": "<|im_start|>", "max_tokens": 99})
    assert [(choice["text"], choice["finish_reason"]) for choice in reply.json()["choices"]] == [("return x", "stop")]


def test_several_prompts_echoed_and_streamed(front):
    front.ranks.script = "123"
    fields = {"prompt": ["A", "B"], "n": 2, "echo": True, "max_tokens": 5, "ignore_eos": True}
    *parts, last = chunks(front, **fields, stream_options={"include_usage": True})
    texts = [""] * 4
    for (choice,) in (part["choices"] for part in parts):
        texts[choice["index"]] += choice["text"]
    assert texts == ["A12312", "A12312", "B12312", "B12312"]
    assert (last["choices"], last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]) == ([], 2, 20)


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_an_echo_has_the_prompts_logprobs_before_the_replys(front, max_tokens):
    front.ranks.script = "XYZ"
    fields = {"prompt": "ABC", "echo": True, "logprobs": 0, "max_tokens": max_tokens}
    (choice,) = front.http.post("/v1/completions", json=fields).json()["choices"]
    text, logprobs = "ABCXY"[: 3 + max_tokens], choice["logprobs"]
    assert (choice["text"], choice["finish_reason"], logprobs["tokens"]) == (text, "length", list(text))
    expected = [-token for token in front.tokenizer.encode("BC")] + [-0.5] * max_tokens
    assert logprobs["token_logprobs"] == [None, *expected]
    assert logprobs["top_logprobs"] == [None, *(dict([pair]) for pair in zip(text[1:], expected, strict=True))]
    assert logprobs["text_offset"] == list(range(len(text)))
    parts = [part["choices"][0]["logprobs"]["token_logprobs"] for part in chunks(front, **fields)]
    assert [logprob for part in parts for logprob in part] == [None, *expected]


def test_a_failure_is_a_status_or_else_the_streams_last_event(front):
    front.ranks.ending = "error"
    with pytest.raises(openai.BadRequestError, match="too complex"):
        chat(front)
    with pytest.raises(openai.APIError, match="too complex"):
        list(chat(front, stream=True))
    wait_until(lambda: 'end="error"' in front.http.get("/metrics").text)


def test_tokenize_and_detokenize_are_inverses(front):
    text = "<|im_start|>žluť 🦩"
    tokens = front.http.post("/tokenize", json={"prompt": text}).json()["tokens"]
    assert tokens[0] == N_VOCAB - 2
    assert front.http.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": text, "content": text}
