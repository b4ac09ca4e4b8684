"""The HTML that the page is given for a reply, as the standard library's parser reads it."""

from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from htserve.server.markdown import MAX_COLOURED_LINE, to_html
from htserve.server.web import MAX_MARKDOWN_CHARS

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=200)
TAGS = {"p", "br", "hr", "em", "strong", "s", "a", "code", "pre", "span", "blockquote", "ul", "ol", "li"}
TAGS |= {"table", "thead", "tbody", "tr", "th", "td", *(f"h{level}" for level in range(1, 7))}
PIECES = [
    *"<>\"'&*_`[]()!|#\\ \nx", "<b>", "<script>", "<img src=x onerror=y>", "<!--", "&lt;", "```", "```html\n", "- ",
    "![a](http://localhost/a.png)", "[a](javascript:b)", "[a](/sleep)", "[a](data:image/png;base64,AA)", "\n\n",
    "<javascript:b>", '[a](https://localhost "b\\" onclick=\\"c")', "\n|a|b|\n|-:|:-:|\n", "```x\"onclick=y\n",
]  # fmt: skip


class Parsed(HTMLParser):
    def __init__(self, markdown):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(to_html(markdown))
        self.close()

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@SEEDED
@given(st.lists(st.sampled_from(PIECES), max_size=20).map("".join))
def test_nothing_that_a_model_writes_runs_or_loads(text):
    for tag, attributes in Parsed(text).elements:
        assert tag in TAGS and set(attributes) <= {"class", "href", "title", "target", "rel", "start"}
        assert attributes.get("href", "https://").startswith(("http://", "https://", "mailto:"))


@SEEDED
@given(st.sampled_from(["python", "html", "JS", "sh", "", "unheard-of"]), st.text("<>&\"' \t\n#/*=aé1", max_size=40))
def test_code_keeps_every_character(language, code):
    assert Parsed(f"```{language}\n{code}\n```").text == f"{code}\n\n"


@pytest.mark.parametrize(("width", "coloured"), [(MAX_COLOURED_LINE, True), (MAX_COLOURED_LINE + 1, False)])
def test_code_is_coloured_unless_its_lines_are_very_long(width, coloured):
    assert (("span", {"class": "k"}) in Parsed(f"```python\n{'pass':{width}}\n```").elements) == coloured


def test_the_route_states_its_limit(front):
    assert front.http.post("/markdown", json={"text": "*a*"}).json() == {"html": "<p><em>a</em></p>\n"}
    refusal = front.http.post("/markdown", json={"text": "a" * (MAX_MARKDOWN_CHARS + 1)})
    assert refusal.status_code == 400 and str(MAX_MARKDOWN_CHARS) in refusal.text
