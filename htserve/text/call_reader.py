"""Reads a call in any dialect: the markup around it here, and its arguments by their notation."""

import re

from htserve.text.calls import CallWriter
from htserve.text.dialects import Dialect
from htserve.text.json_calls import read_json_arguments, read_json_call
from htserve.text.notations import Tags
from htserve.text.patterns import is_tag, pieces
from htserve.text.scanner import Reads, Scanner
from htserve.text.xml_calls import XmlReader, XmlTags, skip_closers

_NAME = re.compile(r"[^<>\[{\r\n]*")
_WORDS = re.compile(r"[^<>\[\]{}\n]*")


class CallReader:
    """A method that returns a boolean returns False unless it has read a whole call."""

    def __init__(self, dialect: Dialect, scanner: Scanner, call: CallWriter) -> None:
        self._dialect = dialect = dialect.kin or dialect
        self._scanner, self._call = scanner, call
        self._tags = XmlTags(dialect.elements)
        self._after_name = dialect.call.partition("NAME")[2].partition("ARGUMENTS")[0]
        self._ends = [*dialect.closers, *self._tags.closers, *dialect.lead[:1]]  # may follow where a brace is missing

    def read(self) -> Reads[bool]:
        """Reads from an opener to the end of what it opens."""
        is_marked = yield from self._skip_lead()
        if (yield from self._scanner.sees("[", "{")):
            is_whole = yield from self._read_objects()
        else:
            is_whole = is_marked and (yield from self._read_named())
        yield from self._skip_closers()
        return is_whole

    def _skip_lead(self) -> Reads[bool]:
        """Any of it may be missing, and a tag doubled. Returns whether the tag that announces a name was there."""
        is_marked = True
        for piece in self._dialect.lead:
            is_there = bool((yield from self._scanner.expect(piece)))
            if is_tag(piece):
                is_marked = is_there
            if is_there and piece in self._dialect.openers and piece.endswith((">", "]")):
                yield from self._skip_closers(piece)
        return is_marked

    def _read_objects(self) -> Reads[bool]:
        """Reads calls that are JSON objects with their names inside, listed or not."""
        scanner, is_marked = self._scanner, bool(self._dialect.lead)
        is_list = (yield from scanner.expect("[")) or "[" in self._dialect.lead
        ends = [*self._ends, "]", ";"]
        while is_whole := (yield from read_json_call(scanner, self._call, ends, is_marked=is_marked)):
            yield from scanner.expect(",", ";")
            if not (yield from scanner.sees("{")):
                break
        while is_list and (yield from scanner.expect("]", "}")):
            pass
        return is_whole

    def _read_named(self) -> Reads[bool]:
        scanner, call, notation = self._scanner, self._call, self._dialect.notation
        name = yield from self._read_name()
        starts = [notation.parameter.opener, "</"] if isinstance(notation, Tags) else ['"', *self._dialect.closers]
        first = yield from scanner.sees("{", *starts)
        if not (first and call.start(name)):
            return False
        if isinstance(notation, Tags) and first != "{":
            return (yield from XmlReader(self._tags, notation, scanner, call).read_arguments())
        if first in self._dialect.closers:
            return call.finish(is_whole=not call.declared)
        return (yield from read_json_arguments(scanner, call, self._ends))

    def _read_name(self) -> Reads[str]:
        """Reads up to the arguments. What stands between, such as an id or a type of content, is skipped."""
        scanner = self._scanner
        name = (yield from scanner.run(_NAME)).strip().strip('"')
        for sign in {":", " "}.intersection(self._after_name):  # as in `NAME:0` and `NAME json`
            name = name if self._call.offers(name) else name.rpartition(sign)[0] or name
        between = [*pieces(self._after_name), ">", "```", *self._dialect.markers]
        starts = [*self._dialect.lead, *self._ends, *self._tags.openers]
        while piece := (yield from scanner.expect(*(each for each in between if each not in starts))):
            if is_tag(piece) and not self._after_name.endswith(piece):
                yield from scanner.run(_WORDS)
        return name

    def _skip_closers(self, *others: str) -> Reads[None]:
        """A fence closes a call only right after its arguments, or it would take the next code block's opener."""
        scanner, start = self._scanner, self._scanner.at
        closers = [*others, *filter(is_tag, self._dialect.closers)]
        if not others and "```" in self._dialect.closers and (yield from scanner.expect("```")):
            start = scanner.at
        while True:
            scanner.at = start
            if not ((yield from skip_closers(scanner, self._tags)) or (yield from scanner.expect(*closers))):
                break
            start = scanner.at
        scanner.at = start
