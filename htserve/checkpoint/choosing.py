"""Picks a model among the files of a folder or of a hub repository, by their names alone."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

from htserve.checkpoint.files import SIDECAR_PREFIX, model_name, part_names
from htserve.errors import UserError

DEFAULT_QUANTS = ("Q4_K_M", "Q8_0")
COMPANION = re.compile(rf"^({SIDECAR_PREFIX}|dflash-|eagle3-|imatrix)|mmproj", re.IGNORECASE)
WEIGHTS = re.compile(r"model(\.safetensors)?(-\d+-of-(?P<count>\d+))?\.safetensors")
NEEDED_SETTINGS = ("config.json", "tokenizer.json", "tokenizer_config.json")
SETTINGS = (*NEEDED_SETTINGS, "chat_template.jinja", "chat_template.json")
CONVERTED_QUANTS = ("", "Q8_0")
MAX_LISTED = 30


def list_files(folder: Path) -> list[str]:
    """Repositories keep the parts of a large file one folder down. macOS leaves a hidden ._NAME beside each file."""
    paths = [*folder.iterdir(), *folder.glob("[!.]*/*.gguf")]
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file() and not path.name.startswith(".")]


def model_files(names: Iterable[str]) -> list[str]:
    """One name for each GGUF model: that of its first part."""
    ggufs = (name for name in names if name.endswith(".gguf") and not COMPANION.search(PurePosixPath(name).name))
    return sorted({first for name in ggufs for first in part_names(name)[:1]})


def weight_files(names: Iterable[str]) -> list[str]:
    return sorted(filter(WEIGHTS.fullmatch, names))


def has_all_weights(names: Iterable[str]) -> bool:
    counts = [int(match["count"] or 1) for match in map(WEIGHTS.fullmatch, names) if match]
    return len(counts) >= max(counts, default=1)


def matching(models: Sequence[str], quant: str) -> list[str]:
    """The models whose names end in `quant`; without one, those of the first default that any has, or else all."""
    if not quant:
        return next(filter(None, (matching(models, default) for default in DEFAULT_QUANTS)), list(models))
    wanted = model_name(quant)
    ending = re.compile(rf"(^|[-._/]){re.escape(wanted)}$", re.IGNORECASE)
    whole = [model for model in models if model_name(model) == wanted]  # it may also be the end of a longer name
    return whole or [model for model in models if ending.search(model_name(model))]


def choose_model(place: str, names: Iterable[str], quant: str) -> str:
    models = model_files(names)
    if not models:
        raise UserError(f"{place} holds no GGUF model and no safetensors one. Name one that does.")
    matches = matching(models, quant)
    if len(matches) == 1:
        return matches[0]
    choices = ", ".join(model_name(model) for model in (matches or models)[:MAX_LISTED])
    fault = "holds several models" if matches else f"has no {quant}"
    raise UserError(f"{place} {fault}. After a colon, give the end of one of these names: {choices}.")


def choose_sidecar(names: Iterable[str], model: str) -> list[str]:
    """At most one MTP file from beside the model."""
    prefix = str(PurePosixPath(model).with_name(SIDECAR_PREFIX))
    return matching(sorted(name for name in names if name.startswith(prefix) and name.endswith(".gguf")), "")[:1]
