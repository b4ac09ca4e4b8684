"""Reads a call in any dialect: the markup around it here, and its arguments by their notation."""

import re

from htserve.text.calls import CallWriter
from htserve.text.dialects import Dialect
from htserve.text.json_calls import read_json_arguments, read_json_call
from htserve.text.notations import RAW_QUOTE, Tags
from htserve.text.patterns import is_tag, pieces
from htserve.text.scanner import Reads, Scanner
from htserve.text.xml_calls import XmlReader, XmlTags, skip_closers

_NAME = re.compile(r"[^<>\[{\r\n]*")
_FENCE = "```"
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
        if _FENCE in self._dialect.closers:
            yield from self._scanner.skip(_FENCE)  # only once, or it would take the opener of a code block too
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
        """A name alone is no call: prose about calls has names too. Markup or arguments must follow it."""
        scanner, call, notation = self._scanner, self._call, self._dialect.notation
        name = yield from self._read_name()
        is_announced = yield from self._skip_to_arguments()
        if isinstance(notation, Tags) and (yield from scanner.sees(notation.parameter.opener, "</")):
            return call.start(name) and (yield from XmlReader(self._tags, notation, scanner, call).read_arguments())
        if (yield from scanner.sees(*self._tags.closers)):
            return call.start(name) and call.finish(is_whole=not call.declared)
        if not ((is_announced and call.offers(name)) or (yield from scanner.sees("{"))):
            return False
        return call.start(name) and (yield from read_json_arguments(scanner, call, self._ends))

    def _read_name(self) -> Reads[str]:
        name = (yield from self._scanner.run(_NAME)).strip().strip('"')
        for sign in {":", " "}.intersection(self._after_name):  # as in `NAME:0` and `NAME json`
            name = name if self._call.offers(name) else name.rpartition(sign)[0] or name
        return name

    def _skip_to_arguments(self) -> Reads[bool]:
        """Skips ids, types of content and the like. Returns whether the tag that announces arguments came last."""
        outer = [*self._dialect.lead, *self._tags.openers, *self._tags.closers, RAW_QUOTE]
        inner = [piece for piece in (*pieces(self._after_name), *self._dialect.markers) if piece not in outer]
        is_announced = False
        while piece := (yield from self._scanner.expect(*inner, ">", _FENCE)):
            is_announced = is_tag(piece) and self._after_name.endswith(piece)
            if is_tag(piece) and not is_announced:
                yield from self._scanner.run(_WORDS)
        return is_announced

    def _skip_closers(self, *others: str) -> Reads[None]:
        scanner, closers = self._scanner, [*others, *filter(is_tag, self._dialect.closers)]
        while (yield from skip_closers(scanner, self._tags)) or (yield from scanner.sees(*closers)):
            yield from scanner.skip(*closers)
