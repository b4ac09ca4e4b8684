"""The view of the cards, the cache and the speed."""

import pytest
from playwright.sync_api import expect

from htserve.messages import Control, Load

GIB = 2**30


def show(tab, front, **fields):
    """Has /status say this, as of a rig that is not here."""
    status = front.http.get("/status").json() | fields
    tab.page.route("**/status", lambda route: route.fulfill(json=status))
    return status


def rows(tab):
    table = tab.page.locator("#memory table")
    expect(table).to_be_visible()
    cells = table.evaluate("table => [...table.rows].map(row => [...row.cells].map(cell => cell.innerText))")
    return {label: figures for label, *figures in cells}


def test_three_cards_with_offload(new_tab, front):
    def rank(index, name, gibs):
        budget = {"weights": gibs / 4, "kv": 1, "new_part": 0.5, "states": 0, "reserve": 1, "expert_cache": gibs / 2}
        return {
            "index": index, "name": name, "card_bytes": gibs * GIB, "host_bytes": index * 6 * GIB,
            "budget": {part: size * GIB for part, size in budget.items()},
            "gauges": {"used_bytes": (gibs - 1) * GIB, "utilization": 0.8, "celsius": 60 + index, "watts": None},
        }  # fmt: skip

    tab = new_tab()
    ranks = [rank(0, "RTX 5090", 32), rank(1, "RTX 3090", 24), rank(2, "RTX 3060", 12)]
    show(tab, front, ranks=ranks, offload={"hit_rate": 0.93, "fetched_bytes": 5 * GIB})
    tab.open(front.url)
    assert rows(tab) == {
        "": ["0", "1", "2"],
        "Weights": ["8.0 GiB", "6.0 GiB", "3.0 GiB"],
        "Expert cache": ["16.0 GiB", "12.0 GiB", "6.0 GiB"],
        "KV cache": ["1.0 GiB"] * 3,
        "New part": ["512 MiB"] * 3,
        "Reserve": ["1.0 GiB"] * 3,
        "In pinned RAM": ["\N{EN DASH}", "6.0 GiB", "12.0 GiB"],
    }
    card = tab.page.locator(".card", has_text="RTX 3090")
    expect(card).to_contain_text("20.5 GiB of 24.0 GiB")
    expect(card.locator(".gauges small")).to_have_text(["23.0 GiB in use", "80% busy · 61 °C"])
    shares = card.locator(".bar i").evaluate_all(
        "all => all.map(part => part.offsetWidth / part.parentNode.offsetWidth)"
    )
    assert shares == pytest.approx([gibs / 24 for gibs in (6, 12, 1, 0.5, 1)], abs=0.01)
    expect(tab.figure("Expert hit rate")).to_have_text("93%")
    expect(tab.figure("Fetched in all")).to_have_text("5.0 GiB")


def test_the_cache_is_shown_as_used_and_total(tab, front, monkeypatch):
    plan = front.engine.plan
    monkeypatch.setattr(front.engine, "load", Load(running=2, used_pages=3, cached_pages=5, drafted=10, accepted=7))
    held, total = 8 * plan.page_tokens, plan.n_pages * plan.page_tokens
    expect(tab.page.locator("#cache .headline")).to_have_text(f"{held:,} of {total:,}")
    expect(tab.figure("In use")).to_have_text(f"{3 * plan.page_tokens:,}")
    expect(tab.figure("Running")).to_have_text("2")
    expect(tab.figure("Drafts accepted")).to_have_text("70%")
    expect(tab.page.locator("#offload")).to_have_count(0)
    assert "Weights" in rows(tab) and "In pinned RAM" not in rows(tab)


def test_speed_is_charted_and_a_restart_leaves_a_gap(new_tab, front):
    tab = new_tab()
    status = show(tab, front, tokens={"prompt": 0, "cached": 0, "generated": 0})
    tab.page.clock.install(time=0)
    tab.page.clock.pause_at(3600)
    tab.open(front.url)
    for generated, speed in [(100, "50"), (400, "150"), (10, "\N{EN DASH}"), (50, "20")]:
        status["tokens"]["generated"] = generated
        tab.page.clock.fast_forward(2000)
        expect(tab.page.locator("#speed b")).to_have_text(speed)
    expect(tab.page.locator("#speed h2")).to_contain_text("peak 150")
    expect(tab.page.locator("#speed polyline")).to_have_count(2)


def test_loading_and_snapshots(new_tab, front):
    tab = new_tab()
    parked = {"model": "big", "parked_at": "2026-01-02T03:04:05Z", "n_bytes": 17 * GIB, "cached_tokens": 12345}
    show(tab, front, state="loading", loading={"stage": "weights", "fraction": 0.4}, parked=[parked])
    tab.open(front.url, state="weights 40%")
    expect(tab.page.locator(".card", has_text="big")).to_contain_text("17.0 GiB · 12,345 tokens cached")
    expect(tab.button("Sleep")).to_be_disabled()


def test_sleep_during_a_reply_says_what_it_waits_for(tab, front, monkeypatch):
    send, held = front.ranks.send, []

    def as_real_ranks_do(message):
        """Sleeps only once the request is over, which here is with its Cancel."""
        if isinstance(message, Control) and not front.ranks.cancels:
            return held.append(message)
        for each in (message, *held):
            send(each)
        return held.clear()

    monkeypatch.setattr(front.ranks, "send", as_real_ranks_do)
    front.ranks.ending = "hang"
    tab.send("Hi")
    expect(tab.answers).to_have_text("Hello there.")
    monkeypatch.setattr(front.engine, "load", Load(running=1))
    tab.button("Sleep").click()
    expect(tab.state).to_have_text("going to sleep")
    expect(tab.page.locator("#power-note")).to_have_text("Letting 1 request finish first.")
    tab.button("Stop").click()
    expect(tab.state).to_have_text("asleep")
    tab.button("Wake").click()
    expect(tab.state).to_have_text("ready")


def test_a_refusal_to_hibernate_is_shown(tab):
    tab.button("Hibernate").click()
    expect(tab.page.locator("#power-note")).to_contain_text("--hibernate-dir")
