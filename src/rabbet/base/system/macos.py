"""macOS describes the processor through `sysctlbyname`. Its level 0 is the fastest kind of core.

Generated code is loaded by JITLink, which fills writable pages, makes them read-only and
executable, and flushes the instruction cache. No page is both writable and executable, so Apple's
`MAP_JIT` is not needed.
"""

import ctypes
from functools import cache

from rabbet.base.system.records import Abi, Processor

_CLOCK_UPTIME_RAW = 8  # CLOCK_MONOTONIC counts only microseconds there
ABI = Abi("apple-macosx11.0", _CLOCK_UPTIME_RAW, "sched_yield")


def _sysctl(name: str) -> bytes:
    """Empty for a name that this version lacks."""
    value, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
    read = ctypes.CDLL(None).sysctlbyname
    failed = read(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]


def _number(name: str) -> int:
    """Levels came with macOS 12."""
    return int.from_bytes(_sysctl(f"hw.perflevel0.{name}") or _sysctl(f"hw.{name}"), "little")


def core_count() -> int:
    """The physical performance cores."""
    return max(_number("physicalcpu"), 1)


@cache
def processor() -> Processor:
    name = _sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode()
    hyperthreads = max(_number("logicalcpu") // core_count(), 1)
    sharing = max(_number("cpusperl2") // hyperthreads, 1)
    return Processor(
        name,
        "Apple" if name.startswith("Apple") else "",
        first_cache=_number("l1dcachesize"),
        second_cache=_number("l2cachesize") // sharing,
    )
