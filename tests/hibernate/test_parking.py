"""However parking ends, the folder holds a whole snapshot: the previous one or the new one."""

import asyncio
import errno
import itertools
import os
import resource
import signal
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta

import pytest
import torch
from filelock import FileLock
from msgspec.structs import replace

from htserve.engine.journal import Journal, ModelLog
from htserve.errors import UserError
from htserve.hibernate import store
from htserve.hibernate.retention import cuts
from htserve.hibernate.store import Store
from htserve.planning.plan import Parking
from tests.distributed.ranks import run_ranks
from tests.hibernate.rig import Rig, files_in


@contextmanager
def at_write(n, act):
    """Calls `act` in place of the nth call that changes the disk."""
    counter = itertools.count()

    def guarded(call):
        return lambda *args, **options: act() if next(counter) == n else call(*args, **options)

    with pytest.MonkeyPatch.context() as patch:
        for name in "open", "mkdir", "pwritev", "fsync", "replace", "unlink":
            patch.setattr(os, name, guarded(getattr(os, name)))
        yield counter


def is_tidy(folder):
    named = {blob.name for manifest in Store(folder).manifests() for blob in manifest.blobs}
    return {path.name for path in files_in(folder)} == named | {"manifest.json"}


def kill_at_every_stage(_, model, root, ratio, first_time):
    """Which cache a restart finds after each kill. It forks, so it runs in a process of its own."""
    torch.set_num_threads(1)
    found, killed = [], True
    while killed:
        stage = len(found)
        folder = root / str(stage)
        rig = Rig(model, folder, ratio)
        caches = {"none": ([], [])}
        if not first_time:
            caches["old"] = rig.converse(seed=1)
            rig.order("park")
        caches["new"] = rig.converse(seed=2)
        if not (child := os.fork()):
            try:
                torch.set_num_threads(1)  # rebuilds torch's pool after the fork, which the ranks would race to do
                with at_write(stage, lambda: os.kill(os.getpid(), signal.SIGKILL)):
                    rig.order("park")
            except Exception:
                traceback.print_exc()
            finally:
                os._exit(0)
        killed = os.WIFSIGNALED(os.waitpid(child, 0)[1])
        after = Rig(model, folder, ratio)
        found += [name for name, cache in caches.items() if cache == after.cache()]
        assert len(found) == stage + 1 and after.weights == rig.weights
        assert after.boot == ("cold" if found[-1] == "none" else "restored")
        after.order("park")
        assert is_tidy(folder)
    return found


@pytest.mark.slow
@pytest.mark.parametrize(("ratio", "earlier"), [((1,), "none"), ((2, 1), "old")])
def test_a_kill_at_any_stage(model, tmp_path, ratio, earlier):
    (found,) = run_ranks(1, kill_at_every_stage, model, tmp_path, ratio, earlier == "none")
    assert [name for name, _ in itertools.groupby(found)] == [earlier, "new"]
    assert found.count(earlier) > 10


def no_space():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_disk_that_is_full_at_any_stage(model, folder):
    rig = Rig(model, folder, (2, 1))
    published = rig.converse(seed=0)
    rig.order("park")
    n_refused = 0
    for stage in itertools.count():
        cache = rig.converse(seed=stage + 1)
        with at_write(stage, no_space) as n_calls:
            try:
                rig.order("hibernate")
            except UserError as error:
                assert "No space left on device" in str(error)
                allowed, n_refused = [published, cache], n_refused + 1
            else:
                allowed = [cache]
                rig.wake()
        assert (rig.resident, rig.cache()) == ({True}, cache)
        after = Rig(model, folder, (2, 1))
        published = after.cache()
        assert after.boot == "restored" and published in allowed
        if next(n_calls) <= stage:
            break
    assert n_refused > 10 and is_tidy(folder)


def test_a_write_that_the_system_cuts_short_leaves_nothing_behind(model, folder):
    rig = Rig(model, folder)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (rig.plan.ranks[0].layout.n_bytes - 1, limits[1]))
    try:
        with pytest.raises(UserError, match="Cannot park"):
            rig.order("hibernate")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (rig.resident, list(folder.glob("snapshot-*"))) == ({True}, [])


def test_parked_weights_are_not_written_again(model, folder):
    Rig(model, folder).order("park")
    before = [(path, path.stat().st_mtime_ns) for path in files_in(folder, "*.weights")]
    Rig(model, folder).order("hibernate")
    assert [(path, path.stat().st_mtime_ns) for path in files_in(folder, "*.weights")] == before


