"""Picks a model among the files of a folder or of a hub repository, by their names alone."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

from htserve.checkpoint.naming import DRAFTER_FILES, SIDECAR_PREFIX, model_name, part_names, sidecar_folders
from htserve.checkpoint.projectors import ranked
from htserve.errors import UserError

DEFAULT_QUANTS = ("Q4_K_M", "Q8_0")
COMPANION = re.compile(rf"^({'|'.join(DRAFTER_FILES)}|imatrix)|mmproj", re.IGNORECASE)
QUANT = re.compile(r"\b[IT]?Q\d_", re.IGNORECASE)
RECIPE = re.compile(r"\b(UD|i1)-", re.IGNORECASE)  # marks a quantizer's own variant of a quant
WEIGHTS = re.compile(r"model(\.safetensors)?(-\d+-of-(?P<count>\d+))?\.safetensors")
NEEDED_SETTINGS = ("config.json", "tokenizer.json", "tokenizer_config.json")
POOLING_SETTINGS, IMAGE_SETTINGS = "1_Pooling/config.json", "preprocessor_config.json"
TEMPLATES = ("chat_template.jinja", "chat_template.json")
SETTINGS = (POOLING_SETTINGS, "modules.json", IMAGE_SETTINGS, *NEEDED_SETTINGS, *TEMPLATES)
CONVERTED_QUANTS = ("", "Q8_0")
MAX_LISTED = 30


def list_files(folder: Path) -> list[str]:
    """Repositories keep the parts of a large file one folder down. macOS leaves a hidden ._NAME beside each file."""
    paths = [*folder.iterdir(), *folder.glob("[!.]*/*.gguf")]
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file() and not path.name.startswith(".")]


def model_files(names: Iterable[str]) -> list[str]:
    """One name for each GGUF model: that of its first part. Where it is there both whole and split, the whole file."""
    firsts = {first for name in filter(_is_model, names) for first in part_names(name)[:1]}
    longest_first = sorted(sorted(firsts), key=len, reverse=True)
    return sorted({model_name(name): name for name in longest_first}.values())


def nameable_files(names: Sequence[str], quant: str) -> list[str]:
    """The models; or the drafters, where `quant` starts as their names do or there is nothing else."""
    drafters = sorted(it for it in names if PurePosixPath(it).name.startswith(DRAFTER_FILES) and it.endswith(".gguf"))
    return drafters if f"{quant.lower()}-".startswith(DRAFTER_FILES) else model_files(names) or drafters


def weight_files(names: Iterable[str]) -> list[str]:
    return sorted(filter(WEIGHTS.fullmatch, names))


def has_all_weights(names: Iterable[str]) -> bool:
    counts = [int(match["count"] or 1) for match in map(WEIGHTS.fullmatch, names) if match]
    return len(counts) >= max(counts, default=1)


def matching(models: Sequence[str], quant: str) -> list[str]:
    """The models that `quant` names best; without one, those of the first default that any has, or else all."""
    if not quant:
        return next(filter(None, (matching(models, default) for default in DEFAULT_QUANTS)), list(models))
    wanted = re.escape(model_name(quant))
    whole_name, ending, word = f"^{wanted}$", f"(?i)(^|[-._/]){wanted}$", f"(?i)(^|[-._/]){wanted}[-./]"
    for pattern in whole_name, ending, word:
        if matches := [model for model in models if re.search(pattern, model_name(model))]:
            return _without_variants(matches)
    return []


def choose_model(place: str, names: Sequence[str], quant: str) -> str:
    models = nameable_files(names, quant)
    if not models:
        raise UserError(f"{place} holds no GGUF model and no safetensors one. Name one that does.")
    matches = matching(models, quant)
    if len(matches) == 1:
        return matches[0]
    choices = ", ".join(model_name(model) for model in (matches or models)[:MAX_LISTED])
    fault = "holds several models" if matches else f"has no {quant}"
    raise UserError(f"{place} {fault}. After a colon, give the end of one of these names: {choices}.")


def choose_sidecar(names: Sequence[str], model: str, start: str = SIDECAR_PREFIX) -> list[str]:
    """At most one file whose name has this start, from the nearest folder that has any."""
    for folder in sidecar_folders(PurePosixPath(model)):
        prefix = str(folder / start)
        if found := sorted(name for name in names if name.startswith(prefix) and name.endswith(".gguf")):
            return matching(found, "")[:1]
    return []


def choose_projectors(names: Sequence[str], model: str) -> list[Path]:
    """The mmproj files that will be found beside the model, the best first."""
    folders = sidecar_folders(path := PurePosixPath(model))
    return ranked((file for file in map(PurePosixPath, names) if file.parent in folders), path)


def _is_model(path: str) -> bool:
    """An importance matrix is a GGUF file too. A model that was quantized with one also names its quant."""
    name = PurePosixPath(path).name
    is_imatrix = "imatrix" in name.lower() and not QUANT.search(name)
    return name.endswith(".gguf") and not is_imatrix and not COMPANION.search(name)


def _without_variants(models: Sequence[str]) -> list[str]:
    """Leaves out M-UD-Q4_K_M where there is M-Q4_K_M."""
    names = {model: PurePosixPath(model_name(model)).name for model in models}
    plain = {name for name in names.values() if not RECIPE.search(name)}
    return [model for model, name in names.items() if name in plain or RECIPE.sub("", name) not in plain]
