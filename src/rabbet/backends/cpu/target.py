"""The processor that code is generated for, and how many threads it gets."""

import platform
from collections.abc import Iterable
from typing import NamedTuple

from numpy._core._multiarray_umath import __cpu_features__

from rabbet.backends.cpu.dots import BYTES, DOTS, PAIRS, Dot
from rabbet.base import system
from rabbet.base.dtypes import DType
from rabbet.base.errors import SettingError
from rabbet.base.machine import FIRST_CACHE
from rabbet.base.settings import config


class Target(NamedTuple):
    """An instruction set, a core's caches and a system. Every schedule derives from these."""

    name: str
    architecture: str
    processor: str  # LLVM's name for a baseline that has the instruction set
    vector_bytes: int
    registers: int
    cheap_masks: bool  # a masked load or store costs no more than a plain one
    cache_bytes: int  # a core's share of the second-level cache
    dots: tuple[Dot, ...] = ()  # the best first
    first_cache: int = FIRST_CACHE  # bytes of its first-level data cache
    abi: system.Abi = system.ABI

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


# The sizes of caches that the schedules are made for. Some virtual machines report any number.
_FIRST_CACHES, _SECOND_CACHES = (32 << 10, 64 << 10), (256 << 10, 2 << 20)


def with_caches_of(processor: system.Processor, target: Target) -> Target:
    """The target keeps its own sizes where the system does not tell."""

    def within(size: int, least: int, most: int) -> int:
        return min(max(size, least), most)

    return target._replace(
        first_cache=within(processor.first_cache or target.first_cache, *_FIRST_CACHES),
        cache_bytes=within(processor.second_cache or target.cache_bytes, *_SECOND_CACHES),
    )


TARGETS = {
    target.name: with_caches_of(system.processor(), target)
    for target in (
        Target("avx512", "x86_64", "x86-64-v4", 64, 32, True, 1 << 20, (PAIRS,)),
        Target("avx2", "x86_64", "x86-64-v3", 32, 16, False, 1 << 19, (PAIRS,)),
        Target("neon", "aarch64", "generic", 16, 32, False, 1 << 20),
    )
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


def host_targets() -> list[str]:
    """The targets that this processor can run, widest first."""
    return [name for name, needs in _NEEDS.items() if all(map(__cpu_features__.get, needs))]


def what_is_lacking() -> str:
    """Why this processor runs none of the targets."""
    least = "avx2" if platform.machine().lower() in ("x86_64", "amd64") else "neon"
    absent = [name for name in _NEEDS[least] if not __cpu_features__.get(name)]
    return (
        f"this {platform.machine()} processor lacks {' and '.join(absent)}, and Rabbet generates "
        "code only for x86-64 with AVX2 and for 64-bit Arm"
    )


def host_features() -> list[str]:
    """The dot-product instructions that this processor has."""
    flags, found = system.processor().flags, _FLAGS.items()
    return [name for name, (linux, numpy) in found if linux in flags or __cpu_features__.get(numpy)]


def _pays(feature: str) -> bool:
    """On Intel's and Apple's cores, bfloat16 dot products are no faster than float32 FMAs."""
    vendor = system.processor().vendor
    if feature == "avx512bf16":
        return vendor == "AuthenticAMD"
    return feature != "bf16" or vendor != "Apple"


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


def thread_count() -> int:
    """The `threads` setting, or else the physical performance cores that the process may use."""
    return config.threads or system.core_count()