def test_two_servers_on_one_folder(model, folder):
    rigs = [Rig(model, folder, (2, 1)) for _ in range(2)]
    caches = [rig.converse(seed) for seed, rig in enumerate(rigs)]

    def cycle(rig):
        for _ in range(5):
            rig.order("hibernate")
            rig.wake()
        return rig.cache()

    with ThreadPoolExecutor() as threads:
        assert list(threads.map(cycle, rigs)) == caches
    after = Rig(model, folder, (2, 1))
    assert after.boot == "restored" and after.cache() in caches and is_tidy(folder)


def test_a_lock_that_is_never_given_up_is_reported(model, folder, monkeypatch):
    rig = Rig(model, folder, (1, 1))
    monkeypatch.setattr(store, "LOCK_SECONDS", 0)
    with (
        FileLock(folder / store.LOCK),
        pytest.raises(UserError, match=r": another server has been parking there for 0 s\. What"),
    ):
        rig.order("hibernate")


def with_room_for(n_snapshots, folder):
    return {"parking": Parking(budget_bytes=int((n_snapshots + 0.5) * Store(folder).parked()[0].n_bytes))}


def test_old_snapshots_are_pruned_and_the_users_files_stay(model, folder, tmp_path):
    Rig(model, folder, cards=["GPU-0"]).order("park")
    (oldest,) = folder.glob("snapshot-*")
    (weights,) = files_in(folder, "*.weights")
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (folder / "snapshot-mine").mkdir()
    (folder / f"snapshot-{'0' * 32}").symlink_to(elsewhere)
    theirs = [folder / weights.name, oldest / "my.weights", folder / "snapshot-mine" / weights.name]
    for path in [*theirs, elsewhere / weights.name]:
        path.write_text("mine")
    for card in range(1, 5):
        Rig(model, folder, cards=[f"GPU-{card}"], changes=with_room_for(3, folder)).order("park")
    assert [parked.cards for parked in Store(folder).parked()] == [[f"GPU-{i}"] for i in (4, 3, 2)]
    assert all(path.read_text() == "mine" for path in [*theirs, elsewhere / weights.name])
    assert [path.name for path in oldest.iterdir()] == ["my.weights"]


def test_the_log_names_the_snapshot_that_parking_evicts(model, folder, caplog):
    async def park(card):
        async with Journal(16, Store(folder), ModelLog()).recording("shutdown"):
            Rig(model, folder, cards=[f"GPU-{card}"], changes=with_room_for(2, folder) if card else None).order("park")
        return caplog.text.count("Evicted the snapshot of model.gguf")

    caplog.set_level("INFO", "htserve")
    assert [asyncio.run(park(card)) for card in range(3)] == [0, 0, 1]


def parked_with(model, folder, card, n_pages, **parking):
    rig = Rig(model, folder, cards=[card], changes={"parking": Parking(**parking)})
    cache = rig.converse(seed=n_pages, n_pages=n_pages, n_slots=1)
    rig.order("park")
    return cache


def test_over_the_budget_weights_go_before_any_conversation(model, folder):
    cache = parked_with(model, folder, "GPU-main", 6)
    budget = with_room_for(1, folder)["parking"].budget_bytes
    parked_with(model, folder, "GPU-other", 1, budget_bytes=budget)
    assert [path.name.split(".")[0] for path in files_in(folder, "*.weights")] == ["GPU-other"]
    assert sum(parked.n_bytes for parked in Store(folder).parked()) <= budget
    rig = Rig(model, folder, cards=["GPU-main"])
    assert (rig.boot, rig.cache()) == ("cold", cache)


def test_passing_models_do_not_evict_the_main_ones_conversations(model, folder):
    cache = parked_with(model, folder, "GPU-main", 12, weights=False)
    parked_with(model, folder, "GPU-0", 1, weights=False)
    budget = sum(parked.n_bytes for parked in Store(folder).parked()) + 100
    for card in range(1, 4):
        parked_with(model, folder, f"GPU-{card}", 1, weights=False, budget_bytes=budget)
    assert [parked.cards for parked in Store(folder).parked()] == [["GPU-3"], ["GPU-main"]]
    assert not files_in(folder, "*.weights")
    assert Rig(model, folder, cards=["GPU-main"]).cache() == cache


@pytest.mark.parametrize(("n_days", "loser"), [(13, "GPU-small"), (15, "GPU-large")])
def test_four_times_the_tokens_outweigh_two_weeks_of_age(model, folder, n_days, loser):
    for card, n_pages in ("GPU-large", 12), ("GPU-small", 3):
        parked_with(model, folder, card, n_pages, weights=False)
    small, large = Store(folder).manifests()
    large = replace(large, parked_at=large.parked_at - timedelta(days=n_days))
    assert [identity.cards for identity in cuts([small, large], large.n_bytes)] == [(loser,)]
