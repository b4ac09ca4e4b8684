"""Ollama's API. Its streams are lines of JSON."""

import asyncio
import hashlib
import math
import re
import time
from collections import defaultdict
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import APIRouter, Request, Response
from msgspec import DecodeError, Meta, Struct, field, json

from htserve.engine import Engine
from htserve.errors import UserError
from htserve.hibernate.model_files import part_stamps
from htserve.server.defaults import thinking_of
from htserve.server.embedder import Pooled
from htserve.server.errors import OLLAMA_PATH, ApiError
from htserve.server.intake import read_body
from htserve.server.models import Listing, Offered, listing_of
from htserve.server.protocols.chat import ChatCall, ChatTool
from htserve.server.protocols.common import Effort
from htserve.server.reply import Block, Delta, Reply
from htserve.server.schema import takes
from htserve.server.service import Service
from htserve.server.settings import ModelName, SamplingFields, Settings, Stop, Stops
from htserve.server.wire import Json, answer
from htserve.text.attachments import attach
from htserve.text.conversation import Conversation, JsonSchema, Message, Role
from htserve.text.infill import Gap, can_infill

VERSION = "0.12.0"  # clients decide by it which of Ollama's features to use; htserve's own is in /status
NDJSON = "application/x-ndjson"
DURATION_PART = re.compile(r"(\d+(?:\.\d+)?)(ms|s|m|h)")
UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
FOR_EVER_SECONDS = 100 * 365 * 86_400  # Ollama's clients take a date this far off as never

KeepAlive = Annotated[float | str, Meta(description='Seconds, or as "1h30m". Negative is for ever.')]

router = APIRouter(prefix=OLLAMA_PATH)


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
        limit, stop = self.options.num_predict, self.options.stop
        stops = (stop,) if isinstance(stop, str) else tuple(stop)
        return Settings(self.options, limit if limit > 0 else None, stops, idle_seconds=_seconds(self.keep_alive))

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


class EmbedRequest(Struct):
    model: ModelName = None
    input: str | list[str] = ""
    prompt: Annotated[str, Meta(description="The one input of /api/embeddings.")] = ""
    truncate: bool = True
    dimensions: Annotated[int, Meta(ge=0)] = 0
    keep_alive: KeepAlive | None = None


class ShowRequest(Struct):
    model: ModelName = None
    name: ModelName = None  # its earlier spelling
    # Ollama's command always sends these, empty. Were they unknown, the log would say that options are ignored.
    options: Any = None
    system: Any = None
    template: Any = None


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


@router.post("/embed", openapi_extra=takes(EmbedRequest))
async def embed(request: Request, models: Offered) -> Response:
    body, started_ns = await read_body(request, EmbedRequest), time.monotonic_ns()
    service = await models.service(body.model)
    vectors, n_tokens = await _embedded(service, body, body.input)
    facts = {"model": service.model, "total_duration": time.monotonic_ns() - started_ns, "prompt_eval_count": n_tokens}
    return await asyncio.to_thread(lambda: Json(facts | {"embeddings": vectors.tolist()}))


@router.post("/embeddings", openapi_extra=takes(EmbedRequest))
async def embed_one(request: Request, models: Offered) -> Response:
    """The earlier form of /api/embed."""
    body = await read_body(request, EmbedRequest)
    vectors, _ = await _embedded(await models.service(body.model), body, body.prompt)
    return Json({"embedding": vectors.ravel().tolist()})


@router.get("/tags")
async def tags(models: Offered) -> Response:
    listings = await models.listings()
    return Json({"models": await asyncio.to_thread(lambda: [_tag(listing) for listing in listings])})


@router.get("/ps")
async def running(models: Offered) -> Response:
    listings = await models.listings()
    return Json({"models": [_tag(it) | _use(it.engine) for it in listings if it.engine and it.state == "ready"]})


