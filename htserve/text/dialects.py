"""A call format as data: the text of a call, with holes. `formats.py` lists them.

From that text follow the way to write a call, to know it in a template, to read it (`call_reader.py`) and to enforce it
(`call_grammar.py`).
"""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from htserve.text.notations import Json, Notation, Tags
from htserve.text.patterns import Element, fill, is_tag, pieces, split_at_holes, tags_in

FREE_HOLES = {"ID": "[a-zA-Z0-9]{9}", "NUMBER": "[0-9]{1,4}"}  # what the model makes up, and nobody reads


@dataclass(frozen=True)
class Dialect:
    call: str  # with the holes NAME and ARGUMENTS, and perhaps free ones
    notation: Notation = field(default_factory=Json)  # of the arguments
    variants: tuple[str, ...] = ()  # of `call`, which differ in what the reader skips
    before: str = ""  # a reply's first call
    between: str | None = ""  # two calls; None if a reply is to hold only one
    after: str = ""  # the last
    header: str = ""  # of the channel that holds a call, if the call itself follows in its body
    place: Literal["line", "anywhere", "start"] = "line"  # a call starts a line, follows any text, or is the reply
    after_role: bool = False  # it has no markup, so a template is known by writing it straight after a role's header
    kin: "Dialect | None" = None  # models mix the two up, and that one's reader takes both
    call_id: str = "ID"  # what its templates take as the id of a past call

    @cached_property
    def lead(self) -> list[str]:
        """The tags and words before a call's name, or before the object that holds its name."""
        return pieces(re.split(r"NAME|\{", self.before + self.call)[0])

    @cached_property
    def opener(self) -> str:
        return self.lead[0] if self.lead else "{"

    @cached_property
    def bare_opener(self) -> str | None:
        """What a call starts with when it follows another, or when the model forgets the opener."""
        return next(filter(is_tag, self.lead[1:]), None)

    @property
    def openers(self) -> tuple[str, ...]:
        return (self.opener, self.bare_opener) if self.bare_opener else (self.opener,)

    @cached_property
    def closers(self) -> list[str]:
        """What follows the arguments, but for a brace that belongs to the JSON."""
        return pieces(self.call.partition("ARGUMENTS")[2].lstrip("}") + self.after)

    @cached_property
    def elements(self) -> tuple[Element, ...]:
        """The pairs of tags in a call, outermost first."""
        if self.kin:
            return self.kin.elements
        around = map(Element, filter(is_tag, self.lead), filter(is_tag, reversed(self.closers)))
        return (*around, self.notation.parameter) if isinstance(self.notation, Tags) else tuple(around)

    @cached_property
    def markers(self) -> list[str]:
        """Its parts that may be tokens of their own."""
        own = tags_in(self.before, self.call, *self.variants, self.after, self.notation.pattern)
        return own + self.kin.markers if self.kin else own

    def write(self, calls: list[tuple[str, dict[str, Any]]]) -> str:
        """Calls, given by name and arguments, as the model would write them."""
        pattern = self.header + self.call
        written = (
            fill(pattern, NAME=name, ARGUMENTS=self.notation.write(arguments), ID=f"{number:09}", NUMBER=str(number))
            for number, (name, arguments) in enumerate(calls)
        )
        return self.before + (self.between or "").join(written) + self.after

    def signature(self, name: str, key: str, *, is_exact: bool) -> str:
        """A regular expression for how a call to `name` starts, whose first argument is `key`."""
        first_argument = fill(self.notation.pattern.partition("VALUE")[0], KEY=key)
        holes = FREE_HOLES | {"NAME": name}
        options = []
        for call in (self.call, *self.variants):
            parts = split_at_holes(self.before + call.partition("ARGUMENTS")[0] + first_argument)
            parts = parts if is_exact else [piece for part in parts for piece in pieces(part)]
            options.append(("" if is_exact else r"\s*").join(holes.get(part) or re.escape(part) for part in parts))
        return (r"(<\|end_header_id\|>\s*|<\|python_tag\|>)" if self.after_role else "") + f"({'|'.join(options)})"
