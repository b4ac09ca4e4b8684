"""A server that wants a key, stops or freezes."""

import base64
import threading
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from tests.page.driving import turns
from tests.server.scripted import scripted_front

pytestmark = pytest.mark.slow

KEY = "sé€cret"


def unlock(tab, key):
    expect(tab.page.get_by_label("API key")).to_be_focused()
    tab.page.keyboard.insert_text(key)
    tab.page.keyboard.press("Enter")


def test_the_page_asks_for_the_key_and_remembers_it(new_tab, model):
    with scripted_front(model, api_key=KEY) as front:
        tab = new_tab().open(front.url, state="locked")
        expect(tab.page.get_by_role("alert")).to_have_text("This server needs its API key.")
        unlock(tab, "guess")
        expect(tab.page.get_by_role("alert")).to_contain_text("Wrong key")
        unlock(tab, KEY)
        expect(tab.box).to_be_focused()
        tab.reload()
        front.ranks.script = "*Welcome*"
        tab.ask("Hi")
        expect(tab.answers.locator("em")).to_have_text("Welcome")


def test_a_question_sent_without_the_key_points_to_its_field(new_tab, model):
    with scripted_front(model, api_key=KEY) as front:
        tab = new_tab().open(front.url, state="locked")
        tab.ask("Hi")
        expect(tab.page.locator(".reply .error")).to_contain_text("Enter it at the top of the page")


def test_basic_authentication_needs_no_typing(new_tab, model):
    with scripted_front(model, api_key=KEY) as front:
        from_a_proxy = {"Authorization": "Basic " + base64.b64encode(f"me:{KEY}".encode()).decode()}
        for tab in (
            new_tab(extra_http_headers=from_a_proxy).open(front.url),
            new_tab().open(front.url.replace("//", f"//me:{KEY}@")),
        ):
            tab.ask("Hi")
            tab.reload()
            expect(tab.answers).to_have_text("Hello there.")


def test_a_server_that_stops_and_comes_back_with_a_key(new_tab, model):
    with scripted_front(model) as front:
        tab = new_tab().open(front.url)
        expect(tab.figure("Running")).to_have_text("0")
    expect(tab.state).to_have_text("unreachable")
    expect(tab.page.locator("#banner")).to_contain_text("cannot be reached")
    expect(tab.figure("Running")).not_to_have_text("0")
    expect(tab.page.locator("#speed b")).not_to_have_text("0")
    expect(tab.button("Sleep")).to_be_disabled()
    for question in ("First", "Second"):
        tab.ask(question)
        expect(tab.page.locator(".reply .error").last).to_have_text("The connection to the server failed.")

    with scripted_front(model, api_key=KEY, port=urlsplit(front.url).port) as front:
        expect(tab.state).to_have_text("locked")
        unlock(tab, KEY)
        expect(tab.page.locator("#banner")).to_be_hidden()
        tab.button("Retry").click()
        expect(tab.answers.last).to_have_text("Hello there.")
        assert turns(front) == [("user", "First"), ("user", "Second")]


def test_a_frozen_server_is_not_called_ready(tab, front, monkeypatch):
    thawed, meter = threading.Event(), front.service.meter
    monkeypatch.setattr(type(meter), "tokens", property(lambda _, tokens=meter.tokens: thawed.wait() and tokens))
    try:  # the next /status blocks the server's event loop
        expect(tab.state).to_have_text("not answering")
        expect(tab.page.locator("#banner")).to_contain_text("not answering")
        expect(tab.figure("Running")).not_to_have_text("0")
        tab.send("Anyone there?")
        expect(tab.page.locator(".reply")).to_contain_text("Waiting for the server")
    finally:
        thawed.set()
    expect(tab.answers).to_have_text("Hello there.")
    expect(tab.state).to_have_text("ready")


def test_a_stream_that_breaks_off_does_not_look_finished(tab):
    half = 'data: {"choices": [{"delta": {"content": "Half"}}]}\n\n'
    tab.page.route("**/v1/chat/completions", lambda route: route.fulfill(body=half))
    tab.ask("Hi")
    expect(tab.answers).to_have_text("Half")
    expect(tab.page.get_by_role("alert")).to_have_text("The connection to the server failed.")
