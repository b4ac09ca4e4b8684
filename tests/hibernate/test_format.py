"""Snapshots of format version 1 must open in every later release. If a test here fails, users' snapshots are lost.

Mend the code rather than the figures. Where the bytes really have to change, raise `CACHE_VERSION` or `REPACK_VERSION`.
"""

import json
import re

import numpy as np
import pytest
import torch
from msgspec import msgpack
from xxhash import xxh3_128

from htserve.checkpoint.blocks import BLOCKS
from htserve.checkpoint.tiles import REPACK_VERSION, tiled_bytes
from htserve.hibernate.manifest import Identity, cache_layout
from htserve.layers.quantization.gguf import load_weights
from htserve.planning import Options, make_plan, parse_cards
from htserve.planning.plan import Layout, Part
from htserve.specs.caches import CACHE_VERSION
from htserve.specs.span import Span
from tests.builders.synthetic import QWEN_35B_A3B
from tests.driving import Driver
from tests.hibernate.rig import Rig, files_in
from tests.layers.quantization.matrices import write_tensors

TREE = {"nodes": [[None, 0, [7] * 64], [0, 1, [8, 9]]], "states": [[0, 0, [8], 3]]}
WEIGHTS_BYTES, PAGE_BYTES, SLOT_BYTES = 4_775_168, 32_768, 113_808
LAYOUT, CACHE_LAYOUT = "76a3faabceda2bd158cb96c56f4d164a", "0919dcef96fd3108e62a31453af57bf7"


def documented_hash(data):
    chunks = (data[start : start + (8 << 20)] for start in range(0, len(data), 8 << 20))
    return xxh3_128(b"".join(xxh3_128(chunk).digest() for chunk in chunks)).hexdigest()


def write_version_1(model, folder):
    """By the description in docs/hibernation.md, with none of htserve's code. Returns the files' bytes by kind."""
    rng, status = np.random.default_rng(0), model.stat()
    data = {"weights": rng.bytes(WEIGHTS_BYTES), "pages": rng.bytes(2 * PAGE_BYTES), "slots": rng.bytes(SLOT_BYTES)}
    data["tree"] = msgpack.encode(TREE)
    model_hash = documented_hash(model.read_bytes())
    identity = {"model": [model_hash], "repack_version": REPACK_VERSION, "cards": ["cpu-0"], "layouts": [LAYOUT]}
    snapshot = folder / f"snapshot-{documented_hash(msgpack.encode(identity))}"
    snapshot.mkdir(parents=True)

    def blob(owner, kind):
        name = f"{owner}.{'0' * 16}.{kind}"
        (snapshot / name).write_bytes(data[kind])
        return {"name": name, "n_bytes": len(data[kind]), "hash": documented_hash(data[kind])}

    stamp = {"inode": status.st_ino, "n_bytes": status.st_size}
    stamp |= {"mtime_ns": status.st_mtime_ns, "ctime_ns": status.st_ctime_ns}
    manifest = {
        "version": 1,
        "parked_at": "2026-01-02T03:04:05Z",
        "identity": identity,
        "files": [{"name": model.name, "stamp": stamp, "hash": model_hash}],
        "shards": [{"card": "cpu-0"} | {kind: blob("cpu-0", kind) for kind in ("weights", "pages", "slots")}],
        "split": {"uuids": [], "ratio": [1], "staged": False, "kv_ratio": None},
        "cache_version": 1,
        "cache_layout": CACHE_LAYOUT,
        "n_tokens": 66,
        "tree": blob("prefixes", "tree"),
    }
    (snapshot / "manifest.json").write_text(json.dumps(manifest))
    return data


def manifest_in(folder):
    """Its place and content, but for the time and the random tags."""
    (path,) = files_in(folder, "manifest.json")
    return path.parent.name, json.loads(re.sub(r"\.[0-9a-f]{16}\.", ".TAG.", path.read_text())) | {"parked_at": None}


def test_version_1_opens_whole_and_is_what_is_written(model, folder):
    data = write_version_1(model, folder)
    expected = manifest_in(folder)
    rig = Rig(model, folder)
    assert (rig.boot, rig.weights) == ("restored", [data["weights"]]), rig.log
    pages = [((7,) * 64, [data["pages"][:PAGE_BYTES]]), ((8, 9), [data["pages"][PAGE_BYTES:]])]
    assert rig.cache() == (pages, [((8,), [data["slots"]])])
    rig.order("park")
    assert manifest_in(folder) == expected


