"""Sleep loses nothing, and a wake succeeds on every rank or on none."""

import shutil
import threading

import pytest

from htserve.cuda.memory import OutOfMemory
from htserve.errors import UserError
from htserve.hibernate import swap
from tests.hibernate.rig import Rig, files_in, flip_bit

SPLIT = (2, 1, 1)


def taken(*_):
    raise OutOfMemory("Another program holds the memory.")


@pytest.mark.parametrize("action", ["sleep", "hibernate"])
def test_memory_is_freed_and_comes_back(model, folder, action):
    rig = Rig(model, folder if action == "hibernate" else None, SPLIT)
    weights, cache = rig.weights, rig.converse(seed=1)
    rig.order(action)
    assert rig.resident == {False}
    rig.wake()
    assert (rig.resident, rig.weights, rig.cache()) == ({True}, weights, cache)


def test_a_wake_does_not_wait_for_the_swapped_cache_to_be_freed_and_the_next_sleep_does(model, monkeypatch):
    rig, may_close, events, close = Rig(model, None), threading.Event(), [], swap.SwappedCache.close

    def close_late(swapped):
        may_close.wait(10)
        close(swapped)
        events.append("freed")

    cache = rig.converse(seed=1)
    rig.order("sleep")
    monkeypatch.setattr(swap.SwappedCache, "close", close_late)
    monkeypatch.setattr(swap, "available_host_bytes", lambda: events.append("measured") or 1 << 40)
    rig.wake()
    assert rig.cache() == cache and not events
    threading.Timer(0.1, may_close.set).start()
    rig.order("sleep")
    assert events == ["freed", "measured"]


def test_a_wake_whose_weights_fail_keeps_the_cache_for_the_next(model, monkeypatch):
    rig = Rig(model, None, SPLIT)
    cache = rig.converse(seed=1)
    rig.order("sleep")
    with monkeypatch.context() as patch, pytest.raises(UserError, match="Another program"):
        patch.setattr("htserve.runtime.loader.load_weights", taken)
        rig.wake()
    rig.wake()
    assert rig.cache() == cache


def test_a_preload_takes_only_the_weights_and_spares_the_wake_their_loading(model, monkeypatch):
    rig = Rig(model, None, SPLIT)
    weights, cache = rig.weights, rig.converse(seed=1)
    rig.order("sleep")
    with monkeypatch.context() as patch, pytest.raises(UserError, match="Another program"):
        patch.setattr(rig.memories[2].weights, "acquire", taken)
        rig.preload()
    assert rig.resident == {False}
    rig.preload()
    assert not any(it.resident for m in rig.memories for it in (m.workspace, m.pages, m.slots))
    monkeypatch.delattr("htserve.runtime.loader.load_weights")
    rig.wake()
    assert (rig.resident, rig.weights, rig.cache()) == ({True}, weights, cache)


def test_one_card_that_is_taken_keeps_all_asleep_until_it_is_free(model, monkeypatch):
    rig = Rig(model, None, SPLIT)
    weights, cache = rig.weights, rig.converse(seed=1)
    rig.order("sleep")
    with monkeypatch.context() as patch, pytest.raises(UserError, match="Another program"):
        patch.setattr(rig.memories[2].pages, "acquire", taken)
        rig.wake()
    assert rig.resident == {False}
    rig.wake()
    assert (rig.weights, rig.cache()) == (weights, cache)


