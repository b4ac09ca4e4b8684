"""Turns the MODEL argument into a GGUF file on disk."""

from pathlib import Path

from htserve.errors import UserError


def resolve(model: str) -> Path:
    path = Path(model).expanduser()
    if not path.is_file():
        raise UserError(f"There is no file {model}. Name a .gguf file.")
    return path
