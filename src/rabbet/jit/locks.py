"""Locks around tracing and compiling, which a forked child may have to begin again."""

import threading
import weakref

from rabbet.base import forks

_all: weakref.WeakSet["ForkSafeLock"] = weakref.WeakSet()


class ForkSafeLock:
    """A re-entrant lock that a forked child finds open."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        _all.add(self)


def _reopen() -> None:
    for gate in _all:
        gate.lock = threading.RLock()


forks.in_child(_reopen)
