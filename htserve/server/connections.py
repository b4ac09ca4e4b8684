"""uvicorn, with a bound on its connections and on how long they may be silent.

asyncio's own server accepts until the process has no descriptor left, not even to restart its ranks, and then logs a
traceback for every connection that still waits. So this one does the accepting itself.
"""

import asyncio
import contextlib
import logging
import resource
import socket
import time
from collections.abc import Iterator

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.h11_impl import H11Protocol

FIRST_REQUEST_SECONDS = 30
IDLE_SECONDS = 120  # longer than clients keep a connection, so that it is never closed under their next request
CROWDED_SECONDS = 1  # for both of these, while other connections wait
RETRY_SECONDS = 0.1
CALM_SECONDS = 60  # a crowd that comes back sooner is not logged again
SPARE_DESCRIPTORS = 128

log = logging.getLogger("htserve")


class Connection(H11Protocol):
    """uvicorn's own timer starts only after a reply, and ends with the first byte of the next request's head."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._silent_since = time.monotonic()

    def on_response_complete(self) -> None:
        self._silent_since = time.monotonic()
        super().on_response_complete()

    def close_if_silent(self, *, crowded: bool) -> None:
        if self.cycle and not self.cycle.response_complete:
            return
        patience = CROWDED_SECONDS if crowded else IDLE_SECONDS if self.cycle else FIRST_REQUEST_SECONDS
        if time.monotonic() - self._silent_since > patience:
            self.transport.close()


class HttpServer(uvicorn.Server):
    def __init__(self, app: FastAPI) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                lifespan="off",
                ws="none",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_keep_alive=IDLE_SECONDS,
            )
        )
        n_descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self.max_connections = max(n_descriptors - SPARE_DESCRIPTORS, n_descriptors // 2)
        self._crowded_at = -float("inf")

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Left to `run`, since the ranks must be stopped too."""
        yield

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        self._acceptors = [asyncio.create_task(self._accept(listener)) for listener in sockets or ()]

    async def on_tick(self, counter: int) -> bool:
        if counter % 10 == 0:  # once a second
            self._close_silent(crowded=False)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for acceptor in self._acceptors:
            acceptor.cancel()
        await asyncio.gather(*self._acceptors, return_exceptions=True)
        await super().shutdown(sockets)

    def hang_up(self) -> None:
        """On the clients that are stalled in sending or in reading. Their handlers see an ordinary disconnect."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()

    async def _accept(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        while True:
            while len(self.server_state.connections) >= self.max_connections:
                await self._make_room(
                    f"{self.max_connections} connections are open, which is all that `ulimit -n` allows"
                )
            try:
                client, _ = await loop.sock_accept(listener)
                await loop.connect_accepted_socket(lambda: Connection(self.config, self.server_state, {}), client)
            except OSError as error:
                await self._make_room(f"Cannot accept a connection: {error.strerror}")

    async def _make_room(self, trouble: str) -> None:
        if time.monotonic() - self._crowded_at > CALM_SECONDS:
            log.warning("%s. New connections wait, and silent ones are closed.", trouble)
        self._crowded_at = time.monotonic()
        self._close_silent(crowded=True)
        await asyncio.sleep(RETRY_SECONDS)

    def _close_silent(self, *, crowded: bool) -> None:
        for connection in list(self.server_state.connections):
            assert isinstance(connection, Connection)
            connection.close_if_silent(crowded=crowded)
