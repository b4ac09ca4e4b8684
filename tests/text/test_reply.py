import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from htserve.text.formats import DEEPSEEK_R1, DIALECTS, LLAMA3, MISTRAL_NAMED, QWEN_XML
from htserve.text.reply import ReplyFormat, ReplyParser
from htserve.text.thoughts import THOUGHT_TAGS, Thought
from tests.text.samples import WEATHER, gather, read_reply

OPEN, OPTIONAL = Thought(THOUGHT_TAGS[0], is_open=True), Thought(THOUGHT_TAGS[0], is_open=False)
SCHEMAS = {"get_weather": WEATHER.parameters, "ping": {}}
XML = (
    "<tool_call>\n<function=get_weather>\n<parameter=city>\nOslo\n</parameter>\n"
    "<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>"
)
BARE = XML.removeprefix("<tool_call>\n").removesuffix("\n</tool_call>")
ARGUMENTS = '{"city": "Oslo", "days": 3}'
JSON = f'{{"name": "get_weather", "arguments": {ARGUMENTS}}}'
R1 = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>get_weather\n"
CALL, PING = ("get_weather", ARGUMENTS), ("ping", "{}")


def parse(text, dialect=None, schemas=SCHEMAS, is_cut=False, **fields):
    return read_reply(text, ReplyFormat(dialect=dialect or QWEN_XML, schemas=schemas, **fields), is_cut)


@pytest.mark.parametrize(
    ("thought", "reply", "want"),
    [
        (OPEN, "Hm.\n</think>\n\nFive. ", ("Hm.", "Five. ", [])),
        (OPEN, "Hm.\n</think>\n</think>\n\nFive.", ("Hm.", "Five.", [])),
        (OPEN, "Hm, </thi", ("Hm, </thi", "", [])),
        (OPEN, "a</think>b</think>", ("a", "b</think>", [])),
        (OPTIONAL, "\n<think>\nHm.\n</think>\n\nFive.", ("Hm.", "Five.", [])),
        (OPTIONAL, " Use <think> tags.", ("", " Use <think> tags.", [])),
        (OPEN, f"Hm.\n</think>\n\nSure.\n\n{XML}\n{XML}\n", ("Hm.", "Sure.", [CALL, CALL])),
        (OPEN, f"I will call.\n{XML}\n{XML}", ("I will call.", "", [CALL, CALL])),
        (OPEN, f"I will call. {XML}\n</think>\n", ("I will call.", "", [CALL])),
        (OPEN, f"Like {XML} maybe?</think>No.", (f"Like {XML} maybe?", "No.", [])),
        (OPEN, f"{XML}</think>{XML}", (XML, "", [CALL])),
        (OPEN, f"{XML[:55]}</think>{XML}", (XML[:55], "", [CALL])),
    ],
)
def test_thoughts(thought, reply, want):
    assert parse(reply, thought=thought) == want


@pytest.mark.parametrize(
    "prose",
    [
        "Use <tool_call> tags.",
        "Write\n<tool_call> and then the function.",
        "It ends with <tool_call>",
        f"Like so:\n```xml\n{XML}\n```",
        f"Write `{XML}` to call it.",
        XML.replace("get_weather", "the tool's name"),
        "<function=ping> is how it starts, and\n</function> how it ends.",
        "It ends with </tool_call>.",
        f"````md\nLike so:\n```xml\n{XML}\n```\n````\nSee?",
        f"~~~\n```\n{XML}\n```\n~~~",
        f"```\n``` no closer\n{XML}\n```",
        f"```\n    ```\n{XML}\n```",
        f"<details>\n```\n{XML}\n```\n</details>",
        "- ```\n  " + XML.replace("\n", "\n  ") + "\n  ```",
        "Like so:\n\n    " + XML.replace("\n", "\n    ") + "\n\nSee?",
        f"```xml\n{XML}",
        f"```\n{BARE}\n```",
    ],
)
def test_prose_about_calls_is_prose(prose):
    assert parse(prose) == ("", prose, [])


