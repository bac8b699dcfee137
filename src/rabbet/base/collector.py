"""Holding off Python's cycle collector while a graph is built."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rabbet.base import forks

_pausers: set[int] = set()


@contextmanager
def collector_paused() -> Iterator[None]:
    """It would walk the growing graph again and again, for longer than building it takes."""
    if not gc.isenabled():
        yield
        return
    try:
        _pausers.add(threading.get_ident())
        gc.disable()
        yield
    finally:
        gc.enable()
        _pausers.discard(threading.get_ident())


def _resume() -> None:
    """A thread that had paused the collector is not in a forked child, to start it again."""
    if _pausers - {threading.get_ident()}:
        _pausers.clear()
        gc.enable()


forks.in_child(_resume)