@router.post("/show", openapi_extra=takes(ShowRequest))
async def show(request: Request, models: Offered) -> Response:
    body = await read_body(request, ShowRequest)
    service = await models.service(body.model or body.name)
    tag, plan, traits = _tag(await listing_of(service, models)), service.engine.plan, service.traits
    family = plan.target.architecture
    thinks = traits.thought_tags and service.defaults.thinking is not False  # clients turn on what a model can do
    able = {"completion": True, "tools": traits.dialect, "thinking": thinks, "insert": can_infill(service.tokenizer)}
    able |= {"vision": plan.models.vision is not None}
    if pooling := plan.target.pooling:
        able = {"embedding": not pooling.ranks}
    sizes = {
        "context_length": plan.context_length,
        "embedding_length": pooling.n_values if pooling else plan.target.n_embd,
    }
    about = {
        "template": service.template,
        "model_info": {"general.architecture": family} | {f"{family}.{key}": size for key, size in sizes.items()},
        "capabilities": [name for name, can in able.items() if can],
    }
    return Json({key: tag[key] for key in ("modified_at", "details")} | about)


@router.get("/version")
async def version() -> Response:
    return Json({"version": VERSION})


async def refuse_changes() -> Response:
    raise UserError("This server does not download, change or delete models. Put GGUF files in its --models-dir.")


for path in "/pull", "/push", "/create", "/copy", "/delete", "/blobs/{digest}":
    router.add_api_route(path, refuse_changes, methods=["POST", "DELETE"], include_in_schema=False)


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


async def _embedded(service: Service, body: EmbedRequest, input: str | list[str]) -> Pooled:
    embedder, seconds = service.embedder("embedding"), _seconds(body.keep_alive)
    if not input:
        await _keep(service, seconds)
        return Pooled(np.empty(0, np.float32), 0)
    texts = [input] if isinstance(input, str) else input
    return await embedder.embed("ollama", texts, body.dimensions or None, truncate=body.truncate, idle_seconds=seconds)


async def _keep(service: Service, seconds: float | None) -> None:
    """What a request without a prompt is for."""
    if seconds == 0:
        await service.engine.sleep()
    else:
        service.engine.keep_awake(seconds)
        await service.wake()


async def _load_or_unload(service: Service, body: OllamaRequest) -> Response:
    await _keep(service, seconds := _seconds(body.keep_alive))
    return Json(_part(service, body, "", {}) | {"done": True, "done_reason": "unload" if seconds == 0 else "load"})


def _seconds(keep_alive: float | str | None) -> float | None:
    if isinstance(keep_alive, str):
        size = keep_alive.removeprefix("-") + "s" * keep_alive[-1:].isdecimal()
        if not size or DURATION_PART.sub("", size):
            raise UserError(f'keep_alive is {keep_alive!r:.40}. Give seconds, or a duration such as "5m".')
        seconds = sum(float(number) * UNIT_SECONDS[unit] for number, unit in DURATION_PART.findall(size))
        keep_alive = -seconds if keep_alive.startswith("-") else seconds
    return math.inf if keep_alive is not None and keep_alive < 0 else keep_alive


def _tag(listing: Listing) -> dict[str, Any]:
    """Its digest changes with the file, but is no hash of the content, which would take minutes for a library."""
    stamps = list(part_stamps(listing.file).values())
    family = listing.profile.architecture
    details = {"format": "gguf", "family": family, "families": [family] if family else []}
    return {
        "name": listing.name,
        "model": listing.name,
        "modified_at": datetime.fromtimestamp(max((stamp.mtime_ns for stamp in stamps), default=0) / 1e9, UTC),
        "size": sum(stamp.n_bytes for stamp in stamps),
        "digest": hashlib.sha256(json.encode([listing.name, stamps])).hexdigest(),
        "details": details | {"parent_model": "", "parameter_size": "", "quantization_level": ""},
    }


def _use(engine: Engine) -> dict[str, Any]:
    return {
        "size": sum(plan.card_bytes + plan.ram_bytes for plan in engine.plans),
        "size_vram": sum(plan.card_bytes for plan in engine.plans),
        "context_length": engine.plan.context_length,
        "expires_at": datetime.now(UTC) + timedelta(seconds=min(engine.sleeps_in, FOR_EVER_SECONDS)),
    }
