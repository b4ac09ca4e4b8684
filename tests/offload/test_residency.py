"""Sleep and snapshots with weights in host memory."""

import pytest
from msgspec.structs import replace

from htserve.cuda import pinned
from htserve.distributed import Communicator
from htserve.errors import UserError
from htserve.hibernate.model_files import ModelFiles
from htserve.hibernate.swap import SwappedCache
from htserve.runtime import loader, memory, residency
from htserve.runtime.memory import Memory
from htserve.runtime.residency import Residency
from htserve.scheduling.image import CacheImage
from tests.driving import plan_for
from tests.offload.spilling import spilling


class Rank:
    def __init__(self, plan, gpu, folder):
        self.memory = Memory(plan, plan.ranks[0], gpu)
        self.residency = Residency(plan, ModelFiles(plan.files), self.memory, Communicator.solo(), gpu, folder, print)
        self.boot, _ = self.residency.boot()

    @property
    def weights(self):
        return b"".join(tensor.cpu().numpy().tobytes() for tensor in self.memory.buffer.tensors)


@pytest.fixture
def plans(sparse, gpu):
    resident = plan_for(sparse, gpu)
    return resident, spilling(resident, 1.0)


@pytest.mark.parametrize("order", [1, -1])
def test_one_snapshot_serves_with_and_without_offload(plans, gpu, tmp_path, order):
    first_plan, second_plan = plans[::order]
    first = Rank(first_plan, gpu, tmp_path)
    first.residency.park(CacheImage())
    second = Rank(second_plan, gpu, tmp_path)
    assert (first.boot, second.boot) == ("cold", "restored")
    assert first.weights == second.weights == Rank(second_plan, gpu, None).weights


@pytest.mark.parametrize(
    ("action", "spare_ram", "stays_pinned"),
    [("sleep", 1 << 40, True), ("sleep", 0, False), ("hibernate", 1 << 40, False)],
)
def test_host_memory_stays_through_sleep_while_ram_allows(
    plans, gpu, tmp_path, monkeypatch, action, spare_ram, stays_pinned
):
    rank = Rank(plans[1], gpu, tmp_path)
    weights = rank.weights
    monkeypatch.setattr(residency, "available_host_bytes", lambda: spare_ram)
    getattr(rank.residency, action)(CacheImage())
    assert not rank.memory.weights.resident
    assert rank.memory.pinned.resident == bool(rank.memory.pinned.tensor.any()) == stays_pinned
    rank.residency.wake()
    assert rank.weights == weights


def test_ram_that_was_taken_meanwhile_is_refused_and_a_later_wake_works(plans, gpu, tmp_path, monkeypatch):
    rank = Rank(plans[1], gpu, tmp_path)
    weights = rank.weights
    rank.residency.hibernate(CacheImage())
    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"GiB of RAM, and only 0\.0 GiB are available"):
        patch.setattr(memory, "available_host_bytes", lambda: 1000)
        rank.residency.wake()
    rank.residency.wake()
    assert rank.weights == weights


def test_a_rank_that_has_unpinned_its_weights_sleeps_even_if_its_cache_cannot_be_copied(plans, gpu, monkeypatch):
    rank = Rank(plans[1], gpu, None)
    weights, in_memory = rank.weights, SwappedCache.in_memory

    def fail_once(cache):
        monkeypatch.setattr(SwappedCache, "in_memory", in_memory)
        raise OSError("Cannot allocate memory")

    monkeypatch.setattr(SwappedCache, "in_memory", fail_once)
    monkeypatch.setattr(residency, "available_host_bytes", lambda: 0)
    rank.residency.sleep(CacheImage())
    assert not rank.memory.weights.resident
    assert rank.residency.wake() == CacheImage() and rank.weights == weights


def test_a_failed_wake_or_a_park_in_sleep_leaves_the_ram_free(plans, gpu, tmp_path, monkeypatch):
    rank = Rank(plans[1], gpu, tmp_path)
    weights = rank.weights
    monkeypatch.setattr(residency, "available_host_bytes", lambda: 0)
    rank.residency.sleep(CacheImage())
    with monkeypatch.context() as patch, pytest.raises(UserError):
        patch.setattr(loader, "load_weights", lambda *arguments: (tmp_path / "missing").stat())
        rank.residency.wake()
    assert not rank.memory.pinned.resident
    rank.residency.park(None)
    assert not rank.memory.pinned.resident
    rank.residency.wake()
    assert rank.weights == weights


def test_a_wake_needs_the_ram_of_all_ranks_together(plans, gpu, tmp_path, monkeypatch):
    rank = Rank(plans[1], gpu, tmp_path)
    rank.residency.hibernate(CacheImage())
    monkeypatch.setattr(rank.memory, "_plan", replace(plans[1], ranks=plans[1].ranks * 2))
    monkeypatch.setattr(memory, "available_host_bytes", lambda: plans[1].ranks[0].offload.host_bytes + 1)
    with pytest.raises(UserError, match="GiB of RAM"):
        rank.residency.wake()


@pytest.mark.gpu
def test_a_limit_on_pinning_is_found_and_named(header, gpu, monkeypatch):
    plan = spilling(plan_for(header(n_layers=8).files[0], gpu), 0.5)
    pin = pinned.PinnedRegion._pin
    monkeypatch.setattr(
        pinned.PinnedRegion, "_pin", lambda region, n_bytes: n_bytes <= 1 << 30 and pin(region, n_bytes)
    )
    with pytest.raises(UserError, match=r"lets only (0\.[89]|1\.0) be pinned.*a file of up to about"):
        Memory(plan, plan.ranks[0], gpu)
