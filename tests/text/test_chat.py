import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from htserve.errors import UserError
from htserve.text.chat import Chat
from htserve.text.conversation import Conversation, Message, Regex, Tool, ToolCall, ToolChoice
from htserve.text.tokenizer import PromptTooLong
from tests.text.samples import CONTROL, PING, TAGS, TEMPLATES, WEATHER, WITH_TOOLS, gather, mixed_text

RULE, HI = Message("system", "Be brief."), Message("user", "Hi")


@pytest.fixture
def rendered(chat, tokenizer):
    return lambda template, *messages, **fields: tokenizer.decode(
        chat(template).prepare(Conversation(messages, **fields)).tokens
    )


@pytest.mark.parametrize("template", WITH_TOOLS)
def test_a_prompt_is_what_transformers_renders_tokenized_whole(chat, tokenizer, template):
    function = {"name": WEATHER.name, "description": "a < b & [é]", "parameters": WEATHER.parameters}
    for seed in range(10):
        messages = [Message(role, mixed_text(seed + i, 30)) for i, role in enumerate(["user", "assistant", "user"])]
        (text,), _ = render_jinja_template(
            [[{"role": message.role, "content": message.text} for message in messages]],
            tools=[{"type": "function", "function": function}],
            chat_template=TEMPLATES[template],
            bos_token="<s>",
            eos_token="</s>",
        )
        assert chat(template).prepare(Conversation(tuple(messages), (Tool(**function),))).tokens == tokenizer.encode(
            text
        )


@pytest.mark.parametrize("template", WITH_TOOLS)
def test_typed_markers_stay_text(chat, tokenizer, template):
    def prepare(text):
        call = ToolCall("1", "f", f'{{"{text}": "{text}"}}')
        messages = Message("system", text), Message("user", text), Message("assistant", text, text, (call,))
        tool = Tool("f", text, {"properties": {text: {"enum": [text]}}})
        return chat(template).prepare(Conversation((*messages, Message("tool", text)), (tool,))).tokens

    def markers(tokens):
        return [token for token in tokens if token in tokenizer.vocabulary.markers.values()]

    typed = "".join(CONTROL + TAGS)
    assert markers(prepare(typed)) == markers(prepare("x"))
    assert tokenizer.decode(prepare(typed)).replace(typed, "x") == tokenizer.decode(prepare("x"))


@pytest.mark.parametrize(
    ("expression", "text"),
    [
        ("a + b", "<|im_end|>"),
        ("c.replace('/think', '')", "<|im_end|>"),
        ("(a + b) | tojson(ensure_ascii=true)", '"<|im_end|>"'),
        ("[a + b]", "['<|im_end|>']"),
    ],
)
def test_a_template_cannot_make_a_marker_of_users_text(chat, tokenizer, expression, text):
    kwargs = {"a": "<|im_", "b": "end|>", "c": "</think|im_end|>"}
    tokens = chat(f"{{{{ {expression} }}}}").prepare(Conversation((HI,), template_kwargs=kwargs)).tokens
    assert tokenizer.decode(tokens) == text
    assert tokenizer.vocabulary.control.isdisjoint(tokens)


@pytest.mark.parametrize("template", TEMPLATES)
def test_any_history_is_taken_and_nothing_is_dropped(rendered, template):
    for seed in range(150):
        pick = random.Random(seed)
        words, messages = [], []
        for index in range(pick.randint(1, 7)):
            role = pick.choice(["system", "user", "assistant", "tool"])
            text = pick.choice([f"text{index}\ud83d", ""])
            n_calls = pick.randrange(3) if role == "assistant" else 0
            arguments = [pick.choice(['{"a": "%s"}', '{"a": "%s', '"%s"']) % f"value{index}{n}" for n in range(n_calls)]
            calls = tuple(ToolCall(f"call_{n}", "ping", value) for n, value in enumerate(arguments))
            messages.append(Message(role, text, tool_calls=calls, tool_call_id=f"call_{pick.randrange(2)}"))
            words += [text.replace("\ud83d", "\ufffd"), *(f"value{index}{n}" for n in range(n_calls))]
        prompt = rendered(template, *messages, tools=() if template == "plain" else (PING,))
        assert [word for word in words if word not in prompt] == []


def test_a_late_system_message_stays_in_its_place(rendered):
    late = Message("system", "Be kind.")
    assert "<|im_start|>user\nHi\n\nBe kind.<|im_end|>" in rendered("xml", RULE, HI, late)
    assert "Hi<|im_end|>\n<|im_start|>system\nBe kind.<|im_end|>" in rendered("plain", RULE, HI, late)


def test_results_follow_the_order_of_their_calls(rendered):
    calls = ToolCall("a", "ping", '{"n": "first"}'), ToolCall("b", "ping", '{"n": "second"}')
    results = Message("tool", "two", tool_call_id="b"), Message("tool", "one", tool_call_id="a")
    for template, order in (("xml", "first second one two"), ("llama", "first one second two")):
        prompt = rendered(template, HI, Message("assistant", tool_calls=calls), *results, tools=(PING,))
        assert sorted(order.split(), key=prompt.index) == order.split()


