"""Streams the calls that a dialect reads, with their arguments as JSON that is typed by the tool's schema.

A string goes out while it is being written. Any other value is held until it ends. The last brace goes out only once
the call is known to be whole, so the arguments of any other call do not parse, and no client runs it.
"""

import re
from collections.abc import Callable, Mapping

from htserve.text.conversation import ArgumentsDelta, CallStart, Event
from htserve.text.schemas import Schema, argument_types, properties
from htserve.text.values import json_string

_TOOL_NAME = re.compile(r"[\w.:/-]+")


class CallWriter:
    """Turns what a dialect reads into events."""

    def __init__(self, schemas: Mapping[str, Schema], emit: Callable[[Event], None], *, offered_only: bool) -> None:
        self.n_calls = 0
        self.keys: list[str] = []  # of the latest call, so far
        self.offered_only = offered_only  # a grammar binds the calls, so they name nothing that is not declared
        self._schemas, self._emit = schemas, emit
        self._schema: Schema = {}

    @property
    def declared(self) -> Schema:
        """The arguments that the latest call's tool names."""
        return properties(self._schema)

    def offers(self, name: str) -> bool:
        return name in self._schemas

    def start(self, name: str) -> bool:
        """False if `name` cannot be called. A tool that was not offered can: the client's error corrects the model."""
        if not self.offers(name) and (self.offered_only or not _TOOL_NAME.fullmatch(name)):
            return False
        self.n_calls += 1
        self._schema, self.keys = self._schemas.get(name, {}), []
        self._emit(CallStart(name))
        self.write("{")
        return True

    def key(self, key: str) -> set[str]:
        """Begins an argument, and returns the types that it may have."""
        self.write(f"{', ' if self.keys else ''}{json_string(key)}: ")
        self.keys.append(key)
        return argument_types(self._schema, key)

    def write(self, json: str) -> None:
        self._emit(ArgumentsDelta(json))

    def write_in_string(self, text: str) -> None:
        self.write(json_string(text)[1:-1])

    def finish(self, *, is_whole: bool) -> bool:
        """Closes the call if it is whole, and returns whether it is."""
        if is_whole:
            self.write("}")
        return is_whole
