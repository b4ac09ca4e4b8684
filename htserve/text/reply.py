"""Splits a reply, as it streams, into its thought, its text and its tool calls."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from htserve.text.arguments import CallWriter
from htserve.text.conversation import ArgumentsDelta, CallStart, Event, ReasoningDelta, TextDelta
from htserve.text.dialects import Dialect
from htserve.text.scanner import Reads, Scanner
from htserve.text.schemas import Schema
from htserve.text.thoughts import Thought

_FENCE = re.compile(r"^[ \t]*(?:```|~~~)", re.MULTILINE)


@dataclass(frozen=True)
class ReplyFormat:
    """What a reply may hold."""

    thought: Thought | None = None
    dialect: Dialect | None = None
    schemas: Mapping[str, Schema] = field(default_factory=dict)  # of the tools, by name
    max_calls: int | None = None  # later calls are read and left out
    verbatim: bool = False  # a grammar binds the text, so none of it is trimmed or taken for a call
    leading_space: bool = False  # SentencePiece starts a text with a space that is no part of it


class _Trimmed:
    """Holds white space back until text follows it."""

    def __init__(self, emit: Callable[[str], None], *, skips_blanks: bool) -> None:
        self._emit = emit
        self._skips_blanks = skips_blanks
        self._blanks = ""

    def write(self, text: str) -> None:
        text = text.lstrip() if self._skips_blanks else self._blanks + text
        if body := text.rstrip():
            self._emit(body)
            self._skips_blanks = False
        self._blanks = text[len(body) :]

    def flush(self) -> None:
        if self._blanks:
            self._emit(self._blanks)


class ReplyParser:
    """The events add up to the same reply however the text is cut into chunks.

    Call syntax where a call belongs is streamed as a call, once it has named an offered tool. Elsewhere (in a thought,
    in a code block, in the middle of a line) it is a call only if it is complete and nothing follows it.
    """

    def __init__(self, reply_format: ReplyFormat) -> None:
        self._format = reply_format
        self._scanner = Scanner()
        self._events: list[Event] = []
        self._n_calls = 0
        self._reading = self._read()

    def feed(self, text: str) -> list[Event]:
        self._scanner.text += text
        next(self._reading, None)
        events, self._events = self._events, []
        return events

    def finish(self) -> list[Event]:
        """The events that were held back. Call it once, whatever ended the reply."""
        self._scanner.ended = True
        return self.feed("")

    def _emit(self, event: Event) -> None:
        self._n_calls += isinstance(event, CallStart)
        limit = self._format.max_calls
        if isinstance(event, CallStart | ArgumentsDelta) and limit is not None and self._n_calls > limit:
            return
        if not isinstance(event, CallStart) and self._events and isinstance(last := self._events[-1], type(event)):
            self._events[-1] = type(event)(last.text + event.text)
        else:
            self._events.append(event)

    def _emit_text(self, text: str) -> None:
        self._emit(TextDelta(text))

    def _read(self) -> Reads[None]:
        scanner, thought, dialect = self._scanner, self._format.thought, self._format.dialect
        has_thought = thought and (thought.is_open or (yield from scanner.expect(thought.tags.opener)))
        if thought and has_thought:
            yield from self._read_thought(thought)
            yield from scanner.accept(thought.tags.gap) if self._format.verbatim else scanner.blanks()
        else:
            scanner.at = 0
            if self._format.leading_space:
                yield from scanner.accept(" ")

        if dialect and (dialect.place == "start" or self._format.verbatim):
            start = scanner.at
            yield from scanner.blanks()
            if not ((yield from self._sees_opener(dialect)) and (yield from self._read_call(dialect))):
                scanner.at = start
                dialect = None
        if dialect:
            yield from self._read_text_and_calls(dialect)
        else:
            yield from scanner.until((), self._emit_text)

    def _read_thought(self, thought: Thought) -> Reads[None]:
        scanner, dialect, closer = self._scanner, self._format.dialect, thought.tags.closer
        out = _Trimmed(lambda text: self._emit(ReasoningDelta(text)), skips_blanks=True)
        openers = [dialect.opener] if dialect and dialect.place != "start" else []
        while (found := (yield from scanner.until((closer, *openers), out.write))) in openers and dialect:
            scanner.at -= len(found)
            if not (yield from self._read_final_calls(dialect, closer)):
                out.write((yield from scanner.accept(found)))

    def _read_text_and_calls(self, dialect: Dialect) -> Reads[None]:
        scanner = self._scanner
        start = scanner.at
        out = _Trimmed(self._emit_text, skips_blanks=self._n_calls > 0)
        while opener := (yield from scanner.until([] if dialect.place == "start" else [dialect.opener], out.write)):
            scanner.at -= len(opener)
            is_in_place = _is_in_place(dialect, scanner.text[start : scanner.at])
            if (yield from self._read_call(dialect) if is_in_place else self._read_final_calls(dialect)):
                start, out = scanner.at, _Trimmed(self._emit_text, skips_blanks=True)
            else:
                out.write((yield from scanner.accept(opener)))
        out.flush()

    def _sees_opener(self, dialect: Dialect) -> Reads[bool]:
        opener = yield from self._scanner.accept(dialect.opener)
        self._scanner.at -= len(opener)
        return bool(opener)

    def _read_call(self, dialect: Dialect) -> Reads[bool]:
        """Streams the call that starts here. If there is none, reads nothing."""
        scanner, call = self._scanner, CallWriter(self._format.schemas, self._emit)
        start, scanner.ran_out = scanner.at, False
        is_whole = yield from dialect.read(scanner, call)
        if not is_whole and scanner.ran_out and (call.n_calls or dialect.place != "start"):
            scanner.at = len(scanner.text)  # the stump of a call is no text to show
        elif not call.n_calls:
            scanner.at = start
            return False
        return True

    def _read_final_calls(self, dialect: Dialect, closer: str | None = None) -> Reads[bool]:
        """Reads calls that are whole and end the reply, but for the thought's `closer`. Otherwise reads nothing."""
        scanner = self._scanner
        events: list[Event] = []
        call = CallWriter(self._format.schemas, events.append)
        start, scanner.ran_out, is_whole = scanner.at, False, True
        while is_whole and (yield from self._sees_opener(dialect)):
            is_whole = yield from dialect.read(scanner, call)
            yield from scanner.blanks()
        if is_whole and closer:
            is_whole = closer not in scanner.text[start : scanner.at]  # else a draft has run on into the answer
            yield from scanner.accept(closer)
            yield from scanner.blanks()
        if not is_whole or (yield from scanner.peek()):
            scanner.at = start
            return False
        for event in events:
            self._emit(event)
        return True


def _is_in_place(dialect: Dialect, text_before: str) -> bool:
    line = text_before.rpartition("\n")[2]
    if len(_FENCE.findall(text_before)) % 2 or line.count("`") % 2:
        return False
    return dialect.place == "anywhere" or not line.strip()
