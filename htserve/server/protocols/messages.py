"""Anthropic's Messages."""

from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from msgspec import DecodeError, Meta, Struct, json

from htserve.errors import UserError
from htserve.server.defaults import Defaults
from htserve.server.errors import MESSAGES_PATH, ApiError
from htserve.server.intake import read_body
from htserve.server.models import Offered
from htserve.server.protocols.common import Effort, Format, FormatConfig, Name
from htserve.server.protocols.parts import Part, content_of, json_text, refuse_unreadable, text_of, thought_of
from htserve.server.reply import Block, Delta, Reply
from htserve.server.schema import takes
from htserve.server.settings import SamplingFields, Settings, Stops, TokenLimit
from htserve.server.wire import Json, answer, event
from htserve.text.conversation import Conversation, Message, Tool, ToolCall, ToolChoice

STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
TOOL_CHANGES = ("tool_addition", "tool_removal")
NO_THINKING = Defaults(thinking=False)  # this protocol's own default, which yields to the server's

router = APIRouter()


class Turn(Struct):
    role: Literal["system", "user", "assistant"]
    content: str | list[Part] = ""

    @property
    def blocks(self) -> list[Part]:
        return [{"type": "text", "text": self.content}] if isinstance(self.content, str) else self.content

    def parsed(self) -> Iterator[Message]:
        """Results become messages of their own: before the rest of a user's turn, and in place in an assistant's."""
        blocks = self.blocks if self.role == "assistant" else sorted(self.blocks, key=_is_result, reverse=True)
        if not blocks:
            yield Message(self.role)
        for are_results, run in groupby(blocks, _is_result):
            alike = list(run)
            yield from map(_result, alike) if are_results else [self._message(alike)]

    def _message(self, blocks: list[Part]) -> Message:
        calls = tuple(_call(block) for block in blocks if _is_call(block))
        said = [block for block in blocks if not _is_call(block) and block.get("type") not in TOOL_CHANGES]
        return Message(self.role, content_of(said), thought_of(blocks), calls)


def _is_call(block: Part) -> bool:
    return str(block.get("type")).endswith("tool_use")  # of the client's tools, Anthropic's own, or an MCP server's


def _is_result(block: Part) -> bool:
    return str(block.get("type")).endswith("tool_result")


def _call(block: Part) -> ToolCall:
    return ToolCall(text_of(block.get("id")), text_of(block.get("name")), json_text(block.get("input")))


def _result(block: Part) -> Message:
    text = content_of(block.get("content"))
    if block.get("is_error") is True:
        text = f"Error: {text or 'the tool failed.'}"
    return Message("tool", text, tool_call_id=text_of(block.get("tool_use_id")))


def _changed_tool(change: Part, known: dict[str, Tool]) -> Tool | None:
    match change.get("tool"):
        case {"definition": {"name": str(name), "input_schema": dict(schema)} as definition}:
            return Tool(name, text_of(definition.get("description")), schema)
        case {"name": str(name)}:
            return known.get(name)
    return None


class AnthropicTool(Struct):
    name: Name
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None

    def parsed(self) -> Tool:
        if self.input_schema is None:
            raise UserError(f"The tool {self.name!r} has no input_schema. Anthropic's built-in tools are not here.")
        return Tool(self.name, self.description or "", self.input_schema, bool(self.strict))


class AnthropicChoice(Struct, frozen=True):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def parsed(self) -> ToolChoice:
        if self.type == "tool":
            return ToolChoice("required", self.name, parallel=False)
        return ToolChoice("required" if self.type == "any" else self.type, parallel=not self.disable_parallel_tool_use)


class Thinking(Struct):
    type: Annotated[str, Meta(description='"disabled" turns thinking off, any other on.')]
    budget_tokens: TokenLimit | None = None


class OutputConfig(FormatConfig):
    effort: Effort | None = None


