"""How many threads a CPU rank gets."""

import pytest

from htserve.planning import host


@pytest.mark.parametrize(
    ("groups", "files", "n_cores"),
    [
        ("0::/", {}, 6),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "350000 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "900000 100000"}, 6),
        ("2:cpu,cpuacct:/a", {"cpu/a/cpu.cfs_quota_us": "200000", "cpu/a/cpu.cfs_period_us": "100000"}, 2),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 6),
    ],
)
def test_cores_are_physical_ones_within_the_affinity_and_the_quota(tmp_path, monkeypatch, groups, files, n_cores):
    """Of eight cores with two threads each, it may run on ten threads, which belong to six."""
    siblings = {f"cpu{cpu}/topology/thread_siblings_list": f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)}
    for name, text in (files | siblings | {"self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    for root in "PROC", "CGROUPS", "CPUS":
        monkeypatch.setattr(host, root, tmp_path)
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda pid: {*range(6), *range(8, 12)})
    assert host.usable_cores() == n_cores
