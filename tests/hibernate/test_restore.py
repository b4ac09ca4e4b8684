"""A snapshot is used exactly when it is right, and otherwise the server says why and loads cold."""

import json
import os
import random
import stat

import pytest
import torch

from htserve.cuda.segments import Segments
from htserve.errors import UserError
from htserve.hibernate import blobs, hashing, manifest, model_files, snapshotter
from htserve.hibernate.store import Store
from htserve.planning.plan import Sharing
from htserve.runtime import loader
from tests.hibernate.rig import Rig, files_in, flip_bit

SPLIT = (2, 1, 1)
CARDS = ["GPU-a", "GPU-b", "GPU-c"]


def parked(model, folder, *args, **options):
    """The weights and the cache that were parked."""
    rig = Rig(model, folder, *args, **options)
    cache = rig.converse(seed=1)
    rig.order("park")
    return rig.weights, cache


@pytest.mark.parametrize("ratio", [(1,), SPLIT])
def test_restored_equals_cold_without_reading_the_model(model, folder, ratio, monkeypatch):
    before = parked(model, folder, ratio)
    monkeypatch.delattr(loader, "load_weights")
    monkeypatch.delattr(model_files, "file_hash")
    rig = Rig(model, folder, ratio)
    assert (rig.boot, (rig.weights, rig.cache())) == ("restored", before)


@pytest.mark.parametrize("cards", [["GPU-a", "GPU-c", "GPU-b"], ["GPU-c", "GPU-a", "GPU-b"]])
def test_the_order_of_the_cards_does_not_matter(model, folder, cards):
    before = parked(model, folder, SPLIT, CARDS)
    assert [path.name.split(".")[0] for path in files_in(folder, "*.weights")] == CARDS
    rig = Rig(model, folder, SPLIT, cards)
    assert (rig.boot, (rig.weights, rig.cache())) == ("restored", before)


def test_a_moved_model_restores(model, folder):
    parked(model, folder)
    assert Rig(model.rename(model.with_name("other.gguf")), folder).boot == "restored"


def test_an_edit_that_keeps_name_size_and_mtime_is_noticed(model, folder):
    weights, _ = parked(model, folder)
    status = model.stat()
    flip_bit(model)
    os.utime(model, ns=(status.st_atime_ns, status.st_mtime_ns))
    rig = Rig(model, folder)
    assert (rig.boot, rig.cache()) == ("cold", ([], []))
    assert rig.weights != weights
    assert "Cold start: the model's content differs" in rig.log


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"ratio": (1, 1, 2)}, "another weight layout"),
        ({"speculative_algorithm": "mtp"}, "another weight layout"),
        ({"cards": ["GPU-a", "GPU-b", "GPU-new"]}, "other cards or ranks (GPU-a, GPU-b, GPU-c)"),
    ],
)
def test_another_plan_loads_cold(model, folder, change, reason):
    parked(model, folder, SPLIT, CARDS)
    rig = Rig(model, folder, **{"ratio": SPLIT, "cards": CARDS} | change)
    assert (rig.boot, rig.cache()) == ("cold", ([], []))
    assert rig.log.count(reason) == 1


def test_another_repack_version_loads_cold_and_keeps_the_conversations(model, folder, monkeypatch):
    before = parked(model, folder, SPLIT)
    monkeypatch.setattr(manifest, "REPACK_VERSION", manifest.REPACK_VERSION + 1)
    rig = Rig(model, folder, SPLIT)
    assert (rig.boot, (rig.weights, rig.cache())) == ("cold", before)
    assert "arranges weights differently" in rig.log
    later = rig.converse(seed=2)
    rig.order("park")
    rig = Rig(model, folder, SPLIT)
    assert (rig.boot, rig.cache()) == ("restored", later)


def test_another_cache_version_keeps_the_weights_only(model, folder, monkeypatch):
    parked(model, folder)
    monkeypatch.setattr(snapshotter, "CACHE_VERSION", snapshotter.CACHE_VERSION + 1)
    rig = Rig(model, folder)
    assert (rig.boot, rig.cache()) == ("restored", ([], []))
    assert "dropped: they were parked by a version of htserve whose cache" in rig.log


def test_a_new_vocabulary_ratio_keeps_the_conversations(model, folder):
    _, cache = parked(model, folder, SPLIT)
    parked(model, folder, (1, 1, 2))  # newer, but of no use
    rig = Rig(model, folder, SPLIT, rank_vocab_ratio=(1, 1, 1))
    assert (rig.boot, rig.cache()) == ("cold", cache)


def test_the_planner_hears_of_this_models_splits_only(model, folder, tmp_path):
    parked(model, folder, SPLIT, rank_kv_ratio=(1, 1, 2))
    (other := tmp_path / "other.gguf").touch()
    assert Store(folder).splits([model]) == [Sharing((), SPLIT, False, (64, 64, 128))]
    assert Store(folder).splits([other]) == []


def test_another_cache_type_keeps_the_weights_only(model, folder):
    parked(model, folder)
    rig = Rig(model, folder, kv_cache_dtype="q8_0")
    assert (rig.boot, rig.cache()) == ("restored", ([], []))
    assert "another split, cache type, drafter" in rig.log


