import os

from htserve.checkpoint.shelves import find_models


def found(folder, *files):
    for age, file in enumerate(files):
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).touch()
        os.utime(folder / file, (age, age))
    return {name: str(file.relative_to(folder)) for name, file in find_models(folder).items()}


def test_a_model_is_named_for_its_file_and_companions_are_no_models(tmp_path):
    parts = [f"unsloth/Big-GGUF/Q8_0/Big-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]
    others = ["x/mmproj-F16.gguf", "x/mtp-Big.gguf", "._flat.gguf", ".trash/old.gguf", "notes.txt", "new.gguf.part"]
    assert found(tmp_path, "flat.gguf", *parts, *others) == {"Big-Q8_0": parts[0], "flat": "flat.gguf"}


def test_the_hubs_cache_gives_its_newest_revision_and_namesakes_get_their_folders(tmp_path):
    old, new = (f"models--me--m-GGUF/snapshots/{revision}/m.gguf" for revision in ("ff", "aa"))
    assert found(tmp_path, old, new) == {"m": new}
    assert found(tmp_path, "you/m-GGUF/m.gguf") == {"me/m-GGUF/m": new, "you/m-GGUF/m": "you/m-GGUF/m.gguf"}


def test_links_are_followed_but_not_in_circles(tmp_path):
    found(tmp_path, "disk/far.gguf", "library/near.gguf")
    (tmp_path / "library/disk").symlink_to(tmp_path / "disk")
    (tmp_path / "library/itself").symlink_to(tmp_path / "library")
    assert found(tmp_path / "library") == {"far": "disk/far.gguf", "near": "near.gguf"}
