import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from htserve.checkpoint import Checkpoint, open_checkpoint
from htserve.errors import UserError
from htserve.planning import Options, make_plan
from tests.builders import writer as gguf_writer
from tests.builders.synthetic import build_quick


def write(path, names, n_blocks=2, n_vocab=300, value=0.0, **options):
    keys = {"block_count": n_blocks, "embedding_length": 32}
    writer = gguf_writer.start(path, "qwen35", keys, n_vocab, **options)
    for index, name in enumerate(names):
        gguf_writer.add_tensor(writer, name, np.full(8, value + index))
    gguf_writer.finish(writer)
    return path


def write_sidecar(path, block=2, **options):
    return write(path, ["output.weight", f"blk.{block}.nextn.eh_proj.weight"], block + 1, **options)


def values(checkpoint):
    return {name: checkpoint.data(name).view(np.float32)[0] for name in checkpoint.tensors}


@pytest.fixture
def parts(tmp_path):
    write(tmp_path / "model.gguf", "abcde", split_max_tensors=2)
    return sorted(tmp_path.iterdir())


def test_any_part_opens_the_whole(parts):
    assert len(parts) == 3
    for part in parts:
        checkpoint = open_checkpoint(part)
        assert checkpoint.files == tuple(parts)
        assert values(checkpoint) == values(Checkpoint.from_files(parts)) == dict(zip("abcde", range(5), strict=True))
        assert checkpoint.metadata.integer("qwen35.block_count") == 2


def test_a_missing_renamed_or_misplaced_part_is_refused(parts):
    with pytest.raises(UserError, match="one of 3 parts"):
        open_checkpoint(shutil.copy(parts[0], parts[0].with_name("renamed.gguf")))
    parts[1].unlink()
    with pytest.raises(UserError, match=r"model-00002-of-00003\.gguf is missing"):
        open_checkpoint(parts[0])
    shutil.copy(parts[2], parts[1])
    with pytest.raises(UserError, match="not of one file"):
        open_checkpoint(parts[0])


def test_parts_are_found_beside_a_link_and_not_beside_its_target(parts, tmp_path):
    (tmp_path / "snapshot").mkdir()
    for index, part in enumerate(parts):
        (tmp_path / "snapshot" / part.name).symlink_to(part.rename(tmp_path / f"blob{index}"))
    assert len(open_checkpoint(tmp_path / "snapshot" / parts[1].name).tensors) == 5


@pytest.mark.skipif(not shutil.which("llama-gguf-split"), reason="needs llama-gguf-split")
def test_parts_made_and_merged_by_llama_cpp(tmp_path):
    whole = open_checkpoint(build_quick(tmp_path / "whole.gguf"))
    options = ["--split-max-tensors", "30", "--no-tensor-first-split"]
    subprocess.run(["llama-gguf-split", *options, *whole.files, tmp_path / "part"], check=True, capture_output=True)
    first, *_, last = sorted(tmp_path.glob("part-*"))
    subprocess.run(["llama-gguf-split", "--merge", first, tmp_path / "merged.gguf"], check=True, capture_output=True)
    for checkpoint in open_checkpoint(last), open_checkpoint(tmp_path / "merged.gguf"):
        assert all(np.array_equal(checkpoint.data(name), whole.data(name)) for name in whole.tensors)
        assert make_plan(checkpoint, [], Options()).drafter == "mtp"


def test_the_sidecar_named_most_like_the_model_adds_its_block_and_nothing_else(tmp_path):
    model = write(tmp_path / "Qwen3.8-Q4.gguf", ["output.weight"])
    write_sidecar(tmp_path / "mtp-Qwen3.6-Q4.gguf", value=10)
    sidecar = write_sidecar(tmp_path / "mtp-Qwen3.8-Q8.gguf", value=20)
    checkpoint = open_checkpoint(model)
    assert checkpoint.files == (model, sidecar)
    expected = {"output.weight": 0, "blk.2.nextn.eh_proj.weight": 21}
    assert values(checkpoint) == values(Checkpoint.from_files(checkpoint.files)) == expected


@pytest.mark.parametrize(
    ("model_folder", "sidecar_folder", "is_found"),
    [(".", "MTP", True), ("Q4", ".", True), ("Q4", "MTP", True), ("other", ".", False)],
)
def test_a_sidecar_is_found_where_repositories_keep_it(tmp_path, model_folder, sidecar_folder, is_found):
    for folder in model_folder, sidecar_folder:
        (tmp_path / folder).mkdir(exist_ok=True)
    model = write(tmp_path / model_folder / "M-Q4.gguf", ["output.weight"])
    sidecar = write_sidecar(tmp_path / sidecar_folder / "mtp-M-Q8.gguf")
    assert open_checkpoint(model).files == ((model, sidecar) if is_found else (model,))


def test_sidecars_of_other_models_and_damaged_ones_are_passed_over_with_a_note(tmp_path):
    model = write(tmp_path / "model.gguf", ["output.weight"])
    write_sidecar(tmp_path / "mtp-deeper.gguf", block=3)
    write_sidecar(tmp_path / "mtp-vocabulary.gguf", n_vocab=301)
    write_sidecar(tmp_path / "mtp-wider.gguf", metadata={"qwen35.embedding_length": 64})
    (tmp_path / "mtp-partial.gguf").write_bytes(model.read_bytes()[:100])
    checkpoint = open_checkpoint(model)
    assert checkpoint.files == (model,)
    assert [" not used" in note for note in checkpoint.notes] == [True] * 4


def test_a_name_that_is_not_utf8_is_refused_and_a_link_mends_that(tmp_path):
    model = write(tmp_path / os.fsdecode(b"mod\xe8le.gguf"), ["output.weight"])
    write_sidecar(model.with_name(f"mtp-{model.name}"))
    with pytest.raises(UserError, match="not valid UTF-8"):
        open_checkpoint(model)
    (link := tmp_path / "modèle.gguf").symlink_to(model)
    checkpoint = open_checkpoint(link)
    assert checkpoint.files == (link,)
    assert b"is not used" in checkpoint.notes[0].encode()


def test_a_model_with_its_own_mtp_layer_takes_no_sidecar(tmp_path):
    model = write_sidecar(tmp_path / "model.gguf")
    write_sidecar(tmp_path / "mtp-model.gguf")
    assert open_checkpoint(model).files == (model,)


def test_unmapping_takes_every_page_out_of_the_process(tmp_path, monkeypatch):
    monkeypatch.setattr("htserve.checkpoint.files.UNMAP_BYTES", 1 << 16)
    checkpoint = open_checkpoint(path := build_quick(tmp_path / "model.gguf"))
    tensors = [checkpoint.data(name) for name in checkpoint.tensors]  # they keep the mapping alive

    def mapped_kib():
        mappings = Path("/proc/self/smaps").read_text().split(str(path))[1:]
        return sum(int(it.partition("\nRss:")[2].split()[0]) for it in mappings)

    contents = [it.tobytes() for it in tensors]
    assert mapped_kib() > 128
    checkpoint.unmap()
    assert mapped_kib() == 0
    assert [it.tobytes() for it in tensors] == contents
