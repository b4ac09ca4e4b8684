"""Reads text that is still arriving.

A parser is a generator over a `Scanner`: it reads as if the whole text were there, and is suspended whenever it needs
more. No method answers before its answer is certain, so the way the text is cut into chunks cannot matter.
"""

import re
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

T = TypeVar("T")
Reads = Generator[None, None, T]

_BLANKS = re.compile(r"\s*")


def first_match(text: str, needles: Iterable[str], start: int = 0) -> tuple[int, str] | None:
    """Where the earliest needle is, and which. Of two that start together, the shorter."""
    first = None
    for needle in needles:
        index = text.find(needle, start, first[0] + len(needle) if first else None)
        if index >= 0 and (first is None or (index, needle) < first):
            first = index, needle
    return first


def first_partial_match(text: str, needles: Iterable[str], start: int = 0) -> int:
    """Where an unfinished needle may be starting, or else the length of the text."""
    first = len(text)
    for needle in needles:
        index = text.find(needle[0], max(start, len(text) - len(needle) + 1))
        while 0 <= index < first and not needle.startswith(text[index:]):
            index = text.find(needle[0], index + 1)
        if index >= 0:
            first = min(first, index)
    return first


class Scanner:
    def __init__(self, text: str = "", *, ended: bool = False) -> None:
        self.text = text
        self.ended = ended
        self.is_cut = False  # it was ended by a limit or a stop string, and not by the model
        self.at = 0  # a parser may set it back to read something again
        self.ran_out = False  # something that was looked for was cut off by the end

    def peek(self) -> Reads[str]:
        """The next character, or "" at the end."""
        while self.at == len(self.text) and not self.ended:
            yield
        return self.text[self.at : self.at + 1]

    def accept(self, *literals: str) -> Reads[str]:
        """Reads the first of `literals` that comes next and returns it, or else ""."""
        for literal in literals:
            while literal.startswith(ahead := self.text[self.at : self.at + len(literal)]):
                if ahead == literal:
                    self.at += len(literal)
                    return literal
                if self.ended:
                    self.ran_out = True
                    break
                yield
        return ""

    def run(self, characters: re.Pattern[str]) -> Reads[str]:
        """Reads the longest run that matches `characters`, a pattern of the form `[...]*`."""
        start = self.at
        while (yield from self.peek()) and (match := characters.match(self.text, self.at)) and match[0]:
            self.at = match.end()
        self.ran_out |= self.at == len(self.text)
        return self.text[start : self.at]

    def blanks(self) -> Reads[str]:
        return self.run(_BLANKS)

    def expect(self, *literals: str) -> Reads[str]:
        """Like `accept`, after any white space."""
        yield from self.blanks()
        return (yield from self.accept(*literals))

    def sees(self, *literals: str) -> Reads[str]:
        """Like `expect`, but reads nothing."""
        start = self.at
        found = yield from self.expect(*literals)
        self.at = start
        return found

    def skip(self, *literals: str) -> Reads[None]:
        """Like `expect`, but leaves the white space unless one of `literals` follows it."""
        if (yield from self.sees(*literals)):
            yield from self.expect(*literals)

    def ends_within(self, *literals: str) -> Reads[bool]:
        """Whether the text ends before any of `literals` that may come next is complete. Reads nothing."""
        if (yield from self.sees(*literals)) or not self.ended:
            return False
        rest = self.text[self.at :].lstrip()
        return any(literal.startswith(rest) for literal in literals)

    def at_end_of_turn(self) -> Reads[bool]:
        """Whether the model ended its turn after nothing more than white space, which is read."""
        yield from self.blanks()
        return not (yield from self.peek()) and not self.is_cut

    def whole(self) -> Reads[str]:
        """All of the text, once it has ended. Reads nothing."""
        while not self.ended:
            yield
        return self.text

    def until(self, needles: Iterable[str], sink: Callable[[str], None]) -> Reads[str]:
        """Hands `sink` the text up to the first needle, then reads and returns that needle, or "" at the end."""
        while True:
            found = first_match(self.text, needles, self.at)
            stop = len(self.text) if self.ended else first_partial_match(self.text, needles, self.at)
            if found and found[0] <= stop:
                stop = found[0]
            else:
                found = None
            text, self.at = self.text[self.at : stop], stop
            if text:
                sink(text)
            if found:
                self.at += len(found[1])
                return found[1]
            if self.ended:
                return ""
            yield
