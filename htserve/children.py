"""How a child process is started, so that it imports what this one would, and nothing from the working folder."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path


def child_command(module: str) -> tuple[str, ...]:
    return sys.executable, "-P", "-m", module


def child_environment(**own: str) -> dict[str, str]:
    return os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | own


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
