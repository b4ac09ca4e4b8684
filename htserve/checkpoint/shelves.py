"""Finds and names the models under a folder, however it is nested: flat, as LM Studio does, or as the hub's cache."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from htserve.checkpoint.choosing import model_files, weight_files
from htserve.checkpoint.naming import model_name

HUB_REVISION = re.compile(r"models--(?P<owner>[^/]+?)--(?P<repository>[^/]+)/snapshots/[^/]+")


def find_models(folder: Path) -> dict[str, Path]:
    """A model is named for its GGUF file, or its folder of safetensors. Namesakes all get their folders in front."""
    found: dict[str, Path] = {}
    for file in sorted(_model_files(folder), key=_written_at):  # of a repository's revisions, the newest stays
        place = HUB_REVISION.sub(r"\g<owner>/\g<repository>", file.parent.relative_to(folder).as_posix())
        found[(Path(place, _name_of(file)) if file.suffix == ".gguf" else Path(place)).as_posix()] = file
    n_namesakes = Counter(_name_of(file) for file in found.values())
    named = {long if n_namesakes[short := _name_of(file)] > 1 else short: file for long, file in found.items()}
    return {name: named[name] for name in sorted(named, key=str.casefold) if name.isprintable()}


def as_gguf(file: Path) -> Path:
    """Converts what `find_models` found as safetensors, unless that has been done."""
    if file.suffix != ".safetensors":
        return file

    from htserve.checkpoint.conversion import converted

    return converted(file.parent, _name_of(file), "")


def pooling_type_of(safetensors: Path) -> int:
    from htserve.checkpoint.conversion import pooling_type

    return pooling_type(safetensors.parent, _name_of(safetensors))


def _model_files(folder: Path) -> Iterator[Path]:
    """Follows links, since libraries span disks. What is hidden or cannot be read is passed over."""
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        models = model_files(name for name in names if not name.startswith("."))
        yield from (Path(parent, name) for name in models or _pooling_weights(Path(parent), names))


def _pooling_weights(folder: Path, names: list[str]) -> list[str]:
    """Embedding models and rerankers seldom come as GGUF, and are small enough to convert when they are asked for."""
    return [name for name in weight_files(names)[:1] if pooling_type_of(folder / name)]


def _name_of(file: Path) -> str:
    if file.suffix == ".gguf":
        return model_name(file.name)
    return Path(HUB_REVISION.sub(r"\g<repository>", file.parent.as_posix())).name


def _written_at(file: Path) -> float:
    try:
        return file.lstat().st_mtime
    except OSError:
        return 0.0
