"""OpenAI's embeddings, and reranking as Jina, Cohere and llama-server shape it."""

import asyncio
import base64
from typing import Annotated, Literal

import numpy as np
from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct

from htserve.server.intake import read_body
from htserve.server.models import Offered
from htserve.server.protocols.common import Texts, each_text
from htserve.server.schema import takes
from htserve.server.settings import ModelName
from htserve.server.wire import Json

Count = Annotated[int, Meta(ge=1)]
Truncate = Annotated[bool, Meta(description="Cuts the end off a text that is too long, which is otherwise refused.")]

router = APIRouter()


class EmbeddingRequest(Struct):
    input: Texts
    model: ModelName = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None
    truncate: Truncate = False


class Document(Struct):
    text: str


class RerankRequest(Struct):
    query: str
    documents: list[str | Document]
    model: ModelName = None
    top_n: Count | None = None
    return_documents: bool = False
    truncate: Truncate = False


@router.post("/v1/embeddings", openapi_extra=takes(EmbeddingRequest))
async def embeddings(request: Request, models: Offered) -> Response:
    body = await read_body(request, EmbeddingRequest)
    service = await models.service(body.model)
    vectors, n_tokens = await service.embedder("embedding").embed(
        "embeddings", each_text(body.input), body.dimensions, truncate=body.truncate
    )

    def written() -> Response:
        as_floats = body.encoding_format == "float"
        rows = vectors.tolist() if as_floats else [base64.b64encode(row).decode() for row in vectors]
        data = [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows)]
        return Json(_envelope(service.model, n_tokens) | {"data": data})

    return await asyncio.to_thread(written)  # a large batch is many megabytes


@router.post("/v1/rerank", openapi_extra=takes(RerankRequest))
async def rerank(request: Request, models: Offered) -> Response:
    """A score is the model's probability that the document is relevant."""
    body = await read_body(request, RerankRequest)
    service = await models.service(body.model)
    texts = [document if isinstance(document, str) else document.text for document in body.documents]
    logits, n_tokens = await service.embedder("reranking").rerank(body.query, texts, truncate=body.truncate)
    scores = np.exp(-np.logaddexp(0, -logits.astype(np.float64))).tolist()
    results = [
        {"index": index, "relevance_score": scores[index]}
        | ({"document": {"text": texts[index]}} if body.return_documents else {})
        for index in np.argsort(-logits, kind="stable")[: body.top_n].tolist()
    ]
    return Json(_envelope(service.model, n_tokens) | {"results": results})


def _envelope(model: str, n_tokens: int) -> dict[str, object]:
    return {"object": "list", "model": model, "usage": {"prompt_tokens": n_tokens, "total_tokens": n_tokens}}
