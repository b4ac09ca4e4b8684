"""A rank's weights are the same bytes in its device's memory, whichever way they got there."""

import hashlib
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from htserve.cuda import Gpu
from htserve.distributed import connect
from htserve.hibernate.hashing import CHUNK_BYTES
from htserve.hibernate.model_files import ModelFiles
from htserve.runtime import loader, residency
from htserve.runtime.memory import Memory
from htserve.scheduling.image import CacheImage
from tests.builders.synthetic import build_quick
from tests.conftest import has_card
from tests.distributed.ranks import run_ranks
from tests.driving import plan_for


def serve(rank, plan, sockets, folder, litter):
    """Boots over a buffer full of `litter`, sleeps, wakes and parks.

    Gives the kind of boot, where the buffer lies, and at three moments its hash and how often the GGUF was loaded.
    """
    gpu = Gpu() if plan.device == "cuda" else None
    group = connect(plan, rank, sockets, None)  # only the hosts talk
    memory = Memory(plan, plan.ranks[rank], gpu)
    weights, image, seen = memory.weights.tensor, None if rank else CacheImage(), {}
    resident = residency.Residency(plan, ModelFiles(plan.files), memory, group, gpu, folder, lambda message: None)

    with mock.patch.object(loader, "load_weights", wraps=loader.load_weights) as load:

        def look(moment):
            seen[moment] = hashlib.sha256(weights.cpu().numpy()).hexdigest(), load.call_count

        weights.fill_(litter)
        look("littered")
        boot, _ = resident.boot()
        look("booted")
        weights.fill_(litter)
        resident.sleep(image)
        assert not memory.weights.resident
        resident.wake()
        look("woken")
    resident.park(image)
    return boot, weights.device.type, seen


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Large enough that every rank's weights cross in several chunks."""
    return build_quick(tmp_path_factory.mktemp("model") / "model.gguf", n_embd=256, ffn=10240)


@pytest.mark.slow
@pytest.mark.parametrize("ratio", [(1,), (2, 1, 1)], ids=["one rank", "tensors"])
def test_restored_buffers_hash_equal_to_cold_ones(model, folder, tmp_path, ratio):
    device, cards = ("cuda", ("0",) * len(ratio)) if has_card() else ("cpu", None)
    plan = plan_for(model, gpu=has_card(), rank_tp_ratio=ratio, rank_gpu_id=cards, speculative_algorithm="mtp")
    assert all(rank.layout.n_bytes > CHUNK_BYTES for rank in plan.ranks)

    def start(litter):
        return run_ranks(len(ratio), serve, plan, Path(tempfile.mkdtemp(dir=tmp_path)), folder, litter)

    first, second = start(litter=0x55), start(litter=0xAA)
    for (*cold_boot, cold), (*restored_boot, restored) in zip(first, second, strict=True):
        assert (cold_boot, restored_boot) == (["cold", device], ["restored", device])
        expected, _ = cold["booted"]
        assert len({expected, cold["littered"][0], restored["littered"][0]}) == 3
        assert (restored["booted"], restored["woken"]) == ((expected, 0), (expected, 0)), "from the snapshot"
        assert (cold["booted"], cold["woken"]) == ((expected, 1), (expected, 2)), "from the GGUF"
    assert len({seen["booted"] for *_, seen in first}) == len(ratio), "each rank has weights of its own"
