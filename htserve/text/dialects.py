"""The ways in which models write tool calls. A dialect knows its templates, reads its calls and gives their grammar."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal

from htserve.text.calls import NAME, CallWriter
from htserve.text.json_calls import read_json_arguments, read_json_call
from htserve.text.lark import Rules, literal
from htserve.text.scanner import Reads, Scanner
from htserve.text.schemas import Schema
from htserve.text.values import json_string
from htserve.text.xml_calls import Element, XmlReader, XmlTags
from htserve.text.xml_grammar import xml_arguments

QWEN_TAGS = XmlTags(
    call=Element("<tool_call>", "</tool_call>"),
    function=Element("<function=", "</function>"),
    parameter=Element("<parameter=", "</parameter>"),
    stems=("</tool", "</func", "</invoke", "</param", "</arg", "</value"),
)
_NEWLINE = literal("\n")


class Dialect(ABC):
    signature: str  # a pattern for what its templates make of a call to `probe_tool`
    opener: str
    bare_opener: str | None = None  # what a call starts with when the model forgets the opener
    place: Literal["line", "anywhere", "start"]  # a call starts a line, may follow any text, or is the whole reply
    markers: tuple[str, ...]  # its parts that may be tokens of their own
    elements: tuple[Element, ...] = ()  # a closer of these that closes nothing is left out of the text

    @property
    def openers(self) -> tuple[str, ...]:
        return (self.opener, self.bare_opener) if self.bare_opener else (self.opener,)

    @abstractmethod
    def read(self, scanner: Scanner, call: CallWriter) -> Reads[bool]:
        """Reads from an opener to the end of what it opens. False if that is not whole and well formed."""

    @abstractmethod
    def call_rule(self, rules: Rules, name: str, schema: Schema, *, lenient: bool) -> str:
        """The grammar of what sets one tool's call apart."""

    @abstractmethod
    def calls_rule(self, rules: Rules, call: str, *, parallel: bool) -> str:
        """The grammar of a reply's calls after its first opener, where `call` is any tool's `call_rule`."""

    def text_and_calls_rule(self, rules: Rules, call: str, *, parallel: bool) -> str:
        """The grammar of free text up to an opener, and of the calls from there on."""
        return f"{rules.text_through(self.opener)} {self.calls_rule(rules, call, parallel=parallel)}"


class _Tagged(Dialect):
    tags = QWEN_TAGS
    opener = tags.call.opener
    place = "line"
    markers = tags.call
    elements = tags.elements

    def read(self, scanner: Scanner, call: CallWriter) -> Reads[bool]:
        """Models mix up the two styles that share these tags, so both are read whichever the template asks for."""
        reader = XmlReader(self.tags, scanner, call)
        while (yield from scanner.expect(self.opener)):
            yield from reader.skip_closers()
        if (yield from scanner.expect(self.tags.function.opener)):
            is_whole = yield from reader.read_function()
        else:
            is_whole = yield from read_json_call(scanner, call, (self.opener, *self.tags.closers))
        yield from reader.skip_closers()
        return is_whole

    def calls_rule(self, rules: Rules, call: str, *, parallel: bool) -> str:
        body = rules.rule(f"{_NEWLINE} {call} {self._closer_rule(rules)}")
        return f"{body} ({_NEWLINE} {rules.text(self.opener)} {body})*" if parallel else body

    def _closer_rule(self, rules: Rules) -> str:
        return f"{_NEWLINE} {rules.text(self.tags.call.closer)}"


class QwenXml(_Tagged):
    """<tool_call> <function=NAME> <parameter=KEY> VALUE </parameter> </function> </tool_call>"""

    signature = r"<tool_call>\s*<function=probe_tool>\s*<parameter="
    bare_opener = QWEN_TAGS.function.opener

    def call_rule(self, rules: Rules, name: str, schema: Schema, *, lenient: bool) -> str:
        header = literal(f"{name}>\n")
        return f"{header} {xml_arguments(rules, schema, lenient=lenient)} {literal(self.tags.function.closer)}"

    def calls_rule(self, rules: Rules, call: str, *, parallel: bool) -> str:
        return super().calls_rule(rules, f"{literal(self.tags.function.opener)} {call}", parallel=parallel)

    def text_and_calls_rule(self, rules: Rules, call: str, *, parallel: bool) -> str:
        bare = f"{rules.text_through(self.tags.function.opener)} {call} ({self._closer_rule(rules)})?"
        if parallel:
            bare += f" ({_NEWLINE} {rules.text(self.opener)} {self.calls_rule(rules, call, parallel=True)})?"
        return rules.either([super().text_and_calls_rule(rules, call, parallel=parallel), bare])


