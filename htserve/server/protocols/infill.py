"""llama-server's /infill, which its editor plug-ins call."""

from functools import reduce
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct

from htserve.server.errors import ApiError
from htserve.server.intake import read_body
from htserve.server.models import Offered
from htserve.server.protocols.completion_parts import timings
from htserve.server.reply import Delta, Reply
from htserve.server.schema import takes
from htserve.server.settings import SamplingFields, Settings, Stop, Stops, stop_strings
from htserve.server.wire import COMMENT, answer, event
from htserve.text.infill import Gap, SourceFile

MAX_EXTRA_FILES = 1024

router = APIRouter()


class ExtraFile(Struct):
    text: str
    filename: str = "tmp"


class InfillRequest(SamplingFields, kw_only=True):
    input_prefix: str
    input_suffix: str
    prompt: Annotated[str, Meta(description="Goes on from input_prefix.")] = ""
    input_extra: Annotated[list[ExtraFile], Meta(max_length=MAX_EXTRA_FILES)] = []
    stop: Stop | Stops = []
    stream: bool = False
    response_fields: Annotated[list[str], Meta(description='Picks these, such as "timings/prompt_n".')] = []


@router.post("/infill", openapi_extra=takes(InfillRequest))
async def infill(request: Request, models: Offered) -> Response:
    """With `n_predict` 0 it only fills the prefix cache."""
    body = await read_body(request, InfillRequest)
    service = await models.service(body.model)
    others = [SourceFile(file.filename, file.text) for file in body.input_extra]
    settings = Settings(body, stop=stop_strings(body.stop), least_tokens=0)
    gap = Gap(body.input_prefix, body.input_suffix, body.prompt, others)
    reply, is_truncated = await service.infill("infill", gap, settings)
    facts = {"model": service.model, "truncated": is_truncated}
    return await answer(reply, InfillWriter(reply, facts, body.response_fields), stream=body.stream)


class InfillWriter:
    def __init__(self, reply: Reply, facts: dict[str, Any], wanted: list[str]) -> None:
        self._reply, self._choice, self._facts, self._wanted = reply, reply.choices[0], facts, wanted

    def whole(self) -> object:
        return self._last(self._choice.whole().text)

    def begin(self) -> bytes:
        return b""

    def pulse(self) -> bytes:
        return COMMENT

    def step(self, delta: Delta) -> bytes:
        return event({"index": 0, "content": delta.text, "stop": False})

    def end(self) -> bytes:
        return event(self._last(""))

    def fail(self, error: ApiError) -> bytes:
        return event(error.for_openai())

    def _last(self, content: str) -> dict[str, Any]:
        reply, word = self._reply, self._choice.stopped_by
        fields = self._facts | {
            "index": 0,
            "content": content,
            "stop": True,
            "stop_type": "word" if word is not None else "eos" if self._choice.ended else "limit",
            "stopping_word": word or "",
            "tokens_evaluated": reply.n_prompt,
            "tokens_predicted": reply.n_generated,
            "tokens_cached": reply.n_cached,
            "timings": timings(reply),
        }
        picked = {path: reduce(_field, path.split("/"), fields) for path in self._wanted}
        return {path: value for path, value in picked.items() if value is not None} if picked else fields


def _field(fields: Any, name: str) -> Any:
    return fields.get(name) if isinstance(fields, dict) else None