def test_smaller_pools_take_the_most_valuable_part(model, folder):
    _, (pages, slots) = parked(model, folder, SPLIT)
    assert Rig(model, folder, SPLIT, changes={"n_pages": 4, "n_slots": 2}).cache() == (pages[:4], slots[:2])


DAMAGE = {
    "flipped bit": flip_bit,
    "truncated": lambda path: os.truncate(path, path.stat().st_size - 1),
    "missing": os.unlink,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_weights_load_cold_and_are_parked_again(model, folder, damage):
    before = parked(model, folder, SPLIT)
    first, second, third = files_in(folder, "*.weights")
    DAMAGE[damage](second)
    rig = Rig(model, folder, SPLIT)
    assert (rig.boot, (rig.weights, rig.cache())) == ("cold", before)
    assert f"Cold start: {second.name}" in rig.log
    rig.order("park")
    assert {first, second, third} & set(files_in(folder)) == {first, third}
    assert Rig(model, folder, SPLIT).boot == "restored"


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("kind", ["pages", "slots", "tree"])
def test_a_damaged_cache_is_dropped_on_every_rank(model, folder, kind, damage):
    weights, _ = parked(model, folder, (1, 1))
    path = files_in(folder, f"*.{kind}")[-1]
    DAMAGE[damage](path)
    rig = Rig(model, folder, (1, 1))
    assert (rig.weights, rig.cache()) == (weights, ([], []))
    assert f"conversations are dropped: {path.name}" in rig.log
    assert not rig.memories[-1].page_rows.any()


def test_no_damage_to_the_manifest_gives_wrong_bytes(model, folder):
    weights, cache = parked(model, folder)
    (path,) = files_in(folder, "manifest.json")
    sound, rng = path.read_bytes(), random.Random(0)
    for at in rng.sample(range(len(sound)), 40):
        path.write_bytes(sound[:at] + bytes([sound[at] ^ 1 << rng.randrange(8)]) + sound[at + 1 :])
        rig = Rig(model, folder)
        assert rig.weights == weights
        assert rig.cache() in (cache, ([], []))


@pytest.mark.parametrize(
    "field",
    [
        {"version": 2},
        {"tree": {"name": "../../model.gguf", "n_bytes": 1, "hash": ""}},
        {"split": {"uuids": [], "ratio": [0], "staged": False, "kv_ratio": None}},
        {"split": {"uuids": ["GPU-a", "GPU-b"], "ratio": [1], "staged": False, "kv_ratio": None}},
    ],
)
def test_a_foreign_manifest_is_not_followed(model, folder, field):
    parked(model, folder)
    (path,) = files_in(folder, "manifest.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | field))
    assert "Cold start: the snapshot's manifest is damaged or of another version" in Rig(model, folder).log


def test_what_is_parked_is_listed_and_private(model, folder):
    rig = Rig(model, folder, SPLIT)
    rig.converse(seed=1, n_pages=5)
    rig.order("park")
    (listed,) = Store(folder).parked()
    assert (listed.model, listed.cards) == ("model.gguf", ["cpu-0", "cpu-1", "cpu-2"])
    assert listed.cached_tokens == 5 * rig.plan.page_tokens
    assert listed.n_bytes == sum(path.stat().st_size for path in files_in(folder) if path.suffix != ".json")
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in [folder, *folder.rglob("*")])


def test_a_file_in_place_of_the_folder_is_refused(model):
    with pytest.raises(UserError, match="Give --hibernate-dir a folder"):
        Rig(model, model)


def test_a_folder_that_parking_would_fail_in_is_refused_at_once(folder, monkeypatch):
    with pytest.raises(UserError, match="not valid UTF-8"):
        Store(folder / os.fsdecode(b"gar\xe9")).prepare()
    monkeypatch.setattr(os, "access", lambda path, mode: not mode & os.W_OK)  # no permissions would stop root
    with pytest.raises(UserError, match="Cannot write to"):
        Store(folder).prepare()


def test_rows_that_straddle_chunks_stream_intact(gpu, tmp_path):
    torch.manual_seed(0)
    pool = torch.randint(256, (5, hashing.CHUNK_BYTES * 2 // 3 + 1), dtype=torch.uint8).to(gpu.device)
    expected, path = pool[[4, 0, 3, 1]].flatten(), tmp_path / "rows"
    with path.open("w+b") as file:
        blob = blobs.write_blob(Segments.of_rows(pool, [4, 0, 3, 1]), "rows", file)
        assert path.read_bytes() == expected.cpu().numpy().tobytes()
        assert blob.hash == hashing.file_hash(path) == hashing.bytes_hash(path.read_bytes())
        for n_bytes in len(expected), hashing.CHUNK_BYTES + 5:
            target = torch.empty_like(expected[:n_bytes])
            blobs.OpenBlob(blob, file).read(Segments(target.split(n_bytes // 3), gpu.device))
            assert torch.equal(target, expected[:n_bytes])
