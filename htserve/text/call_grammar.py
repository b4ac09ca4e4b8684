"""The grammar of calls in any dialect: the markup around them here, and their arguments by their notation."""

from collections.abc import Sequence
from typing import NamedTuple

from htserve.text.conversation import Tool
from htserve.text.dialects import FREE_HOLES, Dialect
from htserve.text.gemma_grammar import gemma_arguments
from htserve.text.lark import Rules, regex
from htserve.text.notations import GemmaJson, Tags
from htserve.text.patterns import split_at_holes
from htserve.text.schemas import Schema
from htserve.text.values import json_string
from htserve.text.xml_grammar import xml_arguments


class _Callable(NamedTuple):
    name: str
    arguments: str  # their rule


class CallGrammar:
    def __init__(self, rules: Rules, dialect: Dialect, tools: Sequence[Tool], *, parallel: bool) -> None:
        self._rules, self._dialect = rules, dialect
        self._tools = [_Callable(tool.name, self._arguments(tool)) for tool in tools]
        self._patterns = [dialect.header + call for call in (dialect.call, *dialect.variants)]
        self._call = self._any_call(self._patterns)
        more = f"({rules.text(dialect.between)} {self._call})*" if parallel and dialect.between is not None else ""
        self._rest = f"{more} {rules.text(dialect.after)}"  # what follows the first call

    def calls(self) -> str:
        """A reply of nothing but calls."""
        return f"{self._rules.text(self._dialect.before)} {self._call} {self._rest}"

    def text_and_calls(self) -> str:
        """Free text up to an opener, and calls from there on."""
        options = []
        for opener in self._dialect.openers:
            patterns = [(self._dialect.before + pattern).partition(opener)[2] for pattern in self._patterns]
            start = self._rules.text_through(opener)
            options.append(f"{start} {self._any_call(patterns)} {self._rest}")
            if opener != self._dialect.opener:  # a model that forgets the opener may forget its closer too
                closer = self._dialect.elements[0].closer
                options.append(f"{start} {self._any_call([each.removesuffix(closer).rstrip() for each in patterns])}")
        return self._rules.either(options)

    def _any_call(self, patterns: Sequence[str]) -> str:
        return self._rules.either(self._one_call(pattern, tool) for pattern in patterns for tool in self._tools)

    def _one_call(self, pattern: str, tool: _Callable) -> str:
        """The name joins the text around it, or else the lexer would take `get` for the start of `get_all`."""
        holes = {"ARGUMENTS": tool.arguments} | {hole: regex(free) for hole, free in FREE_HOLES.items()}
        name = json_string(tool.name)[1:-1] if '"name": "NAME"' in self._dialect.call else tool.name
        parts, text = [], ""
        for part in split_at_holes(pattern):
            if part in holes:
                parts += [self._rules.text(text), holes[part]]
                text = ""
            else:
                text += name if part == "NAME" else part
        return " ".join([*parts, self._rules.text(text)])

    def _arguments(self, tool: Tool) -> str:
        # By default JSON Schema allows any other key, which a tool that lists its own does not want.
        is_closed = "properties" in tool.parameters or not tool.parameters
        closed: Schema = {"additionalProperties": False} if is_closed else {}
        schema, lenient = closed | tool.parameters | {"type": "object"}, not tool.strict
        match self._dialect.notation:
            case Tags() as tags:
                return xml_arguments(self._rules, tags, schema, lenient=lenient)
            case GemmaJson():
                return gemma_arguments(self._rules, schema, lenient=lenient)
            case _:
                return self._rules.json(schema, lenient=lenient)
