"""OpenAI's Responses: the items of a history, and the tools that a request or its items offer."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct

from htserve.errors import UserError
from htserve.server.protocols.common import Name
from htserve.server.protocols.custom_tools import custom_arguments, custom_tool
from htserve.server.protocols.parts import content_of, json_text, text_of
from htserve.text.attachments import note
from htserve.text.conversation import Message, Tool, ToolCall

CALLABLE_TOOLS = ("function", "custom")
BUILT_IN_TOOLS = ("apply_patch", "shell", "local_shell", "computer", "computer_use_preview")  # run by the client
SILENT_ITEMS = ("additional_tools", "configuration_update")  # they change the request, and say nothing to the model
ARGUMENTS_KEYS = ("arguments", "action", "actions", "operation", "code", "queries")
RESULT_KEYS = ("output", "outputs", "results", "error")

Item = Annotated[dict[str, Any], Meta(description="Of any type. One that cannot be read becomes a note.")]


def item_type(item: Item) -> str:
    return str(item.get("type") or ("item_reference" if "id" in item and "role" not in item else "message"))


def messages_of(item: Item) -> Iterator[Message]:
    """A turn's thought, text and calls come as an item each. The history joins an assistant's messages again."""
    kind, call_id = item_type(item), text_of(item.get("call_id"))
    name = flat_name(text_of(item.get("namespace")), text_of(item.get("name")))
    result = content_of([item.get(key) for key in RESULT_KEYS])
    if kind == "message":
        yield _message(item)
    elif kind == "reasoning":
        yield Message("assistant", reasoning=text_of(item.get("content") or item.get("summary")))
    elif kind.endswith("_call"):
        call = ToolCall(call_id or text_of(item.get("id")), name or kind.removesuffix("_call"), _arguments(item))
        yield Message("assistant", tool_calls=(call,))
        if kind not in ("function_call", "custom_tool_call") and not call_id:  # hosted, so no item answers it
            yield Message("tool", result or note("result"), tool_call_id=call.id)
    elif kind.endswith("_output"):
        found = [tool.name for tool, _ in callable_tools(_listed(item.get("tools")))]
        yield Message("tool", result or text_of([item.get("result"), *found]), tool_call_id=call_id, name=name)
    elif kind not in SILENT_ITEMS:
        yield Message("system", text_of(item | {"type": kind}))


def _message(item: Item) -> Message:
    match item.get("role"):
        case "system" | "developer":
            return Message("system", text_of(item.get("content")))
        case "user" | "assistant" as role:
            return Message(role, content_of(item.get("content")), name=text_of(item.get("name")))
    raise UserError("A message in the input needs the role system, developer, user or assistant.")


def _arguments(item: Item) -> str:
    if item.get("input") is not None:
        return custom_arguments(item["input"])
    given = {key: item[key] for key in ARGUMENTS_KEYS if item.get(key) is not None}
    return json_text(given.get("arguments", given))


# Tools


class Callee(NamedTuple):
    """A tool as its client knows it."""

    name: str
    namespace: str | None = None
    custom: bool = False


class InputFormat(Struct, omit_defaults=True):
    type: str | None = None
    syntax: str | None = None
    definition: str | None = None


class LeafTool(Struct):
    type: str
    name: Name | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: InputFormat | None = None

    def check(self) -> None:
        if self.type in BUILT_IN_TOOLS:
            raise UserError(f"Only OpenAI's models know the built-in {self.type} tool. Offer it as a function.")
        if self.type in CALLABLE_TOOLS and not self.name:
            raise UserError(f"A {self.type} tool needs a name beside its type.")

    def parsed(self, name: str) -> Tool:
        if self.type == "function":
            return Tool(name, self.description or "", self.parameters or {}, bool(self.strict))
        return custom_tool(name, self.description, self.format.definition if self.format else None)


class ResponseTool(LeafTool):
    tools: list[LeafTool] = []  # of a namespace

    @property
    def leaves(self) -> list[LeafTool]:
        return self.tools if self.type == "namespace" else [self]


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def callable_tools(entries: Iterable[ResponseTool]) -> Iterator[tuple[Tool, Callee]]:
    """Hosted tools such as web_search are left out: Codex always offers one, and nobody here can run it."""
    for entry in entries:
        namespace = entry.name if entry.type == "namespace" else None
        for tool in entry.leaves:
            if tool.type in CALLABLE_TOOLS and tool.name:
                callee = Callee(tool.name, namespace, custom=tool.type == "custom")
                yield tool.parsed(flat_name(namespace, tool.name)), callee


def tools_after(items: Iterable[Item], tools: list[tuple[Tool, Callee]]) -> list[tuple[Tool, Callee]]:
    """The request's `tools`, with those that its items add, replace and remove."""
    for item in items:
        update = item.get("tools")
        update = update if isinstance(update, dict) else {"add": update}
        added = {tool.name: (tool, callee) for tool, callee in callable_tools(_listed(update.get("add")))}
        if isinstance(update.get("replace"), list):
            tools = list(callable_tools(_listed(update["replace"])))
        gone = {*added, *map(referred_name, _entries(update.get("remove")))}
        tools = [*((tool, callee) for tool, callee in tools if tool.name not in gone), *added.values()]
    return tools


def referred_name(reference: dict[str, Any]) -> str:
    return flat_name(text_of(reference.get("namespace")), text_of(reference.get("name")))


def _listed(value: Any) -> Iterator[ResponseTool]:
    """The tools in an item's list, without those of a shape that cannot be offered."""
    for entry in _entries(value):
        with contextlib.suppress(msgspec.ValidationError):
            yield msgspec.convert({key: field for key, field in entry.items() if field is not None}, ResponseTool)


def _entries(value: Any) -> list[dict[str, Any]]:
    return [entry for entry in value if isinstance(entry, dict)] if isinstance(value, list) else []
