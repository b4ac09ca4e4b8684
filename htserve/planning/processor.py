"""How fast the CPU multiplies by weights. Measuring that takes torch and the kernels, so another process does it."""

import re
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import xxhash
from msgspec import DecodeError, Struct, json
from platformdirs import user_cache_path

from htserve import __version__
from htserve.children import child_command, child_environment
from htserve.planning import figures
from htserve.planning.host import PROC

PACE_COMMAND = child_command("htserve.layers.quantization.gguf.cpu_stage.pace")
DEADLINE_SECONDS = 120


class Pace(NamedTuple):
    """The seconds that a byte of weights takes, on all of a stage's threads."""

    first_row: float
    further_row: float


class Processor(Struct, frozen=True):
    n_cores: int = figures.USUAL_CORES
    paces: dict[str, Pace] = {}  # by type, once they have been measured

    def n_threads(self, n_ranks: int) -> int:
        """Each rank's own thread spins while it waits for its card, and is left a core."""
        return max(1, self.n_cores - n_ranks)

    def pace(self, type: str, n_ranks: int) -> Pace:
        """A type that was not measured counts as the slowest that was."""
        if self.paces:
            return self.paces.get(type) or max(self.paces.values())
        n_threads = self.n_threads(n_ranks)
        reading = min(n_threads * figures.CORE_BANDWIDTH, figures.RAM_BANDWIDTH)
        return Pace(1 / reading, 1 / (n_threads * figures.CORE_ROW_BANDWIDTH))


def measured_processor(n_cores: int, n_ranks: int, types: Iterable[str]) -> Processor:
    """Measures a type once for a processor and so many threads. If that fails, it has no `paces`."""
    n_threads = Processor(n_cores).n_threads(n_ranks)
    paths, paces = {type: _path(type, n_threads) for type in sorted(types)}, {}
    for type, path in paths.items():
        with suppress(OSError, DecodeError):
            paces[type] = json.decode(path.read_bytes(), type=Pace)
    if missing := [type for type in paths if type not in paces]:
        try:
            paces |= zip(missing, _measure(n_threads, missing), strict=True)
        except (subprocess.SubprocessError, DecodeError):
            return Processor(n_cores)
        with suppress(OSError):
            for type in missing:
                paths[type].parent.mkdir(parents=True, exist_ok=True)
                paths[type].write_bytes(json.encode(paces[type]))
    return Processor(n_cores, paces)


def _measure(n_threads: int, types: list[str]) -> list[Pace]:
    command, environment = [*PACE_COMMAND, str(n_threads), *types], child_environment(CUDA_VISIBLE_DEVICES="")
    return json.decode(subprocess.check_output(command, env=environment, timeout=DEADLINE_SECONDS), type=list[Pace])


def _path(type: str, n_threads: int) -> Path:
    """Machines may share a home folder."""
    model = re.findall(r"^(?:model name|CPU part).*", (PROC / "cpuinfo").read_text(), re.MULTILINE)[:1]
    machine = xxhash.xxh3_64_hexdigest(repr((model, __version__)).encode())
    return user_cache_path("htserve") / f"pace-{machine}-{n_threads}-{type}"
