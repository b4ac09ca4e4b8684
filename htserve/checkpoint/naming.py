"""How a model's files are named, and in which folders its companions lie."""

import re
from collections.abc import Sequence
from itertools import product, takewhile
from pathlib import Path, PurePath
from typing import TypeVar

from htserve.checkpoint.projectors import ranked

SPLIT_NAME = re.compile(r"(?P<stem>.+)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf")
SIDECAR_PREFIX = "mtp-"
SIDECAR_FOLDER = "MTP"
DRAFTER_FILES = (SIDECAR_PREFIX, "dspark-", "dflash-", "eagle3-")  # how their names start

AnyPath = TypeVar("AnyPath", bound=PurePath)


def sidecar_folders(model: AnyPath) -> list[AnyPath]:
    """Nearest first. A model in a folder that is named for its quant shares the sidecars of the folder above."""
    folder = model.parent
    in_quant_folder = folder.name and model_name(model.name).lower().endswith(folder.name.lower())
    homes = [folder, folder.parent] if in_quant_folder else [folder]
    return [place for home in homes for place in (home, home / SIDECAR_FOLDER)]


def model_name(name: str) -> str:
    """A file's name without its part number and extension."""
    match = SPLIT_NAME.fullmatch(name)
    return match["stem"] if match else name.removesuffix(".gguf")


def part_names(name: str) -> list[str]:
    """The names of all parts of the file that `name` belongs to."""
    match = SPLIT_NAME.fullmatch(name)
    if not match:
        return [name]
    return [f"{match['stem']}-{number:05}-of-{match['count']}.gguf" for number in range(1, int(match["count"]) + 1)]


def files_beside(model: Path, prefixes: Sequence[str]) -> list[Path]:
    """Those named most like the model come first: two releases of a model can have the same shape."""

    def likeness(path: Path) -> int:
        name = path.name.partition("-")[2]
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(name.lower(), model.name.lower(), strict=False))
        return len(list(shared))

    places = product(sidecar_folders(model), prefixes)
    found = [path for folder, prefix in places for path in sorted(folder.glob(f"{prefix}*.gguf"))]
    return sorted(found, key=likeness, reverse=True)


def projectors_beside(model: Path) -> list[Path]:
    return ranked((path for folder in sidecar_folders(model) for path in folder.glob("*.gguf")), model)
