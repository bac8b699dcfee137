"""What programs make from their weights alone, kept for as long as those stay as they are.

Nothing here keeps a weight's value or data, so a training step can still overwrite it in place.
"""

import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from rabbet.backends.protocol import Prologue, Weights
from rabbet.base.memory import dense_copy, owns_memory
from rabbet.base.settings import config
from rabbet.base.versions import Version, watch, watched
from rabbet.graph.nodes import Graph
from rabbet.graph.values import Const, Value
from rabbet.jit.locks import ForkSafeLock

_LEAST_BYTES = 1 << 18  # fewer stay in the cache, and are packed in less time than a change costs
_data = attrgetter("data")
# By settings, recipe and versions, so that programs which pack a weight alike hold one copy.
_shared: weakref.WeakValueDictionary[Any, np.ndarray] = weakref.WeakValueDictionary()


def weights_among(graph: Graph, read: Mapping[int, Value]) -> Weights:
    """Which inputs to prepack, of those that are only read and now hold these values.

    A gradient means that they are about to change, and would have each packed twice.
    """
    own = {i: x.data for i, x in read.items() if type(x) is Const and _can_be_watched(x.data)}
    if sum(data.nbytes for data in own.values()) < _LEAST_BYTES:
        return ()
    trains = any(node.source and node.source.backward for node in graph.walk())
    return () if trains else tuple(own)


def _can_be_watched(data: object) -> bool:
    """Borrowed memory can change unseen, and a view cannot be told from it."""
    return isinstance(data, np.ndarray) and owns_memory(data) and data.flags.c_contiguous


def _version_of(value: Const) -> Version | None:
    if (version := watched.get(id(value.data))) or not _can_be_watched(value.data):
        return version
    if not value.holds_data_alone():
        # It may be lent out. The borrower keeps the old memory, as it would after a write.
        value.data = dense_copy(value.data, value.dtype)
    return watch(value.data)


class Prepacked:
    """A prologue's results, for each set of weights that it has seen and that has not changed."""

    def __init__(self, prologue: Prologue) -> None:
        self._prologue, self._settings, self._making = (
            prologue,
            config._for_programs,
            ForkSafeLock(),
        )
        # By the ids of the versions: the results, and references that drop them when one ends.
        self._known: dict[tuple[int, ...], tuple[list[np.ndarray], list[Any]]] = {}
        weakref.finalize(self, self._known.clear).atexit = False

    def results(self, values: tuple[Const, ...]) -> list[np.ndarray]:
        """`values` are those of the prologue's inputs, and dense."""
        key = (*map(id, map(watched.get, map(id, map(_data, values)))),)
        if found := self._known.get(key):
            return found[0]
        with self._making.lock:
            return self._made(values)

    def _made(self, values: tuple[Const, ...]) -> list[np.ndarray]:
        versions = list(map(_version_of, values))
        key = tuple(map(id, versions))
        if found := self._known.get(key):  # by the thread that this one waited for
            return found[0]
        known = [version for version in versions if version]
        if len(known) < len(versions):
            return self._prologue.run(tuple(map(_data, values)), ())
        results = self._with_others(values, known)
        drop = partial(self._known.pop, key)
        self._known[key] = results, [weakref.ref(version, drop) for version in known]
        return results

    def _with_others(self, values: Sequence[Const], versions: list[Version]) -> list[np.ndarray]:
        """The results, of which those that another program holds are that program's."""
        serials = {n: version.serial for n, version in zip(self._prologue.inputs, versions)}
        keys = [
            (self._settings, each.recipe, *map(serials.get, each.weights))
            for each in self._prologue.kept
        ]
        held = [data for data in map(_shared.get, keys) if data is not None]
        if len(held) == len(keys):
            return held
        return list(
            map(_shared.setdefault, keys, self._prologue.run(tuple(map(_data, values)), ()))
        )
