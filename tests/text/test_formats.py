"""Every call format is found from a template, read and enforced, whether or not its tags are tokens."""

import json
from dataclasses import replace

import jsonschema
import pytest

from htserve.errors import UserError
from htserve.text.conversation import Conversation, JsonSchema, Message, Tool, ToolCall, ToolChoice
from htserve.text.formats import DIALECTS
from tests.text.samples import PING, SCHEMA, TEMPLATES, WEATHER, gather, write_vocabulary

ARGUMENTS = '{"city": "Oslo", "days": 3}'
CALL = "get_weather", ARGUMENTS
CALLS = {  # as each family's published template writes them
    "GLM 4.5": "<tool_call>get_weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n"
    "<arg_key>days</arg_key>\n<arg_value>3</arg_value>\n</tool_call>",
    "GLM 4.7": "<tool_call>get_weather<arg_key>city</arg_key><arg_value>Oslo</arg_value>"
    "<arg_key>days</arg_key><arg_value>3</arg_value></tool_call>",
    "Kimi": "<|tool_calls_section_begin|><|tool_call_begin|>functions.get_weather:0<|tool_call_argument_begin|>"
    f"{ARGUMENTS}<|tool_call_end|><|tool_calls_section_end|>",
    "DeepSeek R1": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>get_weather\n"
    f"```json\n{ARGUMENTS}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "DeepSeek V3.1": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>get_weather<｜tool▁sep｜>"
    f"{ARGUMENTS}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "Gemma 4": '<|tool_call>call:get_weather{city:<|"|>Oslo<|"|>,days:3}<tool_call|>',
    "Harmony": f" to=functions.get_weather<|channel|>commentary json<|message|>{ARGUMENTS}",
    "Muse": ' to=get_weather<|message|><atem:function_calls>\n<atem:invoke name="get_weather">\n'
    '<atem:parameter name="city">Oslo</atem:parameter>\n<atem:parameter name="days">3</atem:parameter>\n'
    "</atem:invoke>\n</atem:function_calls>",
    "MiniMax M2": '<minimax:tool_call>\n<invoke name="get_weather">\n<parameter name="city">Oslo</parameter>\n'
    '<parameter name="days">3</parameter>\n</invoke>\n</minimax:tool_call>',
    "Seed-OSS": "<seed:tool_call>\n<function=get_weather>\n<parameter=city>Oslo</parameter>\n"
    "<parameter=days>3</parameter>\n</function>\n</seed:tool_call>",
    "Nemotron Nano 2": f'<TOOLCALL>[{{"name": "get_weather", "arguments": {ARGUMENTS}}}]</TOOLCALL>',
    "Functionary 3.1": f"<function=get_weather>{ARGUMENTS}</function>",
}
NEXT = "<|start|>assistant"
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
THOUGHTS = {  # a thought, and what leads from there to an answer
    "Gemma 4": ("<|channel>thought\nHm.\n<channel|>", ""),
    "Harmony": (f"{ANALYSIS}Hm.<|end|>{NEXT}", FINAL),
    "Muse": (f" to=self<|message|>Hm.<|eom|>{NEXT}", " to=user<|message|>"),
    "Seed-OSS": ("<seed:think>Hm.</seed:think>", ""),
}
TOKENS = [
    "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "<|tool_calls_section_begin|>", "<|tool_call_begin|>",
    "<|tool_call_argument_begin|>", "<|tool_call_end|>", "<|tool_calls_section_end|>", "<｜tool▁calls▁begin｜>",
    "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>", "<｜tool▁calls▁end｜>",
    "<|tool_call>", "<tool_call|>",
    '<|"|>', "<|channel>", "<channel|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|start|>", "<|end|>",
    "<|call|>", "<|eom|>", "<minimax:tool_call>", "</minimax:tool_call>", "<seed:tool_call>", "</seed:tool_call>",
]  # fmt: skip
HI = Message("user", "Hi")
ASK = Conversation((HI,), (WEATHER, PING))
LOOP = HI, Message("assistant", "So.", "Hm.", (ToolCall("a", *CALL),)), Message("tool", "Rain.", tool_call_id="a")


