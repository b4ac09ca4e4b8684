"""What the browser keeps."""

import pytest
from playwright.sync_api import expect

from tests.page.driving import PHONE, Tab, turns
from tests.server.scripted import wait_until

pytestmark = pytest.mark.slow


def titles(tab):
    return tab.page.locator("#chat-list a")


def test_a_chat_and_its_draft_outlast_a_reload(tab, front):
    tab.ask("First")
    tab.box.fill("Half a thought")
    tab.reload()
    expect(tab.questions).to_have_text(["First"])
    expect(tab.answers).to_have_text(["Hello there."])
    expect(tab.box).to_have_value("Half a thought")
    tab.box.press("Enter")
    tab.wait_for_reply()
    assert turns(front) == [("user", "First"), ("assistant", "Hello there."), ("user", "Half a thought")]


def test_a_reload_keeps_what_has_come_of_a_running_reply(tab, front):
    front.ranks.ending = "hang"
    tab.send("Hi")
    expect(tab.answers).to_have_text("Hello there.")
    tab.reload()
    expect(tab.answers).to_have_text("Hello there.")
    expect(tab.button("Retry")).to_be_enabled()


def test_a_new_chat_can_be_undone(new_tab, front):
    tab = new_tab(**PHONE).open(front.url)
    tab.ask("First")
    tab.box.fill("A draft")
    for undo in (tab.button("Undo").click, tab.page.go_back):
        tab.button("New chat").click()
        expect(tab.questions).to_have_count(0)
        expect(tab.box).to_have_value("")
        undo()
        expect(tab.questions).to_have_text(["First"])
        expect(tab.box).to_have_value("A draft")
    tab.button("Chats").click()
    titles(tab).click()  # of the chat that is open already
    expect(tab.questions).to_be_visible()


def test_chats_are_listed_searched_deleted_and_brought_back(tab):
    for question in ("Apples", "Pears"):
        tab.button("New chat").click()
        tab.ask(question)
    expect(titles(tab)).to_have_text(["Pears", "Apples"])
    tab.page.get_by_label("Search chats").fill("APP")
    titles(tab).click()
    expect(tab.questions).to_have_text(["Apples"])

    tab.button("Delete “Apples”").click()
    expect(tab.questions).to_have_count(0)
    tab.button("Undo").click()
    expect(tab.questions).to_have_text(["Apples"])
    tab.page.get_by_label("Search chats").clear()
    tab.button("Delete “Pears”").dblclick()
    tab.reload()
    expect(titles(tab)).to_have_text(["Apples"])


def test_a_reply_runs_on_in_a_chat_that_is_left_and_ends_with_one_that_is_deleted(tab, front):
    front.ranks.ending = "hang"
    tab.send("Slow")
    expect(tab.answers).to_have_text("Hello there.")
    tab.button("New chat").click()
    front.ranks.ending = "stop"
    tab.ask("Quick")
    assert turns(front) == [("user", "Quick")] and not front.ranks.cancels
    tab.button("Delete “Slow”").click()
    wait_until(lambda: front.ranks.cancels)
    expect(titles(tab)).to_have_text(["Quick"])


def test_two_tabs_add_to_one_chat_and_neither_erases_the_others_part(tab, front):
    other = Tab(tab.page.context.new_page()).open(front.url)
    front.ranks.ending = "hang"
    tab.send("Here")
    expect(tab.answers).to_have_text("Hello there.")
    front.ranks.script, front.ranks.ending = "Over there.", "stop"
    titles(other).click()
    other.ask("There")
    expect(tab.answers.last).to_have_text("Over there.")
    tab.button("Stop").click()
    for each in (tab, other):
        expect(each.answers).to_have_text(["Hello there.", "Over there."])

    tab.page.get_by_role("button", name="Retry").first.click()
    expect(tab.answers).to_have_text(["Over there."])
    tab.button("Previous version").click()
    expect(tab.questions).to_have_text(["Here", "There"])


def test_a_browser_that_saves_nothing_says_so_and_still_chats(new_tab, front):
    tab = new_tab()
    tab.page.add_init_script("indexedDB.open = () => { throw new DOMException('Access is denied.') }")
    tab.open(front.url).ask("Hi")
    expect(tab.toast).to_contain_text("not saving your chats: Access is denied.")
    expect(tab.answers).to_have_text("Hello there.")
