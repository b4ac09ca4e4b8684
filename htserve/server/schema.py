"""Describes request bodies in OpenAPI. FastAPI cannot do it alone, since it is msgspec that reads them."""

from typing import Any

from msgspec.json import schema


def takes(body: type) -> dict[str, Any]:
    """The `openapi_extra` of a route that reads `body`."""
    root = schema(body)
    definitions = root.pop("$defs")

    def inlined(node: Any) -> Any:
        if isinstance(node, list):
            return [inlined(item) for item in node]
        if not isinstance(node, dict):
            return node
        if "$ref" in node:
            return inlined(definitions[node["$ref"].rpartition("/")[2]])
        return {key: inlined(value) for key, value in node.items()}

    return {"requestBody": {"required": True, "content": {"application/json": {"schema": inlined(root)}}}}
