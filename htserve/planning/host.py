"""The RAM and the cores that this process can have. Inside a container, the system's own figures are too large."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

PROC, CGROUPS, CPUS = Path("/proc"), Path("/sys/fs/cgroup"), Path("/sys/devices/system/cpu")
# By cgroup version: where the memory controller is mounted, its limit, its use, and the statistics of its page cache.
CONTROLLERS = {
    "": (".", "memory.max", "memory.current", r"^(?:in)?active_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", r"^total_(?:in)?active_file"),
}
QUOTAS = {"": (".", ["cpu.max"]), "cpu": ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"])}  # a time, and its period


def available_host_bytes() -> int:
    """What can be taken without swapping or meeting a limit. The page cache counts as free."""
    (kib,) = re.findall(r"MemAvailable: *(\d+) kB", (PROC / "meminfo").read_text())
    return max(0, min([int(kib) << 10, *(limit - used for limit, used in _cgroups())]))


def total_host_bytes() -> int:
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(limit for limit, _ in _cgroups())])


def usable_cores() -> int:
    """Physical ones, since a core's second thread adds no memory bandwidth and no vector units."""
    cpus = os.sched_getaffinity(0)
    siblings = [CPUS / f"cpu{cpu}/topology/thread_siblings_list" for cpu in cpus]  # a sandbox may leave them out
    n_cores = len({path.read_text() if path.exists() else path for path in siblings})
    return max(1, min([n_cores, *_quotas()]))


def _quotas() -> Iterator[int]:
    for controller, (mount, names) in QUOTAS.items():
        for group in _groups(controller, mount):
            if (group / names[0]).exists():
                quota, period = " ".join((group / name).read_text() for name in names).split()
                if quota not in ("max", "-1"):
                    yield int(quota) // int(period)


def _cgroups() -> Iterator[tuple[int, int]]:
    """The limit of each group's memory, and its use."""
    for controller, (mount, limit, used, page_cache) in CONTROLLERS.items():
        for group in _groups(controller, mount):
            if (group / limit).exists() and (most := (group / limit).read_text().strip()) != "max":
                statistics = group / "memory.stat"  # a sandbox may leave it out
                text = statistics.read_text() if statistics.exists() else ""
                cached = re.findall(rf"{page_cache} (\d+)", text, re.MULTILINE)
                yield int(most), int((group / used).read_text()) - sum(map(int, cached))


def _groups(controller: str, mount: str) -> Iterator[Path]:
    """This process's group, and each one above it."""
    groups = PROC / "self/cgroup"  # a kernel may be built without them
    lines = groups.read_text().splitlines() if groups.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (CGROUPS / mount / folder for folder in (own, *own.parents))
