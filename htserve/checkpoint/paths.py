"""Paths travel between the processes, and into manifests, as text."""

from pathlib import Path

from htserve.errors import UserError


def require_utf8(path: Path) -> None:
    try:
        str(path).encode()
    except UnicodeEncodeError:
        raise UserError(f"The path {str(path)!r} is not valid UTF-8. Rename it, or name a link to it.") from None
