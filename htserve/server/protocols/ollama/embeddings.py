"""Ollama's embeddings."""

import asyncio
import time
from typing import Annotated

import numpy as np
from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct

from htserve.server.embedder import Pooled
from htserve.server.intake import read_body
from htserve.server.models import Offered
from htserve.server.protocols.ollama.keep_alive import KeepAlive, keep, seconds_of
from htserve.server.schema import takes
from htserve.server.service import Service
from htserve.server.settings import ModelName
from htserve.server.wire import Json

router = APIRouter()


class EmbedRequest(Struct):
    model: ModelName = None
    input: str | list[str] = ""
    prompt: Annotated[str, Meta(description="The one input of /api/embeddings.")] = ""
    truncate: bool = True
    dimensions: Annotated[int, Meta(ge=0)] = 0
    keep_alive: KeepAlive | None = None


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


async def _embedded(service: Service, body: EmbedRequest, input: str | list[str]) -> Pooled:
    embedder, seconds = service.embedder("embedding"), seconds_of(body.keep_alive)
    if not input:
        await keep(service, seconds)
        return Pooled(np.empty(0, np.float32), 0)
    texts = [input] if isinstance(input, str) else input
    return await embedder.embed("ollama", texts, body.dimensions or None, truncate=body.truncate, idle_seconds=seconds)
