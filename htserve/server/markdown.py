"""A model's Markdown as HTML that the page can show: no raw HTML, no images, and links to the web alone."""

import functools
import re
from collections.abc import Sequence

from markdown_it import MarkdownIt
from markdown_it.common.utils import escapeHtml
from markdown_it.renderer import RendererHTML
from markdown_it.token import Token
from markdown_it.utils import EnvType, OptionsDict
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

# Some lexers' patterns backtrack, and a match holds the interpreter's lock. Longer code is shown without colour.
MAX_COLOURED_CHARS, MAX_COLOURED_LINE = 32_768, 500


def to_html(text: str) -> str:
    html: str = _parser.render(text)
    return html


@functools.lru_cache(maxsize=64)  # a reply is rendered again and again as it grows, with the same finished blocks
def _coloured(code: str, language: str) -> str:
    try:
        lexer = get_lexer_by_name(language, stripnl=False, ensurenl=False)
    except ClassNotFound:
        return escapeHtml(code)
    html: str = highlight(code, lexer, HtmlFormatter(nowrap=True))
    return html


def _highlight(code: str, language: str, _attributes: str) -> str:
    fits = len(code) <= MAX_COLOURED_CHARS and all(len(line) <= MAX_COLOURED_LINE for line in code.split("\n"))
    return _coloured(code, language) if fits else escapeHtml(code)


class _Renderer(RendererHTML):
    """markdown-it calls the method that is named after a token's type."""

    def link_open(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        tokens[idx].attrs |= {"target": "_blank", "rel": "noreferrer"}
        return self.renderToken(tokens, idx, options, env)

    def th_open(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        """A column's alignment becomes a class, since the page's content security policy forbids inline styles."""
        if style := tokens[idx].attrs.pop("style", None):
            tokens[idx].attrs["class"] = str(style).removeprefix("text-align:")
        return self.renderToken(tokens, idx, options, env)

    td_open = th_open


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return bool(re.match(r"https?://|mailto:", url, re.IGNORECASE))


# Without its rule an image is a link, which fetches nothing until it is clicked.
_parser = _Parser("commonmark", {"html": False, "breaks": True, "highlight": _highlight}, renderer_cls=_Renderer)
_parser.enable(["table", "strikethrough"]).disable("image")
