"""Calls as models really write them: a finished one is the one that was meant, and any other does not parse."""

import json
import random
import re
from dataclasses import replace

import pytest

from htserve.text.formats import DIALECTS, HARMONY, JSON_IN_TAGS, LLAMA3, MISTRAL_LIST, MISTRAL_NAMED, QWEN_XML
from htserve.text.notations import Tags
from htserve.text.reply import ReplyFormat
from tests.text.samples import read_reply

STRING = {"type": "string"}
SCHEMAS = {
    "run": {"properties": {"cmd": STRING}},
    "save": {"properties": {"path": STRING, "body": STRING}},
    "edit": {"properties": {"edits": {"type": "array"}, "line": {"type": "integer"}}},
}
UNFINISHED = None


def xml_call(name, arguments):
    values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def json_call(name, arguments, key="arguments"):
    return json.dumps({"name": name, key: arguments})


WRITERS = {
    QWEN_XML: lambda calls: "\n".join(xml_call(*call) for call in calls),
    JSON_IN_TAGS: lambda calls: "\n".join(f"<tool_call>\n{json_call(*call)}\n</tool_call>" for call in calls),
    LLAMA3: lambda calls: "; ".join(json_call(*call, "parameters") for call in calls),
    MISTRAL_LIST: lambda calls: f"[TOOL_CALLS][{', '.join(json_call(*call) for call in calls)}]",
    MISTRAL_NAMED: lambda calls: "".join(f"[TOOL_CALLS]{name}[ARGS]{json.dumps(given)}" for name, given in calls),
}
for each in DIALECTS.values():  # test_formats.py holds their writers to real samples, and reads their channels
    WRITERS.setdefault(each, (replace(each, header="", between="\n") if each.header else each).write)
IN_TAGS = [dialect for dialect in WRITERS if isinstance(dialect.notation, Tags)]
NAMES = {dialect: name for name, dialect in DIALECTS.items()}
RUN, SAVE = ("run", {"cmd": "ls"}), ("save", {"path": "a.txt", "body": "hi"})
EDIT = "edit", {"edits": [{"new": "a\nb"}], "line": 12}


def read(reply, dialect=QWEN_XML, is_cut=False):
    """The text, and the calls with their arguments decoded."""
    _, text, calls = read_reply(reply, ReplyFormat(dialect=dialect, schemas=SCHEMAS), is_cut)
    return text, [(name, decoded(arguments)) for name, arguments in calls]


def decoded(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return UNFINISHED


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("a.txt\n</parameter>", "a.txt"),
        ("a.txt\n</parameter>\n", "a.txt"),
        ("a.txt\n</parameter>", "a.txt\n</path>"),
        ("\n</parameter>", "</parameter></parameter>"),
        pytest.param("\n</parameter>", "\n</parameter>" * 40, id="a loop"),
        ("a.txt\n</parameter>", "a.txt\n</parameter>\n</function>"),
        ("hi\n</parameter>", "hi"),
        ("hi\n</parameter>", "hi\n</function>\n</parameter>"),
        ("hi\n</parameter>\n</function>", "hi"),
        ("</parameter>", "</parameter>\n</parameter>"),
        ("</parameter>", "</parameter></parameter>"),
        *(("</parameter>", closer) for closer in ["</param>", "</parameter1>", "</Parameter>", "</parameter"]),
        *(("</function>", closer) for closer in ["", "</function></function>", "</funtcion>", "</invoke>"]),
        *(("</tool_call>", closer) for closer in ["", "</tool_call>\n</tool_call>", "</tool_calls>"]),
        ("\n</function>\n</tool_call>", ""),
        ("</parameter>", "</param>\n</parameter>"),
        ("\n", "\r\n"),
        ("<tool_call>", "<tool_call>\n<tool_call>"),
        ("<parameter=body>", "<parameter=body"),
    ],
)
def test_closers_enter_neither_a_value_nor_the_text(right, wrong):
    reply = xml_call(*SAVE).replace(right, wrong)
    assert read(reply) == ("", [SAVE])
    assert read(f"{reply}\n{xml_call(*RUN)}\nDone.") == ("Done.", [SAVE, RUN])


