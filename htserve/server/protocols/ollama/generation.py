"""Ollama's chats and completions. Their streams are lines of JSON."""

import re
from collections import defaultdict
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from msgspec import DecodeError, Meta, Struct, field, json

from htserve.errors import UserError
from htserve.server.defaults import thinking_of
from htserve.server.errors import ApiError
from htserve.server.intake import read_body
from htserve.server.models import Offered
from htserve.server.protocols.chat import ChatCall, ChatTool
from htserve.server.protocols.common import Effort
from htserve.server.protocols.ollama.keep_alive import KeepAlive, keep, seconds_of
from htserve.server.reply import Block, Delta, Reply
from htserve.server.schema import takes
from htserve.server.service import Service
from htserve.server.settings import ModelName, SamplingFields, Settings, Stop, Stops, stop_strings
from htserve.server.wire import Json, answer
from htserve.text.attachments import attach
from htserve.text.conversation import Conversation, JsonSchema, Message, Role
from htserve.text.infill import Gap

NDJSON = "application/x-ndjson"


router = APIRouter()


class Options(SamplingFields, kw_only=True):
    num_predict: Annotated[int, Meta(description="Under 1 is no limit.")] = -1
    stop: Stop | Stops = []


class OllamaRequest(Struct, kw_only=True):
    model: ModelName = None
    stream: bool = True
    options: Options = field(default_factory=Options)
    format: Literal["", "json"] | dict[str, Any] = ""
    think: bool | Effort | None = None
    keep_alive: KeepAlive | None = None

    @property
    def output_format(self) -> JsonSchema | None:
        if isinstance(self.format, dict):
            return JsonSchema(self.format)
        return JsonSchema({"type": "object"}) if self.format else None

    def settings(self) -> Settings:
        limit, stops = self.options.num_predict, stop_strings(self.options.stop)
        return Settings(self.options, limit if limit > 0 else None, stops, idle_seconds=seconds_of(self.keep_alive))

    def conversation(self, messages: Iterable[Message], tools: Iterable[ChatTool] = ()) -> Conversation:
        effort = self.think if isinstance(self.think, str) else None
        return Conversation(
            messages=tuple(messages),
            tools=tuple(tool.parsed() for tool in tools),
            output_format=self.output_format,
            thinking=self.think if isinstance(self.think, bool) else thinking_of(effort),
            effort=effort,
            thinking_budget=self.options.thinking_budget(),
            continue_last=True,
        )


class OllamaMessage(Struct):
    role: Role
    content: str = ""
    thinking: str = ""
    images: list[str] = []
    tool_calls: list[ChatCall] = []
    tool_call_id: str = ""
    tool_name: str = ""

    def parsed(self) -> Message:
        text = "\n".join(filter(None, [*(attach("image", data) for data in self.images), self.content]))
        calls = tuple(call.parsed() for call in self.tool_calls)
        return Message(self.role, text, self.thinking, calls, self.tool_call_id, self.tool_name)


class ChatRequest(OllamaRequest, kw_only=True):
    messages: list[OllamaMessage] = []
    tools: list[ChatTool] = []


class GenerateRequest(OllamaRequest, kw_only=True):
    prompt: str = ""
    system: str = ""
    raw: Annotated[bool, Meta(description="The prompt goes through no template.")] = False
    suffix: str = ""
    images: list[str] = []
    template: Annotated[str, Meta(description="Refused, as is the next.")] = ""
    context: list[int] = []


@router.post("/chat", openapi_extra=takes(ChatRequest))
async def chat(request: Request, models: Offered) -> Response:
    body = await read_body(request, ChatRequest)
    service = await models.service(body.model)
    if not body.messages:
        return await _load_or_unload(service, body)
    conversation = body.conversation((message.parsed() for message in body.messages), body.tools)
    reply = await service.chat("ollama", conversation, body.settings())
    return await answer(reply, OllamaWriter(reply, service, body), stream=body.stream, media_type=NDJSON)


