"""The grammar of arguments in Qwen's XML style, where a string is written bare and any other value as JSON."""

from htserve.errors import UserError
from htserve.text.lark import ANY_TEXT, Rules, literal, regex
from htserve.text.schemas import Schema, alternatives, listed_values

MAX_UNORDERED = 64  # the bits in a parametric rule's argument
_END = "\n</parameter>\n"
_OBJECT_RULES = {
    "$ref", "allOf", "dependentRequired", "dependentSchemas", "if", "maxProperties", "minProperties", "not",
    "patternProperties", "propertyNames",
}  # fmt: skip


def xml_arguments(rules: Rules, schema: Schema, *, lenient: bool) -> str:
    return rules.either(_parameters(rules, option, schema, lenient) for option in alternatives(schema, schema))


def _parameters(rules: Rules, schema: Schema, root: Schema, lenient: bool) -> str:
    """Each parameter at most once and in any order: a model that is held to one order leaves out what it passed."""
    named, required = schema.get("properties") or {}, schema.get("required") or []
    if not (isinstance(named, dict) and isinstance(required, list) and all(isinstance(key, str) for key in required)):
        raise UserError("a tool's schema cannot be enforced: 'properties' must be an object, and 'required' a list")
    if not lenient and (unenforced := _OBJECT_RULES & schema.keys()):
        raise UserError(f"{min(unenforced)!r} in a tool's schema cannot be enforced in this model's calls")
    bodies = {
        key: literal(f"<parameter={key}>\n") + " " + _value(rules, named.get(key, {}), root, lenient)
        for key in dict.fromkeys([*named, *required])
        if named.get(key) is not False
    }
    if len(bodies) > MAX_UNORDERED or not bodies:
        return " ".join(f"({body}){'' if key in required else '?'}" for key, body in bodies.items()) or '""'

    name, done = rules.next_name(), "true"
    options = []
    for bit, (key, body) in enumerate(bodies.items()):
        options.append(f"{body} {name}::set_bit({bit}) %if bit_clear({bit})")
        if key in required:
            done = f"and(bit_set({bit}), {done})"
    rules.lines.append(f'{name}::_ : "" %if {done} | ' + " | ".join(options))
    return f"{name}::0x0"


def _value(rules: Rules, schema: Schema, root: Schema, lenient: bool) -> str:
    definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
    options = []
    for option in alternatives(schema, root):
        kind, values = option.get("type"), listed_values(option)
        if values and kind in (None, "string"):
            options += [literal(value + _END) for value in values if isinstance(value, str)]
            if others := [value for value in values if kind is None and not isinstance(value, str)]:
                options.append(f"{rules.json({'enum': others})} {literal(_END)}")
        elif kind == "string" or not option.keys() - {"title", "description", "default"}:
            options.append(_string(rules, option))
        else:
            options.append(f"{rules.json(definitions | option, lenient=lenient)} {literal(_END)}")
            if kind == "boolean" and not values:  # as Qwen's templates print them
                options += [literal("True" + _END), literal("False" + _END)]
    return rules.either(options)


def _string(rules: Rules, schema: Schema) -> str:
    limits = []
    if "minLength" in schema or "maxLength" in schema:
        limits.append(regex(f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})"))
    if isinstance(pattern := schema.get("pattern"), str):
        ends = pattern.endswith("$") and not pattern.endswith("\\$")
        before, after = "" if pattern.startswith("^") else "(?s:.*)", "" if ends else "(?s:.*)"
        limits.append(regex(f"{before}(?:{pattern[: -1 if ends else None].removeprefix('^')}){after}"))
    if not limits:
        return rules.text_through(_END)
    limits.append(r"~/(?s:.*)<\/parameter>(?s:.*)/")
    return rules.rule(f"({' & '.join([ANY_TEXT, *limits])}) {literal(_END)}", lazy=True)