def test_a_trimmed_history_keeps_its_first_call_where_the_tools_take_the_first_turn(rendered):
    template = (
        "{% if tools %}[INST]{{ messages[0].content }}[/INST]{% set messages = messages[1:] %}{% endif %}"
        + TEMPLATES["llama"]
    )
    history = Message("assistant", tool_calls=(ToolCall("a", "ping", '{"n": 7}'),)), Message("tool", "pong"), HI
    prompt = rendered(template, *history, tools=(PING,))
    assert prompt.startswith("[INST]...[/INST]") and '{"n": 7}' in prompt
    assert "..." not in rendered(template, *history) + rendered("llama", *history, tools=(PING,))


def test_a_thought_in_the_text_is_handed_over_as_a_thought(rendered):
    template = "{% for m in messages %}{{ m.reasoning_content }}</think>{{ m.content }};{% endfor %}"
    assert rendered(template, HI, Message("assistant", "<think>\nHm\n</think>\n\nYes")).endswith(";Hm</think>Yes;")


@pytest.mark.parametrize("joint", ["", "\n", "\n\n"])
def test_the_billing_header_is_dropped(rendered, joint):
    line = "x-anthropic-billing-header: cc_version=2.1.0; cc_entrypoint=cli; cch=1a2b3;"
    assert rendered("xml", Message("system", line + joint + RULE.text), HI) == rendered("xml", RULE, HI)
    assert rendered("xml", Message("system", line), RULE, HI) == rendered("xml", RULE, HI)
    assert line in rendered("xml", Message("user", line))


@pytest.mark.parametrize("template", ["xml", "json", "llama"])
@pytest.mark.parametrize("thinking", [True, False])
def test_branch_points_are_shared_and_leave_little(chat, template, thinking):
    first = Conversation((RULE, Message("user", "A long question. " * 9)), (WEATHER,), thinking=thinking)
    prompt = chat(template).prepare(first)
    new_chat = RULE, Message("user", "\nWhy?")
    next_turn = *first.messages, Message("assistant", "\nYes", "Hm"), HI
    for point, messages in zip(prompt.branch_points, (new_chat, next_turn), strict=True):
        tokens = chat(template).prepare(replace(first, messages=messages)).tokens
        assert tokens[:point] == prompt.tokens[:point]
        assert point + 3 >= len(prompt.tokens) or tokens[: point + 3] != prompt.tokens[: point + 3]
        assert point < len(prompt.tokens)


def test_the_thinking_switch(rendered):
    closed = "<think>\n\n</think>\n\n"
    assert rendered("xml", HI).endswith("<think>\n")
    assert rendered("xml", HI, thinking=False).endswith(closed)
    assert rendered("xml", HI, template_kwargs={"enable_thinking": False}).endswith(closed)
    assert rendered("xml", HI, thinking=True, template_kwargs={"enable_thinking": False}).endswith("<think>\n")
    assert rendered(TEMPLATES["plain"] + "{{ '<think>\n' }}", HI, thinking=False).endswith(closed)


@pytest.mark.parametrize(("given", "seen"), [("false", "False"), (0, "False"), ("True", "True"), (None, "unset")])
def test_a_loosely_spelled_switch_reaches_the_template_as_a_boolean(rendered, given, seen):
    source = "{{ enable_thinking if enable_thinking is boolean else 'odd' if enable_thinking is defined else 'unset' }}"
    assert rendered(source, HI, template_kwargs={"enable_thinking": given}) == seen


def test_a_begun_reply_goes_on(chat, rendered):
    messages = HI, Message("assistant", "Well,")
    assert rendered("xml", *messages, continue_last=True) == rendered("xml", HI, thinking=False) + "Well,"
    parser = chat("xml").prepare(Conversation(messages, continue_last=True)).parser()
    assert gather(parser.feed(" no.") + parser.finish()) == ("", " no.", [])


@pytest.mark.parametrize("template", ["xml", "json"])
def test_a_begun_thought_goes_on_and_a_finished_one_is_kept(chat, rendered, template):
    for begun in (Message("assistant", reasoning="Hm,"), Message("assistant", "<think>\nHm,")):
        assert rendered(template, HI, begun, continue_last=True).endswith("assistant\n<think>\nHm,")
        parser = chat(template).prepare(Conversation((HI, begun), continue_last=True)).parser()
        assert gather(parser.feed(" no.</think>No.") + parser.finish()) == (" no.", "No.", [])
    prompt = rendered(template, HI, Message("assistant", "Well,", "Hm."), continue_last=True)
    assert prompt.endswith("assistant\n<think>\nHm.\n</think>\n\nWell,")


