"""What fits where, on a desktop and on a phone."""

import pytest
from playwright.sync_api import expect

from tests.page.driving import PHONE

pytestmark = pytest.mark.slow

LONG_NAME = "unsloth/Qwen3-Coder-30B-A3B-Instruct-GGUF:UD-Q4_K_XL"
PARAGRAPHS = "A paragraph.\n\n" * 40
SMALL_CONTROLS = """() => [...document.querySelectorAll("button, input, textarea, summary, nav a")]
    .filter(node => node.checkVisibility() && Math.min(node.offsetWidth, node.offsetHeight) < 44)
    .map(node => node.outerHTML)"""


def overflows(locator):
    return locator.evaluate("node => node.scrollWidth > node.clientWidth")


def test_a_phone_shows_the_whole_name_and_has_controls_for_fingers(new_tab, front, monkeypatch):
    monkeypatch.setattr(front.service, "model", LONG_NAME)
    tab = new_tab(**PHONE).open(front.url)
    name = tab.page.locator("#model span")
    expect(name).to_have_text(LONG_NAME)
    expect(name).to_be_in_viewport(ratio=1)
    assert not overflows(name)

    front.ranks.script = f"<think>\nHm\n</think>\n\n{'x' * 200}\n```\n{'y' * 200}\n```"
    tab.ask("z" * 200)
    tab.button("Retry").tap()
    expect(tab.button("Previous version")).to_be_visible()
    expect(tab.button("Copy the code")).to_be_visible()
    assert not overflows(tab.page.locator("#scroller")) and not overflows(tab.page.locator("body"))
    for panel in ("Settings", "Done", "Chats", "Rig"):
        tab.button(panel).tap()
        assert tab.page.evaluate(SMALL_CONTROLS) == []
    expect(tab.page.locator("#speed")).to_be_in_viewport(ratio=1)
    expect(tab.box).to_be_hidden()


@pytest.mark.parametrize("screen", [{}, PHONE], ids=["desktop", "phone"])
def test_an_error_in_a_long_chat_is_readable_as_the_box_grows(new_tab, front, screen):
    tab = new_tab(**screen).open(front.url)
    front.ranks.script, front.ranks.ending = PARAGRAPHS, "error"
    tab.ask("Hi")
    expect(tab.answers.locator("p")).to_have_count(40)
    error, height = tab.page.get_by_role("alert"), tab.box.bounding_box()["height"]
    expect(error).to_have_text("The grammar is too complex.")
    expect(error).to_be_in_viewport(ratio=1)
    tab.box.fill("line\n" * 6)
    assert tab.box.bounding_box()["height"] > 3 * height
    expect(error).to_be_in_viewport(ratio=1)


def test_a_reader_who_scrolled_up_is_left_there(tab, front):
    front.ranks.script = PARAGRAPHS
    tab.ask("Hi")
    expect(tab.answers.locator("p").nth(39)).to_be_in_viewport()
    tab.page.mouse.move(600, 300)
    tab.page.mouse.wheel(0, -10_000)
    expect(tab.questions).to_be_in_viewport()
    tab.box.fill("line\n" * 6)
    expect(tab.button("Go to the end")).to_be_visible()
    expect(tab.questions).to_be_in_viewport()
    tab.button("Go to the end").click()
    expect(tab.button("Retry")).to_be_in_viewport()


def test_a_closed_panel_stays_closed(tab):
    tab.button("Rig").click()
    tab.reload()
    expect(tab.page.get_by_role("navigation")).to_be_visible()
    expect(tab.page.get_by_role("complementary")).to_be_hidden()
