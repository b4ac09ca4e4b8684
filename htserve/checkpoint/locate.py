"""Turns the MODEL argument into a GGUF file on disk."""

import re
from pathlib import Path

from htserve.checkpoint.choosing import choose_model, list_files, model_files, weight_files
from htserve.checkpoint.files import Check
from htserve.errors import UserError

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def resolve(model: str, before_download: Check | None = None) -> Path:
    """`model` is a file, or a folder or a hub name with an optional :QUANT. Downloads and converts what it must.

    `before_download` sees a GGUF model while it is still on the hub, and may refuse it.
    """
    name, quant = model.rsplit(":", 1) if ":" in model else (model, "")
    try:
        whole, path = Path(model), Path(name)
        if model and whole.exists():
            return _in_folder(whole, "") if whole.is_dir() else whole
        if name and path.is_dir():
            return _in_folder(path, quant)
    except OSError as error:
        raise UserError(f"Cannot read {model}: {error.strerror}. Check the path and its permissions.") from error
    if not HUB_NAME.fullmatch(name) or name.endswith(".gguf"):
        raise UserError(f"There is no file {model!r}. Name a .gguf file, a folder, or a hub model as OWNER/NAME:QUANT.")

    from htserve.checkpoint.hub import fetch

    return fetch(name, quant, before_download)


def _in_folder(folder: Path, quant: str) -> Path:
    names = list_files(folder)
    if model_files(names) or not weight_files(names):
        return folder / choose_model(str(folder), names, quant)

    from htserve.checkpoint.conversion import converted

    return converted(folder, folder.resolve().name, quant)
