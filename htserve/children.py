"""How a child process is started, so that it imports what this one would, and nothing from the working folder."""

import os
import sys


def child_command(module: str) -> tuple[str, ...]:
    return sys.executable, "-P", "-m", module


def child_environment(**own: str) -> dict[str, str]:
    return os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | own