@pytest.mark.parametrize(
    ("dialect", "reply", "text", "calls"),
    [
        (QWEN_XML, f"Checking. {XML}", "Checking.", [CALL]),
        (QWEN_XML, f"Let me look.\n{BARE}", "Let me look.", [CALL]),
        (QWEN_XML, f"Let me look. {BARE}", "Let me look.", [CALL]),
        (QWEN_XML, f"{BARE}\n</tool_call>\n{XML}\n{BARE}\nDone.", "Done.", [CALL] * 3),
        (QWEN_XML, f"````\n```\n````\n{XML}\nDone.", "````\n```\n````Done.", [CALL]),
        (QWEN_XML, f"```a``` is a span.\n{XML}\nDone.", "```a``` is a span.Done.", [CALL]),
        (QWEN_XML, f"Hm.\n</function>\n{XML}\nDone.</tool_call>", "Hm.Done.", [CALL]),
        (QWEN_XML, f"<tool_call>\n<function=get_weather>{ARGUMENTS}</function>\n</tool_call>", "", [CALL]),
        (QWEN_XML, f"{XML}\nDone.", "Done.", [CALL]),
        (QWEN_XML, XML.removesuffix("</tool_call>"), "", [CALL]),
        (QWEN_XML, XML.replace("\n", ""), "", [CALL]),
        (QWEN_XML, XML.replace("3\n</parameter>", "3"), "", [CALL]),
        (QWEN_XML, "<tool_call>\n<function=ping>\n</function>\n</tool_call>", "", [PING]),
        (QWEN_XML, f"<tool_call>\n{JSON}\n</tool_call>", "", [CALL]),
        (QWEN_XML, f'<tool_call>{{"arguments": {ARGUMENTS}, "name": "get_weather"}}</tool_call>', "", [CALL]),
        (QWEN_XML, f'<tool_call>{{"name": "get_weather", "arguments": {json.dumps(ARGUMENTS)}}}', "", [CALL]),
        (QWEN_XML, '<tool_call>{"name": "ping"}</tool_call>', "", [PING]),
        (LLAMA3, JSON.replace("arguments", "parameters").replace("3", '"3"'), "", [CALL]),
        (LLAMA3, f'{{"type": "function", {JSON[1:]}; {JSON}', "", [CALL, CALL]),
        (LLAMA3, '{"name": "Ann", "age": 3}', '{"name": "Ann", "age": 3}', []),
        (LLAMA3, '{"name": "Ann"}', '{"name": "Ann"}', []),
        (LLAMA3, f"Send {JSON}", f"Send {JSON}", []),
        (LLAMA3, '{"na', '{"na', []),
        (MISTRAL_NAMED, f'[TOOL_CALLS] [{JSON[:-1]}, "id": "abc"}}, {JSON}]', "", [CALL, CALL]),
        (
            MISTRAL_NAMED,
            f"Sure.[TOOL_CALLS]get_weather[ARGS]{ARGUMENTS}[TOOL_CALLS]ping[ARGS]{{}}",
            "Sure.",
            [CALL, PING],
        ),
        (MISTRAL_NAMED, "[TOOL_CALLS]ping[ARGS]null", "", [PING]),
        (MISTRAL_NAMED, "[TOOL_CALLS]ping[ARGS]now", "", [("ping", "{")]),
        (MISTRAL_NAMED, f"[TOOL_CALLS]get_weather{ARGUMENTS}", "", [CALL]),
        (DEEPSEEK_R1, f"So.{R1}```\n{ARGUMENTS}```<｜tool▁call▁end｜>\n```\na\n```", "So.```\na\n```", [CALL]),
        (DEEPSEEK_R1, f"{R1}{ARGUMENTS}<｜tool▁calls▁end｜>", "", [CALL]),
        (MISTRAL_NAMED, f"[TOOL_CALLS]get_weather[CALL_ID]a1b2c3d4e[ARGS]{ARGUMENTS}", "", [CALL]),
    ],
)
def test_calls(dialect, reply, text, calls):
    assert parse(reply, dialect) == ("", text, calls)


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "3", "3"),
        ({"type": "string"}, '  a"\\\n\n', '  a"\\\n\n'),
        ({"type": "string"}, "", ""),
        ({"type": "string"}, "a</parameter> b </tool_call>", "a</parameter> b </tool_call>"),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"anyOf": [{"type": "string"}, {"type": "number"}]}, "7", 7),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/word"}, "true", "true"),
        ({"$ref": "#/$defs/loop"}, "[1]", [1]),
        ({"type": "array"}, '[1, {"a": null}]', [1, {"a": None}]),
        ({"type": "array"}, '[{"new": " a\nb\n\n"}]', [{"new": " a\nb\n\n"}]),
        ({"type": "array"}, "[{'on': True, 'or': None, 'a': 'it\\'s'}]", [{"on": True, "or": None, "a": "it's"}]),
        ({"type": "object"}, '{on: true, all: ["a\nb",],}', {"on": True, "all": ["a\nb"]}),
        ({"type": "array"}, r'["\d+ C:\users", "\\d \/",]', ["\\d+ C:\\users", "\\d /"]),
        ({"type": "array"}, '["say "hi" now"]', '["say "hi" now"]'),
        ({"type": "array"}, '["a" "b"]', '["a" "b"]'),
        ({"type": "array"}, "[1, 2", "[1, 2"),
        ({"type": "array"}, "[NaN,]", "[NaN,]"),
        ({"type": "array"}, "{'a': 1}", "{'a': 1}"),
        ({"type": ["array", "string"]}, "[1,]", "[1,]"),
        (True, "hello", "hello"),
    ],
)
def test_the_schema_types_a_bare_value(schema, written, value):
    tool = {"properties": {"x": schema}, "$defs": {"word": {"type": "string"}, "loop": {"$ref": "#/$defs/loop"}}}
    reply = f"<tool_call>\n<function=f>\n<parameter=x>\n{written}\n</parameter>\n</function>\n</tool_call>"
    assert parse(reply, schemas={"f": tool})[2] == [("f", json.dumps({"x": value}))]


