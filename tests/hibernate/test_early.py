"""Weights that are restored before torch is there. Without a card, host memory stands in for the driver's."""

import threading
from unittest.mock import MagicMock

import pytest
import torch
from msgspec.structs import replace

from htserve.cuda.memory import Region
from htserve.distributed import Communicator
from htserve.hibernate import early
from htserve.hibernate.early import EarlyRestore, EarlyWeights
from htserve.hibernate.model_files import ModelFiles
from htserve.hibernate.store import Store
from htserve.planning import parse_cards
from htserve.runtime import worker
from htserve.runtime.memory import Memory
from htserve.runtime.residency import Residency
from tests.builders import models
from tests.builders.synthetic import build_quick, change_attention
from tests.conftest import has_card
from tests.cuda.lazy_driver import stand_in_for_a_missing_card
from tests.driving import Driver
from tests.hibernate.rig import Rig, files_in, flip_bit
from tests.tiers import slow_except


class HostMemory:
    def __init__(self, n_bytes, card=0):
        self.tensor = torch.ones(n_bytes, dtype=torch.uint8)
        self.address = self.tensor.data_ptr()


@pytest.fixture
def taken(monkeypatch):
    """All that the card has been asked for."""
    kind, taken = early.CardMemory if has_card() else HostMemory, []
    monkeypatch.setattr(early, "CardMemory", lambda *arguments: taken.append(kind(*arguments)) or taken[-1])
    stand_in_for_a_missing_card(monkeypatch)
    if not has_card():
        monkeypatch.setattr(early, "enter_context", lambda card: None)
    return taken


@pytest.fixture
def parked(tmp_path, folder):
    """Its weights take several chunks, and the last in part."""
    rig = Rig(build_quick(tmp_path / "model.gguf", n_embd=256, ffn=2048), folder)
    assert len(rig.weights[0]) > 2 * early.CHUNK_BYTES and len(rig.weights[0]) % early.CHUNK_BYTES
    rig.order("park")
    return rig


def restored(plan, folder):
    rank = replace(plan.ranks[0], card=parse_cards("RTX 3090")[0])
    return EarlyRestore(plan, rank, folder).result(lambda fraction: None)


def test_the_card_gets_the_bytes_of_a_cold_load(parked, folder, taken):
    assert restored(parked.plan, folder)
    (memory,), cold = taken, parked.weights[0]
    tensor = Region(len(cold), torch.device("cuda"), memory).tensor if has_card() else memory.tensor
    assert tensor.cpu().numpy().tobytes() == cold


def test_damage_gives_no_weights_and_a_touched_model_never_reaches_the_card(parked, folder, taken, tmp_path):
    flip_bit(*files_in(folder, "*.weights"))
    assert restored(parked.plan, folder) is None
    (tmp_path / "model.gguf").touch()
    assert restored(parked.plan, folder) is None
    assert len(taken) == 1


def test_a_boot_trusts_them_only_if_they_are_of_the_snapshot_that_it_finds(parked, folder):
    plan, blob = parked.plan, Store(folder).manifests()[0].shards[0].weights
    for came_early, is_read in (blob, False), (replace(blob, hash="another"), True):
        memory = Memory(plan, plan.ranks[0], None)
        residency = Residency(plan, ModelFiles(plan.files), memory, Communicator.solo(), None, folder, print)
        assert residency.boot(EarlyWeights(came_early, 0.0))[0] == "restored"
        assert (memory.weights.tensor.numpy().tobytes() == parked.weights[0]) == is_read


@pytest.mark.parametrize(
    ("n_ranks", "times_kernels", "is_damaged", "order"),
    [
        (1, False, False, "connect capture arrive cache rehearse"),
        (1, True, False, "connect arrive cache time capture rehearse"),
        (1, False, True, "connect capture arrive cache zero rehearse"),
        (2, False, False, "arrive connect capture rehearse"),
    ],
)
def test_what_a_starting_rank_does_before_they_arrive(monkeypatch, n_ranks, times_kernels, is_damaged, order):
    parts, restore, done = MagicMock(), MagicMock(), {}
    for name in "Gpu", "ModelFiles", "MaskFactory", "Saturation", "connect", "Memory", "Runner", "Residency":
        monkeypatch.setattr(worker, name, getattr(parts, name))
    monkeypatch.setattr(worker, "_load_libraries", lambda samples: None)
    monkeypatch.setattr(worker, "_limits_kernel_time", lambda: False)
    monkeypatch.setattr(torch, "set_grad_enabled", lambda enabled: None)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    def noting(event, result=None):
        return lambda *arguments: done.setdefault(event, result)

    def calibrate(allow_low_precision, wait_for_quiet):
        if times_kernels:
            wait_for_quiet()
            done["time"] = None

    def arrive(progress):
        """Not before the main thread waits for them."""
        if threading.current_thread() is main:
            done.setdefault("arrive")
            arrived.set()
        assert arrived.wait(60)
        return early

    main, arrived, early = threading.current_thread(), threading.Event(), None if is_damaged else MagicMock()
    restore.result, parts.Residency().boot_cache = arrive, noting("cache", "image")
    parts.connect.side_effect = noting("connect", MagicMock())
    parts.Memory().context().weights.calibrate = calibrate
    parts.Memory().weights.tensor.zero_ = noting("zero")
    parts.Runner().capture, parts.Runner().rehearse = noting("capture"), noting("rehearse")
    plan = MagicMock(device="cuda", n_nodes=1, ranks=[None] * n_ranks)
    worker.Worker(plan, 0, None, None, lambda message: None, restore).boot()
    assert list(done) == order.split()
    parts.Residency().boot.assert_called_once_with(early, "image" if n_ranks == 1 else None)


@pytest.mark.parametrize("caches", slow_except(["states", "rings", "latents"], "states"))
def test_the_rehearsal_leaves_a_restored_cache_as_it_is(tmp_path, monkeypatch, gpu, caches):
    path = tmp_path / "model.gguf"
    if caches == "latents":
        models.build(path=path, **models.CASES["deepseek-v3"])
    else:
        build_quick(path, n_embd=64, ffn=64)
    if caches == "rings":
        change_attention(monkeypatch, window=16)
    driver = Driver(path, gpu, {"chunk_tokens": 32}, speculative_algorithm="auto")
    pools = driver.ctx.caches.pages.fill_(1), driver.ctx.caches.slots.fill_(1)
    driver.runner.rehearse()
    assert all((pool == 1).all() for pool in pools)
