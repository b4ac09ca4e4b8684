"""Answers on the wire: one JSON document, or a stream of events."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Protocol

from msgspec.json import encode
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from htserve.server.errors import ApiError, api_error
from htserve.server.reply import Delta, Reply

KEEP_ALIVE_SECONDS = 5.0
COMMENT = b": keep-alive\n\n"

log = logging.getLogger("htserve")


class Writer(Protocol):
    """Puts one reply into one protocol's words: either `whole`, or as a stream.

    A stream is `begin`, then `step` for each delta and `pulse` for each silence, and then `end` or `fail`.
    """

    def whole(self) -> object: ...
    def begin(self) -> bytes: ...
    def pulse(self) -> bytes: ...
    def step(self, delta: Delta) -> bytes: ...
    def end(self) -> bytes: ...
    def fail(self, error: ApiError) -> bytes: ...


async def answer(reply: Reply, writer: Writer, *, stream: bool, media_type: str = "text/event-stream") -> Response:
    if stream:
        return EventStream(reply, writer, media_type)
    with closing(reply):
        async for _ in reply.deltas():
            pass
    return await asyncio.to_thread(lambda: Json(writer.whole()))  # a long reply with logprobs is many megabytes


def event(payload: object, name: str | None = None) -> bytes:
    return (b"event: %b\n" % name.encode() if name else b"") + b"data: %b\n\n" % encode(payload)


class Json(Response):
    media_type = "application/json"

    def render(self, content: object) -> bytes:
        return encode(content)


class EventStream(Response):
    """Sends pulses while there is nothing else to send, so that no proxy or client gives up on a long prefill."""

    def __init__(self, reply: Reply, writer: Writer, media_type: str) -> None:
        self.status_code, self.media_type, self.background = 200, media_type, None
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
        self._reply, self._writer = reply, writer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        quiet = True
        in_order = asyncio.Lock()  # events may be numbered, so they go out as they are written

        async def say(write: Callable[[], bytes]) -> bool:
            async with in_order:
                if events := write():
                    await send({"type": "http.response.body", "body": events, "more_body": True})
            return bool(events)

        async def keep_alive() -> None:
            nonlocal quiet
            while True:
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
                if quiet:
                    await say(self._writer.pulse)
                quiet = True

        pulse = asyncio.create_task(keep_alive())
        try:
            await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            await say(self._writer.begin)
            async for delta in self._reply.deltas():
                if await say(partial(self._writer.step, delta)):
                    quiet = False
            last = self._writer.end()
        except Exception as error:  # the status is out, so the failure can only be the stream's last event
            refusal = api_error(error, scope["path"])
            if refusal.status == 500:
                log.exception("A stream failed.")
            last = self._writer.fail(refusal)
        finally:
            pulse.cancel()
            self._reply.close()
        await send({"type": "http.response.body", "body": last})
