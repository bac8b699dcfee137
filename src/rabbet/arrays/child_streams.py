"""A random stream for each forked child, which leaves the parent's as it was.

A child's seed is the parent's position and how many children were started from there. So no two
children draw alike, and the parent's seed reproduces them all.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rabbet.arrays import random
from rabbet.arrays.claims import locked
from rabbet.base import forks
from rabbet.graph.builder import level
from rabbet.graph.values import Const, on_host


class _Seeds:
    position = count = 0

    @locked
    def next(self) -> tuple[int, int]:
        key = random.shared._state._value  # Not `read`, which may wait for a long call.
        if type(key) is Const and (position := int(on_host(key.data))) != self.position:
            self.position, self.count = position, 0
        self.count += 1
        return self.position, self.count

    def __reduce__(self) -> tuple[Any, ...]:
        """`multiprocessing` pickles this once for each process that it does not fork itself."""
        starter = forks.import_whole("multiprocessing.context").get_spawning_popen()
        if getattr(starter, "method", None) == "forkserver":
            return _adopt, (self.next(),)
        return tuple, ()


_seeds = _Seeds()


def restart() -> None:
    """The parent's stream has been given a seed or a position."""
    _seeds.count = 0
    # Python 3.14 forks workers from a server, which knows nothing of this process's stream. This
    # dict, which carries the authentication key too, is the only thing that every worker inherits.
    process = forks.import_whole("multiprocessing").current_process()
    getattr(process, "_config", {})["rabbet"] = _seeds


def _adopt(seed: tuple[int, int]) -> _Seeds:
    with level(None):
        random.shared._state._value = random.Generator(seed)._state._value
    return _seeds


@contextmanager
def _forking() -> Iterator[None]:
    seed, parent = _seeds.next(), os.getpid()
    yield
    if os.getpid() != parent:
        _adopt(seed)


forks.held_across.append(_forking)
