"""The processor that code is generated for, and how many threads it gets."""

import contextlib
import itertools
import math
import os
import platform
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from numpy._core._multiarray_umath import __cpu_features__

from rabbet.backends.cpu.dots import BYTES, DOTS, PAIRS, Dot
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
    dots: tuple[Dot, ...] = ()  # the best first

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // max(dtype.itemsize, 4)

    @property
    def features(self) -> list[str]:
        """What it uses beyond its baseline."""
        return sorted({dot.feature for dot in self.dots} - {""})

    def with_features(self, features: Iterable[str]) -> "Target":
        """Those that extend another target are left out."""
        dots = [dot for name in features if DOTS[name][0] == self.name for dot in DOTS[name][1]]
        return self._replace(dots=(*dots, *self.dots))

    def dot(self, a: DType, b: DType) -> Dot | None:
        """The best instruction for a product of such elements."""
        for dot in self.dots:
            if (dot.a, dot.b) == (a, b) or (dot.a == PAIRS.a and {a, b} <= BYTES):
                return dot
        return None


TARGETS = {
    "avx512": Target("avx512", "x86_64", "x86-64-v4", 64, 32, True, 1 << 20, (PAIRS,)),
    "avx2": Target("avx2", "x86_64", "x86-64-v3", 32, 16, False, 1 << 19, (PAIRS,)),
    "neon": Target("neon", "aarch64", "generic", 16, 32, False, 1 << 20),
}
_NEEDS = {
    "avx512": ("AVX512F", "AVX512BW", "AVX512CD", "AVX512DQ", "AVX512VL"),
    "avx2": ("AVX2", "FMA3", "F16C"),
    "neon": ("ASIMD",),
}
# Each feature's name in Linux, and in NumPy, which knows fewer but on every system.
_FLAGS = {
    "avx512vnni": ("avx512_vnni", "AVX512VNNI"),
    "avx512bf16": ("avx512_bf16", "AVX512BF16"),
    "avxvnni": ("avx_vnni", None),
    "dotprod": ("asimddp", "ASIMDDP"),
    "bf16": ("bf16", None),
}
_AMD, _APPLE = "AuthenticAMD", "0x61"


def host_targets() -> list[str]:
    """The targets that this processor can run, widest first."""
    return [name for name, needs in _NEEDS.items() if all(map(__cpu_features__.get, needs))]


@cache
def first_processor(path: Path = Path("/proc/cpuinfo")) -> dict[str, str]:
    """What Linux says of it. Other systems say nothing."""
    with contextlib.suppress(OSError), path.open(errors="replace") as file:
        fields = [line.partition(":") for line in itertools.takewhile(str.strip, file)]
        return {name.strip(): value.strip() for name, _, value in fields}
    return {}


def host_features() -> list[str]:
    """The dot-product instructions that this processor has."""
    facts = first_processor()
    flags = facts.get("flags", facts.get("Features", "")).split()
    found = _FLAGS.items()
    return [name for name, (linux, numpy) in found if linux in flags or __cpu_features__.get(numpy)]


def _pays(feature: str) -> bool:
    """On Intel's and Apple's cores, bfloat16 dot products are no faster than float32 FMAs."""
    if feature == "avx512bf16":
        return first_processor().get("vendor_id") == _AMD
    return feature != "bf16" or first_processor().get("CPU implementer") != _APPLE


def _selected_features() -> Iterable[str]:
    available = host_features()
    if config.features == ("native",):
        return filter(_pays, available)
    if absent := [name for name in config.features if name not in available]:
        raise SettingError(
            f"features has {' and '.join(absent)}, but this {platform.machine()} processor has "
            f"{' and '.join(available) or 'none of the features'}."
        )
    return config.features


def selected_target() -> Target:
    available = host_targets()
    name = available[0] if config.target == "native" and available else config.target
    if name not in available:
        raise SettingError(
            f"target is {config.target}, but this {platform.machine()} processor runs "
            f"{' and '.join(available) or 'none of the targets'}."
        )
    return TARGETS[name].with_features(_selected_features())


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
