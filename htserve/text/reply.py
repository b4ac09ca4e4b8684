"""Splits a reply, as it streams, into its thought, its text and its tool calls."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from htserve.text.call_reader import CallReader
from htserve.text.calls import CallWriter
from htserve.text.conversation import ArgumentsDelta, CallStart, Event, ReasoningDelta, TextDelta
from htserve.text.dialects import Dialect
from htserve.text.markdown import Place, place_after
from htserve.text.scanner import Reads, Scanner
from htserve.text.schemas import Schema
from htserve.text.thoughts import Channels, Thought


@dataclass(frozen=True)
class ReplyFormat:
    """What a reply may hold."""

    thought: Thought | None = None
    dialect: Dialect | None = None
    schemas: Mapping[str, Schema] = field(default_factory=dict)  # of the tools, by name
    offered_only: bool = False  # a grammar binds the calls, so what names another tool is none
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

    def drop_blanks(self) -> None:
        self._blanks = ""

    def flush(self) -> None:
        if self._blanks:
            self._emit(self._blanks)


class ReplyParser:
    """The events add up to the same reply however the text is cut into chunks.

    Call syntax where a call belongs is streamed as a call, once it has named a tool. In a fenced code block it is text.
    Elsewhere (in a thought, in the middle of a line) it is a call only if it is whole and ends the model's turn.
    Nothing is read after a call that is not whole, so only the last call of a reply can be unfinished.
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

    def finish(self, *, is_cut: bool = False) -> list[Event]:
        """The events that were held back. Call it once, with `is_cut` unless the model itself ended the reply."""
        self._scanner.ended, self._scanner.is_cut = True, is_cut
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
        if thought and thought.tags.channels:
            yield from self._read_messages(thought, thought.tags.channels)
            return
        has_thought = thought and (thought.is_open or (yield from scanner.expect(thought.tags.opener)))
        if thought and has_thought:
            yield from self._read_thought(thought)
            if self._format.verbatim:
                yield from scanner.accept(thought.tags.gap)
            while not self._format.verbatim and (yield from scanner.expect(thought.tags.closer)):
                pass  # white space, and a closer that is doubled
        else:
            scanner.at = 0
            if self._format.leading_space:
                yield from scanner.accept(" ")

        if dialect and (dialect.place == "start" or self._format.verbatim):
            start = scanner.at
            yield from scanner.blanks()
            if not ((yield from scanner.sees(dialect.opener)) and (yield from self._read_call(dialect))):
                scanner.at = start
                dialect = None
        if dialect:
            yield from self._read_text_and_calls(dialect)
        else:
            yield from scanner.until((), self._emit_text)

    def _read_messages(self, thought: Thought, channels: Channels) -> Reads[None]:
        scanner, dialect, end = self._scanner, self._format.dialect, thought.tags.closer
        if thought.is_open:
            yield from self._read_thought(thought)
        while (yield from scanner.peek()):
            yield from scanner.skip(thought.tags.gap)
            header = yield from self._read_header(thought, channels)
            is_verbatim = self._format.verbatim and header.strip() == channels.answer.strip()
            if channels.thought in header:
                yield from self._read_thought(replace(thought, is_begun=False))
            elif dialect and dialect.place != "start" and not is_verbatim:
                yield from self._read_text_and_calls(dialect, end)
            else:
                yield from scanner.until((end,), self._emit_text)

    def _read_header(self, thought: Thought, channels: Channels) -> Reads[str]:
        """Reads up to a message's body, or a whole call that starts in the header. A text without one stays unread."""
        scanner, dialect = self._scanner, self._format.dialect
        if not (yield from scanner.sees("<|", "to=")):
            if (yield from scanner.ends_within("<|", "to=", thought.tags.gap)):
                scanner.at = len(scanner.text)
            return ""
        start = scanner.at
        openers = dialect.openers if dialect and dialect.place == "start" else ()
        while (found := (yield from scanner.until((channels.body, *openers), lambda _: None))) in openers and dialect:
            scanner.at -= len(found)
            if (yield from self._read_call(dialect)):
                return ""
            scanner.at += len(found)
        return scanner.text[start : scanner.at]

    def _read_thought(self, thought: Thought) -> Reads[None]:
        scanner, dialect, closer = self._scanner, self._format.dialect, thought.tags.closer
        out = _Trimmed(lambda text: self._emit(ReasoningDelta(text)), skips_blanks=not thought.is_begun)
        openers = dialect.openers if dialect and dialect.place != "start" else ()
        while (found := (yield from scanner.until((closer, *openers), out.write))) in openers and dialect:
            scanner.at -= len(found)
            if not (yield from self._read_final_calls(dialect, closer)):
                out.write((yield from scanner.accept(found)))

    def _read_text_and_calls(self, dialect: Dialect, *ends: str) -> Reads[None]:
        scanner = self._scanner
        start = scanner.at
        out = _Trimmed(self._emit_text, skips_blanks=self._n_calls > 0)
        openers_of = {closer: opener for opener, closer in dialect.elements}
        tags = () if dialect.place == "start" else (*dialect.openers, *openers_of)
        while (tag := (yield from scanner.until((*tags, *ends), out.write))) in tags:
            scanner.at -= len(tag)
            text = scanner.text[start : scanner.at]
            place = place_after(text)
            is_in_refused_call = tag == dialect.bare_opener and text.rstrip().endswith(dialect.opener)
            if tag in dialect.openers and not is_in_refused_call and (yield from self._read_calls_at(place, dialect)):
                start, out = scanner.at, _Trimmed(self._emit_text, skips_blanks=True)
                continue
            scanner.at += len(tag)
            may_stray = place is Place.LINE_START or (place is Place.MID_LINE and self._n_calls > 0)
            if may_stray and tag in openers_of and openers_of[tag] not in text:
                out.drop_blanks()
            else:
                out.write(tag)
        out.flush()

    def _read_calls_at(self, place: Place, dialect: Dialect) -> Reads[bool]:
        if place is Place.LINE_START or (place is Place.MID_LINE and dialect.place == "anywhere"):
            return (yield from self._read_call(dialect))
        return place is not Place.FENCE and (yield from self._read_final_calls(dialect))

    def _read_call(self, dialect: Dialect) -> Reads[bool]:
        """Streams the call that starts here. If there is none, reads nothing."""
        scanner, call = self._scanner, self._call_writer(self._emit)
        start, scanner.ran_out = scanner.at, False
        is_whole = yield from CallReader(dialect, scanner, call).read()
        if not call.n_calls and (dialect.place == "start" or not scanner.ran_out):
            scanner.at = start
            return False
        tags = [tag for element in dialect.elements for tag in element]
        if not is_whole or (yield from scanner.ends_within(dialect.opener, *tags)):
            scanner.at = len((yield from scanner.whole()))  # the remains of a call are no text to show
        return True

    def _read_final_calls(self, dialect: Dialect, closer: str | None = None) -> Reads[bool]:
        """Reads calls that are whole and end the turn, but for the thought's `closer`. Otherwise reads nothing."""
        scanner = self._scanner
        events: list[Event] = []
        call = self._call_writer(events.append)
        start, scanner.ran_out, is_whole = scanner.at, False, True
        while is_whole and (yield from scanner.sees(*dialect.openers)):
            is_whole = yield from CallReader(dialect, scanner, call).read()
        if is_whole and closer:
            is_whole = closer not in scanner.text[start : scanner.at]  # else a draft has run on into the answer
            yield from scanner.expect(closer)
        if not (is_whole and (yield from scanner.at_end_of_turn())):
            scanner.at = start
            return False
        for event in events:
            self._emit(event)
        return True

    def _call_writer(self, emit: Callable[[Event], None]) -> CallWriter:
        return CallWriter(self._format.schemas, emit, offered_only=self._format.offered_only)
