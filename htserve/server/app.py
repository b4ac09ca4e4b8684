"""Puts the guards and the routes together."""

from collections.abc import Collection

from fastapi import FastAPI, Request, Response
from fastapi.middleware import Middleware
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException

from htserve import __version__
from htserve.engine import QueueFull, Unavailable
from htserve.errors import UserError
from htserve.server import routes, web
from htserve.server.errors import ApiError, api_error
from htserve.server.guards import KeyGuard, SiteGuard
from htserve.server.intake import Intake
from htserve.server.models import Models
from htserve.server.protocols import chat, completions, embeddings, infill, llama_server, messages, ollama, responses
from htserve.server.protocols.responses_store import ResponseStore


def make_app(models: Models, host: str, api_key: str | None, allowed_hosts: Collection[str]) -> FastAPI:
    app = FastAPI(
        title="htserve",
        version=__version__,
        docs_url=None,  # both of these pages load their scripts from the network
        redoc_url=None,
        redirect_slashes=False,
        middleware=[
            Middleware(llama_server.OtherPaths),
            Middleware(SiteGuard, allowed_hosts, host),
            # Only the origins that SiteGuard allows come this far.
            Middleware(CORSMiddleware, allow_origin_regex=".*", allow_methods=["GET", "POST"], allow_headers=["*"]),
            *([Middleware(KeyGuard, api_key)] if api_key else []),
            Middleware(Intake),
        ],
    )
    app.state.models, app.state.responses = models, ResponseStore()
    for module in (chat, completions, embeddings, infill, responses, messages, ollama, llama_server, routes, web):
        app.include_router(module.router)
    for kind in (HTTPException, UserError, QueueFull, Unavailable, Exception):
        app.add_exception_handler(kind, _refuse)
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {path}. /openapi.json lists the routes."
        return ApiError(error.status_code, message).response(path, dict(error.headers or {}))
    return api_error(error, path).response(path)
