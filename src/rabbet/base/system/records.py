"""What each system's file describes."""

from typing import NamedTuple


class Abi(NamedTuple):
    """How machine code is made for a system, and what it calls there."""

    triple: str  # LLVM's name for the system, without the architecture
    clock: int | None  # the argument of `clock_gettime`; None for Windows' performance counter
    offer_core: str  # the C function by which a waiting thread lets another run
    thread_id: str = "uint64"  # C's `unsigned long`
    # JITLink keeps an object's sections together. LLVM's older linker, RuntimeDyld, may put them
    # gigabytes apart, so code for it needs addresses of 64 bits.
    jit_link: bool = True
    # Where LLVM cannot write ELF for the system on Arm, Arm's own convention stands in. The
    # system's register, x18, is then reserved, and large frames touch the stack page by page.
    plain_arm: bool = False


class Processor(NamedTuple):
    """Whatever the system does not tell is empty or zero."""

    name: str = ""
    vendor: str = ""  # as x86 processors name it, or "Apple"
    flags: frozenset[str] = frozenset()  # in Linux's words
    first_cache: int = 0  # bytes of a performance core's first-level data cache
    second_cache: int = 0  # and of its share of the second level
