import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from htserve.text.dialects import DIALECTS, Llama3, MistralNamed, QwenXml
from htserve.text.reply import ReplyFormat, ReplyParser
from htserve.text.thoughts import THOUGHT_TAGS, Thought
from tests.text.samples import WEATHER, gather

OPEN, OPTIONAL = Thought(THOUGHT_TAGS[0], is_open=True), Thought(THOUGHT_TAGS[0], is_open=False)
SCHEMAS = {"get_weather": WEATHER.parameters, "ping": {}}
XML = (
    "<tool_call>\n<function=get_weather>\n<parameter=city>\nOslo\n</parameter>\n"
    "<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>"
)
ARGUMENTS = '{"city": "Oslo", "days": 3}'
JSON = f'{{"name": "get_weather", "arguments": {ARGUMENTS}}}'
CALL, PING = ("get_weather", ARGUMENTS), ("ping", "{}")


def parse(text, dialect=None, schemas=SCHEMAS, **fields):
    """The reply, which must be the same whole, character by character and in random chunks."""
    cuts = sorted(random.Random(text).choices(range(len(text) + 1), k=4))
    results = []
    for chunks in ([text], text, [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]):
        parser = ReplyParser(ReplyFormat(dialect=dialect or QwenXml(), schemas=schemas, **fields))
        results.append(gather([*(event for chunk in chunks for event in parser.feed(chunk)), *parser.finish()]))
    assert results[0] == results[1] == results[2]
    return results[0]


@pytest.mark.parametrize(
    ("thought", "reply", "want"),
    [
        (OPEN, "Hm.\n</think>\n\nFive. ", ("Hm.", "Five. ", [])),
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
        XML.replace("get_weather", "example"),
    ],
)
def test_prose_about_calls_is_prose(prose):
    assert parse(prose) == ("", prose, [])


@pytest.mark.parametrize(
    ("dialect", "reply", "text", "calls"),
    [
        (QwenXml, f"Checking. {XML}", "Checking.", [CALL]),
        (QwenXml, f"{XML}\nDone.", "Done.", [CALL]),
        (QwenXml, XML.removesuffix("</tool_call>"), "", [CALL]),
        (QwenXml, XML.replace("\n", ""), "", [CALL]),
        (QwenXml, XML.replace("3\n</parameter>", "3"), "", [CALL]),
        (QwenXml, "<tool_call>\n<function=ping>\n</function>\n</tool_call>", "", [PING]),
        (QwenXml, f"<tool_call>\n{JSON}\n</tool_call>", "", [CALL]),
        (QwenXml, f'<tool_call>{{"arguments": {ARGUMENTS}, "name": "get_weather"}}</tool_call>', "", [CALL]),
        (QwenXml, f'<tool_call>{{"name": "get_weather", "arguments": {json.dumps(ARGUMENTS)}}}', "", [CALL]),
        (QwenXml, '<tool_call>{"name": "ping"}</tool_call>', "", [PING]),
        (Llama3, JSON.replace("arguments", "parameters").replace("3", '"3"'), "", [CALL]),
        (Llama3, f'{{"type": "function", {JSON[1:]}; {JSON}', "", [CALL, CALL]),
        (Llama3, '{"name": "Ann", "age": 3}', '{"name": "Ann", "age": 3}', []),
        (Llama3, f"Send {JSON}", f"Send {JSON}", []),
        (Llama3, '{"na', '{"na', []),
        (MistralNamed, f'[TOOL_CALLS] [{JSON[:-1]}, "id": "abc"}}, {JSON}]', "", [CALL, CALL]),
        (
            MistralNamed,
            f"Sure.[TOOL_CALLS]get_weather[ARGS]{ARGUMENTS}[TOOL_CALLS]ping[ARGS]{{}}",
            "Sure.",
            [CALL, PING],
        ),
        (MistralNamed, f"[TOOL_CALLS]get_weather[CALL_ID]a1b2c3d4e[ARGS]{ARGUMENTS}", "", [CALL]),
    ],
)
def test_calls(dialect, reply, text, calls):
    assert parse(reply, dialect()) == ("", text, calls)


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
        (True, "hello", "hello"),
    ],
)
def test_the_schema_types_a_bare_value(schema, written, value):
    tool = {"properties": {"x": schema}, "$defs": {"word": {"type": "string"}, "loop": {"$ref": "#/$defs/loop"}}}
    reply = f"<tool_call>\n<function=f>\n<parameter=x>\n{written}\n</parameter>\n</function>\n</tool_call>"
    assert parse(reply, schemas={"f": tool})[2] == [("f", json.dumps({"x": value}))]


def test_sloppy_json_strings_are_mended():
    reply = '[TOOL_CALLS]ping[ARGS]{"a": "x\ny \\d+ C:\\users \\ud83d",}'
    assert json.loads(parse(reply, MistralNamed())[2][0][1]) == {"a": "x\ny \\d+ C:\\users \ufffd"}


@pytest.mark.parametrize(("whole", "end"), [(XML, "</function>"), (f"<tool_call>\n{JSON}\n</tool_call>", "3}")])
def test_a_call_that_is_cut_off_shows_no_markup_and_is_not_valid(whole, end):
    for length in range(len("<tool_call>"), len(whole)):
        _, text, calls = parse(whole[:length])
        assert text == ""
        assert (calls == [CALL]) == (end in whole[:length])
        assert calls == [CALL] or not any(arguments.endswith("}") for _, arguments in calls)


def test_a_string_streams_before_its_call_ends():
    parser = ReplyParser(ReplyFormat(dialect=QwenXml(), schemas=SCHEMAS))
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


@pytest.mark.parametrize("dialect", DIALECTS, ids=lambda dialect: type(dialect).__name__)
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
