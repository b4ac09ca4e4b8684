"""Reads arguments that are written in tags, with each value bare between its own.

Nothing in a value is escaped, and models drop, double and misspell closers. So a tag is markup only if the call goes on
after it. Where that leaves two readings, the reply is awaited to its end, and the tag is part of the value if a closer
is left over for the value further on.
"""

import difflib
import re
from collections.abc import Callable, Iterator, Sequence

from htserve.text.calls import CallWriter
from htserve.text.notations import Tags
from htserve.text.patterns import Element
from htserve.text.scanner import Reads, Scanner
from htserve.text.values import as_json

_KEY = re.compile(r"[^<>\r\n]*")
_TAG_NAME = re.compile(r"[\w=:-]*")
_STEMS = ("</tool", "</func", "</invoke", "</param", "</arg", "</value")  # of the closers that models make up
_BEFORE_A_MENTION = " `"  # of a tag, in prose or code
_MAX_RUN = 16  # of closers that are weighed together; a model that is caught in a loop writes thousands


class XmlTags:
    def __init__(self, elements: Sequence[Element]) -> None:
        """`elements` go from the outermost to that of an argument."""
        self.elements = elements
        self.openers = [element.opener for element in elements]
        self.closers = [element.closer for element in elements]

    def is_misspelt(self, tag: str) -> bool:
        return tag not in self.closers and bool(difflib.get_close_matches(tag.lower(), self.closers, cutoff=0.8))

    def is_closer(self, tag: str, key: str) -> bool:
        """Whether `tag` may be meant to close the call or a part of it, such as the argument `key`."""
        return tag in self.closers or tag.startswith(_STEMS) or tag == f"</{key}>" or self.is_misspelt(tag)

    def value_ends(self, text: str) -> Iterator[tuple[int, int]]:
        """Where each closer of a value is after which a call goes on, and the innermost opener that is open there."""
        function, parameter = self.elements[-2:]
        open_at: dict[Element, list[int]] = {function: [], parameter: []}
        tags = {tag: element for element in open_at for tag in element}
        goes_on = re.compile(rf"\s*({re.escape(function.closer)}|{re.escape(parameter.opener)})")
        for match in re.finditer("|".join(map(re.escape, tags)), text):
            element = tags[match[0]]
            if match[0] == element.opener:
                open_at[element].append(match.start())
                continue
            if element == parameter and goes_on.match(text, match.end()):
                yield match.start(), max(open_at[parameter][-1:] + open_at[function][-1:], default=-1)
            del open_at[element][-1:]


def skip_closers(scanner: Scanner, tags: XmlTags, key: str = "", limit: int | None = None) -> Reads[list[str]]:
    """Reads the closers that come next, and returns them as they are spelled."""
    closers: list[str] = []
    while True:
        start = scanner.at
        if len(closers) == limit or not (yield from scanner.expect("</")):
            break
        tag = yield from _read_closer(scanner)
        is_stump = not (yield from scanner.peek()) and any(each.startswith(tag) for each in tags.closers)
        if not (is_stump or tags.is_closer(tag, key)):
            break
        closers.append(tag)
    scanner.at = start
    return closers