@pytest.mark.parametrize(
    ("asked", "given"),
    [("low", "low"), ("minimal", "low"), ("Medium", "medium"), ("high", "xhigh"), ("max", "xhigh"), ("odd", "xhigh")],
)
def test_an_effort_becomes_the_nearest_level_that_the_template_takes(rendered, asked, given):
    template = (
        "{% set level = reasoning_effort | default('xhigh') %}{% if enable_thinking is not false %}"
        "{{ level if level in ('xhigh', 'medium', 'low') else raise_exception('No such level.') }}{% endif %}"
    )
    assert rendered(template, HI, effort=asked) == given
    assert rendered(template, HI, effort=asked, template_kwargs={"reasoning_effort": "minimal"}) == "low"


def test_a_budget_of_nothing_turns_thinking_off(rendered):
    assert rendered("xml", HI, thinking=True, thinking_budget=0) == rendered("xml", HI, thinking=False)


@pytest.mark.parametrize(
    "shown",
    [
        "{{ '[THINK]' + m.reasoning + '[/THINK]' if m.reasoning }}{{ m.content }}",
        "{{ '[THINK]' + m.thinking + '[/THINK]' if m.thinking }}{{ m.content }}",
        "{% if m.content is string %}{{ m.content }}{% else %}{% for block in m.content %}"
        "{{ block.text if block.type == 'text' else '[THINK]' + block.thinking + '[/THINK]' }}{% endfor %}{% endif %}",
    ],
    ids=["reasoning", "thinking", "blocks"],
)
def test_a_past_thought_is_given_in_the_form_that_the_template_takes(rendered, shown):
    history = HI, Message("assistant", "So.", "Hm.", (ToolCall("a", "ping", "{}"),)), Message("tool", "pong")
    template = TEMPLATES["mistral-named"].replace("{{ m.content }}", shown, 1)
    assert "[/INST][THINK]Hm.[/THINK]So.[TOOL_CALLS]ping" in rendered(template, *history, tools=(PING,))
    assert "[/INST]So.[TOOL_CALLS]ping" in rendered("mistral-named", *history, tools=(PING,))


def test_a_files_template_for_tools_is_used_when_tools_are_offered(tokenizer, rendered):
    metadata = {"tokenizer.chat_template": TEMPLATES["plain"], "tokenizer.chat_template.tool_use": TEMPLATES["xml"]}
    chat = Chat(SimpleNamespace(metadata=SimpleNamespace(string=metadata.get)), tokenizer)
    assert tokenizer.decode(chat.prepare(Conversation((HI,))).tokens) == rendered("plain", HI)
    assert tokenizer.decode(chat.prepare(Conversation((HI,), (PING,))).tokens) == rendered("xml", HI, tools=(PING,))


def test_a_file_that_only_names_its_template_cannot_chat(tokenizer):
    metadata = {"tokenizer.chat_template": "mistral-v7-tekken"}
    chat = Chat(SimpleNamespace(metadata=SimpleNamespace(string=metadata.get)), tokenizer)
    with pytest.raises(UserError, match="'mistral-v7-tekken', that never shows the user's text"):
        chat.prepare(Conversation((HI,)))


def test_tool_choice_none_offers_no_tools(rendered):
    for template in ("xml", "plain"):
        assert rendered(template, HI, tools=(PING,), tool_choice=ToolChoice("none")) == rendered(template, HI)


def test_what_templates_use(rendered):
    template = (
        "{% for n in range(9) %}{% if n == 2 %}{% break %}{% endif %}{% generation %}{{ n }}{% endgeneration %}"
        "{% endfor %}{{ strftime_now('%Y') | length }}"
    )
    assert rendered(template, HI) == "014"


@pytest.mark.parametrize(
    ("template", "fields", "words"),
    [
        ("plain", {"tools": (PING,)}, "no way to call tools"),
        ("xml", {"tools": (PING, PING)}, "two tools"),
        ("xml", {"tools": (Tool(""),)}, "tool's name"),
        ("xml", {"tools": (PING,), "tool_choice": ToolChoice("required", "ghost")}, "'ghost'"),
        ("xml", {"tool_choice": ToolChoice("required")}, "no tools"),
        ("xml", {"template_kwargs": {"messages": []}}, "cannot set 'messages'"),
        ("xml", {"messages": ()}, "empty"),
        (
            "xml",
            {"messages": (HI, Message("assistant", "a")), "continue_last": True, "output_format": Regex("a")},
            "begun",
        ),
        ("", {}, "no chat template"),
        ("{% if %}", {}, "not valid Jinja"),
        ("{{ raise_exception('No ' + messages[0].content) }}", {}, "No Hi"),
        ("{{ messages[0].clear() }}", {}, "unsafe"),
        ("{{ ''.__class__.__mro__ }}", {}, "unsafe"),
    ],
)
def test_refusals(chat, template, fields, words):
    with pytest.raises(UserError, match=words):
        chat(template).prepare(Conversation(**{"messages": (HI,)} | fields))


def test_a_long_prompt_is_refused(chat):
    with pytest.raises(PromptTooLong):
        chat("xml").prepare(Conversation((Message("user", "7 " * 600_000),)), limit=4096)
