"""OpenAI's Responses: the request. Nothing is stored, so each one carries its whole conversation."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct

from htserve.errors import UserError
from htserve.server.errors import RESPONSES_PATH, ApiError
from htserve.server.intake import read_body
from htserve.server.protocols.common import Effort, FormatConfig, Name, Part, arguments_text, text_of, thinking_of
from htserve.server.protocols.responses_writer import Callee, ResponseWriter
from htserve.server.schema import takes
from htserve.server.service import Served
from htserve.server.settings import SamplingFields, Settings, TokenLimit
from htserve.server.wire import answer
from htserve.text.conversation import Conversation, Message, Tool, ToolCall, ToolChoice

NOTHING_STORED = "This server stores no responses. Set store to false, and send the whole conversation as input."
FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
CALLABLE_TOOLS = ("function", "custom")
BUILT_IN_TOOLS = ("apply_patch", "shell", "local_shell", "computer", "computer_use_preview")  # run by the client
ECHOED = ("instructions", "max_output_tokens", "parallel_tool_calls", "temperature", "tool_choice", "top_p")

router = APIRouter()


class Item(Struct):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Part] | None = None
    summary: list[Part] | None = None  # of a reasoning item
    call_id: str | None = None  # of a call and of its output
    name: str | None = None
    namespace: str | None = None
    arguments: Any = ""
    input: str | None = None  # a custom tool's
    output: str | list[Part] | None = None

    def parsed(self) -> Message:
        """A turn's thought, text and calls come as an item each. The history joins an assistant's messages again."""
        match self.type:
            case "message" if self.role:
                return Message("system" if self.role == "developer" else self.role, text_of(self.content))
            case "reasoning":
                return Message("assistant", reasoning=text_of(self.content or self.summary))
            case "function_call" | "custom_tool_call" if self.name:
                arguments = arguments_text(self.arguments if self.input is None else {"input": self.input})
                call = ToolCall(self.call_id or "", _flat_name(self.namespace, self.name), arguments)
                return Message("assistant", tool_calls=(call,))
            case "function_call_output" | "custom_tool_call_output":
                return Message("tool", text_of(self.output, from_tool=True), tool_call_id=self.call_id or "")
            case "item_reference":
                raise UserError(NOTHING_STORED)
        raise UserError(
            f"An input item of type {self.type!r} is unknown or incomplete. Send messages, each with a role; "
            "reasoning; calls, each with a name; and their outputs."
        )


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

    def parsed(self, flat_name: str) -> Tool:
        """A custom tool takes free text. To the model, it is a function of one string."""
        if self.type == "function":
            return Tool(flat_name, self.description or "", self.parameters or {}, bool(self.strict))
        grammar = self.format.definition if self.format else None
        syntax = f"\n\nThe input follows this grammar:\n{grammar}" if grammar else ""
        return Tool(flat_name, (self.description or "") + syntax, FREE_TEXT)


class ResponseTool(LeafTool):
    tools: list[LeafTool] = []  # of a namespace


class NamedChoice(Struct):
    type: Literal["function", "custom"]
    name: Name
    namespace: str | None = None


class Reasoning(Struct):
    effort: Effort | None = None


class ResponseRequest(SamplingFields, kw_only=True):
    input: str | Annotated[list[Item], Meta(min_length=1)]
    instructions: str | None = None
    max_output_tokens: TokenLimit | None = None
    stream: bool = False
    tools: list[ResponseTool] = []
    tool_choice: Literal["auto", "none", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning | None = None
    text: FormatConfig | None = None
    chat_template_kwargs: dict[str, Any] = {}
    previous_response_id: Annotated[str, Meta(description="Refused, as are the next two.")] | None = None
    conversation: str | dict[str, Any] | None = None
    background: bool = False

    def callable_tools(self) -> list[tuple[Tool, Callee]]:
        """Hosted tools such as web_search are left out: Codex always offers one, and nobody here can run it."""
        found = []
        for entry in self.tools:
            namespace = entry.name if entry.type == "namespace" else None
            for tool in entry.tools if entry.type == "namespace" else [entry]:
                if tool.type in BUILT_IN_TOOLS:
                    raise UserError(f"Only OpenAI's models know the built-in {tool.type} tool. Offer it as a function.")
                if tool.type not in CALLABLE_TOOLS:
                    continue
                if not tool.name:
                    raise UserError(f"A {tool.type} tool needs a name beside its type.")
                callee = Callee(tool.name, namespace, custom=tool.type == "custom")
                found.append((tool.parsed(_flat_name(namespace, tool.name)), callee))
        return found

    def parsed(self, tools: list[Tool]) -> Conversation:
        messages = [Message("system", self.instructions)] if self.instructions else []
        items = [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        messages += (item.parsed() for item in items)
        if isinstance(named := self.tool_choice, NamedChoice):
            choice = ToolChoice("required", _flat_name(named.namespace, named.name), parallel=False)
        else:
            choice = ToolChoice(named, parallel=self.parallel_tool_calls)
        asked = self.text.format if self.text else None
        return Conversation(
            messages=tuple(messages),
            tools=tuple(tools),
            tool_choice=choice,
            output_format=asked.parsed() if asked else None,
            thinking=thinking_of(self.reasoning.effort) if self.reasoning else None,
            template_kwargs=self.chat_template_kwargs,
        )


@router.post(RESPONSES_PATH, openapi_extra=takes(ResponseRequest))
async def responses(request: Request, service: Served) -> Response:
    body = await read_body(request, ResponseRequest)
    if body.previous_response_id or body.conversation or body.background:
        raise ApiError(400, NOTHING_STORED, code="previous_response_not_found" if body.previous_response_id else None)
    tools = body.callable_tools()
    conversation = body.parsed([tool for tool, _ in tools])
    reply = await service.chat("responses", conversation, Settings(body, body.max_output_tokens))
    offered = [tool for tool in body.tools if tool.type in (*CALLABLE_TOOLS, "namespace")]
    head = {"model": service.model, "tools": offered} | {name: getattr(body, name) for name in ECHOED}
    writer = ResponseWriter(reply, head, {tool.name: callee for tool, callee in tools})
    return await answer(reply, writer, stream=body.stream)


def _flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name
