"""What the page at `/` needs beyond the API: its files, and its replies' Markdown as HTML."""

import asyncio
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import FileResponse
from msgspec import Meta, Struct

from htserve.server.intake import read_body
from htserve.server.markdown import to_html
from htserve.server.wire import Json

MAX_MARKDOWN_CHARS = 1 << 17  # a longer reply is shown as plain text
FILES = {file.name: file for file in Path(__file__).with_name("page").iterdir()}
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-cache",  # or a browser would mix the modules of two releases
}

router = APIRouter(include_in_schema=False)


class MarkdownRequest(Struct):
    text: Annotated[str, Meta(max_length=MAX_MARKDOWN_CHARS)]


@router.api_route("/", methods=["GET", "HEAD"])  # by HEAD, Ollama's command checks that a server is there
async def page() -> Response:
    return await page_file("index.html")


@router.get("/page/{name}")
async def page_file(name: str) -> Response:
    if name not in FILES:
        raise HTTPException(404)
    return FileResponse(FILES[name], headers=HEADERS)


@router.post("/markdown")
async def markdown(request: Request) -> Response:
    body = await read_body(request, MarkdownRequest)
    return Json({"html": await asyncio.to_thread(to_html, body.text)})
