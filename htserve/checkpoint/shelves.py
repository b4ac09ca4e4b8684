"""Finds and names the models under a folder, however it is nested: flat, as LM Studio does, or as the hub's cache."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from htserve.checkpoint.choosing import model_files
from htserve.checkpoint.files import model_name

HUB_REVISION = re.compile(r"models--(?P<owner>[^/]+?)--(?P<repository>[^/]+)/snapshots/[^/]+")


def find_models(folder: Path) -> dict[str, Path]:
    """A model is named for its file. Namesakes all get their folders in front, so that no name is ever in doubt."""
    found: dict[str, Path] = {}
    for file in sorted(_model_files(folder), key=_written_at):  # of a repository's revisions, the newest stays
        place = HUB_REVISION.sub(r"\g<owner>/\g<repository>", file.parent.relative_to(folder).as_posix())
        found[Path(place, model_name(file.name)).as_posix()] = file
    n_namesakes = Counter(model_name(file.name) for file in found.values())
    named = {long if n_namesakes[short := model_name(file.name)] > 1 else short: file for long, file in found.items()}
    return {name: named[name] for name in sorted(named, key=str.casefold) if name.isprintable()}


def _model_files(folder: Path) -> Iterator[Path]:
    """Follows links, since libraries span disks. What is hidden or cannot be read is passed over."""
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(parent, name) for name in model_files(name for name in names if not name.startswith(".")))


def _written_at(file: Path) -> float:
    try:
        return file.lstat().st_mtime
    except OSError:
        return 0.0
