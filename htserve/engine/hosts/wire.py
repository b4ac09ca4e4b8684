"""What nodes say to each other: msgpack over ZeroMQ, under CURVE keys that only the cluster's key gives."""

import hashlib
import time
from collections.abc import Callable

import zmq
from msgspec import Raw, Struct
from zmq.utils import z85

from htserve.messages import Entry, Message

TICK_SECONDS = 0.1
PING_SECONDS = 0.25
SILENCE_SECONDS = 10.0


class Pulse:
    """Paces the pings, and measures silences. A long gap counts little, so a process that was suspended blames none."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._beaten_at = clock, clock()

    def beat(self) -> float:
        """The seconds since the last beat, or 0 if the next is not due."""
        if (seconds := self._clock() - self._beaten_at) < PING_SECONDS:
            return 0.0
        self._beaten_at += seconds
        return min(seconds, 2 * PING_SECONDS)


class Terms(Struct, frozen=True):
    """What all nodes must have alike, by the name that a user knows it under."""

    values: dict[str, str]

    def differences(self, node: int, theirs: "Terms") -> str | None:
        pairs = {name: (own, theirs.values.get(name, "unknown")) for name, own in self.values.items()}
        found = [f"{name} is {other} there and {own} on node 0" for name, (own, other) in pairs.items() if own != other]
        return f"Node {node} differs: {'; '.join(found)}." if found else None


class Hello(Message, frozen=True):
    """This and `Refusal` keep their form in every release, so that another version can be refused by name."""

    node: int
    terms: Terms
    host: Raw  # a `Host`


class Refusal(Message, frozen=True):
    reason: str
    lasting: bool = True  # or the node should try again


class Ping(Message, frozen=True):
    """Goes both ways. The hub's first says that the node has joined."""


class Start(Message, frozen=True):
    """A *session* is one set of ranks. What is still under way for an earlier one is dropped."""

    session: int
    plan: Raw


class Stop(Message, frozen=True):
    pass


class Deliver(Message, frozen=True):
    """From rank 0 to a rank of the node."""

    rank: int
    message: Raw


class Report(Message, frozen=True):
    """From a rank of the node to the front."""

    session: int
    message: Raw


class Died(Message, frozen=True):
    session: int
    reason: str


ToHub = Hello | Ping | Report | Died
ToNode = Refusal | Ping | Start | Stop | Deliver | Entry


class Keys:
    """A CURVE handshake opens with a box that only the server's public key can seal, and that key is never sent.

    Derived from the cluster's key, it is thus a pre-shared key: no message is read from a peer that has not proved it.
    """

    def __init__(self, cluster_key: str) -> None:
        seed = hashlib.scrypt(cluster_key.encode(errors="surrogateescape"), salt=b"htserve", n=1 << 14, r=8, p=1)
        self._secret = z85.encode(seed[:32])

    def secure_hub(self, socket: "zmq.Socket[bytes]") -> None:
        socket.curve_secretkey, socket.curve_server = self._secret, True

    def secure_node(self, socket: "zmq.Socket[bytes]") -> None:
        socket.curve_serverkey = zmq.curve_public(self._secret)
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