class JsonInTags(_Tagged):
    """<tool_call> {"name": NAME, "arguments": {...}} </tool_call>"""

    signature = r'<tool_call>\s*\{"name": "probe_tool", "arguments"'

    def call_rule(self, rules: Rules, name: str, schema: Schema, *, lenient: bool) -> str:
        return f'"{{" {_members(rules, name, "arguments", schema, lenient)} "}}"'


class Llama3(Dialect):
    """{"name": NAME, "parameters": {...}} as the whole reply, perhaps after <|python_tag|>, which is never shown."""

    signature = r'<\|end_header_id\|>\s*(<\|python_tag\|>)?\{"name": "probe_tool", "parameters"'
    opener = "{"
    place = "start"
    markers = ()

    def read(self, scanner: Scanner, call: CallWriter) -> Reads[bool]:
        while is_whole := (yield from read_json_call(scanner, call, (";",), is_marked=False)):
            yield from scanner.expect(";")
            if not (yield from scanner.sees("{")):
                break
        return is_whole

    def call_rule(self, rules: Rules, name: str, schema: Schema, *, lenient: bool) -> str:
        return _members(rules, name, "parameters", schema, lenient)

    def calls_rule(self, rules: Rules, call: str, *, parallel: bool) -> str:
        return f'{call} "}}"'


class _Mistral(Dialect):
    opener = "[TOOL_CALLS]"
    place = "anywhere"
    markers = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")

    def read(self, scanner: Scanner, call: CallWriter) -> Reads[bool]:
        while (yield from scanner.expect(self.opener)):
            pass
        if (yield from scanner.sees("[", "{")):
            yield from scanner.expect("[")
            while is_whole := (yield from read_json_call(scanner, call, ("]",))):
                yield from scanner.expect(",")
                if not (yield from scanner.sees("{")):
                    break
            while (yield from scanner.expect("]", "}")):
                pass
            return is_whole
        name = yield from scanner.run(NAME)
        if (yield from scanner.accept("[CALL_ID]")):
            yield from scanner.run(NAME)
        if not ((yield from scanner.accept("[ARGS]")) and call.start(name.strip())):
            return False
        return (yield from read_json_arguments(scanner, call, (self.opener,)))


class MistralList(_Mistral):
    """[TOOL_CALLS][{"name": NAME, "arguments": {...}, "id": ID}, ...]"""

    signature = r'\[TOOL_CALLS\] ?\[\{"name": "probe_tool"'

    def call_rule(self, rules: Rules, name: str, schema: Schema, *, lenient: bool) -> str:
        return f'"{{" {_members(rules, name, "arguments", schema, lenient)} /(, "id": "[a-zA-Z0-9]{{9}}")?\\}}/'

    def calls_rule(self, rules: Rules, call: str, *, parallel: bool) -> str:
        return f'/ ?\\[/ {call} (", " {call})* "]"' if parallel else f'/ ?\\[/ {call} "]"'


class MistralNamed(_Mistral):
    """[TOOL_CALLS]NAME[ARGS]{...}, in some versions with [CALL_ID]ID after the name."""

    signature = r"\[TOOL_CALLS\]probe_tool(\[CALL_ID\]\w+)?\[ARGS\]"

    def call_rule(self, rules: Rules, name: str, schema: Schema, *, lenient: bool) -> str:
        call_id = f"({rules.text('[CALL_ID]')} /[a-zA-Z0-9]{{9}}/)?" if "[CALL_ID]" in rules.markers else ""
        return f"{literal(name)} {call_id} {rules.text('[ARGS]')} {rules.json(schema, lenient=lenient)}"

    def calls_rule(self, rules: Rules, call: str, *, parallel: bool) -> str:
        return f"{call} ({rules.text(self.opener)} {call})*" if parallel else call


DIALECTS: Sequence[Dialect] = (QwenXml(), JsonInTags(), Llama3(), MistralList(), MistralNamed())


def find_dialect(rendered_probe: str) -> Dialect | None:
    return next((dialect for dialect in DIALECTS if re.search(dialect.signature, rendered_probe)), None)


def _members(rules: Rules, name: str, key: str, schema: Schema, lenient: bool) -> str:
    header = literal(f'"name": {json_string(name)}, "{key}": ')
    return f"{header} {rules.json(schema, lenient=lenient)}"
