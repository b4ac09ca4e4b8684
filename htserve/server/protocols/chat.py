"""OpenAI's chat completions."""

from collections import defaultdict
from typing import Annotated, Any, Literal, get_args

from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct

from htserve.errors import UserError
from htserve.server.defaults import thinking_of
from htserve.server.intake import read_body
from htserve.server.models import Offered
from htserve.server.protocols.common import LOWEST_LOGPROB, Effort, Name, TopLogprobs, choice_among
from htserve.server.protocols.completion_parts import CompletionFields, CompletionFrames
from htserve.server.protocols.custom_tools import custom_arguments, custom_input, custom_tool
from htserve.server.protocols.parts import Part, content_of, json_text, refuse_unreadable, text_of, thought_of
from htserve.server.reply import Block, Delta, Reply
from htserve.server.schema import takes
from htserve.server.service import Service
from htserve.server.settings import TokenLimit
from htserve.server.wire import answer
from htserve.text.attachments import note
from htserve.text.conversation import Conversation, Message, Role, Tool, ToolCall, ToolChoice

ROLES: dict[str, Role] = {role: role for role in get_args(Role)} | {"developer": "system", "function": "tool"}
TEXT_FIELDS = {"text": "content", "reasoning": "reasoning_content"}

router = APIRouter()


class Called(Struct):
    name: str = ""
    arguments: Any = ""
    input: Any = ""  # a custom tool's


class ChatCall(Struct):
    id: str = ""
    type: str = "function"
    function: Called | None = None
    custom: Called | None = None

    def parsed(self) -> ToolCall:
        if self.custom:
            return ToolCall(self.id, self.custom.name, custom_arguments(self.custom.input))
        called = self.function or Called(self.type)
        return ToolCall(self.id, called.name, json_text(called.arguments))


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[Part] | None = None
    name: str = ""
    refusal: str = ""
    audio: Any = None
    reasoning_content: Any = None
    reasoning: Any = None
    tool_calls: list[ChatCall] = []
    function_call: Called | None = None  # the deprecated form of a call, which the role "function" answers
    tool_call_id: str = ""

    def parsed(self) -> Message:
        calls = [*self.tool_calls, *([ChatCall(function=self.function_call)] if self.function_call else [])]
        return Message(
            ROLES[self.role],
            content_of(self.content) or self.refusal or (note("audio") if self.audio else ""),
            text_of(self.reasoning_content or self.reasoning) or thought_of(self.content),
            tuple(call.parsed() for call in calls),
            self.tool_call_id,
            self.name,
        )


class Function(Struct):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def parsed(self) -> Tool:
        return Tool(self.name, self.description or "", self.parameters or {}, bool(self.strict))


class Custom(Struct):
    name: Name
    description: str | None = None
    format: dict[str, Any] = {}

    def parsed(self) -> Tool:
        match self.format:
            case {"grammar": {"definition": str(grammar)}}:
                return custom_tool(self.name, self.description, grammar)
        return custom_tool(self.name, self.description, None)


class ChatTool(Struct):
    type: Literal["function", "custom"] = "function"
    function: Function | None = None
    custom: Custom | None = None

    def parsed(self) -> Tool:
        if (tool := self.function or self.custom) is None:
            raise UserError(f"A tool of the type {self.type} needs the field {self.type}, with its name.")
        return tool.parsed()


class AllowedTools(Struct):
    tools: list[ChatTool]
    mode: Literal["auto", "required"] = "auto"


class NamedChoice(Struct):
    type: Literal["function", "custom", "allowed_tools"] = "function"
    function: Function | None = None
    custom: Custom | None = None
    allowed_tools: AllowedTools | None = None

    def parsed(self, *, parallel: bool) -> ToolChoice:
        if allowed := self.allowed_tools:
            return choice_among([tool.parsed().name for tool in allowed.tools], allowed.mode, parallel=parallel)
        if (tool := self.function or self.custom) is None:
            raise UserError(f"A tool_choice of the type {self.type} needs the field {self.type}.")
        return ToolChoice("required", tool.name, parallel=False)


class ChatReasoning(Struct):
    """OpenRouter's form."""

    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: TokenLimit | None = None

    @classmethod
    def of(cls, given: "ChatReasoning | str | bool | None") -> "ChatReasoning":
        if isinstance(given, ChatReasoning):
            return given
        return cls(effort=given) if isinstance(given, str) else cls(enabled=given)


