"""Which of a library's models run, and which requests go in. Names and integers only, so that no test needs a process.

Models load in the order that their oldest requests came, so none starves. A model that has loaded keeps its place for
a turn, whose length follows what the load cost, so clients that want different models do not thrash.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Literal, NamedTuple

from htserve.planning.room import Bytes, Footprint

TURN_PER_LOAD = 4  # so that under contention at most a fifth of the time goes to loading
MAX_TURN_MS = 30_000
MAX_LINGER_MS = 1000  # within its turn, an idle model waits this long for an agent's next request

Residence = Literal["running", "asleep", "parked"]


class Move(NamedTuple):
    name: str
    to: Residence


@dataclass
class Tenant:
    footprint: Footprint
    residence: Residence = "parked"
    n_users: int = 0  # requests that have been let in, and have not left
    admitted_at: int = 0
    left_at: int = 0
    loaded_at: int = 0
    load_ms: int = 0

    def has_turn(self, now: int) -> bool:
        return now < self.loaded_at + min(TURN_PER_LOAD * self.load_ms, MAX_TURN_MS)

    def may_go(self, now: int) -> bool:
        lingers = self.has_turn(now) and now < self.left_at + min(self.load_ms, MAX_LINGER_MS)
        return self.residence != "running" or not (self.n_users or lingers)


class Switcher:
    """Its caller carries out one move at a time. Times are in milliseconds."""

    def __init__(self, capacity: Bytes, max_running: int) -> None:
        self.tenants: dict[str, Tenant] = {}
        self.waiting: dict[int, str] = {}  # each request's model, oldest first
        self._admitted: dict[int, str] = {}
        self._capacity, self._max_running = Counter(capacity), max_running

    def n_requests(self, name: str) -> int:
        return self.tenants[name].n_users + sum(wanted == name for wanted in self.waiting.values())

    def arrive(self, request: int, name: str) -> None:
        self.waiting[request] = name

    def leave(self, request: int, now: int) -> None:
        """Whether it was waiting, was let in, or has left already."""
        self.waiting.pop(request, None)
        if (name := self._admitted.pop(request, None)) is not None:
            self.tenants[name].n_users -= 1
            self.tenants[name].left_at = now

    def admit(self, now: int) -> list[int]:
        """The requests that go in now. A model that must make way takes no more once its turn is over, and drains."""
        closed = {move.name for move in self._way() if not self.tenants[move.name].has_turn(now)}
        running = {name for name, tenant in self.tenants.items() if tenant.residence == "running"}
        return self._let_in(running - closed, now)

    def next_move(self, now: int) -> Move | None:
        """An eviction counts from now, so that nothing more goes in. A load counts once `loaded` says so."""
        way = self._way()
        for move in way:
            if (tenant := self.tenants[move.name]).may_go(now):
                tenant.residence = move.to
                return move
        wanted = self._wanted()
        return None if way or wanted is None else Move(wanted, "running")

    def successor(self, parking: str) -> str | None:
        """The wanted model, if it sleeps and its weights fit beside what the other holds until its ranks have ended."""
        wanted = self._wanted()
        if wanted is None or self.tenants[wanted].residence != "asleep" or self._way():
            return None
        held = Counter(self.tenants[wanted].footprint.preloaded)
        for name, it in self.tenants.items():
            if name != wanted and (name == parking or it.residence != "parked"):
                held.update(it.footprint.running if it.residence == "running" else it.footprint.asleep)
        return wanted if held <= self._capacity else None

    def loaded(self, name: str, now: int, load_ms: int) -> list[int]:
        """All that waited for it go in, so that no load is in vain."""
        tenant = self.tenants[name]
        tenant.residence, tenant.loaded_at, tenant.load_ms = "running", now, load_ms
        return self._let_in({name}, now)

    def turn_away(self, name: str) -> list[int]:
        """The requests that waited for a model that did not load."""
        return self._dequeue({name})

    def _wanted(self) -> str | None:
        return next((name for name in self.waiting.values() if self.tenants[name].residence != "running"), None)

    def _way(self) -> list[Move]:
        """The evictions that make room for the wanted model, the least recently used first.

        That model runs even if it exceeds the capacity alone. The others keep their places as far as those fit, the
        most recently used first: running ones before any that would only sleep.
        """
        if (wanted := self._wanted()) is None:
            return []
        others = [(name, it) for name, it in self.tenants.items() if name != wanted and it.residence != "parked"]
        others.sort(key=lambda other: (other[1].n_users > 0, other[1].admitted_at), reverse=True)
        held, kept = Counter(self.tenants[wanted].footprint.running), {wanted}

        def takes(n_bytes: Bytes) -> bool:
            fits = all(held[pool] + n <= self._capacity[pool] for pool, n in n_bytes.items())
            held.update(n_bytes if fits else {})
            return fits

        for name, tenant in others:
            if tenant.residence == "running" and len(kept) < self._max_running and takes(tenant.footprint.running):
                kept.add(name)
        moves = [
            Move(name, "asleep" if takes(it.footprint.asleep) else "parked") for name, it in others if name not in kept
        ]
        return [move for move in reversed(moves) if move.to != self.tenants[move.name].residence]

    def _let_in(self, names: set[str], now: int) -> list[int]:
        for request, name in self.waiting.items():
            if name in names:
                self._admitted[request] = name
                self.tenants[name].n_users += 1
                self.tenants[name].admitted_at = now
        return self._dequeue(names)

    def _dequeue(self, names: set[str]) -> list[int]:
        requests = [request for request, name in self.waiting.items() if name in names]
        self.waiting = {request: name for request, name in self.waiting.items() if name not in names}
        return requests
