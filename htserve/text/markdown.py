"""Where in a Markdown text something stands, since a model's examples of calls must not run."""

from enum import Enum, auto

from markdown_it import MarkdownIt

_BLOCKS = MarkdownIt("commonmark", {"html": False}).disable("inline")  # a tag before a fence must not hide it


class Place(Enum):
    FENCE = auto()  # in a fenced code block, by CommonMark's rules
    CODE = auto()  # perhaps in other code: a span or an indented block
    LINE_START = auto()
    MID_LINE = auto()


def place_after(text: str) -> Place:
    line = text.rpartition("\n")[2]
    if "```" in text or "~~~" in text:
        *_, last = (token for token in _BLOCKS.parse(text + "x") if token.map)
        if last.type == "fence":
            return Place.FENCE
    if line.count("`") % 2 or (line.isspace() and len(line.expandtabs(4)) >= 4):
        return Place.CODE
    return Place.MID_LINE if line.strip() else Place.LINE_START
