"""Locks that make calls on the same captured arrays take turns, and leave other calls alone."""

import itertools
import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from rabbet.array.handle import Handle

_ranks = itertools.count()
_all: weakref.WeakSet["Gate"] = weakref.WeakSet()


class Gate:
    """A re-entrant lock that a forked child finds open. Several are taken in order of `rank`."""

    def __init__(self) -> None:
        self.lock, self.rank = threading.RLock(), next(_ranks)
        _all.add(self)


# Keyed by id. Whatever uses an array holds its gate too, so a reused id only shares a lock.
_of_array: weakref.WeakValueDictionary[int, Gate] = weakref.WeakValueDictionary()
_registry = Gate()


def gates_of(handles: Iterable[Handle]) -> list[Gate]:
    """The gates of these arrays, in order. Those that had none now share a new one."""
    with _registry.lock:
        new = Gate()
        found = {_of_array.setdefault(id(handle), new) for handle in handles}
    return sorted(found, key=lambda gate: gate.rank)


@contextmanager
def holding(gates: Iterable[Gate]) -> Iterator[None]:
    with ExitStack() as stack:
        for gate in gates:
            stack.enter_context(gate.lock)
        yield


def _reopen() -> None:
    for gate in _all:
        gate.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reopen)
