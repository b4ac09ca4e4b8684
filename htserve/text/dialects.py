"""The ways in which models write tool calls. A dialect knows its templates, reads its calls and gives their grammar."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal

from htserve.text.arguments import (
    NAME,
    CallWriter,
    read_json_arguments,
    read_json_string,
    read_json_value,
    read_xml_arguments,
)
from htserve.text.lark import Rules, literal
from htserve.text.scanner import Reads, Scanner
from htserve.text.schemas import Schema, json_string
from htserve.text.xml_grammar import xml_arguments


class Dialect(ABC):
    signature: str  # a pattern for what its templates make of a call to `probe_tool`
    opener: str
    place: Literal["line", "anywhere", "start"]  # a call starts a line, may follow any text, or is the whole reply
    markers: tuple[str, ...]  # its parts that may be tokens of their own

    @abstractmethod
    def read(self, scanner: Scanner, call: CallWriter) -> Reads[bool]:
        """Reads from an opener to the end of what it opens. False if that is not whole and well formed."""

    @abstractmethod
    def call_rule(self, rules: Rules, name: str, schema: Schema, *, lenient: bool) -> str:
        """The grammar of what sets one tool's call apart."""

    @abstractmethod
    def calls_rule(self, rules: Rules, call: str, *, parallel: bool) -> str:
        """The grammar of a reply's calls after its first opener, where `call` is any tool's `call_rule`."""


class _Tagged(Dialect):
    opener = "<tool_call>"
    place = "line"
    markers = ("<tool_call>", "</tool_call>")

    def read(self, scanner: Scanner, call: CallWriter) -> Reads[bool]:
        """Models mix up the two styles that share these tags, so both are read whichever the template asks for."""
        yield from scanner.accept("<tool_call>")
        if (yield from scanner.expect("<function=")):
            name = yield from scanner.run(NAME)
            if not ((yield from scanner.accept(">")) and call.start(name.strip())):
                return False
            is_whole = yield from read_xml_arguments(scanner, call)
        else:
            is_whole = yield from _read_json_call(scanner, call)
        if not (yield from scanner.expect("</tool_call>")) and scanner.ran_out:
            scanner.at = len(scanner.text)
        return is_whole

    def calls_rule(self, rules: Rules, call: str, *, parallel: bool) -> str:
        newline = literal("\n")
        body = rules.rule(f"{newline} {call} {newline} {rules.text('</tool_call>')}")
        return f"{body} ({newline} {rules.text(self.opener)} {body})*" if parallel else body


class QwenXml(_Tagged):
    """<tool_call> <function=NAME> <parameter=KEY> VALUE </parameter> </function> </tool_call>"""

    signature = r"<tool_call>\s*<function=probe_tool>\s*<parameter="

    def call_rule(self, rules: Rules, name: str, schema: Schema, *, lenient: bool) -> str:
        header = literal(f"<function={name}>\n")
        return f'{header} {xml_arguments(rules, schema, lenient=lenient)} "</function>"'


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
        while (is_whole := (yield from _read_json_call(scanner, call))) and (yield from scanner.expect(";", "{")):
            scanner.at -= scanner.text[scanner.at - 1] == "{"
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
        yield from scanner.accept("[TOOL_CALLS]")
        if (yield from scanner.expect("[")):
            while (is_whole := (yield from _read_json_call(scanner, call))) and (yield from scanner.expect(",")):
                pass
            yield from scanner.expect("]")
            return is_whole
        name = yield from scanner.run(NAME)
        if (yield from scanner.accept("[CALL_ID]")):
            yield from scanner.run(NAME)
        if not ((yield from scanner.accept("[ARGS]")) and call.start(name.strip())):
            return False
        return (yield from read_json_arguments(scanner, call))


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


def _read_json_call(scanner: Scanner, call: CallWriter) -> Reads[bool]:
    """Reads an object with a name and arguments, in either order. The call starts once it is sure to be one."""
    if not (yield from scanner.expect("{")):
        return False
    name, arguments_at, is_started, n_others = "", None, False, 0
    while (token := (yield from scanner.expect('"', "}"))) == '"':
        key = yield from read_json_string(scanner)
        if not (yield from scanner.expect(":")):
            return False
        if key == "name" and (yield from scanner.expect('"')):
            name = yield from read_json_string(scanner)
        elif key not in ("arguments", "parameters") or is_started:
            n_others += key not in ("type", "id")
            if n_others and not is_started:
                return False
            yield from read_json_value(scanner)
        elif name:
            is_started = call.start(name)
            if not (is_started and (yield from read_json_arguments(scanner, call))):
                return False
        else:
            arguments_at = scanner.at
            yield from read_json_value(scanner)
        yield from scanner.expect(",")
    if is_started:
        return True  # with its arguments whole, a forgotten last brace does no harm
    if not (token and call.start(name)):
        return False
    if arguments_at is None:
        call.close()
        return True
    end, scanner.at = scanner.at, arguments_at
    is_whole = yield from read_json_arguments(scanner, call)
    scanner.at = end
    return is_whole