class MessagesRequest(SamplingFields, kw_only=True):
    messages: Annotated[list[Turn], Meta(min_length=1)]
    system: str | list[Part] = ""
    max_tokens: TokenLimit | None = None
    stop_sequences: Stops = []
    stream: bool = False
    tools: list[AnthropicTool] = []
    tool_choice: AnthropicChoice = AnthropicChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: Annotated[Format, Meta(description="The earlier place of output_config.format.")] | None = None
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = True

    def conversation(self, defaults: Defaults) -> Conversation:
        tools = self._tools()
        if self.messages[-1].role == "user" and not tools:
            refuse_unreadable(self.messages[-1].content)
        system = [Message("system", text)] if (text := text_of(self.system)) else []
        asked = (self.output_config.format if self.output_config else None) or self.output_format
        conversation = Conversation(
            messages=(*system, *(message for turn in self.messages for message in turn.parsed())),
            tools=tuple(tools),
            tool_choice=self.tool_choice.parsed(),
            output_format=asked.parsed() if asked else None,
            thinking=self.thinking.type != "disabled" if self.thinking else None,
            effort=self.output_config.effort if self.output_config else None,
            thinking_budget=self.thinking_budget(self.thinking.budget_tokens if self.thinking else None),
            template_kwargs=self.chat_template_kwargs,
            continue_last=self.continue_final_message,
        )
        return NO_THINKING.fill(defaults.fill(conversation))

    def _tools(self) -> list[Tool]:
        """With those that blocks of the history add and remove."""
        tools = [tool.parsed() for tool in self.tools]
        known = {tool.name: tool for tool in tools}
        for change in (block for turn in self.messages for block in turn.blocks if block.get("type") in TOOL_CHANGES):
            if changed := _changed_tool(change, known):
                known[changed.name] = changed
                tools = [tool for tool in tools if tool.name != changed.name]
                tools += [changed] if change["type"] == "tool_addition" else []
        return tools


@router.post(MESSAGES_PATH, openapi_extra=takes(MessagesRequest))
async def messages(request: Request, models: Offered) -> Response:
    body = await read_body(request, MessagesRequest)
    service = await models.service(body.model)
    settings = Settings(body, body.max_tokens, tuple(body.stop_sequences))
    reply = await service.chat("messages", body.conversation(service.defaults), settings)
    return await answer(reply, MessageWriter(reply, service.model), stream=body.stream)


@router.post(f"{MESSAGES_PATH}/count_tokens", openapi_extra=takes(MessagesRequest))
async def count_tokens(request: Request, models: Offered) -> Response:
    body = await read_body(request, MessagesRequest)
    service = await models.service(body.model)
    return Json({"input_tokens": len(await service.render(body.conversation(service.defaults)))})


class MessageWriter:
    def __init__(self, reply: Reply, model: str) -> None:
        self._reply, self._choice = reply, reply.choices[0]
        self._head = {"id": f"msg_{reply.id}", "type": "message", "role": "assistant", "model": model}
        self._open: Block | None = None

    def whole(self) -> object:
        content = [_content(block, block.text) for block in self._choice.blocks]
        return self._head | {"content": content, **self._stop(), "usage": self._usage(self._reply.n_generated)}

    def begin(self) -> bytes:
        return b""

    def pulse(self) -> bytes:
        return _event("ping")

    def step(self, delta: Delta) -> bytes:
        events = b""
        if delta.first:  # not sooner, since its usage says how much of the prompt was cached
            empty: dict[str, Any] = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage(0)}
            events += _event("message_start", message=self._head | empty)
        for block, text in delta.pieces:
            if block is not self._open:
                events += self._close_block()
                events += _event("content_block_start", index=block.index, content_block=_content(block, ""))
                self._open = block
            kind, key = DELTAS[block.kind]
            events += _event("content_block_delta", index=block.index, delta={"type": kind, key: text})
        return events

    def end(self) -> bytes:
        totals = _event("message_delta", delta=self._stop(), usage=self._usage(self._reply.n_generated))
        return self._close_block() + totals + _event("message_stop")

    def fail(self, error: ApiError) -> bytes:
        return event(error.for_anthropic(), "error")

    def _close_block(self) -> bytes:
        if (block := self._open) is None:
            return b""
        stop = _event("content_block_stop", index=block.index)
        if block.kind != "reasoning":
            return stop
        signature = {"type": "signature_delta", "signature": block.id}
        return _event("content_block_delta", index=block.index, delta=signature) + stop

    def _stop(self) -> dict[str, Any]:
        finish = self._choice.finish
        assert finish
        sequence = None if finish == "length" else self._choice.stopped_by  # an unfinished call matters more
        return {"stop_reason": "stop_sequence" if sequence else STOP_REASONS[finish], "stop_sequence": sequence}

    def _usage(self, n_output: int) -> dict[str, int]:
        return {
            "input_tokens": self._reply.n_prompt - self._reply.n_cached,
            "cache_read_input_tokens": self._reply.n_cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": n_output,
        }


def _content(block: Block, text: str) -> dict[str, Any]:
    if block.kind == "text":
        return {"type": "text", "text": text}
    if block.kind == "reasoning":  # clients drop a thought that has no signature; nothing here checks one
        return {"type": "thinking", "thinking": text, "signature": block.id if text else ""}
    try:
        arguments = json.decode(text)
    except DecodeError:  # not begun, or unfinished
        arguments = {}
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": arguments}


def _event(name: str, **fields: object) -> bytes:
    return event({"type": name, **fields}, name)
