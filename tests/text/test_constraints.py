"""A model that picks any allowed token at random must still write what was asked, and end."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import jsonschema
import numpy as np
import pytest

from htserve.errors import UserError
from htserve.text.constraints import MAX_GBNF_RULES, MAX_WRITTEN_CHARS
from htserve.text.conversation import Conversation, Grammar, JsonSchema, Message, Regex, Tool, ToolChoice
from htserve.text.guidance import MAX_BREADTH, MAX_TOKEN_BYTES, index_vocabulary, start_matcher
from htserve.text.masks import MaskFactory
from htserve.text.vocabulary import Vocabulary
from tests.text.samples import PING, SCHEMA, WEATHER, WITH_TOOLS

ASK = Conversation((Message("user", "Hi"),), thinking=False)
SET = Tool("set", "", SCHEMA)
CALLS = {
    "xml": "<tool_call>\n<function=get_weather>\n<parameter=days>\n3\n</parameter>\n"
    "<parameter=city>\nOslo <b>\n</parameter>\n</function>\n</tool_call>",
    "json": '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo", "days": 3}}\n</tool_call>',
    "llama": '{"name": "get_weather", "parameters": {"city": "Oslo", "days": 3}}',
    "mistral-list": '[TOOL_CALLS][{"name": "get_weather", "arguments": {"city": "Oslo", "days": 3}, '
    '"id": "a1b2c3d4e"}]',
    "mistral-named": '[TOOL_CALLS]get_weather[CALL_ID]a1b2c3d4e[ARGS]{"city": "Oslo", "days": 3}',
}


def test_a_schema_holds(chat, babble):
    prompt = chat("xml").prepare(replace(ASK, output_format=JsonSchema(SCHEMA)))
    for seed in range(20):
        jsonschema.validate(json.loads(babble(prompt, seed)[1]), SCHEMA)


@pytest.mark.parametrize(
    "output_format",
    [
        Regex(r" ?(a/b|\d{2})\n"),
        Grammar('start: " "? ("a/b" | /[0-9]{2}/) "\\n"'),
        Grammar('root ::= " "? ("a/b" | [0-9] [0-9]) "\\n"'),
    ],
)
def test_regexes_and_grammars_hold(chat, babble, output_format):
    prompt = chat("xml").prepare(replace(ASK, output_format=output_format, thinking=True))
    texts = {babble(prompt, seed, "Hm</think>")[1] for seed in range(40)}
    assert all(re.fullmatch(r" ?(a/b|[0-9]{2})\n", text) for text in texts)
    assert {text[0] == " " for text in texts} == {True, False}


def test_white_space_is_bounded(chat, allows):
    schema = {"type": "object", "x-guidance": {"whitespace_flexible": True}}
    prompt = chat("xml").prepare(replace(ASK, output_format=JsonSchema(schema)))
    assert allows(prompt, '{"a": [1,2, 3]}')
    assert not any(allows(prompt, reply) for reply in ('{"a":  1}', '{\n"a": 1}', "{}\n", " {}", "[]"))


def test_the_grammar_starts_where_the_thought_ends(chat, allows):
    conversation = replace(ASK, output_format=JsonSchema({"type": "boolean"}), thinking=True)
    opened, optional = chat("xml").prepare(conversation), chat("json").prepare(conversation)
    assert allows(opened, "Hm {\n</think>\n\ntrue") and not allows(opened, "Hm</think>\n\nyes")
    assert allows(optional, "<think>\nHm\n</think>\n\ntrue") and allows(optional, "true")
    assert not allows(optional, "<think>Hm") and not allows(optional, "yes")


@pytest.mark.parametrize("template", WITH_TOOLS)
def test_a_required_call_is_made(chat, babble, template):
    for choice in (ToolChoice("required"), ToolChoice("required", "set"), ToolChoice("required", parallel=False)):
        prompt = chat(template).prepare(replace(ASK, tools=(SET, PING), tool_choice=choice))
        names = set()
        for seed in range(8):
            _, text, calls = babble(prompt, seed)
            assert text == "" and calls
            assert len(calls) == 1 or choice == ToolChoice("required")
            for name, arguments in calls:
                names.add(name)
                jsonschema.validate(json.loads(arguments), SCHEMA if name == "set" else {"const": {}})
        assert names == ({"set"} if choice.name else {"set", "ping"})


@pytest.mark.parametrize("template", WITH_TOOLS)
def test_the_models_own_way_to_call_is_allowed(chat, allows, template):
    call, wrong = CALLS[template], CALLS[template].replace("days", "weeks")
    required = chat(template).prepare(replace(ASK, tools=(WEATHER,), tool_choice=ToolChoice("required")))
    assert allows(required, call) and not allows(required, wrong) and not allows(required, "Hello")
    strict = chat(template).prepare(replace(ASK, tools=(replace(WEATHER, strict=True),)))
    assert allows(strict, call) and not allows(strict, wrong) and allows(strict, "Hello")
    shaped = chat(template).prepare(replace(ASK, tools=(WEATHER,), output_format=JsonSchema({"type": "object"})))
    assert allows(shaped, call) and allows(shaped, '{"a": 1}') and not allows(shaped, "Hello")


def test_a_strict_tool_binds_a_call_that_lacks_its_opener(chat, allows):
    prompt = chat("xml").prepare(replace(ASK, tools=(replace(WEATHER, strict=True),)))
    bare = "Let me look.\n" + CALLS["xml"].removeprefix("<tool_call>\n")
    for call in bare.removesuffix("\n</tool_call>"), bare, f"{bare}\n{CALLS['xml']}":
        assert not allows(prompt, call.replace("days", "weeks", 1))
        assert allows(prompt, call)


@pytest.mark.parametrize("template", WITH_TOOLS)
def test_only_allowed_tools_can_be_called(chat, allows, template):
    for name in ("get_weather", "ping"):
        choice = ToolChoice(allowed=frozenset({name}))
        prompt = chat(template).prepare(replace(ASK, tools=(WEATHER, PING), tool_choice=choice))
        assert allows(prompt, "Hello") and allows(prompt, CALLS[template]) == (name == "get_weather")


def test_a_required_call_cannot_hide_in_the_thought(chat, allows):
    prompt = chat("xml").prepare(replace(ASK, tools=(WEATHER,), tool_choice=ToolChoice("required"), thinking=True))
    assert allows(prompt, "Hm\n</think>\n\n" + CALLS["xml"])
    assert not allows(prompt, "Hm") and not allows(prompt, "Hm\n" + CALLS["xml"])


ODD_PARAMETERS = [
    {"properties": {"a": {"type": "colour"}}},
    {"properties": {"a": {"$ref": "#/$defs/gone"}}},
    {"properties": {"a": {"type": "string", "pattern": "^([a-$"}}},
    {"properties": {"a": {"type": "array", "uniqueItems": True, "contains": {"type": "null"}}}},
    {"properties": {"a": {"type": "string", "maxLength": "many"}}},
    {"properties": {"a": {"type": "string"}}, "required": True},
    {"properties": [1]},
]


@pytest.mark.parametrize("parameters", ODD_PARAMETERS)
@pytest.mark.parametrize("template", ["xml", "json"])
def test_an_odd_schema_is_refused_only_where_it_was_promised(chat, allows, template, parameters):
    odd, required = Tool("odd", "", parameters), replace(ASK, tool_choice=ToolChoice("required"))
    assert allows(chat(template).prepare(replace(required, tools=(odd, WEATHER))), CALLS[template])
    with pytest.raises(UserError, match="cannot be enforced"):
        chat(template).prepare(replace(required, tools=(replace(odd, strict=True),)))
    with pytest.raises(UserError, match="cannot be enforced"):
        chat(template).constrain(JsonSchema(parameters | {"x-guidance": {"lenient": True}}))


@pytest.mark.parametrize(
    "output_format",
    [
        *(Regex("("), Grammar("root ::= gone"), Grammar("start: gone"), Grammar("?"), Grammar("start: <|gone|>")),
        *(Grammar("start: a\na[max_tokens=9]: /.*/"), JsonSchema({"const": float("nan")}), JsonSchema({"$ref": "#"})),
    ],
)
def test_bad_formats_are_refused(chat, output_format):
    with pytest.raises(UserError):
        chat("xml").constrain(output_format)


def test_long_chains_of_references_compile_in_the_trial_and_in_a_rank(chat, allows):
    lists = {f"d{n}": {"type": "array", "items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(4000)}
    schema = JsonSchema({"$ref": "#/$defs/d0", "$defs": lists | {"d4000": {}}})
    rules = "".join(f'r{n}: "[" r{n + 1}? "]"\n' for n in range(4000))
    for output_format in (schema, Grammar(f'start: r0\n{rules}r4000: "a"')):
        prompt = chat("xml").prepare(replace(ASK, output_format=output_format))
        assert allows(prompt, "[[[]]]") and not allows(prompt, "[[a]]")


@pytest.mark.parametrize(
    ("text", "words"),
    [('start: "a"' + " " * MAX_WRITTEN_CHARS, "characters"), ('root ::= "a"\n' * (MAX_GBNF_RULES + 1), "rules")],
    ids=["long", "many rules"],
)
def test_a_grammar_beyond_the_limits_is_refused(chat, text, words):
    with pytest.raises(UserError, match=f"over \\d+ {words}"):
        chat("xml").constrain(Grammar(text))


@pytest.mark.slow
def test_what_would_hold_a_rank_up_is_stopped_and_the_next_grammar_is_tried(chat, allows):
    for tools in (), (WEATHER,):
        with pytest.raises(UserError, match="seconds to compile"):
            chat("json").prepare(replace(ASK, tools=tools, output_format=Regex("a?" * 45_000)))
        prompt = chat("json").prepare(replace(ASK, output_format=Regex("a")))
        assert allows(prompt, "a") and not allows(prompt, "b")


def optional(keys):
    return {"type": "object", "properties": {key: {"type": "integer"} for key in keys}}


BROAD = {  # by name: a schema of that breadth, of which {"k7": 1} is a value
    "one object": lambda n: optional(f"k{index}" for index in range(n - 1)),
    "many objects": lambda n: {"anyOf": [optional([f"k{index}"]) for index in range(-(-n // 2))]},
    "broad objects": lambda n: {"anyOf": [optional(f"k{at + i}" for i in range(63)) for at in range(0, n, 64)]},
    "constants": lambda n: {"enum": [{f"k{index}": 1} for index in range(n)]},
}


@pytest.mark.parametrize("broad", BROAD.values(), ids=BROAD)
def test_a_broad_schema_deep_in_another_is_enforced_or_refused_at_once(chat, allows, broad):
    def prepare(breadth):
        schema = {"type": "object", "properties": {"in": {"$ref": "#/$defs/broad"}}, "$defs": {"broad": broad(breadth)}}
        return chat("xml").prepare(replace(ASK, output_format=JsonSchema(schema)))

    prompt = prepare(MAX_BREADTH)
    assert allows(prompt, '{"in": {"k7": 1}}') and not allows(prompt, '{"in": []}')
    with pytest.raises(UserError, match="over 2,048 optional properties and alternatives"):
        prepare(MAX_BREADTH + 1)


def test_choices_share_one_compilation_and_nothing_else(checkpoint, tokenizer, chat, masks, monkeypatch):
    compile = mock.Mock(wraps=start_matcher)
    monkeypatch.setattr("htserve.text.masks.start_matcher", compile)
    factory, constraint = MaskFactory(checkpoint), chat("xml").constrain(Regex("ab"))
    ahead, behind = (factory.matcher(constraint, []) for _ in range(2))
    ahead.advance(tokenizer.encode("a"))
    a, b = (tokenizer.vocabulary.pieces.index(piece) for piece in (b"a", b"b"))
    assert [masks(matcher)[0, [a, b]].tolist() for matcher in (ahead, behind)] == [[False, True], [True, False]]
    assert compile.call_count == 1


def test_only_the_first_grammar_indexes_the_vocabulary(checkpoint, chat, monkeypatch):
    index = mock.Mock(wraps=index_vocabulary)
    monkeypatch.setattr("htserve.text.masks.index_vocabulary", index)
    factory, constraints = MaskFactory(checkpoint), [chat("xml").constrain(Regex(text)) for text in ("a", "b")]
    assert index.call_count == 0
    for constraint in constraints:
        factory.matcher(constraint, [])
    assert index.call_count == 1


@pytest.mark.parametrize("bytes_only", [False, True])
def test_a_token_too_long_for_llguidance_is_left_out(bytes_only):
    pieces = [b"</s>", b"a", b"a" * MAX_TOKEN_BYTES, b"a" * 5000, b"<" * MAX_TOKEN_BYTES, b"<" * 5000]
    index = index_vocabulary(Vocabulary(pieces, {}, {}, frozenset({0, 4, 5})), [0], bytes_only=bytes_only)
    assert start_matcher(index, "start: /a+/").compute_bitmask()[0] == (0b010 if bytes_only else 0b110)


def test_threads_get_the_verdicts_on_their_own_grammars(chat):
    constrain = chat("xml").constrain
    with ThreadPoolExecutor(8) as pool:
        trials = [pool.submit(constrain, Grammar(f"start: gone{n}" if n % 2 else 'start: "a"')) for n in range(32)]
    for n, trial in enumerate(trials):
        assert f"gone{n}" in str(trial.exception()) if n % 2 else trial.result()


def test_rows_equal_the_masks_after_advancing(chat, tokenizer, matcher_for, masks):
    prompt = chat("xml").prepare(replace(ASK, output_format=JsonSchema(SCHEMA), thinking=True))
    tokens = tokenizer.encode('a b</think>\n\n{"level": 12, "note": "hello", "code": "AB-123"}</s>')
    walker, want = matcher_for(prompt), []
    for token in tokens:
        want.append(masks(walker)[0])
        walker.advance([token])
    want.append(masks(walker)[0])
    assert want[0].all() and list(np.flatnonzero(want[-1])) == sorted(tokenizer.end_tokens)

    matcher = matcher_for(prompt)
    for at, token in enumerate(tokens):
        drafts = tokens[at : at + 3]
        assert np.array_equal(masks(matcher, drafts), want[at : at + 4])
        for bad in [-1, *np.flatnonzero(~want[at + 1])[:1].tolist()]:
            rows = masks(matcher, [token, bad, token])
            assert np.array_equal(rows[:2], want[at : at + 2]) and rows[2:].all()
        matcher.advance([token])


def test_a_token_outside_the_grammar_is_an_error(chat, tokenizer, matcher_for):
    matcher = matcher_for(chat("xml").prepare(replace(ASK, output_format=Regex("a"))))
    with pytest.raises(UserError, match="grammar failed"):
        matcher.advance(tokenizer.encode("b"))