@pytest.mark.parametrize(
    ("dialect", "reply"),
    [
        (QWEN_XML, XML),
        (QWEN_XML, BARE),
        (QWEN_XML, f"<tool_call>{JSON}</tool_call>"),
        (LLAMA3, JSON),
        (MISTRAL_NAMED, f"[TOOL_CALLS][{JSON}]"),
        (MISTRAL_NAMED, f"[TOOL_CALLS]get_weather[ARGS]{ARGUMENTS}"),
    ],
)
def test_a_call_to_a_tool_that_was_not_offered_is_passed_on_unless_a_grammar_binds_the_reply(dialect, reply):
    assert parse(reply, dialect, schemas={"ping": {}}) == ("", "", [CALL])
    assert parse(reply, dialect, schemas={"ping": {}}, offered_only=True) == ("", reply, [])


def test_under_a_grammar_an_undeclared_key_is_part_of_the_value():
    reply = XML.replace("Oslo", "Oslo\n<parameter=other>\n1")
    assert json.loads(parse(reply, offered_only=True)[2][0][1]) == {"city": "Oslo\n<parameter=other>\n1", "days": 3}


def test_an_example_at_the_token_limit_is_no_call():
    assert parse(f"Write {XML}", is_cut=True) == ("", f"Write {XML}", [])


def test_sloppy_json_strings_are_mended():
    reply = '[TOOL_CALLS]ping[ARGS]{"a": "x\ny \\d+ C:\\users \\ud83d",}'
    assert json.loads(parse(reply, MISTRAL_NAMED)[2][0][1]) == {"a": "x\ny \\d+ C:\\users \ufffd"}


@pytest.mark.parametrize(("whole", "end"), [(XML, "</function>"), (f"<tool_call>\n{JSON}\n</tool_call>", "3}")])
def test_a_call_that_is_cut_off_shows_no_markup_and_is_not_valid(whole, end):
    for length in range(len("<tool_call>"), len(whole)):
        _, text, calls = parse(whole[:length], is_cut=True)
        assert text == ""
        assert (calls == [CALL]) == (end in whole[:length])
        assert calls == [CALL] or not any(arguments.endswith("}") for _, arguments in calls)


def test_a_string_streams_before_its_call_ends():
    parser = ReplyParser(ReplyFormat(dialect=QWEN_XML, schemas=SCHEMAS))
    assert gather(parser.feed(XML[: XML.index("lo\n")]))[2] == [("get_weather", '{"city": "Os')]


def test_calls_beyond_the_limit_are_left_out():
    assert parse(f"{XML}\n{XML}", max_calls=1) == ("", "", [CALL])
    assert parse(f"Hi\n{XML}", max_calls=0) == ("", "Hi", [])


def test_constrained_text_is_verbatim():
    assert parse(f"Hm</think>\n\n\n x\n{XML}", thought=OPEN, verbatim=True) == ("Hm", f"\n x\n{XML}", [])


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None, database=None)
@given(st.dictionaries(st.text(), VALUES, max_size=4), st.booleans(), st.sampled_from([None, 1]))
def test_json_arguments_survive(arguments, ensure_ascii, indent):
    call = json.dumps({"name": "ping", "arguments": arguments}, ensure_ascii=ensure_ascii, indent=indent)
    assert json.loads(parse(f"<tool_call>{call}</tool_call>")[2][0][1]) == arguments


PARTS = [
    *' \n"\\{}[],:;`<3', "a", "```", "\\u00e9", "\\ud83d", "null", "<think>", "</think>", "<tool_call>", "</tool_call>",
    "<function=ping>", "</function>", "<parameter=city>", "</parameter>", "[TOOL_CALLS]", "[ARGS]", '"name"', '"ping"',
]  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("dialect", DIALECTS.values(), ids=DIALECTS)
def test_damaged_replies_parse_the_same_in_any_chunks(dialect):
    calls = [XML, f"<tool_call>{JSON}</tool_call>", JSON, f"[TOOL_CALLS][{JSON}]", f"[TOOL_CALLS]ping[ARGS]{ARGUMENTS}"]
    for seed in range(400):
        pick = random.Random(seed)
        reply = "\n".join(pick.choices(calls, k=2))
        for _ in range(pick.randint(1, 5)):
            at = pick.randrange(len(reply) + 1)
            reply = reply[:at] + pick.choice(PARTS) + reply[at + pick.choice([0, 1, 9]) :]
        found = parse(reply, dialect, thought=pick.choice([None, OPEN, OPTIONAL]), verbatim=seed % 5 == 0)[2]
        for _, arguments in found[:-1]:
            assert isinstance(json.loads(arguments), dict)