class ChatRequest(CompletionFields, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1)]
    max_completion_tokens: TokenLimit | None = None
    max_tokens: TokenLimit | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: list[ChatTool] = []
    tool_choice: Literal["auto", "none", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    functions: Annotated[list[Any], Meta(description="Refused: use tools.")] = []
    reasoning_effort: Effort | None = None
    reasoning: ChatReasoning | Effort | bool | None = None
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False

    def conversation(self) -> Conversation:
        if self.functions:
            raise UserError("The deprecated functions field is not supported. Send them as tools.")
        if self.messages[-1].role == "user" and not self.tools:
            refuse_unreadable(self.messages[-1].content)
        if isinstance(self.tool_choice, NamedChoice):
            choice = self.tool_choice.parsed(parallel=self.parallel_tool_calls)
        else:
            choice = ToolChoice(self.tool_choice, parallel=self.parallel_tool_calls)
        reasoning = ChatReasoning.of(self.reasoning)
        effort = self.reasoning_effort or reasoning.effort
        return Conversation(
            messages=tuple(message.parsed() for message in self.messages),
            tools=tuple(tool.parsed() for tool in self.tools),
            tool_choice=choice,
            output_format=self.output_format(),
            thinking=thinking_of(effort) if reasoning.enabled is None else reasoning.enabled,
            effort=effort,
            thinking_budget=self.thinking_budget(reasoning.max_tokens),
            template_kwargs=self.chat_template_kwargs,
            continue_last=self.continue_final_message,
        )


@router.post("/v1/chat/completions", openapi_extra=takes(ChatRequest))
async def chat_completions(request: Request, models: Offered) -> Response:
    body = await read_body(request, ChatRequest)
    service = await models.service(body.model)
    max_tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    settings = body.settings(max_tokens, body.top_logprobs if body.logprobs else None)
    reply = await service.chat("chat", body.conversation(), settings)
    return await answer(reply, ChatWriter(reply, body, service), stream=body.stream)


class ChatWriter(CompletionFrames):
    def __init__(self, reply: Reply, body: ChatRequest, service: Service) -> None:
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__(reply, body, {"id": f"chatcmpl-{reply.id}", "object": kind, "model": service.model})
        self._body, self._tokenizer = body, service.tokenizer
        self._custom = {tool.custom.name for tool in body.tools if tool.custom}
        self._sent: dict[int, dict[Block, str]] = defaultdict(dict)  # by choice, the arguments of each call so far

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
        arguments: dict[Block, str] = {}
        for block, text in delta.pieces:
            if block.kind == "call":
                arguments[block] = arguments.get(block, "") + text
            else:
                message[TEXT_FIELDS[block.kind]] = message.get(TEXT_FIELDS[block.kind], "") + text
        if calls := [self._call(block, text, self._sent[delta.choice.index]) for block, text in arguments.items()]:
            message |= {"content": message.get("content") or None, "tool_calls": calls}
        return message

    def _call(self, block: Block, arguments: str, sent: dict[Block, str]) -> dict[str, Any]:
        """A custom tool's input comes in one piece, since only the whole call tells which argument it is."""
        is_new = block not in sent
        sent[block] = sent.get(block, "") + arguments
        kind, fields = "function", {"arguments": arguments}
        if block.name in self._custom:
            kind, fields = "custom", {"input": custom_input(sent[block])}
        call: dict[str, Any] = {kind: fields}
        if is_new:
            call = {"id": f"call_{block.id}", "type": kind, kind: {"name": block.name} | fields}
        return {"index": list(sent).index(block), **call} if self._body.stream else call

    def _logprobs(self, delta: Delta) -> list[dict[str, Any]]:
        steps = list(zip(delta.tokens, delta.logprobs, strict=True))
        return [
            self._entry(token, step.chosen) | {"top_logprobs": [self._entry(*top) for top in step.top]}
            for token, step in (steps[:-1] if delta.ended else steps)
        ]

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        data = self._tokenizer.token_bytes(token)
        return {"token": data.decode(errors="replace"), "logprob": max(LOWEST_LOGPROB, logprob), "bytes": list(data)}
