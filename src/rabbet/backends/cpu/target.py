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
def _quota() -> float:
    """The cores' worth of time that the container allows."""
    root = Path("/sys/fs/cgroup")
    with contextlib.suppress(OSError, ValueError):
        allowed, period = (root / "cpu.max").read_text().split()
        return int(allowed) / int(period)
    with contextlib.suppress(OSError, ValueError):
        allowed, period = ((root / f"cpu/cpu.cfs_{x}_us").read_text() for x in ("quota", "period"))
        if int(allowed) > 0:
            return int(allowed) / int(period)
    return math.inf


def thread_count() -> int:
    """The `threads` setting, or else the cores that affinity and the container's quota allow."""
    if config.threads:
        return config.threads
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, math.ceil(min(cores or 1, _quota())))
