"""Cores, caches and quotas, from the files in which Linux describes them."""

import os

import pytest

from rabbet.base.system import linux

V2 = "0::/jobs/one\n"
V1 = "3:memory:/other\n2:cpu,cpuacct:/jobs/one\n"


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def cpu(number, siblings=None, second="1024K", sharing=None, **others):
    siblings = siblings or number
    files = {"topology/thread_siblings_list": siblings, **others}
    caches = [(1, "Data", "48K"), (1, "Instruction", "64K"), (2, "Unified", second)]
    for index, (level, kind, size) in enumerate(caches):
        shared = sharing if sharing and level == 2 else siblings
        facts = {"level": level, "type": kind, "size": size, "shared_cpu_list": shared}
        files |= {f"cache/index{index}/{name}": text for name, text in facts.items()}
    return {f"sys/devices/system/cpu/cpu{number}/{name}": text for name, text in files.items()}


HYPERTHREADS = [cpu(n, f"{n % 4},{n % 4 + 4}") for n in range(8)]
# Two performance cores with hyperthreads, and four efficient ones that share a cache.
HYBRID = [cpu(n, f"{n & ~1}-{n | 1}", "1280K") for n in range(4)]
HYBRID += [cpu(n, None, "2048K", "4-7") for n in range(4, 8)]
HYBRID += [{"sys/devices/cpu_core/cpus": "0-3"}]
ARM = [cpu(n, None, "128K", cpu_capacity=380) for n in range(4)]
ARM += [cpu(n, None, "512K", cpu_capacity=1024 if n == 7 else 850) for n in range(4, 8)]


@pytest.mark.parametrize(
    ("machine", "allowed", "cores", "second"),
    [
        (HYPERTHREADS, range(8), 4, 1024),
        (HYPERTHREADS, [1, 5], 1, 1024),
        (HYPERTHREADS, [5, 6], 2, 1024),
        (HYBRID, range(8), 2, 1280),
        (HYBRID, range(5, 8), 3, 512),
        (ARM, range(8), 4, 512),
        ([], range(3), 3, 0),
    ],
)
def test_the_fastest_physical_cores_that_are_allowed_count(
    tmp_path, monkeypatch, machine, allowed, cores, second
):
    for files in machine:
        write(tmp_path, files)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed), raising=False)
    assert linux.core_count(tmp_path) == cores
    assert linux.processor(tmp_path)[-2:] == (48 << 10 if machine else 0, second << 10)


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        (V2, {}, 16),
        (V2, {"cpu.max": "max 100000"}, 16),
        (V2, {"cpu.max": "250000 100000"}, 3),
        (V2, {"cpu.max": "1000 100000"}, 1),
        (V2, {"jobs/cpu.max": "400000 100000", "jobs/one/cpu.max": "800000 100000"}, 4),
        (V1, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 16),
        (V1, {"cpu/jobs/one/cpu.cfs_quota_us": "200", "cpu/jobs/one/cpu.cfs_period_us": "100"}, 2),
    ],
)
def test_a_containers_quota_bounds_the_cores(tmp_path, monkeypatch, membership, files, cores):
    write(tmp_path / "sys/fs/cgroup", files)
    write(tmp_path, {"proc/self/cgroup": membership})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    assert linux.core_count(tmp_path) == cores
