"""OpenAI's chat completions."""

from collections import defaultdict
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct

from htserve.errors import UserError
from htserve.server.intake import read_body
from htserve.server.protocols.common import (
    LOWEST_LOGPROB,
    CompletionFields,
    CompletionFrames,
    Effort,
    Name,
    Part,
    TopLogprobs,
    arguments_text,
    text_of,
    thinking_of,
)
from htserve.server.reply import Block, Delta, Reply
from htserve.server.schema import takes
from htserve.server.service import Served, Service
from htserve.server.settings import TokenLimit
from htserve.server.wire import answer
from htserve.text.conversation import Conversation, Message, Tool, ToolCall, ToolChoice

TEXT_FIELDS = {"text": "content", "reasoning": "reasoning_content"}

router = APIRouter()


class CalledFunction(Struct):
    name: str
    arguments: Any = ""


class ChatCall(Struct):
    function: CalledFunction
    id: str | None = None

    def parsed(self) -> ToolCall:
        return ToolCall(self.id or "", self.function.name, arguments_text(self.function.arguments))


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ChatCall] | None = None
    tool_call_id: str | None = None

    def parsed(self) -> Message:
        return Message(
            "system" if self.role == "developer" else self.role,
            text_of(self.content, from_tool=self.role == "tool"),
            self.reasoning_content or self.reasoning or "",
            tuple(call.parsed() for call in self.tool_calls or []),
            self.tool_call_id or "",
        )


class Function(Struct):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def parsed(self) -> Tool:
        return Tool(self.name, self.description or "", self.parameters or {}, bool(self.strict))


class ChatTool(Struct):
    function: Function
    type: Literal["function"] = "function"


class ChatRequest(CompletionFields, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1)]
    max_completion_tokens: TokenLimit | None = None
    max_tokens: TokenLimit | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: list[ChatTool] = []
    tool_choice: Literal["auto", "none", "required"] | ChatTool = "auto"
    parallel_tool_calls: bool = True
    functions: Annotated[list[Any], Meta(description="Refused: use tools.")] = []
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] = {}

    def conversation(self) -> Conversation:
        if self.functions:
            raise UserError("The deprecated functions field is not supported. Send them as tools.")
        if isinstance(self.tool_choice, ChatTool):
            choice = ToolChoice("required", self.tool_choice.function.name, parallel=False)
        else:
            choice = ToolChoice(self.tool_choice, parallel=self.parallel_tool_calls)
        return Conversation(
            messages=tuple(message.parsed() for message in self.messages),
            tools=tuple(tool.function.parsed() for tool in self.tools),
            tool_choice=choice,
            output_format=self.output_format(),
            thinking=thinking_of(self.reasoning_effort),
            template_kwargs=self.chat_template_kwargs,
        )


@router.post("/v1/chat/completions", openapi_extra=takes(ChatRequest))
async def chat_completions(request: Request, service: Served) -> Response:
    body = await read_body(request, ChatRequest)
    max_tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    settings = body.settings(max_tokens, body.top_logprobs if body.logprobs else None)
    reply = await service.chat("chat", body.conversation(), settings)
    return await answer(reply, ChatWriter(reply, body, service), stream=body.stream)


class ChatWriter(CompletionFrames):
    def __init__(self, reply: Reply, body: ChatRequest, service: Service) -> None:
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__(reply, body, {"id": f"chatcmpl-{reply.id}", "object": kind, "model": service.model})
        self._body, self._tokenizer = body, service.tokenizer
        self._calls: dict[int, list[Block]] = defaultdict(list)  # those already announced, by choice

    def whole(self) -> object:
        return self.document([self._choice(choice.whole(), "message") for choice in self._reply.choices])

    def step(self, delta: Delta) -> bytes:
        if delta.first or delta.pieces or delta.logprobs or delta.finish:
            return self.chunk(self._choice(delta, "delta"))
        return b""

    def _choice(self, delta: Delta, key: str) -> dict[str, Any]:
        logprobs = {"content": self._logprobs(delta)} if self._body.logprobs else None
        index = delta.choice.index
        return {"index": index, key: self._message(delta), "logprobs": logprobs, "finish_reason": delta.finish}

    def _message(self, delta: Delta) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": ""} if delta.first else {}
        calls: dict[Block, dict[str, Any]] = {}
        for block, text in delta.pieces:
            if block.kind == "call":
                calls[block] = calls.get(block) or self._call(block, self._calls[delta.choice.index])
                calls[block]["function"]["arguments"] += text
            else:
                message[TEXT_FIELDS[block.kind]] = message.get(TEXT_FIELDS[block.kind], "") + text
        if calls:
            message |= {"content": message.get("content") or None, "tool_calls": list(calls.values())}
        return message

    def _call(self, block: Block, announced: list[Block]) -> dict[str, Any]:
        call: dict[str, Any] = {"function": {"arguments": ""}}
        if block not in announced:
            announced.append(block)
            call = {"id": f"call_{block.id}", "type": "function", "function": {"name": block.name, "arguments": ""}}
        return {"index": announced.index(block)} | call if self._body.stream else call

    def _logprobs(self, delta: Delta) -> list[dict[str, Any]]:
        steps = list(zip(delta.tokens, delta.logprobs, strict=True))
        return [
            self._odds(token, step.chosen) | {"top_logprobs": [self._odds(*top) for top in step.top]}
            for token, step in (steps[:-1] if delta.ended else steps)
        ]

    def _odds(self, token: int, logprob: float) -> dict[str, Any]:
        data = self._tokenizer.token_bytes(token)
        return {"token": data.decode(errors="replace"), "logprob": max(LOWEST_LOGPROB, logprob), "bytes": list(data)}
