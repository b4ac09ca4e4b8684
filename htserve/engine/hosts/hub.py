"""Node 0's end: it admits the other nodes, and relays for their ranks, so that those look local."""

import itertools
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import NoReturn

import zmq
from msgspec import DecodeError, Raw, msgpack
from zmq.utils.monitor import recv_monitor_message

from htserve.engine.hosts import wire
from htserve.engine.hosts.network import Address, interface_with
from htserve.engine.hosts.wire import Deliver, Died, Hello, Keys, Ping, Refusal, Report, Start, Stop, Terms
from htserve.errors import UserError
from htserve.messages import Entry
from htserve.planning.hosts import Host
from htserve.planning.plan import Plan
from htserve.runtime.channel import FRONT, Inbox, Outbox, rank_name

MAX_MESSAGE_BYTES = 16 << 20  # of a node, which only reports
WARNING_SECONDS = 60.0  # between two lines on peers that lack the key

log = logging.getLogger("htserve")


@dataclass
class Session:
    """The other nodes' part of one set of ranks."""

    id: int
    plan: Plan
    folder: Path
    fault: str | None = None
    inboxes: dict[int, Inbox[Raw]] = field(default_factory=dict)  # in place of each rank that runs elsewhere
    front: Outbox | None = None


@dataclass
class _Member:
    peer: bytes  # names its connection
    silence: float = 0.0


