"""Telling that an array's contents are still those from which something was computed.

Rabbet's own memory changes in two places, `claims.overwrite` and a call path, and leaves its hands
in two, `to_numpy` and a pickle. Each ends the array's version, and so does the array's death.
"""

import itertools
import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

_serials = itertools.count()


class Version:
    """One state of an array's contents. Only `watched` keeps it, so it dies when it ends."""

    __slots__ = ("__weakref__", "_array", "serial")

    def __init__(self, data: np.ndarray) -> None:
        self.serial = next(_serials)
        # The callback runs no Python code, so Ctrl-C cannot leave the id to another array.
        self._array = weakref.ref(data, partial(watched.pop, id(data)))


watched: dict[int, Version] = {}  # by the array's id


def watch(data: np.ndarray) -> Version:
    """The caller vouches that the memory is Rabbet's own, and that none of it is lent out."""
    return watched.setdefault(id(data), Version(data))


def note_writes(arrays: Iterable[object]) -> None:
    """Call it once nothing else can see the arrays, and before they are written."""
    for key in watched.keys() & map(id, arrays):
        watched.pop(key, None)


def note_loan(data: Any) -> None:
    """An export is read-only, but PyTorch, for one, writes to it all the same."""
    while data is not None:
        watched.pop(id(data), None)
        data = getattr(data, "base", None)
