"""Keeps a request from the scheduler until its grammar is compiled, so that no step waits for a compiler."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from htserve.messages import Compile, Submit
from htserve.text.masks import MaskFactory

N_SPARE_GRAMMARS = 8  # beyond one for each running request; an agent sends the same tools with every turn


class GrammarGate:
    """On rank 0. The other ranks compile the same grammars at the same time, and so are done when it is, or nearly."""

    def __init__(self, grammars: MaskFactory, max_running: int, broadcast: Callable[[Compile], None]) -> None:
        self._grammars, self._broadcast = grammars, broadcast
        self._capacity = max_running + N_SPARE_GRAMMARS
        self._compiled: dict[str, Future[Any]] = {}  # least recently used first
        self._needs: dict[int, str] = {}  # each request's grammar, until the request ends
        self.held: dict[int, Submit] = {}

    def hold(self, submit: Submit) -> None:
        assert submit.constraint
        self.held[submit.id], self._needs[submit.id] = submit, submit.constraint.grammar

    def end(self, id: int) -> None:
        self.held.pop(id, None)
        self._needs.pop(id, None)

    def release(self) -> list[Submit]:
        """The requests whose grammars are ready. Compiles one at a time, so that none queues for a cancelled one."""
        missing = (self._needs[id] for id in self.held if self._needs[id] not in self._compiled)
        if (grammar := next(missing, None)) is not None:
            self._start_if_free(grammar)
        released = []
        for id in list(self.held):
            if (compiled := self._compiled.get(grammar := self._needs[id])) and compiled.done():
                self._compiled[grammar] = self._compiled.pop(grammar)
                released.append(self.held.pop(id))
        return released

    def _start_if_free(self, grammar: str) -> None:
        if not all(future.done() for future in self._compiled.values()):
            return
        evicted = None
        if len(self._compiled) == self._capacity:
            needed = set(self._needs.values())
            evicted = next((old for old in self._compiled if old not in needed), None)
            if evicted is None:
                return
            del self._compiled[evicted]
        order = Compile(grammar, evicted)
        self._broadcast(order)
        self._compiled[grammar] = start_compiling(self._grammars, order)


def start_compiling(grammars: MaskFactory, order: Compile) -> Future[Any]:
    if order.evicted is not None:
        grammars.forget(order.evicted)
    return grammars.compile(order.grammar)
