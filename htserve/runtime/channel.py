"""One-way message queues between the processes: msgpack over ZeroMQ sockets in a folder that only the owner can enter.

The receiver binds and the senders connect, so either side may start first.
"""

import hashlib
import threading
from pathlib import Path
from typing import Generic, TypeVar

import zmq
from msgspec import Raw, msgpack

from htserve.messages import (
    Arrivals,
    Cancel,
    Collect,
    Compile,
    Control,
    Done,
    Entry,
    Failed,
    Fetched,
    Heartbeat,
    Loading,
    Message,
    Notice,
    Progress,
    Ready,
    Saturated,
    Step,
)

PLAN_FILE = "plan.msgpack"
FRONT = "front"

ToFront = Loading | Ready | Heartbeat | Notice | Fetched | Saturated | Entry | Failed | Done | Progress
ToLeader = Arrivals | Cancel | Control
ToFollower = Step | Collect | Compile | Control

M = TypeVar("M")


def rank_name(rank: int) -> str:
    return f"rank-{rank}"


def address(folder: Path, name: str) -> str:
    return f"ipc://{folder / name}.sock"


def entry_path(folder: Path, key: str) -> Path:
    return folder / f"entry-{hashlib.sha256(key.encode()).hexdigest()}"


def post_entry(folder: Path, entry: Entry) -> None:
    """For this host's ranks, which see it whole or not at all."""
    (draft := folder / "draft").write_bytes(entry.value)
    draft.replace(entry_path(folder, entry.key))


class Outbox:
    """Never blocks and never drops: messages queue until the receiver takes them. Any thread may send."""

    def __init__(self, context: "zmq.Context[zmq.Socket[bytes]]", folder: Path, name: str) -> None:
        self._socket = context.socket(zmq.PUSH)
        self._socket.sndhwm = 0
        self._socket.reconnect_ivl = 20
        self._socket.connect(address(folder, name))
        self._lock = threading.Lock()

    def send(self, message: Message | Raw) -> None:
        data = msgpack.encode(message)
        with self._lock:
            self._socket.send(data)

    def close(self) -> None:
        self._socket.close(linger=0)


class Inbox(Generic[M]):
    def __init__(self, context: "zmq.Context[zmq.Socket[bytes]]", folder: Path, name: str, kinds: object) -> None:
        self.socket = context.socket(zmq.PULL)
        self.socket.bind(address(folder, name))
        self._decoder: msgpack.Decoder[M] = msgpack.Decoder(kinds)

    def receive(self) -> M:
        return self._decoder.decode(self.socket.recv())

    def has_mail(self) -> bool:
        return bool(self.socket.poll(0))

    def close(self) -> None:
        self.socket.close(linger=0)