@pytest.fixture(scope="module", params=[TOKENS, []], ids=["tokens", "text"])
def checkpoint(bpe_fields, tmp_path_factory, request):
    added = {"tokens": request.param, "token_type": [3] * len(request.param)}
    fields = bpe_fields | {key: bpe_fields[key] + values for key, values in added.items()}
    return write_vocabulary(tmp_path_factory.mktemp("vocabulary") / "bpe.gguf", fields)


def thought_of(name):
    return THOUGHTS.get(name, ("<think>\nHm.\n</think>\n\n", ""))


def template(name):
    call = CALLS[name].replace("functions.get_weather:0", "{{ c.id }}").replace("get_weather", "{{ c.function.name }}")
    call = call.replace("{city", "{{ '{' }}city").replace("city", "{{ key }}").replace("Oslo", "{{ value }}")
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.tool_call_id }}"
        f"{{% if m.reasoning_content %}}{thought_of(name)[0].replace('Hm.', '{{ m.reasoning_content }}')}{{% endif %}}"
        "{{ m.content }}{% for c in m.tool_calls %}{% for key, value in c.function.arguments | items %}"
        f"{call}{{% endfor %}}{{% endfor %}}<|im_end|>{{% endfor %}}{NEXT}"
    )


@pytest.fixture
def hear(tokenizer):
    def read(prompt, reply, stop=(), is_cut=False):
        detokenizer, parser = prompt.detokenizer(stop), prompt.parser()
        events = [event for token in tokenizer.encode(reply) for event in parser.feed(detokenizer.feed([token]))]
        return gather(events + parser.feed(detokenizer.finish()) + parser.finish(is_cut=is_cut))

    return read


@pytest.mark.parametrize("name", CALLS)
def test_a_format_is_found_and_read(chat, hear, name):
    (thought, header), prompt = thought_of(name), chat(template(name)).prepare(ASK)
    assert DIALECTS[name].write([("get_weather", json.loads(ARGUMENTS))]) == CALLS[name]
    assert hear(prompt, CALLS[name]) == ("", "", [CALL])
    assert hear(prompt, thought + CALLS[name]) == ("Hm.", "", [CALL])
    assert hear(prompt, f"{thought}{header}Go to=a. Now!", stop=["Hm", "!", "final", "user"]) == (
        "Hm.",
        "Go to=a. Now",
        [],
    )
    for length in range(len(DIALECTS[name].header.replace("NAME", CALL[0])) + 32, CALLS[name].index("3")):
        _, text, calls = hear(prompt, CALLS[name][:length], is_cut=True)
        assert text == "" and not any(arguments.endswith("}") for _, arguments in calls)


@pytest.mark.parametrize("name", CALLS)
def test_a_format_is_enforced(chat, allows, babble, name):
    (thought, header), prepare = thought_of(name), chat(template(name)).prepare
    call, wrong = CALLS[name], CALLS[name].replace("days", "weeks")
    required = prepare(replace(ASK, tool_choice=ToolChoice("required")))
    assert allows(required, call) and allows(required, thought + call)
    assert not allows(required, wrong) and not allows(required, thought + header + "Hello")
    if DIALECTS[name].between is not None:
        assert allows(required, DIALECTS[name].write([("ping", {}), ("get_weather", json.loads(ARGUMENTS))]))
    strict = prepare(replace(ASK, tools=(replace(WEATHER, strict=True),)))
    assert allows(strict, call) and not allows(strict, wrong) and allows(strict, thought + header + "Hello")
    shaped = prepare(replace(ASK, tools=(), output_format=JsonSchema({"const": 7})))
    assert babble(shaped, 0, thought) == ("Hm.", "7", [])

    named = prepare(
        replace(ASK, tools=(Tool("set", "", SCHEMA, True), PING), tool_choice=ToolChoice("required", "set"))
    )
    for seed in range(4):
        _, text, [(called, arguments)] = babble(named, seed, thought)
        assert (text, called) == ("", "set")
        jsonschema.validate(json.loads(arguments), SCHEMA)


