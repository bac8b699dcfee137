"""All that differs between operating systems. No other module asks which one it runs on.

Each system's file gives the same names. Those of Linux serve any other Unix too.
"""

import sys

from rabbet.base.system.records import Abi, Processor

if sys.platform == "win32":
    from rabbet.base.system.windows import (
        ABI,
        STOP_SIGNALS,
        affinity,
        at_fork,
        core_count,
        forbid,
        is_ours_alone,
        libraries,
        locked,
        make_private,
        offer_core,
        open_plain,
        processor,
        replace,
    )
else:
    from rabbet.base.system.posix import (
        STOP_SIGNALS,
        affinity,
        at_fork,
        forbid,
        is_ours_alone,
        libraries,
        locked,
        make_private,
        offer_core,
        open_plain,
        replace,
    )

    if sys.platform == "darwin":
        from rabbet.base.system.macos import ABI, core_count, processor
    else:
        from rabbet.base.system.linux import ABI, core_count, processor

__all__ = [
    "ABI",
    "STOP_SIGNALS",
    "Abi",
    "Processor",
    "affinity",
    "at_fork",
    "core_count",
    "forbid",
    "is_ours_alone",
    "libraries",
    "locked",
    "make_private",
    "offer_core",
    "open_plain",
    "processor",
    "replace",
]
