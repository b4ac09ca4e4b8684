"""What the notations that are not JSON share, since llguidance cannot compile a schema for them."""

from collections.abc import Collection, Mapping

from htserve.errors import UserError
from htserve.text.lark import Rules, regex
from htserve.text.schemas import Schema

MAX_UNORDERED = 64  # the bits in a parametric rule's argument
OBJECT_RULES = {
    "$ref", "allOf", "dependentRequired", "dependentSchemas", "if", "maxProperties", "minProperties", "not",
    "patternProperties", "propertyNames",
}  # fmt: skip


def refuse_keywords(schema: Schema, unenforced: set[str]) -> None:
    if found := unenforced & schema.keys():
        raise UserError(f"{min(found)!r} in a tool's schema cannot be enforced in this model's calls")


def members_of(schema: Schema) -> tuple[dict[str, Schema], list[str]]:
    """The schema of each key that an object may have, and the keys that it must have."""
    named, required = schema.get("properties") or {}, schema.get("required") or []
    if not (isinstance(named, dict) and isinstance(required, list) and all(isinstance(key, str) for key in required)):
        raise UserError("a tool's schema cannot be enforced: 'properties' must be an object, and 'required' a list")
    return {key: named.get(key, {}) for key in [*named, *required] if named.get(key) is not False}, required


def in_any_order(rules: Rules, members: Mapping[str, str], required: Collection[str], separator: str = "") -> str:
    """Each member at most once: a model that is held to one order leaves out what it passed."""
    if len(members) > MAX_UNORDERED or not members:
        return _in_order(rules, members, required, separator)
    name, done = rules.next_name(), "true"
    first, later = [], []
    for bit, (key, member) in enumerate(members.items()):
        first.append(f"{member} {name}::{1 << bit:#x}")
        later.append(f"{separator} {member} {name}::set_bit({bit}) %if bit_clear({bit})")
        if key in required:
            done = f"and(bit_set({bit}), {done})"
    rules.lines.append(f'{name}::_ : "" %if {done} | ' + " | ".join(later))
    return rules.either(first if required else [*first, '""'])


def _in_order(rules: Rules, members: Mapping[str, str], required: Collection[str], separator: str) -> str:
    first = later = '""'  # the members from here on, with none before them and with some
    for key, member in reversed(list(members.items())):
        first = rules.rule(f"{member} {later}" + ("" if key in required else f" | {first}"))
        later = rules.rule(f"({separator} {member}){'' if key in required else '?'} {later}")
    return first


def bare_string(rules: Rules, schema: Schema, ending: str) -> str:
    """A string in which nothing is escaped, and the `ending` after it."""
    limits = []
    if "minLength" in schema or "maxLength" in schema:
        limits.append(regex(f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})"))
    if isinstance(pattern := schema.get("pattern"), str):
        ends = pattern.endswith("$") and not pattern.endswith("\\$")
        before, after = "" if pattern.startswith("^") else "(?s:.*)", "" if ends else "(?s:.*)"
        limits.append(regex(f"{before}(?:{pattern[: -1 if ends else None].removeprefix('^')}){after}"))
    return rules.text_through(ending, limits)
