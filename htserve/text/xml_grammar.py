"""The grammar of arguments in tags, where a string is written bare and any other value as JSON."""

from htserve.text.bare_grammar import OBJECT_RULES, bare_string, in_any_order, members_of, refuse_keywords
from htserve.text.lark import Rules
from htserve.text.notations import Tags
from htserve.text.patterns import fill
from htserve.text.schemas import Schema, alternatives, listed_values


def xml_arguments(rules: Rules, tags: Tags, schema: Schema, *, lenient: bool) -> str:
    opening, options = tags.pattern.partition("VALUE")[0], []
    for option in alternatives(schema, schema):
        refuse_keywords(option, set() if lenient else OBJECT_RULES)
        named, required = members_of(option)
        members = {
            key: f"{rules.text(fill(opening, KEY=key))} {_value(rules, value, schema, tags.ending, lenient)}"
            for key, value in named.items()
        }
        options.append(in_any_order(rules, members, required))
    return rules.either(options)


def _value(rules: Rules, schema: Schema, root: Schema, ending: str, lenient: bool) -> str:
    definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
    options = []
    for option in alternatives(schema, root):
        kind, values = option.get("type"), listed_values(option)
        if values and kind in (None, "string"):
            options += [rules.text(ending, prefix=value) for value in values if isinstance(value, str)]
            if others := [value for value in values if kind is None and not isinstance(value, str)]:
                options.append(f"{rules.json({'enum': others})} {rules.text(ending)}")
        elif kind == "string" or not option.keys() - {"title", "description", "default"}:
            options.append(bare_string(rules, option, ending))
        else:
            options.append(f"{rules.json(definitions | option, lenient=lenient)} {rules.text(ending)}")
            if kind == "boolean" and not values:  # as Qwen's templates print them
                options += [rules.text(ending, prefix=word) for word in ("True", "False")]
    return rules.either(options)
