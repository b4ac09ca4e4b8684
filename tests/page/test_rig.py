"""The view of the cards, the cache and the speed."""

import pytest
from msgspec.structs import asdict
from playwright.sync_api import expect

from htserve.messages import Control, Fetched, Load
from htserve.planning import Options, make_plan, parse_cards
from htserve.server.gauges import Gauges
from tests.builders.synthetic import QWEN_35B_A3B

pytestmark = pytest.mark.slow

GIB = 2**30
BAR_SHARES = """memory => [...memory.querySelectorAll(".bar")]
    .map(bar => [...bar.children].map(part => part.offsetWidth / bar.offsetWidth))"""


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


def n_bytes(figure):
    number, _, unit = figure.partition(" ")
    return float(number) * {"KiB": 2**10, "MiB": 2**20, "GiB": GIB}[unit] if unit else 0


def test_three_cards_with_offload(new_tab, front, header, monkeypatch):
    cards = parse_cards("RTX 3070,RTX 3060,RTX 4060:6144")
    plan = make_plan(header(shape=QWEN_35B_A3B), cards, Options(rank_tp_ratio=(1, 1, 1)))
    assert any(rank.offload.host_bytes and rank.budget.expert_cache for rank in plan.ranks)
    monkeypatch.setattr(front.supervisor, "plan", plan)
    monkeypatch.setattr(front.supervisor.readings, "fetched", Fetched(n_chosen=100, n_missed=7, n_bytes=5 * GIB))
    monkeypatch.setattr(front.ranks, "pids", (1, 2, 3))
    monkeypatch.setattr("htserve.server.status.read_gauges", lambda uuid: Gauges(5 * GIB, 0.8, int(uuid[-1]), None))
    tab = new_tab().open(front.url)

    table = rows(tab)
    assert table.pop("") == ["0", "1", "2"]
    for rank in plan.ranks:
        shown = {label.lower(): n_bytes(figures[rank.index]) for label, figures in table.items()}
        assert shown.pop("in pinned ram") == pytest.approx(rank.offload.host_bytes, rel=0.05)
        planned = {"kv cache" if part == "kv" else part.replace("_", " "): n for part, n in asdict(rank.budget).items()}
        assert dict.fromkeys(planned, 0) | shown == pytest.approx(planned, rel=0.05, abs=2**19)

        card = tab.page.locator(".card", has_text=rank.card.name)
        expect(card).to_contain_text(f"{rank.budget.total / GIB:.1f} GiB of {rank.card.total_bytes / GIB:.1f} GiB")
        expect(card.locator(".gauges small")).to_have_text(["5.0 GiB in use", f"80% busy · {rank.card.index} °C"])
        shares = [planned[part] / rank.card.total_bytes for part in shown]
        assert tab.page.locator("#memory").evaluate(BAR_SHARES)[rank.index] == pytest.approx(shares, abs=0.01)
    expect(tab.figure("Expert hit rate")).to_have_text("93%")
    expect(tab.figure("Fetched in all")).to_have_text("5.0 GiB")


def test_the_cache_is_shown_as_used_and_total(tab, front, monkeypatch):
    plan = front.engine.plan
    monkeypatch.setattr(
        front.supervisor.readings, "_latest", Load(running=2, used_pages=3, cached_pages=5, drafted=10, accepted=7)
    )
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
    monkeypatch.setattr(front.supervisor.readings, "_latest", Load(running=1))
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
