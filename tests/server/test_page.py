"""The page, in headless Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.scripted import scripted_front, wait_until

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
MARKUP = '<img src="x" onerror="document.title = 1"> <b>bold</b>'

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")


def test_chat_gauges_and_buttons_behind_a_key(model):
    expect.set_options(timeout=60_000)
    with scripted_front(model, api_key="secret") as front, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        page = browser.new_page(http_credentials={"username": "", "password": "secret"})
        requested, faults = [], []
        page.on("request", lambda request: requested.append(request.url))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: faults.append(message.text))
        page.goto(front.url)

        def say(text):
            expect(page.locator("#send")).to_have_text("Send")
            page.get_by_label("Message").fill(text)
            page.get_by_label("Message").press("Enter")

        front.ranks.script = f"<think>\n{MARKUP}\n</think>\n\n{MARKUP}"
        say(MARKUP)
        for kind in ("user", "thought", "answer"):
            expect(page.locator(f".{kind}")).to_have_text(MARKUP)
        expect(page.locator("#log img, #log b")).to_have_count(0)
        expect(page.locator("#acceptance")).to_have_text("70%")
        widths = page.locator(".bar i").evaluate_all("parts => parts.map(part => parseFloat(part.style.width))")
        assert sum(widths) == pytest.approx(100, abs=0.1), "the bar shows every part of the budget"

        front.ranks.script, front.ranks.ending = "Still going", "hang"
        say("And then?")
        expect(page.locator(".answer").last).to_have_text("Still going")
        assert f"assistant\n{MARKUP}<|im_end|>" in front.prompt
        page.get_by_role("button", name="Stop").click()
        wait_until(lambda: front.ranks.cancels)

        for button, state in (("Sleep", "asleep"), ("Wake", "ready")):
            page.get_by_role("button", name=button).click()
            expect(page.locator("#state")).to_have_text(state)
        assert not faults and all(url.startswith(front.url) for url in requested)
