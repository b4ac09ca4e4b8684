"""The grammar of arguments in Gemma 4's kind of JSON."""

import json
from typing import Any

from htserve.errors import UserError
from htserve.text.bare_grammar import OBJECT_RULES, bare_string, in_any_order, members_of, refuse_keywords
from htserve.text.lark import Rules, literal
from htserve.text.notations import RAW_QUOTE, GemmaJson
from htserve.text.schemas import Schema, alternatives, listed_values

_TYPES = ("string", "number", "boolean", "null", "array", "object")
_UNENFORCED = OBJECT_RULES | {"contains", "prefixItems", "uniqueItems"}


def gemma_arguments(rules: Rules, schema: Schema, *, lenient: bool) -> str:
    try:
        return _Values(rules, schema, lenient).rule(schema)
    except RecursionError:
        raise UserError("a tool's schema cannot be enforced: it is nested too deeply") from None


class _Values:
    def __init__(self, rules: Rules, root: Schema, lenient: bool) -> None:
        self._rules, self._root, self._lenient = rules, root, lenient
        self._names: dict[str, str] = {}  # of the schemas so far, which may refer to themselves

    def rule(self, schema: Any) -> str:
        if (key := json.dumps(schema)) not in self._names:
            self._names[key] = self._rules.reserve()
            options = [each for option in alternatives(schema, self._root) for each in self._options(option)]
            self._rules.lines.append(f"{self._names[key]}: {' | '.join(options)}")
        return self._names[key]

    def _options(self, schema: Schema) -> list[str]:
        refuse_keywords(schema, set() if self._lenient else _UNENFORCED)
        if values := listed_values(schema):
            return [self._rules.text(GemmaJson().write(value)) for value in values]
        return [self._of_type(schema | {"type": kind}) for kind in ([schema["type"]] if "type" in schema else _TYPES)]

    def _of_type(self, schema: Schema) -> str:
        match schema["type"]:
            case "string":
                return f"{self._rules.text(RAW_QUOTE)} {bare_string(self._rules, schema, RAW_QUOTE)}"
            case "array":
                items = _listed(self.rule(schema.get("items", {})), schema.get("minItems", 0), schema.get("maxItems"))
                return f'"[" {items} "]"'
            case "object":
                return f'"{{" {self._members(schema)} "}}"'
            case _:
                return self._rules.json(schema, lenient=self._lenient)

    def _members(self, schema: Schema) -> str:
        named, required = members_of(schema)
        if not named and (others := schema.get("additionalProperties", {})) is not False:
            return _listed(f"/[a-zA-Z0-9_.$-]+:/ {self.rule(others)}", 0, None)
        members = {key: f"{literal(key + ':')} {self.rule(value)}" for key, value in named.items()}
        return in_any_order(self._rules, members, required, '","')


def _listed(item: str, least: Any, most: Any) -> str:
    if not (isinstance(least, int) and isinstance(most, int | None)):
        raise UserError("a tool's schema cannot be enforced: 'minItems' and 'maxItems' must be integers")
    if most in (0, 1):
        some = item if most else '""'
    else:
        some = f'{item} ("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}'
    return some if least else f"({some})?"
