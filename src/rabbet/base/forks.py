"""Keeping `fork` away from work that a child could neither finish nor do again.

A child has only the thread that forked. A module that another thread was importing stays half
made in it, and a lock that another thread held stays shut.
"""

import functools
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from rabbet.base import system

POLL_SECONDS = 2e-4

# Entered, in order, once no thread delays the fork, and left after it in both processes.
held_across: list[Callable[[], AbstractContextManager[object]]] = []
_door = threading.RLock()  # shut while a fork waits, so that it waits only for work already begun
_delaying: set[int] = set()
_forking = threading.local()


@contextmanager
def delaying_fork() -> Iterator[None]:
    """Make a fork in another thread wait. Any number of threads may be inside."""
    me = threading.get_ident()
    if me in _delaying:
        yield
        return
    try:
        with _door:
            _delaying.add(me)
        yield
    finally:
        _delaying.discard(me)


def import_whole(name: str) -> ModuleType:
    """Import a module on use, so that no child finds half of it."""
    with delaying_fork():
        return import_module(name)


def in_child(action: Callable[[], None]) -> None:
    """Have every forked child do something first, on the systems that can fork."""
    system.at_fork(after_in_child=action)


if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property as cached_property
else:

    class cached_property(functools.cached_property):
        """Without the lock, shared by all instances, that a child might find shut."""

        def __init__(self, function):
            super().__init__(function)
            self.lock = nullcontext()


def _before() -> None:
    _forking.held = held = ExitStack()
    held.enter_context(_door)
    while _delaying - {threading.get_ident()}:
        time.sleep(POLL_SECONDS)
    for context in held_across:
        held.enter_context(context())


def _after() -> None:
    _forking.held.close()


def _after_in_child() -> None:
    _delaying.intersection_update({threading.get_ident()})  # if Ctrl-C cut the wait short
    _after()


system.at_fork(before=_before, after_in_parent=_after, after_in_child=_after_in_child)
