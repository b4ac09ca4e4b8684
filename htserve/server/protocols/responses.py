"""OpenAI's Responses: the request."""

import asyncio
import contextlib
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct

from htserve.errors import UserError
from htserve.server.defaults import thinking_of
from htserve.server.errors import RESPONSES_PATH
from htserve.server.intake import read_body
from htserve.server.models import Offered
from htserve.server.protocols.common import Effort, FormatConfig, Name, choice_among
from htserve.server.protocols.parts import refuse_unreadable
from htserve.server.protocols.responses_input import (
    CALLABLE_TOOLS,
    Callee,
    Item,
    ResponseTool,
    callable_tools,
    flat_name,
    item_type,
    messages_of,
    referred_name,
    tools_after,
)
from htserve.server.protocols.responses_store import ResponseStore
from htserve.server.protocols.responses_writer import ResponseWriter
from htserve.server.schema import takes
from htserve.server.settings import SamplingFields, Settings, TokenLimit
from htserve.server.wire import answer
from htserve.text.conversation import Conversation, Message, Tool, ToolChoice

NOT_STORED = "This server stores no conversations or items. Use previous_response_id, or send the whole conversation."
ECHOED = (
    "instructions", "max_output_tokens", "parallel_tool_calls", "previous_response_id", "store", "temperature",
    "tool_choice", "top_p",
)  # fmt: skip

Setting = TypeVar("Setting", bound=Struct)

router = APIRouter()


class NamedChoice(Struct, omit_defaults=True):
    type: Literal["function", "custom", "allowed_tools"]
    name: Name | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None  # of allowed_tools, as is the next
    tools: list[dict[str, Any]] | None = None

    def parsed(self, tools: list[tuple[Tool, Callee]], *, parallel: bool) -> ToolChoice:
        if self.type == "allowed_tools":
            entries = self.tools or []
            names = {referred_name(entry) for entry in entries if entry.get("type") in CALLABLE_TOOLS}
            spaces = [entry.get("name") for entry in entries if entry.get("type") == "namespace"]
            names |= {tool.name for tool, callee in tools if callee.namespace and callee.namespace in spaces}
            return choice_among(names, self.mode or "auto", parallel=parallel)
        if not self.name:
            raise UserError(f"A tool_choice of the type {self.type} needs a name.")
        return ToolChoice("required", flat_name(self.namespace, self.name), parallel=False)


class Reasoning(Struct):
    effort: Effort | None = None
    summary: Annotated[str, Meta(description='With any but "none", the thought is its own summary.')] = "none"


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
    continue_final_message: bool = False
    store: Annotated[bool, Meta(description="Keeps the response in memory, for a previous_response_id.")] = True
    previous_response_id: str | None = None
    conversation: Annotated[str | dict[str, Any], Meta(description="Refused, as is the next.")] | None = None
    background: bool = False

    @property
    def items(self) -> list[Item]:
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input

    def callable_tools(self) -> list[tuple[Tool, Callee]]:
        for entry in self.tools:
            for tool in entry.leaves:
                tool.check()
        return tools_after(self.items, list(callable_tools(self.tools)))

    def parsed(self, tools: list[tuple[Tool, Callee]]) -> Conversation:
        last = self.items[-1]
        if item_type(last) == "item_reference":
            raise UserError(NOT_STORED)
        if last.get("role") == "user" and not tools:
            refuse_unreadable(last.get("content"))
        messages = [Message("system", self.instructions)] if self.instructions else []
        messages += (message for item in self.items for message in messages_of(item))
        if isinstance(self.tool_choice, NamedChoice):
            choice = self.tool_choice.parsed(tools, parallel=self.parallel_tool_calls)
        else:
            choice = ToolChoice(self.tool_choice, parallel=self.parallel_tool_calls)
        asked, effort = self._latest("text", FormatConfig).format, self._latest("reasoning", Reasoning).effort
        return Conversation(
            messages=tuple(messages),
            tools=tuple(tool for tool, _ in tools),
            tool_choice=choice,
            output_format=asked.parsed() if asked else None,
            thinking=thinking_of(effort),
            effort=effort,
            thinking_budget=self.thinking_budget(),
            template_kwargs=self.chat_template_kwargs,
            continue_last=self.continue_final_message,
        )

    def _latest(self, name: str, kind: type[Setting]) -> Setting:
        """The request's field `name`, unless an item has changed it since."""
        for item in reversed(self.items):
            if item_type(item) == "configuration_update" and item.get(name):
                with contextlib.suppress(msgspec.ValidationError):
                    return msgspec.convert(item[name], kind)
        return getattr(self, name) or kind()


@router.post(RESPONSES_PATH, openapi_extra=takes(ResponseRequest))
async def responses(request: Request, models: Offered) -> Response:
    body = await read_body(request, ResponseRequest)
    service = await models.service(body.model)
    if body.conversation or body.background:
        raise UserError(NOT_STORED)
    store: ResponseStore = request.app.state.responses
    if body.previous_response_id:
        body.input = [*await asyncio.to_thread(store.get, body.previous_response_id), *body.items]
    tools = body.callable_tools()
    reply = await service.chat("responses", body.parsed(tools), Settings(body, body.max_output_tokens))
    offered = [tool for tool in body.tools if tool.type in (*CALLABLE_TOOLS, "namespace")]
    head = {"model": service.model, "tools": offered} | {name: getattr(body, name) for name in ECHOED}
    summarizes = body.reasoning is not None and body.reasoning.summary != "none"

    def keep(id: str, output: list[Item]) -> None:
        if body.store:
            store.put(id, [*body.items, *output])

    writer = ResponseWriter(reply, head, {tool.name: callee for tool, callee in tools}, keep, summarizes=summarizes)
    return await answer(reply, writer, stream=body.stream)
