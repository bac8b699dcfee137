"""Linux describes the processor, and a container's share of it, in files."""

import contextlib
import itertools
import math
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

from rabbet.base.system import posix
from rabbet.base.system.records import Abi, Processor

ABI = Abi("unknown-linux-gnu", time.CLOCK_MONOTONIC, "sched_yield")
_ROOT, _CPUS = Path("/"), "sys/devices/system/cpu"
_APPLE = "0x61"  # among the makers of Arm cores
# Of the fastest core's capacity. Arm's middle cores have about 0.8 of it, and its little ones 0.4.
_FAST = 0.65


def _read(path: Path) -> str:
    """Empty for a file that this kernel or this container lacks."""
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""


def _numbers(path: Path) -> set[int]:
    """From a list such as 0-3,8."""
    spans = [part.split("-") for part in _read(path).split(",") if part]
    return {n for span in spans for n in range(int(span[0]), int(span[-1]) + 1)}


class _Cpu(NamedTuple):
    core: int  # the first of its core's hyperthreads
    capacity: int  # only ratios count


@cache
def _cpu(root: Path, number: int) -> _Cpu:
    folder = root / _CPUS / f"cpu{number}"
    core = min(_numbers(folder / "topology/thread_siblings_list"), default=number)
    if fast := _numbers(root / "sys/devices/cpu_core/cpus"):  # Intel's hybrids
        return _Cpu(core, int(number in fast))
    return _Cpu(core, int(_read(folder / "cpu_capacity") or 1))


def _performance_cores(root: Path) -> set[int]:
    cpus = [_cpu(root, number) for number in posix.affinity()]
    least = _FAST * max(cpu.capacity for cpu in cpus)
    return {cpu.core for cpu in cpus if cpu.capacity >= least}


@cache
def _quota(root: Path) -> float:
    """The cores' worth of time that this process's control group, and those above it, allow."""
    groups, quotas = {Path()}, [math.inf]
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if {"", "cpu"} & set(controllers.split(",")):
            own = Path(path.lstrip("/"))
            groups |= {own, *own.parents}
    for group in groups:
        version1 = [f"cpu/{group}/cpu.cfs_{name}_us" for name in ("quota", "period")]
        for files in ([f"{group}/cpu.max"], version1):
            words = " ".join(_read(root / "sys/fs/cgroup" / file) for file in files).split()
            if len(words) == 2 and words[0].isdecimal():  # No limit is "max" or -1.
                quotas.append(int(words[0]) / int(words[1]))
    return min(quotas)


def core_count(root: Path = _ROOT) -> int:
    """The physical performance cores that affinity and the container's quota allow."""
    return math.ceil(min(len(_performance_cores(root)), _quota(root)))


def _caches(root: Path) -> dict[str, int]:
    """A performance core's share of the first two levels, in bytes."""
    shares = {}
    for folder in (root / _CPUS / f"cpu{min(_performance_cores(root))}/cache").glob("index*"):
        level = _read(folder / "level")
        if level in ("1", "2") and _read(folder / "type") != "Instruction":
            cores = {_cpu(root, n).core for n in _numbers(folder / "shared_cpu_list")}
            kibibytes = int(_read(folder / "size").removesuffix("K") or 0)
            shares[level] = (kibibytes << 10) // max(len(cores), 1)
    return shares


@cache
def processor(root: Path = _ROOT) -> Processor:
    facts = {}
    # Only the first one's lines, since Linux asks each core for its speed as the file is read.
    with contextlib.suppress(OSError), (root / "proc/cpuinfo").open(errors="replace") as file:
        fields = [line.partition(":") for line in itertools.takewhile(str.strip, file)]
        facts = {name.strip(): value.strip() for name, _, value in fields}
    caches = _caches(root)
    return Processor(
        facts.get("model name", ""),
        "Apple" if facts.get("CPU implementer") == _APPLE else facts.get("vendor_id", ""),
        frozenset(facts.get("flags", facts.get("Features", "")).split()),
        caches.get("1", 0),
        caches.get("2", 0),
    )
