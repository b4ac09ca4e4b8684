import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.page.driving import PATIENCE_MS, Tab
from tests.server.conftest import front, model, shared_front  # noqa: F401

# The headless shell opens a profile in under half the time.
CHROMIUM = shutil.which("chromium-headless-shell") or shutil.which("chromium") or shutil.which("chromium-browser")


@pytest.fixture(scope="package")  # and no longer: while Playwright runs, `asyncio.run` fails in this thread
def browser():
    if not CHROMIUM:
        pytest.skip("needs chromium on PATH")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def new_tab(browser):
    """Makes a tab in a fresh profile. No script may fail in it, and it may ask nothing of any other server."""
    tabs = []

    def make(**options):
        tabs.append(Tab(browser.new_context(**{"viewport": {"width": 1280, "height": 720}} | options).new_page()))
        return tabs[-1]

    yield make
    for tab in tabs:
        tab.page.context.close()
    assert not any(tab.faults or len(tab.origins) > 1 for tab in tabs), [(tab.faults, tab.origins) for tab in tabs]


@pytest.fixture
def tab(new_tab, front):  # noqa: F811
    return new_tab().open(front.url)
