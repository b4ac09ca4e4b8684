"""Reads calls that are written in tags, with each value bare between its own.

Nothing in a value is escaped, and models drop, double and misspell closers. So a tag is markup only if the call goes on
after it. Where that leaves two readings, the reply is awaited to its end, and the tag is part of the value if a closer
is left over for the value further on.
"""

import difflib
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from htserve.text.calls import NAME, CallWriter
from htserve.text.json_calls import read_json_arguments
from htserve.text.scanner import Reads, Scanner
from htserve.text.values import as_json

_TAG_NAME = re.compile(r"[\w=-]*")
_MAX_RUN = 16  # of closers that are weighed together; a model that is caught in a loop writes thousands


class Element(NamedTuple):
    opener: str  # up to the name, if it carries one
    closer: str


@dataclass(frozen=True)
class XmlTags:
    call: Element
    function: Element
    parameter: Element
    stems: tuple[str, ...]  # how the closers begin that models write in place of these

    @property
    def elements(self) -> tuple[Element, ...]:
        return self.call, self.function, self.parameter

    @property
    def openers(self) -> list[str]:
        return [element.opener for element in self.elements]

    @property
    def closers(self) -> list[str]:
        return [element.closer for element in self.elements]

    def is_closer(self, tag: str, key: str) -> bool:
        """Whether `tag` may be meant to close the call or a part of it, such as the argument `key`."""
        is_near = bool(difflib.get_close_matches(tag.lower(), self.closers, cutoff=0.8))
        return is_near or tag.startswith(self.stems) or tag == f"</{key}>"

    def spare_closer(self, text: str, start: int) -> int | None:
        """The first closer of a value after `start` that matches no opener in between, where the call goes on."""
        depths: Counter[Element] = Counter()
        tags = {tag: element for element in self.elements for tag in element}
        goes_on = re.compile(rf"\s*({re.escape(self.function.closer)}|{re.escape(self.parameter.opener)})")
        for match in re.compile("|".join(map(re.escape, tags))).finditer(text, start):
            element = tags[match[0]]
            if match[0] == element.opener:
                depths[element] += 1
            elif depths[element]:
                depths[element] -= 1
            elif element == self.parameter and not depths[self.function] and goes_on.match(text, match.end()):
                return match.start()
        return None