@router.post("/generate", openapi_extra=takes(GenerateRequest))
async def generate(request: Request, models: Offered) -> Response:
    body = await read_body(request, GenerateRequest)
    service = await models.service(body.model)
    if body.images and (body.raw or body.suffix):
        raise UserError("Images need the chat template. Leave out raw and suffix.")
    if body.template or body.context:
        raise UserError("template and context are not supported. Send a raw prompt, or use /api/chat.")
    if not (body.prompt or body.suffix or body.images):
        return await _load_or_unload(service, body)
    if body.suffix:
        reply, _ = await service.infill("ollama", Gap(body.prompt, body.suffix), body.settings(), body.output_format)
    elif body.raw:
        reply = await service.complete("ollama", [body.prompt], body.output_format, body.settings())
    else:
        system = [Message("system", body.system)] if body.system else []
        question = OllamaMessage("user", body.prompt, images=body.images).parsed()
        reply = await service.chat("ollama", body.conversation([*system, question]), body.settings())
    return await answer(reply, OllamaWriter(reply, service, body), stream=body.stream, media_type=NDJSON)


class OllamaWriter:
    """A call goes out in one piece once it is whole, since its arguments are an object and not text."""

    def __init__(self, reply: Reply, service: Service, body: OllamaRequest) -> None:
        self._reply, self._choice, self._service, self._body = reply, reply.choices[0], service, body
        self._arguments: dict[Block, str] = defaultdict(str)

    def whole(self) -> object:
        return self._part(self._choice.whole().pieces) | self._totals()

    def begin(self) -> bytes:
        return b""

    def pulse(self) -> bytes:
        """An empty part, since clients read every line as JSON."""
        return _line(self._part([]))

    def step(self, delta: Delta) -> bytes:
        return _line(self._part(delta.pieces)) if delta.pieces else b""

    def end(self) -> bytes:
        return _line(self._part([]) | self._totals())

    def fail(self, error: ApiError) -> bytes:
        return _line(error.for_ollama())

    def _part(self, pieces: list[tuple[Block, str]]) -> dict[str, Any]:
        text, thought = ("".join(new for block, new in pieces if block.kind == kind) for kind in ("text", "reasoning"))
        calls = [call for block, new in pieces if block.kind == "call" and (call := self._finished_call(block, new))]
        extras = {"thinking": thought, "tool_calls": calls}
        return _part(self._service, self._body, text, {key: value for key, value in extras.items() if value})

    def _finished_call(self, block: Block, new: str) -> dict[str, Any] | None:
        self._arguments[block] += new
        try:
            arguments = json.decode(self._arguments[block]) if new.endswith("}") else None
        except DecodeError:
            return None
        function = {"index": len(self._arguments) - 1, "name": block.name, "arguments": arguments}
        return None if arguments is None else {"id": f"call_{block.id}", "function": function}

    def _totals(self) -> dict[str, Any]:
        reply = self._reply
        prompt_ns, reply_ns = round(reply.prompt_seconds * 1e9), round(reply.decode_seconds * 1e9)
        return {
            "done": True,
            "done_reason": "length" if self._choice.finish == "length" else "stop",
            "total_duration": prompt_ns + reply_ns,
            "prompt_eval_count": reply.n_prompt,
            "prompt_eval_duration": prompt_ns,
            "eval_count": reply.n_generated,
            "eval_duration": reply_ns,
        }


def _part(service: Service, body: OllamaRequest, text: str, extras: dict[str, Any]) -> dict[str, Any]:
    head = {"model": service.model, "created_at": datetime.now(UTC), "done": False}
    if isinstance(body, ChatRequest):
        return head | {"message": {"role": "assistant", "content": text} | extras}
    return head | {"response": text} | extras


def _line(payload: object) -> bytes:
    """Some clients also end a line at these characters, which JSON leaves as they are."""
    text = json.encode(payload).decode()
    return re.sub("[\x85\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", text).encode() + b"\n"


async def _load_or_unload(service: Service, body: OllamaRequest) -> Response:
    await keep(service, seconds := seconds_of(body.keep_alive))
    return Json(_part(service, body, "", {}) | {"done": True, "done_reason": "unload" if seconds == 0 else "load"})