def test_a_card_that_is_partly_taken_wakes_with_a_smaller_cache(model, monkeypatch):
    """As under WSL2, it shows more as free than it gives."""
    rig = Rig(model, None, SPLIT, max_total_tokens=200 * 64)
    weights, (pages, slots), full = rig.weights, rig.converse(seed=1, n_pages=150), rig.memories[1]
    acquire, page_bytes = full.pages.acquire, rig.plan.ranks[1].page_bytes
    rig.order("sleep")
    with monkeypatch.context() as patch:
        patch.setattr(
            full.pages, "acquire", lambda n_bytes: acquire(n_bytes) if n_bytes <= 100 * page_bytes else taken()
        )
        patch.setattr(full, "n_affordable_pages", lambda: 112)
        rig.wake()
    assert [len(memory.page_rows) for memory in rig.memories] == [98] * 3
    assert (rig.weights, rig.cache()) == (weights, (pages[:98], slots))
    assert "holds 6,272 of 12,800 tokens until the next wake. 6,272 of 9,600 cached tokens are kept" in rig.log
    rig.order("sleep")
    rig.wake()
    assert [len(memory.page_rows) for memory in rig.memories] == [200] * 3
    assert rig.cache() == (pages[:98], slots)


def test_ranks_that_share_their_memory_share_what_is_left_of_it(model, monkeypatch):
    rig = Rig(model, None, SPLIT)
    free = (256 << 20) + 70 * sum(rank.page_bytes for rank in rig.plan.ranks)
    monkeypatch.setattr("htserve.runtime.memory.available_host_bytes", lambda: free)
    assert [memory.n_affordable_pages() for memory in rig.memories] == [70] * 3


@pytest.mark.parametrize("change", [flip_bit, lambda path: path.unlink()])
def test_a_model_that_changed_during_sleep_is_refused_unless_it_is_parked(model, folder, change):
    plain, parking = Rig(model, None, SPLIT), Rig(model, folder, SPLIT)
    weights = parking.weights
    plain.order("sleep")
    parking.order("hibernate")
    change(model)
    with pytest.raises(UserError, match="Restart the server"):
        plain.wake()
    assert plain.resident == {False}
    parking.wake()
    assert parking.weights == weights


def test_a_server_that_could_not_wake_stays_awake_until_it_has_parked(model, folder):
    rig = Rig(model, folder, SPLIT)
    weights = rig.weights
    model.unlink()
    with pytest.raises(UserError, match="stays awake"):
        rig.order("sleep")
    assert rig.resident == {True}
    rig.order("park")
    rig.order("sleep")
    rig.wake()
    assert rig.weights == weights


@pytest.mark.parametrize("harm", [lambda folder: flip_bit(files_in(folder, "*.weights")[0]), shutil.rmtree])
def test_a_snapshot_harmed_during_sleep_costs_nothing(model, folder, harm):
    rig = Rig(model, folder)
    weights, cache = rig.weights, rig.converse(seed=1)
    rig.order("hibernate")
    harm(folder)
    rig.wake()
    assert (rig.weights, rig.cache()) == (weights, cache)


@pytest.mark.parametrize("action", ["sleep", "hibernate"])
def test_a_sleeping_server_parks(model, folder, action):
    rig = Rig(model, folder, SPLIT)
    weights, cache = rig.weights, rig.converse(seed=1)
    rig.order(action)
    rig.order("hibernate")
    rig.order("park")
    assert rig.resident == {False}
    after = Rig(model, folder, SPLIT)
    assert (after.boot, after.weights, after.cache()) == ("restored", weights, cache)


def test_with_its_card_taken_it_still_parks_the_conversations(model, folder, monkeypatch):
    rig = Rig(model, folder, SPLIT)
    weights, cache = rig.weights, rig.converse(seed=1)
    rig.order("sleep")
    monkeypatch.setattr(rig.memories[1].weights, "acquire", taken)
    rig.order("park")
    after = Rig(model, folder, SPLIT)
    assert (after.boot, after.weights, after.cache()) == ("cold", weights, cache)


def test_short_host_memory_keeps_the_most_valuable_part(model, monkeypatch):
    rig = Rig(model, None, SPLIT)
    pages, slots = rig.converse(seed=1, n_pages=6, n_slots=4)
    needed = sum(6 * rank.page_bytes + 4 * rank.slot_bytes for rank in rig.plan.ranks)
    monkeypatch.setattr(swap, "available_host_bytes", lambda: needed)
    rig.order("sleep")
    rig.wake()
    assert rig.cache() == (pages[:3], slots[:2])
    assert "Host memory is short" in rig.log
