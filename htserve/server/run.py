"""The server's life: it answers while the ranks load, serves until a signal, and leaves no process behind."""

import asyncio
import contextlib
import signal
import socket
from collections.abc import Callable, Iterator

import uvicorn
from fastapi import FastAPI

from htserve.engine import Engine
from htserve.errors import UserError

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
IDLE_CONNECTION_SECONDS = 120  # longer than clients keep one, so that it is never closed under their next request
DRAIN_SECONDS = 2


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
                timeout_keep_alive=IDLE_CONNECTION_SECONDS,
            )
        )

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Left to `run`, since the ranks must be stopped too."""
        yield

    def hang_up(self) -> None:
        """On the clients that are stalled in sending or in reading. Their handlers see an ordinary disconnect."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()


async def run(app: FastAPI, engine: Engine, listener: socket.socket, on_ready: Callable[[], None]) -> None:
    """Raises `UserError` if the ranks cannot start or keep failing. A second signal skips the parking."""
    main = asyncio.current_task()
    assert main
    for number in STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # nohup is obeyed
            asyncio.get_running_loop().add_signal_handler(number, main.cancel)
    server = HttpServer(app)
    serving = asyncio.create_task(server.serve([listener]))
    try:
        await engine.start()
        on_ready()
        raise UserError(await engine.failed())
    except asyncio.CancelledError:
        main.uncancel()
    finally:
        server.should_exit = True
        with contextlib.suppress(asyncio.CancelledError):
            await engine.stop()
            await asyncio.wait([serving], timeout=DRAIN_SECONDS)
        server.hang_up()
        with contextlib.suppress(asyncio.CancelledError):
            await serving