@pytest.mark.parametrize(
    "body",
    [
        "<html><body>\nhi\n</body>\n</html>",
        "<body>\nhi\n</body>",
        "</body>",
        "<a>1</a>\n</parameters>",
        "<function=NAME>\n<parameter=other>\n1",
        pytest.param("a <parameter=" * 3000, id="unbalanced openers"),
        "It ends with </parameter>",
        "It ends with </function>",
        "Write <parameter=path> and then a value.",
        "<parameter=other>\n1\n</parameter>",
        '<function name="f">\n<parameter name="a">\n1\n</parameter>\n</function>',
        '<parameter name="a">\n1\n</parameter>',
        "1\n</parameter>\n</function>\nand more",
        "<function=NAME><parameter=KEY>",
        "</tool_call>\n<tool_call> stands between two calls.",
        xml_call(*RUN),
        f"Like so:\n{xml_call(*SAVE)}\n{xml_call(*RUN)}\nSee?",
        WRITERS[JSON_IN_TAGS]([RUN, RUN]),
    ],
)
def test_markup_inside_a_value_stays(body):
    for arguments in ({"path": "a.txt", "body": body}, {"body": body, "path": "a.txt"}):
        assert read(f"{xml_call('save', arguments)}\n{xml_call(*RUN)}") == ("", [("save", arguments), RUN])


@pytest.mark.parametrize("dialect", IN_TAGS, ids=NAMES.get)
def test_values_in_any_tags(dialect):
    write, closer = WRITERS[dialect], dialect.notation.parameter.closer
    for body in ("", "\na\n", "<b>1</b>", f"It ends with {closer} or so.", f"Like so:\n{write([RUN, SAVE])}\nSee?"):
        calls = [("save", {"body": body, "path": "a.txt"}), RUN]
        assert read(write(calls), dialect) == ("", calls)
    for key in ("body", "undeclared"):
        call = "save", {"path": "a.txt", key: "hi"}
        reply = write([call]).replace(dialect.notation.ending.rstrip(), "", 1)
        assert read(reply, dialect) == read(reply.replace("</arg_key>", "</ar_key>"), dialect) == ("", [call])


@pytest.mark.parametrize("dialect", WRITERS, ids=NAMES.get)
def test_an_argument_that_is_given_twice_has_no_one_reading(dialect):
    assert read(WRITERS[dialect]([SAVE]).replace("body", "path"), dialect) == ("", [("save", UNFINISHED)])


@pytest.mark.parametrize("dialect", WRITERS, ids=NAMES.get)
def test_an_example_in_a_fence_is_text_and_an_unknown_tool_is_passed_on(dialect):
    example = f"Like so:\n````\n{WRITERS[dialect]([RUN])}\n````"
    assert read(example, dialect) == (example, [])
    assert read(WRITERS[dialect]([("ghost", {"a": 1})]), dialect) == ("", [("ghost", {"a": 1})])


def test_a_file_that_is_cut_off_after_its_example_is_not_saved_and_the_example_does_not_run():
    for example in (xml_call(*RUN), WRITERS[JSON_IN_TAGS]([RUN])):
        reply = xml_call("save", {"body": f"{example}@"}).partition("@")[0]
        assert read(reply, is_cut=True) == ("", [("save", UNFINISHED)])


@pytest.mark.parametrize("dialect", WRITERS, ids=NAMES.get)
def test_a_turn_that_ends_after_a_value_finishes_its_call_but_a_limit_does_not(dialect):
    whole = WRITERS[dialect]([RUN])
    end = re.search(r'ls("|\n?</[\w:]+>|<\|"\|>)', whole)
    assert read(whole[: end.end()], dialect) == ("", [RUN])
    assert read(whole[: end.end()], dialect, is_cut=True) == ("", [("run", UNFINISHED)])
    assert read(whole[: end.start(1)], dialect) == ("", [("run", UNFINISHED)])


