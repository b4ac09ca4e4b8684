"""Writes llguidance grammars, whose rules are in its dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from llguidance import regex_to_lark

from htserve.errors import UserError
from htserve.text.guidance import MAX_BREADTH
from htserve.text.patterns import TAG
from htserve.text.quoting import well_formed
from htserve.text.schemas import Schema, is_broader

ANY_TEXT = "/(?s:.*)/"
# Small models fill any white space that they are allowed with line breaks until they reach the token limit.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_LENIENT = {"lenient": True, "coerce_one_of": True}


class Rules:
    """A grammar under construction. Each method returns an expression to use in other rules."""

    def __init__(self, markers: Mapping[str, int]) -> None:
        self.markers = markers
        self.lines: list[str] = []
        self._subgrammars: list[dict[str, str]] = []

    def text(self, text: str, *, prefix: str = "") -> str:
        """A fixed text, whose markers must be written as their tokens. Those in a `prefix` are plain text."""
        parts, plain = [], prefix
        for part in TAG.split(text):
            if part in self.markers:
                parts += [*_lexemes(plain), f"<[{self.markers[part]}]>"]
                plain = ""
            else:
                plain += part
        return " ".join(parts + _lexemes(plain)) or '""'

    def rule(self, body: str, *, lazy: bool = False) -> str:
        """A lazy rule is one regular expression, which ends as soon as it can."""
        name = self.next_name()
        self.lines.append(f"{name}{'[lazy]' if lazy else ''}: {body}")
        return name

    def next_name(self) -> str:
        return f"r{len(self.lines)}"

    def reserve(self) -> str:
        """The name for a rule that is added to `lines` later."""
        name = self.next_name()
        self.lines.append("")
        return name

    def either(self, options: Iterable[str]) -> str:
        return self.rule(" | ".join(options))

    def text_through(self, end: str, limits: Sequence[str] = ()) -> str:
        """Any text that matches the regular expressions in `limits`, up to and including the first `end`."""
        text = ANY_TEXT
        if limits:
            holds_end = regex(f"(?s:.*){re.escape(end.strip())}(?s:.*)")
            text = f"({' & '.join([ANY_TEXT, *limits, '~' + holds_end])})"
        if end.rstrip() not in self.markers:
            return self.rule(f"{text} {literal(end)}", lazy=True)
        if limits:  # only a terminal may hold an intersection
            name = self.next_name().upper()
            self.lines.append(f"{name}: {text}")
            text = name
        return f"{text} {self.text(end)}"

    def json(self, schema: Schema, *, lenient: bool = False) -> str:
        """A lenient schema lets pass the keywords that cannot be enforced."""
        if is_broader(schema, MAX_BREADTH):  # its trial would pass, unless that point is where the text starts
            raise UserError(
                f"the schema offers over {MAX_BREADTH:,} optional properties and alternatives at one point; "
                "split that object, or require some of its properties"
            )
        options = _JSON_OPTIONS | _LENIENT if lenient else _JSON_OPTIONS
        return self.rule("%json " + _dump(schema | {"x-guidance": options}))

    def subgrammar(self, lark: str) -> str:
        """Another's grammar, with names and an %ignore of its own."""
        name = f"g{len(self._subgrammars)}"
        self._subgrammars.append({"name": name, "lark_grammar": lark})
        return f"@{name}"

    def compile(self, start: str) -> str:
        # Forcing would have every rank hold the whole tokenizer, only to choose among the spellings of a fixed text.
        lark = "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *self.lines])
        return _dump({"grammars": [{"lark_grammar": lark}, *self._subgrammars]})


def literal(text: str) -> str:
    return _dump(text)


def _lexemes(text: str) -> list[str]:
    """The lexer is greedy and never backs up, so a character that rival texts start with must stand alone."""
    return [literal(part) for part in re.split(r"\A([\n{])", text) if part]


def regex(pattern: str) -> str:
    return f"/{regex_to_lark(well_formed(pattern), 'dw')}/"


def _dump(value: Any) -> str:
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
        text.encode()
    except (ValueError, RecursionError) as error:
        raise UserError(f"the schema or grammar is not valid JSON text: {error}") from None
    return text
