"""OpenAI's custom tools, which take free text. To the model, such a tool is a function of one string."""

from msgspec import DecodeError, json

from htserve.server.protocols.parts import json_text
from htserve.text.conversation import Tool

FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


def custom_tool(name: str, description: str | None, grammar: str | None) -> Tool:
    syntax = f"\n\nThe input follows this grammar:\n{grammar}" if grammar else ""
    return Tool(name, (description or "") + syntax, FREE_TEXT)


def custom_arguments(text: object) -> str:
    return json_text({"input": text})


def custom_input(arguments: str) -> str:
    """The text of a call, or "" if it is unfinished. Models often give it a key of their own, such as "patch"."""
    try:
        given = json.decode(arguments, type=dict)
    except DecodeError:
        return ""
    if "input" in given:
        return json_text(given["input"])
    texts = [value for value in given.values() if isinstance(value, str) or len(given) == 1]
    return json_text(texts[0]) if len(texts) == 1 else arguments if given else ""