class Hub:
    """A thread of its own has all the sockets, so no step waits for the event loop. Others leave it errands.

    It lasts as long as the process, whose end the other nodes see.
    """

    def __init__(self, address: Address, n_nodes: int, cluster_key: str) -> None:
        self.n_losses = 0
        self._n_nodes = n_nodes
        self._terms = Terms({})
        self._hosts: dict[int, Host] = {}  # as they were when they first joined
        self._members: dict[int, _Member] = {}
        self._session: Session | None = None
        self._session_ids = itertools.count()
        self._errands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._warned_at = -math.inf

        self._context = zmq.Context()
        self._context.linger = 0
        self._router = self._context.socket(zmq.ROUTER)
        self._router.router_mandatory = True  # a send then finds out that its peer has gone
        self._router.sndhwm, self._router.maxmsgsize = 0, MAX_MESSAGE_BYTES
        Keys(cluster_key).secure_hub(self._router)
        self._strangers = self._router.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL)
        with _listening(address):
            self.address = address.resolved()
        self.interface = interface_with(self.address.host)

    @property
    def missing(self) -> str | None:
        """Names the nodes that are not here."""
        absent = [str(node) for node in range(1, self._n_nodes) if node not in self._members]
        return f"node{'s' * (len(absent) > 1)} {', '.join(absent)}" if absent else None

    def gather(self, terms: Terms) -> list[Host]:
        """Admits nodes with these terms from now on. Returns theirs once all have joined."""
        self._terms, awaited = terms, None
        with _listening(self.address):
            self._router.bind(f"tcp://{self.address}")
        threading.Thread(target=self._run, daemon=True).start()
        while missing := self.missing:
            if missing != awaited:
                log.info("Waiting for %s to join at %s.", awaited := missing, self.address)
            time.sleep(wire.TICK_SECONDS)
        return [self._hosts[node] for node in range(1, self._n_nodes)]

    def start(self, plan: Plan, folder: Path) -> Session:
        session = Session(next(self._session_ids), plan, folder)
        self._errands.put(partial(self._start, session))
        return session

    def publish(self, entry: Entry) -> None:
        self._errands.put(partial(self._send_to_all, entry))

    def stop(self) -> None:
        """Ends the session."""
        self._errands.put(self._stop)

    # The thread

    def _run(self) -> NoReturn:
        pulse = wire.Pulse()
        while True:
            inboxes = self._session.inboxes if self._session else {}
            sockets = [self._router, self._strangers, *(inbox.socket for inbox in inboxes.values())]
            ready, _, _ = zmq.select(sockets, [], [], wire.TICK_SECONDS)
            for rank, inbox in inboxes.items():
                if self._session and inbox.socket in ready:
                    self._send(self._session.plan.ranks[rank].node, Deliver(rank, inbox.receive()))
            if self._router in ready:
                self._hear(*self._router.recv_multipart()[:2])
            if self._strangers in ready:
                self._note_stranger()
            while not self._errands.empty():
                self._errands.get()()
            if seconds := pulse.beat():
                self._ping(seconds)

    def _hear(self, peer: bytes, data: bytes) -> None:
        node = next((node for node, member in self._members.items() if member.peer == peer), None)
        try:
            message = msgpack.decode(data, type=wire.ToHub)
            if node is None and isinstance(message, Hello):
                return self._admit(peer, message)
        except DecodeError as error:
            return log.warning("A node sent what this version cannot read: %s", error)
        if node is None:
            self._send_to_peer(peer, Refusal("Node 0 had given this node up for lost.", lasting=False))
            return None
        self._members[node].silence = 0.0
        if (session := self._session) and isinstance(message, Report | Died) and message.session == session.id:
            if isinstance(message, Died):
                session.fault = session.fault or f"Node {node}: {message.reason}"
            elif session.front:
                session.front.send(message.message)
        return None

    def _admit(self, peer: bytes, hello: Hello) -> None:
        self._send(hello.node, Ping())  # its earlier connection may not have been missed yet
        if reason := self._objection(hello):
            log.warning("Refused a node. %s", reason)
            self._send_to_peer(peer, Refusal(reason))
        elif hello.node in self._members:  # perhaps itself before a power cut, which only silence will show
            self._send_to_peer(peer, Refusal(f"Another node has --node-rank {hello.node}.", lasting=False))
        else:
            host = self._hosts.setdefault(hello.node, msgpack.decode(hello.host, type=Host))
            self._members[hello.node] = _Member(peer)
            log.info("Node %d has joined with %s.", hello.node, host)

    def _objection(self, hello: Hello) -> str | None:
        if differences := self._terms.differences(hello.node, hello.terms):
            return differences
        if not 0 < hello.node < self._n_nodes:
            return f"There is no node {hello.node} among {self._n_nodes}."
        host = msgpack.decode(hello.host, type=Host)
        if host.uuids != (first := self._hosts.get(hello.node, host)).uuids:
            return f"Node {hello.node} has other cards than before: {host}, not {first}. Restart node 0 to plan anew."
        return None

    def _ping(self, seconds: float) -> None:
        for node, member in list(self._members.items()):
            member.silence += seconds
            if member.silence > wire.SILENCE_SECONDS:
                self._lose(node, f"it has not answered for {wire.SILENCE_SECONDS:g} s")
            else:
                self._send(node, Ping())

    def _lose(self, node: int, how: str) -> None:
        del self._members[node]
        self.n_losses += 1
        if self._session:
            self._session.fault = f"Node {node} was lost: {how}."
        else:
            log.warning("Node %d was lost: %s.", node, how)

    def _note_stranger(self) -> None:
        recv_monitor_message(self._strangers)
        if time.monotonic() > self._warned_at + WARNING_SECONDS:
            self._warned_at = time.monotonic()
            log.warning("Turned away a peer at %s that did not prove the cluster's key.", self.address)

    def _start(self, session: Session) -> None:
        self._session = session
        try:
            session.front = Outbox(self._context, session.folder, FRONT)
            for rank in (rank.index for rank in session.plan.ranks if rank.node):
                session.inboxes[rank] = Inbox(self._context, session.folder, rank_name(rank), Raw)
        except zmq.ZMQError as error:
            session.fault = f"The ranks cannot start: {error}."
        if self.missing:
            session.fault = f"The cluster lacks {self.missing}."
        if not session.fault:
            self._send_to_all(Start(session.id, Raw(msgpack.encode(session.plan))))

    def _stop(self) -> None:
        session, self._session = self._session, None
        for box in filter(None, (session.front, *session.inboxes.values()) if session else ()):
            box.close()
        self._send_to_all(Stop())

    def _send_to_all(self, message: wire.ToNode) -> None:
        for node in list(self._members):
            self._send(node, message)

    def _send(self, node: int, message: wire.ToNode) -> None:
        if (member := self._members.get(node)) and not self._send_to_peer(member.peer, message):
            self._lose(node, "its connection closed")

    def _send_to_peer(self, peer: bytes, message: wire.ToNode) -> bool:
        with suppress(zmq.ZMQError):
            self._router.send_multipart([peer, msgpack.encode(message)], zmq.NOBLOCK)
            return True
        return False


@contextmanager
def _listening(address: Address) -> Iterator[None]:
    try:
        yield
    except (OSError, zmq.ZMQError) as error:
        raise UserError(f"Cannot listen on {address}: {error}. Check --dist-init-addr.") from None
