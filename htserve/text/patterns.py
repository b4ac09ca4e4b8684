"""The texts by which formats are described: markup as models write it, with holes in capitals."""

import re
from typing import NamedTuple

TAG = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\])")  # what may be a token of its own
_HOLE = re.compile(r"(NAME|ARGUMENTS|KEY|VALUE|NUMBER|ID\b(?!\]))")
_PIECE = re.compile(r"<[^<>]*>?|\[[A-Z_]+\]|[\[\]]|[^\s<\[\]=]+=?")


class Element(NamedTuple):
    opener: str  # up to the name, if it carries one
    closer: str


def fill(pattern: str, **holes: str) -> str:
    return _HOLE.sub(lambda match: holes[match[0]], pattern)


def split_at_holes(pattern: str) -> list[str]:
    """The holes, and the texts between them."""
    return list(filter(None, _HOLE.split(pattern)))


def pieces(text: str) -> list[str]:
    """The tags and words of a text, between which models are careless of white space."""
    return _PIECE.findall(text)


def is_tag(piece: str) -> bool:
    return piece[0] in "<[" and len(piece) > 1


def tags_in(*texts: str) -> list[str]:
    return TAG.findall(" ".join(texts))
