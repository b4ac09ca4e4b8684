"""A node other than 0. It joins the hub, runs the ranks that the plan gives it, and rejoins if the hub is lost."""

import logging
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

import zmq
from msgspec import Raw, msgpack
from msgspec.structs import replace
from zmq.utils.monitor import recv_monitor_message

from htserve.engine.hosts import wire
from htserve.engine.hosts.network import Address, interface_towards
from htserve.engine.hosts.wire import Deliver, Died, Hello, Keys, Ping, Refusal, Report, Start, Stop, Terms
from htserve.engine.processes import Processes
from htserve.errors import UserError
from htserve.hibernate.model_files import ModelFiles
from htserve.messages import Entry
from htserve.planning.hosts import Host
from htserve.planning.plan import Plan
from htserve.runtime.channel import FRONT, Inbox, Outbox, post_entry, rank_name

RETRY_SECONDS = 0.5
MAX_REJECTIONS = 3  # in a row; one handshake may also fail because the hub is just ending
REJECTED = zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH

log = logging.getLogger("htserve")


class _Parted(Exception):
    """The connection is over, or was never made. The message is a line for the log."""


class _Rejected(_Parted):
    pass


class _Ranks:
    """This node's ranks of one session. It stands in for the front and for rank 0."""

    def __init__(
        self, context: "zmq.Context[zmq.Socket[bytes]]", session: int, plan: Plan, node: int, hibernate_dir: Path | None
    ) -> None:
        self.session = session
        self.processes = Processes(plan, node, hibernate_dir)
        folder, own = self.processes.folder, [rank.index for rank in plan.ranks if rank.node == node]
        self.reports: Inbox[Raw] = Inbox(context, folder, FRONT, Raw)
        self.outboxes = {rank: Outbox(context, folder, rank_name(rank)) for rank in own}

    def close(self) -> None:
        self.reports.close()
        for outbox in self.outboxes.values():
            outbox.close()
        self.processes.kill()


class Node:
    def __init__(
        self,
        number: int,
        address: Address,
        cluster_key: str,
        terms: Terms,
        model: ModelFiles,
        find_host: Callable[[], Host],
        hibernate_dir: Path | None,
    ) -> None:
        """`model` holds this node's own files, which are those that `terms` were made of."""
        self._number, self._address, self._keys, self._terms = number, address, Keys(cluster_key), terms
        self._model, self._find_host, self._hibernate_dir = model, find_host, hibernate_dir
        self._context = zmq.Context()
        self._context.linger = 0
        self._ranks: _Ranks | None = None
        self._said = ""

    def run(self) -> NoReturn:
        """Raises `UserError` if it is refused, or its files change."""
        n_rejections = 0
        while True:
            try:
                self._attend()
            except _Parted as parting:
                n_rejections = n_rejections + 1 if isinstance(parting, _Rejected) else 0
                if n_rejections == MAX_REJECTIONS:
                    raise UserError(
                        f"What listens at {self._address} does not accept this node's $HTSERVE_CLUSTER_KEY. Give all "
                        "nodes the same, and check --dist-init-addr."
                    ) from None
                self._say(str(parting))
            finally:
                self._stop_ranks()
            time.sleep(RETRY_SECONDS)

    def _attend(self) -> NoReturn:
        """One connection, from its first attempt to its end."""
        waiting = f"Waiting for node 0 at {self._address}."
        try:
            interface = interface_towards(address := self._address.resolved())
        except OSError as error:
            raise _Parted(f"{waiting} {error}.") from None
        with self._context.socket(zmq.DEALER) as hub, _monitoring(hub) as events:
            hub.sndhwm, hub.reconnect_ivl = 0, -1  # messages may be lost with a connection, and so must the session be
            self._keys.secure_node(hub)
            hub.connect(f"tcp://{address}")
            event = recv_monitor_message(events)["event"] if events.poll(int(1000 * wire.SILENCE_SECONDS)) else 0
            if event != zmq.EVENT_HANDSHAKE_SUCCEEDED:
                raise _Rejected(waiting) if event & REJECTED else _Parted(waiting)
            _send(hub, Hello(self._number, self._terms, Raw(msgpack.encode(self._find_host()))))
            self._serve(hub, events, interface)

    def _serve(self, hub: "zmq.Socket[bytes]", events: "zmq.Socket[bytes]", interface: str) -> NoReturn:
        pulse, silence = wire.Pulse(), 0.0
        while True:
            ranks = self._ranks
            ready, _, _ = zmq.select(
                [hub, events, *([ranks.reports.socket] if ranks else [])], [], [], wire.TICK_SECONDS
            )
            if ranks and ranks.reports.socket in ready:
                _send(hub, Report(ranks.session, ranks.reports.receive()))
            if hub in ready:
                silence = 0.0
                self._obey(msgpack.decode(hub.recv(), type=wire.ToNode), interface)
            elif events in ready:
                raise _Parted("Node 0 has gone.")
            if seconds := pulse.beat():
                silence += seconds
                if silence > wire.SILENCE_SECONDS:
                    raise _Parted(f"Node 0 has not answered for {wire.SILENCE_SECONDS:g} s.")
                death = self._ranks and self._ranks.processes.death()
                _send(hub, Died(self._ranks.session, death) if self._ranks and death else Ping())

    def _obey(self, message: wire.ToNode, interface: str) -> None:
        match message:
            case Refusal():
                raise (
                    UserError(f"Node 0 refuses this node. {message.reason}")
                    if message.lasting
                    else _Parted(message.reason)
                )
            case Ping() if not self._ranks:
                self._say(f"Joined node 0 at {self._address}, and waiting for its plan.")
            case Start():
                self._stop_ranks()
                self._model.require_unchanged()
                plan = replace(msgpack.decode(message.plan, type=Plan), files=self._model.paths, interface=interface)
                try:
                    self._ranks = _Ranks(self._context, message.session, plan, self._number, self._hibernate_dir)
                except (OSError, zmq.ZMQError) as error:
                    raise UserError(f"The ranks cannot start: {error}.") from None
                pids = zip(self._ranks.outboxes, self._ranks.processes.pids, strict=True)
                self._say(f"Started {', '.join(f'rank {rank} (pid {pid})' for rank, pid in pids)}.")
            case Stop():
                self._stop_ranks()
            case Deliver() if self._ranks:
                self._ranks.outboxes[message.rank].send(message.message)
            case Entry() if self._ranks:
                post_entry(self._ranks.processes.folder, message)

    def _stop_ranks(self) -> None:
        ranks, self._ranks = self._ranks, None
        if ranks:
            ranks.close()

    def _say(self, line: str) -> None:
        """But not twice in a row."""
        if line != self._said:
            self._said = line
            log.info("%s", line)


@contextmanager
def _monitoring(hub: "zmq.Socket[bytes]") -> Iterator["zmq.Socket[bytes]"]:
    """How a connection begins and ends. A monitor that outlived its reader would block ZeroMQ's own thread."""
    kinds = zmq.EVENT_HANDSHAKE_SUCCEEDED | REJECTED | zmq.EVENT_CLOSED | zmq.EVENT_DISCONNECTED
    with hub.get_monitor_socket(kinds, f"inproc://{secrets.token_hex(8)}") as events:
        try:
            yield events
        finally:
            hub.disable_monitor()


def _send(hub: "zmq.Socket[bytes]", message: wire.ToHub) -> None:
    try:
        hub.send(msgpack.encode(message), zmq.NOBLOCK)
    except zmq.Again:
        raise _Parted("Node 0 has gone.") from None
