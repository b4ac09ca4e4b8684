"""What a tool's JSON schema says about each of its arguments."""

from typing import Any

Schema = dict[str, Any]

MAX_ALTERNATIVES = 256  # references can be circular, or multiply at each level
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """The schemas that a value may choose from, with references, unions and lists of types undone."""
    found: list[Schema] = []
    pending = [schema]
    for _ in range(MAX_ALTERNATIVES):
        if not pending:
            return found
        schema = pending.pop()
        if not isinstance(schema, dict):
            found.append({})
        elif isinstance(target := _follow(schema.get("$ref"), root), dict):
            pending.append(_narrowed(schema, "$ref", target))
        elif key := next((key for key in ("anyOf", "oneOf") if isinstance(schema.get(key), list)), None):
            pending += [_narrowed(schema, key, option) for option in reversed(schema[key])]
        elif isinstance(parts := schema.get("allOf"), list) and len(parts) == 1:
            pending.append(_narrowed(schema, "allOf", parts[0]))
        elif isinstance(schema.get("type"), list):
            pending += [schema | {"type": name} for name in reversed(schema["type"])]
        else:
            found.append(schema)
    return [{}]


def properties(schema: Schema) -> Schema:
    """The arguments that a tool's schema names."""
    named = (option.get("properties") for option in alternatives(schema, schema))
    return {key: value for each in named if isinstance(each, dict) for key, value in each.items()}


def listed_values(schema: Schema) -> list[Any] | None:
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else None


def argument_types(schema: Schema, key: str) -> set[str]:
    """The JSON types that the tool's argument may have. None at all means that the schema does not say."""
    types = set()
    for option in alternatives(properties(schema).get(key, schema.get("additionalProperties")), schema):
        if isinstance(option.get("type"), str):
            types.add(option["type"])
        elif values := listed_values(option):
            types.update(map(type_name, values))
        else:
            return set()
    return types | {"integer"} if "number" in types else types


def is_broader(root: Schema, limit: int) -> bool:
    """Whether some value has more ways to go on: one for each object or list that it may be, and each optional key."""
    pending: list[Any] = [root]
    while pending:
        node = pending.pop()
        if isinstance(node, dict) and _breadth(node, root) > limit:
            return True
        pending += node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return False


def _breadth(schema: Schema, root: Schema) -> int:
    breadth, seen, pending = 0, set(), [schema]
    while pending:
        option = pending.pop()
        if not isinstance(option, dict) or id(option) in seen:
            continue
        seen.add(id(option))
        pending.append(_follow(option.get("$ref"), root))
        pending += [part for key in ("anyOf", "oneOf", "allOf") for part in _as_list(option.get(key))]
        named = option["properties"] if isinstance(option.get("properties"), dict) else {}
        required = {key for key in _as_list(option.get("required")) if isinstance(key, str)}
        values = listed_values(option) or ()
        breadth += len(named.keys() - required) + sum(isinstance(value, dict | list) for value in values)
        breadth += bool(named) or option.get("type") in ("object", "array")
    return breadth


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def type_name(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def _narrowed(schema: Schema, key: str, option: Any) -> Schema:
    rest = {name: value for name, value in schema.items() if name != key}
    return rest | option if isinstance(option, dict) else rest


def _follow(reference: Any, root: Schema) -> Any:
    if not isinstance(reference, str) or not reference.startswith("#/"):
        return None
    target: Any = root
    for step in reference[2:].split("/"):
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target