@pytest.mark.parametrize(
    ("reply", "want"),
    [
        (f"<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{ARGUMENTS}", ("", "", [CALL])),
        (f"<|channel|>analysis to=functions.get_weather json<|message|>{ARGUMENTS}", ("", "", [CALL])),
        (f"<|channel|>commentary<|message|>Wait.<|end|>{NEXT}{CALLS['Harmony']}", ("", "Wait.", [CALL])),
        (f"{CALLS['Harmony']}<|end|>{NEXT}{CALLS['Harmony']}", ("", "", [CALL, CALL])),
        (CALLS["Harmony"].partition(",")[0], ("", "", [("get_weather", '{"city": "Oslo"}')])),
        ('<|channel|>analysis to=browser.open code<|message|>{"id": 1}', ("", "", [("browser.open", '{"id": 1}')])),
        (f"<|channel|>commentary to=assistant{ANALYSIS}Hm.<|end|>{NEXT}{FINAL}Yes.", ("Hm.", "Yes.", [])),
        (f"{ANALYSIS}Hm.<|end|>{NEXT}{ANALYSIS}Oh.<|end|>{NEXT}{FINAL}Yes.<|end|>", ("Hm.Oh.", "Yes.", [])),
        (f"{FINAL}{ARGUMENTS}", ("", ARGUMENTS, [])),
        (f"{ANALYSIS}Hm.<|end|><|start|>assi", ("Hm.", "", [])),
        ("No header.", ("", "No header.", [])),
    ],
)
def test_harmonys_channels(chat, hear, reply, want):
    assert hear(chat(template("Harmony")).prepare(ASK), reply) == want


def test_a_tools_name_does_not_make_its_call_a_thought(chat, hear):
    reply = CALLS["Muse"].replace("get_weather", "selfie")
    assert hear(chat(template("Muse")).prepare(ASK), reply) == ("", "", [("selfie", ARGUMENTS)])


@pytest.mark.parametrize("name", THOUGHTS)
def test_a_budget_closes_any_kind_of_thought(chat, tokenizer, hear, name):
    (thought, header), prompt = thought_of(name), chat(template(name)).prepare(replace(ASK, thinking_budget=40))
    tokens = tokenizer.encode(thought.partition("Hm.")[0] + "7" * 80)
    spent = tokens[: prompt.budget.spent_at(tokens, 0)]
    reply = f"{tokenizer.decode(spent + prompt.budget.closing)}{header}Yes."
    assert len(spent) == 40 and hear(prompt, reply) == ("7" * reply.count("7"), "Yes.", [])


def test_a_prompt_leads_into_the_right_channel(chat, tokenizer):
    def ending(**fields):
        return tokenizer.decode(chat(template("Harmony")).prepare(replace(ASK, **fields)).tokens).partition(NEXT)[2]

    assert ending() == ""
    assert ending(thinking=False) == f"{ANALYSIS}<|end|>{NEXT}"
    assert ending(messages=(HI, Message("assistant", "Well,")), continue_last=True) == f"{FINAL}Well,"
    assert ending(messages=(HI, Message("assistant", reasoning="Hm,")), continue_last=True) == f"{ANALYSIS}Hm,"


def test_gemmas_values_survive_at_any_depth(chat, hear, allows):
    arguments = {"a-b": 'x\\n"\n{y:1}', "list": [1.5, None, {"Content-Type": "a,b:c]", "on": True}, []], "deep": {}}
    reply = DIALECTS["Gemma 4"].write([("f", arguments)])
    ask = replace(ASK, tools=(Tool("f", "", {"type": "object"}),), tool_choice=ToolChoice("required"))
    prompt = chat(template("Gemma 4")).prepare(ask)
    assert allows(prompt, reply) and json.loads(hear(prompt, reply)[2][0][1]) == arguments
    unique = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
    with pytest.raises(UserError, match="'uniqueItems'"):
        chat(template("Gemma 4")).prepare(replace(ask, tools=(Tool("f", "", unique, strict=True),)))


