"""How much RAM this process can have. Inside a container, the system's own figure is too large."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

PROC, CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
# By cgroup version: where the memory controller is mounted, its limit, its use, and the statistics of its page cache.
CONTROLLERS = {
    "": (".", "memory.max", "memory.current", r"^(?:in)?active_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", r"^total_(?:in)?active_file"),
}


def available_host_bytes() -> int:
    """What can be taken without swapping or meeting a limit. The page cache counts as free."""
    (kib,) = re.findall(r"MemAvailable: *(\d+) kB", (PROC / "meminfo").read_text())
    return max(0, min([int(kib) << 10, *(limit - used for limit, used in _cgroups())]))


def total_host_bytes() -> int:
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(limit for limit, _ in _cgroups())])


def _cgroups() -> Iterator[tuple[int, int]]:
    """The limit and the use of this process's group, and of each one above it."""
    groups = PROC / "self/cgroup"  # a kernel may be built without them
    lines = groups.read_text().splitlines() if groups.exists() else []
    for _, controller, path in (line.split(":", 2) for line in lines):
        if controller not in CONTROLLERS:
            continue
        mount, limit, used, page_cache = CONTROLLERS[controller]
        own = Path(path.lstrip("/"))
        for group in (CGROUPS / mount / folder for folder in (own, *own.parents)):
            if (group / limit).exists() and (most := (group / limit).read_text().strip()) != "max":
                statistics = group / "memory.stat"  # a sandbox may leave it out
                text = statistics.read_text() if statistics.exists() else ""
                cached = re.findall(rf"{page_cache} (\d+)", text, re.MULTILINE)
                yield int(most), int((group / used).read_text()) - sum(map(int, cached))