class XmlReader:
    """Reads one call. A method that returns a boolean returns False if the call is not whole."""

    def __init__(self, tags: XmlTags, scanner: Scanner, call: CallWriter) -> None:
        self._tags, self._scanner, self._call = tags, scanner, call

    def read_function(self) -> Reads[bool]:
        """Reads from after the function's opener to after the last closer."""
        tags, scanner, call = self._tags, self._scanner, self._call
        name = yield from self._read_name()
        first = yield from scanner.sees(tags.parameter.opener, "</", "{")
        if not (name and first and call.start(name)):
            return False
        if first == "{":
            return (yield from read_json_arguments(scanner, call, tags.closers))

        closers = yield from self.skip_closers()
        while (yield from scanner.expect(tags.parameter.opener)):
            if not ((key := (yield from self._read_name())) and (yield from self._read_argument(key))):
                return False
            closers = yield from self.skip_closers(key)
        is_closed = tags.function.closer in closers or tags.call.closer in closers
        is_whole = is_closed or (yield from scanner.sees(*tags.openers)) or (yield from scanner.at_end_of_turn())
        return call.finish(is_whole=bool(is_whole))

    def skip_closers(self, key: str = "", limit: int | None = None) -> Reads[list[str]]:
        """Reads the closers that come next, and returns them as they are spelled."""
        scanner = self._scanner
        closers: list[str] = []
        while True:
            start = scanner.at
            if len(closers) == limit or not (yield from scanner.expect("</")):
                break
            tag = f"</{(yield from scanner.run(_TAG_NAME))}{(yield from scanner.accept('>', ' >'))}"
            is_stump = not (yield from scanner.peek()) and any(each.startswith(tag) for each in self._tags.closers)
            if not (is_stump or self._tags.is_closer(tag, key)):
                break
            closers.append(tag)
        scanner.at = start
        return closers

    def _read_name(self) -> Reads[str]:
        """Reads the rest of an opener, and the line break after it. Either will do to end the name."""
        name = yield from self._scanner.run(NAME)
        return name.strip().strip('"') if (yield from self._scanner.accept(">\n", ">", "\n")) else ""

    def _read_argument(self, key: str) -> Reads[bool]:
        call = self._call
        if (types := call.key(key)) == {"string"}:
            call.write('"')
            if is_whole := (yield from self._read_value(key, call.write_in_string)):
                call.write('"')
        else:
            parts: list[str] = []
            if is_whole := (yield from self._read_value(key, parts.append)):
                call.write(as_json("".join(parts), types))
        return is_whole

    def _read_value(self, key: str, sink: Callable[[str], None]) -> Reads[bool]:
        """Reads up to the tag that ends the value."""
        scanner = self._scanner
        start = scanner.at
        has_own_lines = scanner.text[start - 1] == "\n"
        while found := (yield from scanner.until(("\n<", "<"), sink)):
            tag_at, text_at = scanner.at - 1, scanner.at - len(found)
            stands_apart = scanner.text[tag_at - 1] == "\n" or not has_own_lines
            scanner.at = tag_at
            if (yield from scanner.sees("</")):
                text_end = yield from self._past_closer(key, start, stands_apart)
            else:
                text_end = yield from self._past_opener(stands_apart)
            scanner.at = text_end
            if text_end == tag_at:
                return True
            sink(scanner.text[text_at:text_end])
        return False

    # The next two say how far the value surely goes on from the tag at the scanner: not at all, if that tag ends it.

    def _past_opener(self, stands_apart: bool) -> Reads[int]:
        tags, scanner, call = self._tags, self._scanner, self._call
        at = scanner.at
        if not (opener := (yield from scanner.accept(*tags.openers))):
            return at + 1
        name = yield from self._read_name()
        is_argument = opener == tags.parameter.opener and self._awaits(name)
        ends_line = scanner.text[scanner.at - 1] == "\n"
        if is_argument and stands_apart:
            return at
        if end := (yield from self._spare_end(at)):
            return end
        if is_argument and ends_line:
            return at
        # An example that was never closed looks the same as a next call, so neither may finish.
        is_unclear = scanner.is_cut or (opener == tags.function.opener and stands_apart and call.offers(name))
        return len(scanner.text) if is_unclear else at + 1

    def _past_closer(self, key: str, value_at: int, stands_apart: bool) -> Reads[int]:
        tags, scanner = self._tags, self._scanner
        at, closer = scanner.at, tags.parameter.closer
        if not (run := (yield from self.skip_closers(key, _MAX_RUN))):
            return at + 1
        tag, *later = run
        exact = [each for each in run if each in tags.closers]
        is_opened = _is_opened(tag, scanner.text[value_at:at])
        if tag != closer and (is_opened or exact[:1] == [closer]):
            return at + 1  # it closes something of the value's own
        if (is_opened and closer in later) or (not stands_apart and f"\n{closer}" in scanner.text[at : scanner.at]):
            return at + 1  # the value's closer is still to come

        after = scanner.at
        next_key = (yield from scanner.expect(tags.parameter.opener)) and (yield from self._read_name())
        if (next_key and self._awaits(next_key)) or set(tags.closers) <= set(run) or len(run) == _MAX_RUN:
            return at
        scanner.at = after
        is_followed = (yield from scanner.sees(*tags.openers)) or (yield from scanner.ends_within(*tags.openers))
        if not (exact or is_followed):
            return at + 1
        if end := (yield from self._spare_end(after)):
            return end
        # Before prose, one closer alone is weak evidence, and none at all if the value's own may have been cut off.
        is_end = is_followed or later or ((stands_apart or tag == closer) and not scanner.is_cut)
        return at if is_end else at + 1

    def _awaits(self, key: str) -> bool:
        return key not in self._call.keys and (key in self._call.declared or not self._call.declared)

    def _spare_end(self, start: int) -> Reads[int | None]:
        """Where the value ends, if a closer is left over for it. Waits for the end of the reply."""
        text = yield from self._scanner.whole()
        end = self._tags.spare_closer(text, start)
        return end and end - (text[end - 1] == "\n")


def _is_opened(closer: str, text: str) -> bool:
    """Whether `text` leaves an element open that `closer` would close."""
    name = re.escape(closer.strip("</ >"))
    return len(re.findall(rf"<{name}\b", text)) > text.count(closer)
