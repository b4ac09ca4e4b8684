"""The routes that generate nothing. Of these only `/wake` wakes the server."""

import asyncio
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from htserve.engine import Engine
from htserve.errors import UserError
from htserve.server.intake import read_body
from htserve.server.models import Listing, Models, Named, Offered, listing_of
from htserve.server.profiles import Profile, Purpose
from htserve.server.schema import takes
from htserve.server.service import MAX_COUNTED_TOKENS
from htserve.server.settings import ModelName
from htserve.server.status import loading_status, status_of
from htserve.server.wire import Json
from htserve.text.tokenizer import PromptTooLong

CANNOT_WAKE = "The server cannot wake. POST /wake says why."  # the reason may name a path, and /health takes no key
OUTPUTS: dict[Purpose, str] = {"generating text": "text", "embedding": "embeddings", "reranking": "rerank"}

router = APIRouter()


class TokenizeRequest(Struct):
    prompt: str | None = None
    add_special_tokens: Annotated[bool, Meta(description="Starts with BOS if the model wants one.")] = True
    content: Annotated[str, Meta(description="llama-server's name for prompt. It goes with add_special.")] | None = None
    add_special: bool = False
    model: ModelName = None


class DetokenizeRequest(Struct):
    tokens: Annotated[list[int], Meta(max_length=MAX_COUNTED_TOKENS)]
    model: ModelName = None


@router.get("/health")
async def health(models: Offered) -> Response:
    """200 once the server can serve, asleep included. Otherwise 503, with its progress or why it cannot wake."""
    if not (engine := models.sole_engine):
        return Json({"state": "ready", "loading": None})
    fault, loading = await engine.fault(), loading_status(engine)
    report = {"state": engine.state, "loading": loading} | ({"fault": CANNOT_WAKE} if fault else {})
    return Json(report, 503 if loading or fault else 200)


@router.get("/status")
async def status(service: Named, models: Offered) -> Response:
    return Json(await status_of(service, models.n_queued(service)))


@router.get("/metrics")
async def metrics(models: Offered) -> Response:
    return Response(generate_latest(models.metrics), media_type=CONTENT_TYPE_LATEST)


@router.get("/v1/models")
async def list_models(models: Offered, fit: bool = False) -> Response:
    """With `fit`, a library first plans the models that nothing has asked for yet."""
    cards = [_model_card(listing, models) for listing in await models.listings(planned=fit)]
    first, last = (cards[0]["id"], cards[-1]["id"]) if cards else (None, None)
    return Json({"object": "list", "data": cards, "has_more": False, "first_id": first, "last_id": last})


@router.get("/v1/models/{name:path}")
async def model(name: str, models: Offered) -> Response:
    return Json(_model_card(await listing_of(await models.service(name), models), models))


@router.post("/tokenize", openapi_extra=takes(TokenizeRequest))
async def tokenize(request: Request, models: Offered) -> Response:
    body = await read_body(request, TokenizeRequest)
    service = await models.service(body.model)
    text, add_bos = (body.content, body.add_special) if body.prompt is None else (body.prompt, body.add_special_tokens)
    if text is None:
        raise UserError("Give the text as prompt, or as content.")
    try:
        tokens = await service.tokenize(text, add_bos=add_bos)
    except PromptTooLong as error:  # this limit is not the context's
        raise UserError(str(error)) from None
    return Json({"tokens": tokens})


@router.post("/detokenize", openapi_extra=takes(DetokenizeRequest))
async def detokenize(request: Request, models: Offered) -> Response:
    body = await read_body(request, DetokenizeRequest)
    service = await models.service(body.model)
    return Json(dict.fromkeys(("prompt", "content"), await service.detokenize(body.tokens)))


@router.post("/sleep")
async def sleep(models: Offered, model: str | None = None) -> Response:
    """Lets running requests finish, and then frees the cards' memory: of all models, unless one is named."""
    await asyncio.gather(*(engine.sleep() for engine in await _engines(models, model)))
    return Json({"state": "asleep"})


@router.post("/wake")
async def wake(service: Named) -> Response:
    await service.wake()
    return Json({"state": "ready"})


@router.post("/hibernate")
async def hibernate(models: Offered, model: str | None = None) -> Response:
    """Like `/sleep`, but first parks the weights and the prefix cache in `--hibernate-dir`."""
    await asyncio.gather(*(engine.hibernate() for engine in await _engines(models, model)))
    return Json({"state": "asleep"})


async def _engines(models: Models, name: str | None) -> Sequence[Engine]:
    return [(await models.service(name)).engine] if name else models.engines


def _modalities(profile: Profile) -> dict[str, list[str]]:
    """As OpenRouter and llama-server put it."""
    inputs = ["text", "image"] if profile.sees else ["text"]
    return {"input_modalities": inputs, "output_modalities": [OUTPUTS[profile.purpose]]}


def _model_card(listing: Listing, models: Models) -> dict[str, object]:
    """In OpenAI's terms and in Anthropic's, since both ask at the same path."""
    name, created = listing.name, models.created
    card = {"id": name, "object": "model", "created": created, "owned_by": "htserve"}
    card |= {"type": "model", "display_name": name, "lifecycle": "active"}
    card |= {"created_at": datetime.fromtimestamp(created, UTC), "architecture": _modalities(listing.profile)}
    card |= {"status": {"value": listing.state, "fault": listing.fault}, "aliases": listing.aliases}
    if plans := listing.plans:
        card["max_model_len"] = plans[0].context_length
        card["fit"] = {"card_bytes": sum(it.card_bytes for it in plans), "ram_bytes": sum(it.ram_bytes for it in plans)}
        card["drafter"] = plans[0].drafter
    return card
