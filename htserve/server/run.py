"""The server's life: it answers while the ranks load, serves until a signal, and leaves no process behind."""

import asyncio
import contextlib
import signal
import socket
from collections.abc import Callable

from fastapi import FastAPI

from htserve.engine import Engine
from htserve.errors import UserError
from htserve.server.connections import HttpServer

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
DRAIN_SECONDS = 2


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
