"""The routes that generate nothing. Of these only `/wake` wakes the server."""

from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from htserve.errors import UserError
from htserve.server.intake import read_body
from htserve.server.schema import takes
from htserve.server.service import MAX_COUNTED_TOKENS, Served, Service
from htserve.server.status import loading_status, status_of
from htserve.server.wire import Json
from htserve.text.tokenizer import PromptTooLong

CANNOT_WAKE = "The server cannot wake. POST /wake says why."  # the reason may name a path, and /health takes no key
MODALITIES = {"input_modalities": ["text"], "output_modalities": ["text"]}  # as OpenRouter and llama-server put it

router = APIRouter()


class TokenizeRequest(Struct):
    prompt: str
    add_special_tokens: Annotated[bool, Meta(description="Starts with BOS if the model wants one.")] = True


class DetokenizeRequest(Struct):
    tokens: Annotated[list[int], Meta(max_length=MAX_COUNTED_TOKENS)]


@router.get("/health")
async def health(service: Served) -> Response:
    """200 once the server can serve, asleep included. Otherwise 503, with its progress or why it cannot wake."""
    fault = await service.engine.fault()
    loading = loading_status(service.engine)
    report = {"state": service.engine.state, "loading": loading} | ({"fault": CANNOT_WAKE} if fault else {})
    return Json(report, 503 if loading or fault else 200)


@router.get("/status")
async def status(service: Served) -> Response:
    return Json(await status_of(service))


@router.get("/metrics")
async def metrics(service: Served) -> Response:
    return Response(generate_latest(service.meter.registry), media_type=CONTENT_TYPE_LATEST)


@router.get("/v1/models")
async def models(service: Served) -> Response:
    page = {"has_more": False, "first_id": service.model, "last_id": service.model}
    return Json({"object": "list", "data": [_model_card(service)]} | page)


@router.get("/v1/models/{name:path}")
async def model(name: str, service: Served) -> Response:
    """The one model answers to any name, here as in requests."""
    return Json(_model_card(service))


@router.post("/tokenize", openapi_extra=takes(TokenizeRequest))
async def tokenize(request: Request, service: Served) -> Response:
    body = await read_body(request, TokenizeRequest)
    try:
        tokens = await service.tokenize(body.prompt, add_bos=body.add_special_tokens)
    except PromptTooLong as error:  # this limit is not the context's
        raise UserError(str(error)) from None
    return Json({"tokens": tokens})


@router.post("/detokenize", openapi_extra=takes(DetokenizeRequest))
async def detokenize(request: Request, service: Served) -> Response:
    body = await read_body(request, DetokenizeRequest)
    return Json({"prompt": await service.detokenize(body.tokens)})


@router.post("/sleep")
async def sleep(service: Served) -> Response:
    """Lets running requests finish, and then frees the cards' memory."""
    await service.engine.sleep()
    return Json({"state": "asleep"})


@router.post("/wake")
async def wake(service: Served) -> Response:
    await service.engine.wake()
    return Json({"state": "ready"})


@router.post("/hibernate")
async def hibernate(service: Served) -> Response:
    """Like `/sleep`, but first parks the weights and the prefix cache in `--hibernate-dir`."""
    await service.engine.hibernate()
    return Json({"state": "asleep"})


def _model_card(service: Service) -> dict[str, object]:
    """In OpenAI's terms and in Anthropic's, since both ask at the same path."""
    card = {"id": service.model, "object": "model", "created": service.created, "owned_by": "htserve"}
    card |= {"type": "model", "display_name": service.model, "lifecycle": "active"}
    card |= {"created_at": datetime.fromtimestamp(service.created, UTC)}
    return card | {"max_model_len": service.engine.plan.context_length, "architecture": MODALITIES}