@pytest.mark.parametrize("name", ["Gemma 4", "GLM 4.7"])
def test_more_arguments_than_can_come_in_any_order(chat, allows, name):
    schema = {"properties": {f"k{index}": {"type": "integer"} for index in range(70)}, "required": ["k9"]}
    prompt = chat(template(name)).prepare(
        replace(ASK, tools=(Tool("f", "", schema),), tool_choice=ToolChoice("required"))
    )
    for keys in (["k9"], ["k1", "k9", "k69"], ["k1"], []):
        assert allows(prompt, DIALECTS[name].write([("f", dict.fromkeys(keys, 1))])) == ("k9" in keys)


def test_kimis_results_name_their_calls(chat, tokenizer):
    source = "{% set queue = [] %}{{ queue.append(1) or queue.pop() }}" + template("Kimi")
    prompt = tokenizer.decode(chat(source).prepare(replace(ASK, messages=LOOP * 2)).tokens)
    assert "tool:functions.get_weather:0Rain." in prompt and "tool:functions.get_weather:1Rain." in prompt


@pytest.mark.parametrize(
    ("source", "call"),
    [
        (TEMPLATES["plain"] + "{# <｜tool▁sep｜> ```json #}", CALLS["DeepSeek R1"]),
        (template("DeepSeek V3.1").replace("{{ tools | tojson if tools }}", ""), CALLS["DeepSeek V3.1"]),
        *(
            (
                TEMPLATES["plain"] + f"{{# {sign} #}}",
                f'<tool_call>\n{{"name": "get_weather", "arguments": {ARGUMENTS}}}',
            )
            for sign in ("<start_of_turn>", "<|end|><|assistant|>", "<|im_sep|>")
        ),
    ],
    ids=["R1", "V3.1", "Gemma 3", "Phi-3", "Phi-4"],
)
def test_a_template_that_lists_no_tools_has_them_listed_for_it(chat, tokenizer, hear, source, call):
    prompt = chat(source).prepare(replace(ASK, messages=LOOP))
    text = tokenizer.decode(prompt.tokens)
    assert text.index(WEATHER.description) < text.index("Hi") < text.index(call) < text.index("Rain.")
    assert hear(prompt, call) == ("", "", [CALL])
    typed = Message("assistant", tool_calls=(ToolCall("a", "f", '{"a": "<|python_tag|>"}'),))
    assert tokenizer.encode("<|python_tag|>")[0] not in chat(source).prepare(replace(ASK, messages=(HI, typed))).tokens


def test_no_thought_is_open_where_a_result_lets_the_turn_go_on(chat, hear):
    prepare = chat(template("DeepSeek V3.1") + "{{ '<think>' if messages[-1].role == 'user' }}").prepare
    assert hear(prepare(ASK), "Yes.") == ("Yes.", "", [])
    assert hear(prepare(replace(ASK, messages=LOOP)), "Yes.") == ("", "Yes.", [])


def test_a_history_is_taken_by_a_template_as_fussy_as_gpt_oss(chat, tokenizer):
    checks = (
        "{% for m in messages %}{{ raise_exception('Both.') if m.content and m.reasoning_content and m.tool_calls }}"
        "{{ raise_exception('No call.') if m.role == 'tool' and not loop.previtem.tool_calls }}{% endfor %}"
    )
    history = *LOOP, HI, Message("tool", "Late.")
    prompt = tokenizer.decode(chat(checks + template("Harmony")).prepare(replace(ASK, messages=history)).tokens)
    assert f"{ANALYSIS}Hm.\n\nSo.<|end|>" in prompt and "Tool result: Late." in prompt


@pytest.mark.parametrize(("name", "kwarg", "level"), [("Harmony", "effort", "high"), ("Muse", "strength", "xhigh")])
def test_the_effort_is_one_that_the_family_knows(chat, tokenizer, name, kwarg, level):
    prompt = chat(f"{{{{ reasoning_{kwarg} }}}}{template(name)}").prepare(replace(ASK, effort="xhigh"))
    assert tokenizer.decode(prompt.tokens).startswith(level)
