"""How a child process is started, so that it imports what this one would, and nothing from the working folder."""

import os
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path


def child_command(module: str) -> tuple[str, ...]:
    return sys.executable, "-P", "-m", module


def child_environment(**own: str) -> dict[str, str]:
    return os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | own


def unless_set(defaults: Mapping[str, str]) -> dict[str, str]:
    """These variables, with the user's own values where there are any."""
    return {name: os.environ.get(name) or value for name, value in defaults.items()}


def keep_bytecode() -> None:
    """Where torch has no bytecode and cannot get any, this process and its children keep theirs in the user's cache.

    uv installs none, and a service or a container may not write beside the sources. Importing then takes 2.7 times
    as long.
    """
    torch = find_spec("torch")
    if not (torch and torch.origin and torch.cached) or Path(torch.cached).exists() or sys.pycache_prefix:
        return
    if sys.dont_write_bytecode or not os.access(Path(torch.origin).parent, os.W_OK):
        from platformdirs import user_cache_path

        sys.pycache_prefix = os.environ["PYTHONPYCACHEPREFIX"] = str(user_cache_path("htserve") / "bytecode")
        sys.dont_write_bytecode = False
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
