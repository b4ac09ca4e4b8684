import contextlib
import os
import random
import struct
import subprocess
import sys

import gguf
import numpy as np
import pytest

from htserve.checkpoint import open_checkpoint
from htserve.checkpoint.blocks import BLOCKS
from htserve.errors import UserError
from tests.builders import writer as gguf_writer

Type = gguf.GGMLQuantizationType


def write(path, types=("F32", "Q8_0"), alignment=None):
    writer = gguf.GGUFWriter(path, "llama")
    if alignment:
        writer.add_custom_alignment(alignment)
    writer.add_int8("small", -3)
    writer.add_uint64("large", 1 << 60)
    writer.add_float64("real", 0.1)
    writer.add_bool("flag", True)
    writer.add_array("words", ["", "naïve", "日本"])
    writer.add_array("numbers", [0.5, -2.0])
    rng = np.random.default_rng(0)
    for type in types:
        shape = gguf.quant_shape_to_byte_shape((2, 3, 256), Type[type])
        writer.add_tensor(f"of_{type}", rng.integers(0, 256, shape, np.uint8), raw_dtype=Type[type])
    gguf_writer.finish(writer)
    return path


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "model.gguf")


def patch(path, offset, format, value):
    data = bytearray(path.read_bytes())
    struct.pack_into(format, data, offset, value)
    path.write_bytes(data)


def test_blocks_are_all_the_types_that_the_gguf_package_decodes():
    expected = {}
    for type, (size, n_bytes) in gguf.GGML_QUANT_SIZES.items():
        with contextlib.suppress(NotImplementedError):
            gguf.dequantize(np.zeros(n_bytes, np.uint8), type)
            expected[type.name] = (type.value, size, n_bytes)
    assert len(BLOCKS) == 26
    assert {name: expected[name] for name in BLOCKS} == BLOCKS


@pytest.mark.parametrize(("version", "alignment"), [(2, None), (3, None), (3, 4096)])
def test_tensors_match_the_gguf_package(tmp_path, version, alignment):
    path = write(tmp_path / "model.gguf", BLOCKS, alignment)
    patch(path, 4, "<I", version)
    checkpoint = open_checkpoint(path)
    expected = gguf.GGUFReader(path).tensors
    assert list(checkpoint.tensors) == [tensor.name for tensor in expected]
    for tensor in expected:
        ours, data = checkpoint.tensors[tensor.name], checkpoint.data(tensor.name)
        assert (ours.type, ours.shape, ours.offset) == (tensor.tensor_type.name, (2, 3, 256), tensor.data_offset)
        assert np.array_equal(data, tensor.data.view(np.uint8))
        assert not data.flags.writeable


def test_metadata_is_typed(path):
    metadata = open_checkpoint(path).metadata
    assert (metadata.integer("small"), metadata.integer("large"), metadata.number("real")) == (-3, 1 << 60, 0.1)
    assert (metadata.strings("words"), metadata.numbers("numbers")) == (["", "naïve", "日本"], [0.5, -2.0])
    assert (metadata.boolean("flag", False), metadata.integer("absent", 0), metadata.length("words")) == (True, 0, 3)
    for read, key in [("integer", "real"), ("string", "words"), ("strings", "numbers"), ("length", "small")]:
        with pytest.raises(UserError, match=f"{key} should be"):
            getattr(metadata, read)(key)
    with pytest.raises(UserError, match="absent is missing"):
        metadata.string("absent")


def test_every_truncation_is_refused(path):
    data = path.read_bytes()
    last = max(tensor.offset + tensor.n_bytes for tensor in open_checkpoint(path).tensors.values())
    for size in [*range(4, 600), last - 1]:
        path.write_bytes(data[:size])
        with pytest.raises(UserError, match="truncated"):
            open_checkpoint(path)


@pytest.mark.parametrize(
    ("anchor", "offset", "format", "value", "complaint"),
    [
        (b"", 0, "4s", b"<!DO", "not a GGUF file"),
        (b"", 4, "<I", 1, "version 1"),
        (b"", 4, ">I", 3, "big-endian"),
        (b"", 8, "<Q", 1 << 62, "claims .* tensors"),
        (b"", 16, "<Q", 1 << 62, "claims .* keys"),
        (b"", 24, "<Q", 1 << 62, "bytes in one name"),
        (b"words", 8, "<Q", 1 << 27, "claims .* strings"),
        (b"words", 16, "<Q", (1 << 64) - 1, "ends inside its header"),
        (b"small", 0, "<I", 99, "unknown value type"),
        (b"small", -5, "5s", b"large", "key is repeated"),
        (b"of_Q8_0", 0, "<I", 9, "9 dimensions"),
        (b"of_Q8_0", 4, "<Q", 250, r"shape \[2, 3, 250\]"),
        (b"of_Q8_0", 12, "<Q", 0, r"shape \[2, 0, 256\]"),
        (b"of_Q8_0", 28, "<I", Type.Q8_K, "as Q8_K"),
        (b"of_Q8_0", 28, "<I", 999, "unknown type 999"),
        (b"of_Q8_0", 32, "<Q", 32, "overlaps"),
        (b"of_Q8_0", 32, "<Q", 6145, "not aligned"),
    ],
)
def test_damage_is_named(path, anchor, offset, format, value, complaint):
    patch(path, path.read_bytes().index(anchor) + len(anchor) + offset, format, value)
    with pytest.raises(UserError, match=complaint):
        open_checkpoint(path)


def test_random_damage_is_refused_or_leaves_every_tensor_inside_the_file(path):
    data, rng, n_refused = path.read_bytes(), random.Random(0), 0
    header_bytes = open_checkpoint(path).tensors["of_F32"].offset
    for _ in range(1000):
        damaged = bytearray(data)
        damaged[rng.randrange(header_bytes)] = rng.choice([0, 1, 9, 255, rng.randrange(256)])
        path.write_bytes(damaged)
        try:
            checkpoint = open_checkpoint(path)
        except UserError:
            n_refused += 1
        else:
            assert all(checkpoint.data(name).size == tensor.n_bytes for name, tensor in checkpoint.tensors.items())
    assert 0 < n_refused < 1000


def test_what_is_no_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "empty").touch()
    for name, complaint in {"pipe": "not a regular file", "empty": "not a GGUF", "absent": "Cannot read"}.items():
        with pytest.raises(UserError, match=complaint):
            open_checkpoint(tmp_path / name)


def test_opening_imports_nothing_slow(path):
    code = (
        "import sys, htserve.planning; from htserve.checkpoint import *; open_checkpoint(resolve(sys.argv[1]));"
        "print(sorted({'numpy', 'gguf', 'torch', 'huggingface_hub'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, path], text=True) == "[]\n"
