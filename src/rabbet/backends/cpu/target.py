"""The processor that code is generated for, and how many threads it gets."""

import contextlib
import math
import os
import platform
from functools import cache
from pathlib import Path
from typing import NamedTuple

from numpy._core._multiarray_umath import __cpu_features__

from rabbet.base.dtypes import DType
from rabbet.base.errors import SettingError
from rabbet.base.settings import config


class Target(NamedTuple):
    """An instruction set. Every schedule is derived from these few numbers."""

    name: str
    architecture: str
    processor: str  # LLVM's name for a baseline that has the instruction set
    vector_bytes: int
    registers: int
    cheap_masks: bool  # a masked load or store costs no more than a plain one
    cache_bytes: int  # the least second-level cache that such a core has

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // max(dtype.itemsize, 4)


TARGETS = {
    "avx512": Target("avx512", "x86_64", "x86-64-v4", 64, 32, True, 1 << 20),
    "avx2": Target("avx2", "x86_64", "x86-64-v3", 32, 16, False, 1 << 19),
    "neon": Target("neon", "aarch64", "generic", 16, 32, False, 1 << 20),
}
_NEEDS = {
    "avx512": ("AVX512F", "AVX512BW", "AVX512CD", "AVX512DQ", "AVX512VL"),
    "avx2": ("AVX2", "FMA3", "F16C"),
    "neon": ("ASIMD",),
}


def host_targets() -> list[str]:
    """The targets that this processor can run, widest first."""
    return [name for name, needs in _NEEDS.items() if all(map(__cpu_features__.get, needs))]


def selected_target() -> Target:
    available = host_targets()
    name = available[0] if config.target == "native" and available else config.target
    if name not in available:
        raise SettingError(
            f"target is {config.target}, but this {platform.machine()} processor runs "
            f"{' and '.join(available) or 'none of the targets'}."
        )
    return TARGETS[name]


@cache
def _quota(root: Path = Path("/")) -> float:
    """The cores' worth of time that this process's control group, and those above it, allow."""
    groups, quotas = {Path()}, [math.inf]
    with contextlib.suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if {"", "cpu"} & set(controllers.split(",")):
                own = Path(path.lstrip("/"))
                groups |= {own, *own.parents}
    for group in groups:
        version1 = [f"cpu/{group}/cpu.cfs_{name}_us" for name in ("quota", "period")]
        for files in ([f"{group}/cpu.max"], version1):
            with contextlib.suppress(OSError, ValueError):
                text = " ".join((root / "sys/fs/cgroup" / file).read_text() for file in files)
                allowed, period = map(int, text.split())
                if allowed > 0:
                    quotas.append(allowed / period)
    return min(quotas)


def thread_count() -> int:
    """The `threads` setting, or else the cores that affinity and the container's quota allow."""
    if config.threads:
        return config.threads
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, math.ceil(min(cores or 1, _quota())))