@pytest.mark.parametrize("dialect", [JSON_IN_TAGS, LLAMA3, MISTRAL_LIST, MISTRAL_NAMED])
@pytest.mark.parametrize(
    ("call", "right", "wrong", "is_clear"),
    [
        (EDIT, "\\n", "\n", True),
        (EDIT, '"', "'", True),
        (EDIT, "}]", "},]", True),
        (EDIT, '"line"', "line", True),
        (EDIT, "12}", "12}}}", True),
        (EDIT, '[{"new": "a\\nb"}]', json.dumps('[{"new": "a\nb"}]'), True),
        (SAVE, '"a.txt",', '"a.txt"},', True),
        (RUN, '{"cmd": "ls"}', '"ls"', True),
        (RUN, "ls", 'echo "hi" there', False),
        (RUN, "ls", 'echo "}" there', False),
        (EDIT, "}]", "}", False),
        (EDIT, "12", "", False),
    ],
)
def test_near_json_is_read_where_it_has_one_reading(dialect, call, right, wrong, is_clear):
    reply = WRITERS[dialect]([call]).replace(right, wrong)
    assert read(reply, dialect) == ("", [call if is_clear else (call[0], UNFINISHED)])


CLOSERS = r'</\w+>|<[|｜][^<>"]+>|<\|"\|>(?=[,}])|<tool_call\|>|\[TOOL_CALLS\]|\[ARGS\]|"(?=[,:}])|[}\]]'
MARKUP = re.compile(r"</?(tool|func|param|arg|atem|invoke|seed|minimax|\||\\uff5c)|\[(TOOL_CALLS|ARGS)")


def damaged(reply, dialect, pick):
    """Up to three closers are dropped, doubled, misspelt or followed by a stray one."""
    matches = list(re.finditer(r"</[\w:]+>" if dialect in IN_TAGS else CLOSERS, reply))
    for match in sorted(pick.sample(matches, pick.randint(1, min(3, len(matches)))), key=lambda match: -match.start()):
        closer, at = match[0], pick.randrange(len(match[0]))
        stray = pick.choice(
            [each.closer for each in dialect.elements] if dialect.elements and closer[0] == "<" else "}]"
        )
        misspelt = closer[:at] + closer[at + 1 :] if at > 1 else closer.replace(">", "s>")
        wrong = pick.choice(["", closer * 2, f"{closer}\n{closer}", misspelt, f"{closer}\n{stray}"])
        before = reply[: match.start()]
        reply = (before if wrong else before.removesuffix("\n")) + wrong + reply[match.end() :]
    return reply


@pytest.mark.parametrize("dialect", WRITERS, ids=NAMES.get)
def test_damage_never_finishes_a_call_with_invalid_json_or_leaked_markup(dialect):
    n_recovered = 0
    for seed in range(150):
        pick = random.Random(seed)
        meant = pick.choices([RUN, SAVE, EDIT], k=1 if dialect is HARMONY else pick.randint(1, 3))
        reply = damaged(WRITERS[dialect](meant), dialect, pick)
        is_cut = pick.random() < 0.3
        reply = reply[: pick.randrange(len(reply))] if is_cut else reply

        text, calls = read(reply, dialect, is_cut)
        assert UNFINISHED not in [arguments for _, arguments in calls[:-1]], reply
        assert not MARKUP.search(json.dumps(calls)), reply
        for name, arguments in calls:
            name = name.removesuffix("commentary")  # without its tag, Harmony's channel reads as more of the name
            assert arguments is UNFINISHED or arguments.items() <= dict(meant)[name].items(), reply
        assert dialect is not QWEN_XML or "<tool_call>".startswith(text), reply
        n_recovered += (text, calls) == ("", meant)
    assert n_recovered > 7, "a reader that finishes nothing would pass the rest"