@pytest.mark.parametrize(
    ("model", "options", "layouts", "cache"),
    [
        ({}, {"rank_gpu_id": ("0",)}, "ba3eb22b", "73d9cae5"),
        ({"quant": "Q6_K"}, {"rank_tp_ratio": (54, 23, 23)}, "c94791be 5fd3e725 76dc45c4", "74e201c1"),
        (
            {},
            {"rank_tp_ratio": (2, 1, 1), "rank_kv_ratio": (1, 2, 2), "kv_cache_dtype": "q8_0"},
            "da6008b8 6d776b9e 0cfd99ed",
            "897c4469",
        ),
        ({"shape": QWEN_35B_A3B}, {"rank_tp_ratio": (2, 1)}, "9224a57c 634b1136", "c137cb2e"),
        ({"shape": QWEN_35B_A3B}, {"rank_layer_ratio": (2, 1)}, "fc9740dd ce99de58", "72194242"),
    ],
)
def test_the_same_flags_lay_weights_and_caches_out_as_they_did(header, model, options, layouts, cache):
    """This holds the defaults too: the page size, the deepest draft, the partition of units and the alignments."""
    plan = make_plan(header(**model), parse_cards("RTX 5090,RTX 3090,RTX 3090"), Options(**options))
    assert " ".join(layout[:8] for layout in Identity.of(plan, []).layouts) == layouts
    assert cache_layout(plan)[:8] == cache


def test_tiles_lie_as_their_repack_version_says(gpu, tmp_path):
    """A restore skips the repacking, so tiles that changed under the same version would be served as noise."""
    checkpoint, _ = write_tensors(tmp_path / "types.gguf", {type: (type, (32, 512)) for type in BLOCKS})
    tiles = b""
    for type in sorted(BLOCKS):
        part = Part(type, type, (Span(0, 32),), (Span(0, 512),), 0, tiled_bytes(type, 32, 512))
        buffer = torch.zeros(part.n_bytes, dtype=torch.uint8, device=gpu.device)
        load_weights(checkpoint, Layout({"w": (part,)}, {}, part.n_bytes), buffer, gpu, lambda fraction: None)
        tiles += buffer.cpu().numpy().tobytes()
    assert (REPACK_VERSION, documented_hash(tiles)[:8]) == (2, "061a4992")


KV_ROWS = {
    "f16": np.dtype([("values", "f2", 64)]),
    "q8_0": np.dtype([("values", "i1", 64), ("scales", "f2", 2), ("padding", "V12")]),
    "q4_0": np.dtype([("values", "u1", (2, 16)), ("scales", "f2", 2), ("padding", "V12")]),
}
GDN_HEAD = np.dtype([("matrix", "f4", (32, 32)), ("ring", "f2", (6, 104))])
SLOT = np.dtype([("n_stored", "i4"), ("padding", "V12"), ("hidden", "f4", 128), ("heads", GDN_HEAD, (3, 8))])


def fingerprint(values):
    """Rounding hardly moves it, and any other order, sign or scale does."""
    values = values.astype(float).ravel()
    return [np.linalg.norm(values), 100 * values @ np.cos(np.arange(len(values)) ** 2) / np.linalg.norm(values)]


@pytest.mark.parametrize(
    ("kv_dtype", "kv", "hidden"),
    [
        ("f16", [180.9, 46.5], [11.3, 40.3]),
        ("q8_0", [180.9, 45.8], [11.3, 40.3]),
        ("q4_0", [181.1, 31.5], [11.3, 40.9]),
    ],
)
def test_pages_and_slots_hold_what_cache_version_1_says(original, kv_dtype, kv, hidden):
    driver = Driver(original, speculative_algorithm="mtp", kv_cache_dtype=kv_dtype)
    driver.generate(range(300, 370), 1)
    image, caches = driver.scheduler.export_cache(), driver.ctx.caches
    rows = caches.pages[image.pages[0]].numpy().view(KV_ROWS[kv_dtype])
    values = rows["values"]
    if kv_dtype == "q4_0":
        values = np.concatenate([values & 15, values >> 4], -1).reshape(-1, 64) - 8.0
    if kv_dtype != "f16":
        values = values * rows["scales"].repeat(32, 1)
    (slot,) = caches.slots[image.slots[0]].numpy().view(SLOT)
    found = [*fingerprint(values), *fingerprint(slot["hidden"])]
    found += [*fingerprint(slot["heads"]["matrix"]), *fingerprint(slot["heads"]["ring"])]
    assert (CACHE_VERSION, slot["n_stored"]) == (1, 70)
    assert found == pytest.approx([*kv, *hidden, 23.2, 78.7, 119.0, 2.6], abs=0.5)
