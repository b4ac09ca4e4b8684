"""Connections that say nothing, and more of them than there is room for."""

import errno
import socket
from contextlib import ExitStack

from htserve.server import connections
from tests.server.scripted import scripted_front, wait_until
from tests.server.test_load import send

HEAD = b"GET /health HTTP/1.1\r\nHost: localhost\r\n"


def connect(front):
    return socket.create_connection(("127.0.0.1", front.http.base_url.port), timeout=20)


def test_silent_connections_are_closed_and_one_that_waits_for_its_reply_is_not(front, monkeypatch):
    monkeypatch.setattr(connections, "FIRST_REQUEST_SECONDS", 0.2)
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.2)
    front.ranks.script, front.ranks.ending = "", "hang"
    with send(front), connect(front) as silent, connect(front) as halfway, connect(front) as halfway_again:
        halfway.send(HEAD)
        halfway_again.send(HEAD + b"\r\n")
        assert halfway_again.recv(12) == b"HTTP/1.1 200"
        halfway_again.send(HEAD)
        assert silent.recv(1) == halfway.recv(1) == b""
        assert b"HTTP" not in halfway_again.makefile("rb").read()
        assert front.ranks.submits and not front.ranks.cancels
    wait_until(lambda: front.ranks.cancels)


def test_a_silent_crowd_is_one_line_and_makes_room_for_a_request(model, monkeypatch, caplog):
    monkeypatch.setattr("resource.getrlimit", lambda _: (20, 20))
    monkeypatch.setattr(connections, "CROWDED_SECONDS", 0.2)
    with scripted_front(model) as front, ExitStack() as crowd:
        for _ in range(35):
            crowd.enter_context(connect(front))
        assert front.http.get("/health").is_success
        assert len(front.server.server_state.connections) <= 10
    (line,) = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert line.startswith("10 connections are open")


def test_running_out_of_descriptors_is_one_line(model, monkeypatch, caplog):
    accept, failures = socket.socket.accept, [OSError(errno.EMFILE, "Too many open files")] * 3

    def accept_after_failures(listener):
        if failures:
            raise failures.pop()
        return accept(listener)

    monkeypatch.setattr(socket.socket, "accept", accept_after_failures)
    with scripted_front(model) as front:
        assert front.http.get("/health").is_success
    (record,) = [record for record in caplog.records if record.levelname in ("WARNING", "ERROR")]
    assert "Too many open files" in record.message and not record.exc_info