class XmlReader:
    """Reads one call's arguments. A method that returns a boolean returns False if the call is not whole."""

    def __init__(self, tags: XmlTags, notation: Tags, scanner: Scanner, call: CallWriter) -> None:
        self._tags, self._notation, self._scanner, self._call = tags, notation, scanner, call
        self._function, self._parameter = tags.elements[-2:]
        self._after_key = notation.after_key
        self._value_at = 0
        self._value_ends: list[tuple[int, int]] | None = None

    def read_arguments(self) -> Reads[bool]:
        """Reads to after the last closer, and finishes the call."""
        tags, scanner, call = self._tags, self._scanner, self._call
        closers = yield from skip_closers(scanner, tags)
        while (yield from scanner.expect(self._parameter.opener)):
            key = yield from self._read_key()
            if not key or key in call.keys or not (yield from self._read_argument(key)):
                return False
            closers = yield from skip_closers(scanner, tags, key)
        is_closed = any(closer in closers for closer in tags.closers[:-1])
        is_whole = is_closed or (yield from scanner.sees(*tags.openers)) or (yield from scanner.at_end_of_turn())
        return call.finish(is_whole=bool(is_whole))

    def _read_key(self) -> Reads[str]:
        """Reads the rest of an opener. Where a line break follows it, either will do to end the key."""
        scanner, (*closers, last) = self._scanner, self._after_key
        key = (yield from scanner.run(_KEY)).strip().strip('"')
        while closers and (yield from scanner.expect("</")):  # however it is spelled, it can only close the key
            yield from _read_closer(scanner)
        is_ended = yield from scanner.accept(last.lstrip('"'))
        if self._notation.has_own_lines:
            is_ended = (yield from scanner.accept("\n", "\r\n")) or is_ended
        return key if is_ended else ""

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
        start = self._value_at = scanner.at
        has_own_lines = scanner.text[start - 1] == "\n"
        line_break = "\r\n" if scanner.text.endswith("\r\n", 0, start) else "\n"
        while found := (yield from scanner.until((line_break + "<", "<"), sink)):
            tag_at, text_at = scanner.at - 1, scanner.at - len(found)
            stands_apart = scanner.text[tag_at - 1] == "\n" or not has_own_lines
            scanner.at = tag_at
            is_own_closer = yield from scanner.sees(self._parameter.closer)
            if (yield from scanner.sees("</")):
                text_end = yield from self._past_closer(key, stands_apart)
            else:
                text_end = yield from self._past_opener()
            scanner.at = text_end
            if text_end == tag_at:
                if is_own_closer and not self._notation.has_own_lines:
                    sink(found[:-1])
                return True
            sink(scanner.text[text_at:text_end])
        return False

    # The next two say how far the value surely goes on from the tag at the scanner: not at all, if that tag ends it.

    def _past_opener(self) -> Reads[int]:
        scanner, call = self._scanner, self._call
        at = scanner.at
        if not (opener := (yield from scanner.accept(*self._tags.openers))):
            return at + 1
        is_argument = opener == self._parameter.opener
        name = yield from self._read_key() if is_argument else scanner.run(_KEY)
        before = scanner.text[at - 1]
        if self._notation.has_own_lines:
            starts_apart, is_laid_out = before == "\n", scanner.text[scanner.at - 1] == "\n"
        else:
            starts_apart = is_laid_out = before not in _BEFORE_A_MENTION
        if is_argument and starts_apart and self._awaits(name):
            return at
        if end := (yield from self._spare_end(at)):
            return end
        if is_argument and name and is_laid_out:
            is_in_example = scanner.text.find(self._function.opener, self._value_at, at) >= 0
            if self._awaits(name) or not (is_in_example or call.offered_only):
                return at
        # An example that was never closed looks the same as a next call, so neither may finish.
        is_call = opener == self._function.opener and before not in _BEFORE_A_MENTION and call.offers(name.strip('"'))
        return len(scanner.text) if scanner.is_cut or is_call else at + 1

    def _past_closer(self, key: str, stands_apart: bool) -> Reads[int]:
        tags, scanner = self._tags, self._scanner
        at, closer = scanner.at, self._parameter.closer
        if not (run := (yield from skip_closers(scanner, tags, key, _MAX_RUN))):
            return at + 1
        tag, *later = run
        exact = [each for each in run if each in tags.closers]
        value = scanner.text[self._value_at : at]
        is_opened = _is_opened(tag, value)
        is_slip = stands_apart and tags.is_misspelt(tag) and value.strip() and "<" not in value
        if tag != closer and not is_slip and (is_opened or exact[:1] == [closer]):
            return at + 1  # it closes something of the value's own
        if (is_opened and closer in later) or (not stands_apart and f"\n{closer}" in scanner.text[at : scanner.at]):
            return at + 1  # the value's closer is still to come

        after = scanner.at
        next_key = (yield from scanner.expect(self._parameter.opener)) and (yield from self._read_key())
        if (next_key and self._awaits(next_key)) or len(run) == _MAX_RUN:
            return at
        scanner.at = after
        is_call_next = yield from scanner.sees(self._function.opener)
        if set(tags.closers[-2:] if is_call_next else tags.closers) <= set(run) and not is_opened:
            return at
        is_followed = (yield from scanner.sees(*tags.openers)) or (yield from scanner.ends_within(*tags.openers))
        if not (exact or is_followed):
            return at + 1
        if end := (yield from self._spare_end(after)):
            return end
        # Before prose, one closer alone is weak evidence, and none at all if the value's own may have been cut off.
        is_end = is_followed or later or ((stands_apart or tag == closer) and not scanner.is_cut)
        return at if is_end else at + 1

    def _awaits(self, key: str) -> bool:
        return bool(key) and key not in self._call.keys and (key in self._call.declared or not self._call.declared)

    def _spare_end(self, start: int) -> Reads[int | None]:
        """Where the value ends, if a closer is left over after `start`. Waits for the end of the reply."""
        text = yield from self._scanner.whole()
        if self._value_ends is None:
            self._value_ends = list(self._tags.value_ends(text))
        end = next((end for end, opened_at in self._value_ends if opened_at < start <= end), None)
        return end and end - (text[end - 1] == "\n")


def _read_closer(scanner: Scanner) -> Reads[str]:
    """Reads the rest of a closer, and returns all of it."""
    return f"</{(yield from scanner.run(_TAG_NAME))}{(yield from scanner.accept('>', ' >'))}"


def _is_opened(closer: str, text: str) -> bool:
    """Whether `text` leaves an element open that `closer` would close."""
    name = re.escape(closer.strip("</ >"))
    return len(re.findall(rf"<{name}\b", text)) > text.count(closer)
