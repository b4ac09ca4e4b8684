"""What Ollama's clients ask about the server and its models."""

import asyncio
import hashlib
from datetime import UTC, datetime, timedelta
from typing import Any

from fastapi import APIRouter, Request, Response
from msgspec import Struct, json

from htserve.engine import Engine
from htserve.errors import UserError
from htserve.hibernate.model_files import part_stamps
from htserve.server.intake import read_body
from htserve.server.models import Listing, Offered, listing_of
from htserve.server.schema import takes
from htserve.server.settings import ModelName
from htserve.server.wire import Json
from htserve.text.infill import can_infill

VERSION = "0.12.0"  # clients decide by it which of Ollama's features to use; htserve's own is in /status
FOR_EVER_SECONDS = 100 * 365 * 86_400  # Ollama's clients take a date this far off as never

router = APIRouter()


class ShowRequest(Struct):
    model: ModelName = None
    name: ModelName = None  # its earlier spelling
    # Ollama's command always sends these, empty. Were they unknown, the log would say that options are ignored.
    options: Any = None
    system: Any = None
    template: Any = None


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
