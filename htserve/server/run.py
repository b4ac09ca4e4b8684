"""The server's life: it answers while the ranks load, serves until a signal, and leaves no process behind."""

import asyncio
import contextlib
import logging
import signal
import socket
from collections.abc import Callable

from fastapi import FastAPI

from htserve.errors import UserError
from htserve.server.connections import HttpServer
from htserve.server.models import Models

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
DRAIN_SECONDS = 2

log = logging.getLogger("htserve")


async def run(app: FastAPI, models: Models, listener: socket.socket, on_ready: Callable[[], None]) -> None:
    """Raises `UserError` if the ranks cannot start, keep failing or cannot park. A second signal skips the parking."""
    main = asyncio.current_task()
    assert main

    def on_signal(number: signal.Signals) -> None:
        log.info("Stopping on %s.", number.name)
        main.cancel()

    for number in STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # nohup is obeyed
            asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
    server = HttpServer(app)
    serving = asyncio.create_task(server.serve([listener]))
    try:
        await models.start()
        on_ready()
        raise UserError(await models.failed())
    except asyncio.CancelledError:
        main.uncancel()
    finally:
        server.should_exit = True
        try:
            with contextlib.suppress(asyncio.CancelledError):
                await models.stop()
        finally:
            await _drain(server, serving)
            log.info("Exiting.")


async def _drain(server: HttpServer, serving: asyncio.Task[None]) -> None:
    with contextlib.suppress(asyncio.CancelledError):
        await asyncio.wait([serving], timeout=DRAIN_SECONDS)
    server.hang_up()
    with contextlib.suppress(asyncio.CancelledError):
        await serving
