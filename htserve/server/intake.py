"""From a socket to a typed request body, within stated limits."""

import asyncio
import functools
import json
import logging
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import msgspec
from msgspec import inspect
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from htserve.errors import UserError
from htserve.server.errors import ApiError
from htserve.text.quoting import well_formed

MAX_BODY_BYTES, MAX_BODY_BYTES_WITH_IMAGES = 16 << 20, 64 << 20
IMAGE_STARTS = (b"iVBORw0KGgo", b"/9j/", b"\\/9j\\/", b"UklGR", b"R0lGOD")  # PNG, JPEG, WebP and GIF in base64
MAX_NESTING = 100
UPLOAD_SECONDS = 60
MAX_IGNORED_NAMES = 256  # in the log
TOO_DEEP = f"The request's JSON is nested more than {MAX_NESTING} levels deep."
# Where each protocol and other servers ask for a format. Ignored like any unknown field, it would go unenforced.
FORMAT_FIELDS = (
    "response_format", "regex", "grammar", "text.format", "output_config.format", "output_format",
    "json_schema", "ebnf", "structured_outputs", "guided_json", "guided_regex", "guided_grammar", "guided_choice",
)  # fmt: skip

Body = TypeVar("Body", bound=msgspec.Struct)
_type_info: Callable[[type], inspect.Type] = functools.cache(inspect.type_info)
_ignored: set[str] = set()

log = logging.getLogger("htserve")


class Intake:
    """Reads a request's whole body, and then cancels its handler if the client leaves before the answer ends."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await _upload(Request(scope, receive))
        except ApiError as error:
            return await error.response(scope["path"])(scope, receive, send)
        except ClientDisconnect:
            return None
        answered = False
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})

        async def relay(message: Message) -> None:
            nonlocal answered
            answered = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        async def watch() -> None:
            await receive()  # after the body, the only message left is the disconnect
            if not answered:
                departure.reschedule(0)

        try:
            async with asyncio.timeout(None) as departure:
                watcher = asyncio.create_task(watch())
                await self._app(scope, inbox.get, relay)
        except TimeoutError:
            if not departure.expired():
                raise
        finally:
            watcher.cancel()
        return None


async def _upload(request: Request) -> bytes:
    body, limit = bytearray(), MAX_BODY_BYTES
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit and any(start in body for start in IMAGE_STARTS):
                    limit = MAX_BODY_BYTES_WITH_IMAGES
                if len(body) > limit:
                    raise ApiError(413, f"The request is larger than {limit >> 20} MiB. Send less.")
    except TimeoutError:
        raise ApiError(408, f"The request's body did not arrive within {UPLOAD_SECONDS} seconds.") from None
    return bytes(body)


async def read_body(request: Request, kind: type[Body]) -> Body:
    """Whatever its Content-Type, since `curl -d` calls JSON a form."""
    return await asyncio.to_thread(parse_body, await request.body(), kind)


def parse_body(data: bytes, kind: type[Body]) -> Body:
    """A null field counts as left out, an unknown one is ignored, and 20.0 or "20" will do for 20."""
    try:
        fields = _cleaned(json.loads(data), MAX_NESTING)
    except RecursionError:
        raise UserError(TOO_DEEP) from None
    except ValueError as error:
        raise UserError(f"The request's body is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise UserError("The request's body must be a JSON object.")
    _refuse_foreign_format(fields, kind)
    try:
        return msgspec.convert(_without_nulls(fields, _type_info(kind)), kind, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(f"Invalid request: {error}.") from None


def _refuse_foreign_format(fields: dict[str, Any], kind: type[msgspec.Struct]) -> None:
    own = [path for path in FORMAT_FIELDS if path.partition(".")[0] in kind.__struct_fields__]
    for path in FORMAT_FIELDS:
        name, _, key = path.partition(".")
        asked = fields.get(name)
        if key:
            asked = asked.get(key) if isinstance(asked, dict) else None
        if own and path not in own and asked and asked != {"type": "text"}:
            raise UserError(f"{path} is not supported here. This route takes {' or '.join(own)}.")


def _without_nulls(value: Any, kind: inspect.Type) -> Any:
    """Goes by the type, since in a schema or in a call's arguments a null is a value."""
    match kind, value:
        case inspect.Metadata(type=inner), _:
            return _without_nulls(value, inner)
        case inspect.UnionType(types=options), list() | dict():
            return functools.reduce(_without_nulls, options, value)
        case inspect.ListType(item_type=inner), list():
            return [_without_nulls(item, inner) if isinstance(item, dict) else item for item in value]
        case inspect.StructType(fields=fields), dict():
            _log_ignored(value.keys() - {field.name for field in fields})
            given = (field for field in fields if value.get(field.name) is not None)
            return {field.name: _without_nulls(value[field.name], field.type) for field in given}
    return value


def _log_ignored(names: Iterable[str]) -> None:
    """Once for each name, so that whoever wonders why a field has no effect finds it in the log."""
    for name in sorted({name[:60] for name in names} - _ignored)[: max(0, MAX_IGNORED_NAMES - len(_ignored))]:
        _ignored.add(name)
        log.info("Requests carry the field %r, which is ignored.", name)


def _cleaned(value: Any, levels: int) -> Any:
    if isinstance(value, str):  # agents cut text inside an emoji
        return well_formed(value)
    if isinstance(value, float) and not math.isfinite(value):
        raise UserError("The request holds NaN or an infinite number, which JSON does not allow.")
    if not isinstance(value, list | dict):
        return value
    if not levels:
        raise UserError(TOO_DEEP)
    if isinstance(value, list):
        return [item if type(item) is int else _cleaned(item, levels - 1) for item in value]
    return {_cleaned(key, 0): _cleaned(item, levels - 1) for key, item in value.items()}
