"""Warning of a loop's body that keeps its state in Python variables, which a trace sets only once.

A Module's attributes are carried, by `attributes.py`. Nothing tells of an assignment anywhere else,
so the places near the body that hold arrays are noted before it is traced, and compared after.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import NamedTuple, cast

from rabbet.arrays.core import Array
from rabbet.arrays.tracing import Traced
from rabbet.graph.builder import NOT_THE_USERS, warn

# An eager loop looks at each call, so the search must cost little beside a trace.
_MOST_PLACES, _MOST_ITEMS = 512, 64


class _Place(NamedTuple):
    label: str
    get: Callable[[], object]


def _of_function(function: FunctionType) -> Iterator[_Place]:
    code, names = function.__code__, function.__globals__
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        yield _Place(name, functools.partial(getattr, cell, "cell_contents"))
    if not code.co_filename.startswith(NOT_THE_USERS):
        for name in filter(names.__contains__, code.co_names):
            yield _Place(name, functools.partial(names.get, name))


def _inside(label: str, thing: object) -> Iterator[_Place]:
    """The places that a thing has. None of the user's code runs, since jit may be watching."""
    kind = type(thing)
    if type(thing) is FunctionType:
        yield from _of_function(thing)
    elif kind is MethodType or kind is functools.partial:
        for name in ("__func__", "__self__") if kind is MethodType else ("func", "args"):
            yield _Place(label, functools.partial(getattr, thing, name))
    elif issubclass(kind, dict):
        items = cast(dict[object, object], thing)
        for key in islice(dict.keys(items), _MOST_ITEMS):
            if type(key) in (str, int):
                yield _Place(f"{label}[{key!r}]", functools.partial(dict.get, items, key))
    elif type(thing) is list or type(thing) is tuple or type(thing) is deque:
        # From the end, so that appending changes what a place holds.
        for index in range(-1, -1 - min(len(thing), _MOST_ITEMS), -1):
            yield _Place(f"{label}[{index}]", functools.partial(thing.__getitem__, index))
    elif kind.__dictoffset__ and not issubclass(kind, type | ModuleType | Array):
        own = object.__getattribute__(thing, "__dict__")
        for name in islice(own, _MOST_ITEMS):
            yield _Place(f"{label}.{name}", functools.partial(own.get, name))


def _held(place: _Place) -> object:
    with suppress(ValueError, IndexError):  # an empty cell, or a list that has shrunk
        return place.get()
    return None


class Variables:
    """The arrays and numbers that a function can reach by name, nearest first."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._found: list[tuple[_Place, object]] = []
        places, seen = [_Place("self", lambda: function)], set()
        for place in places:
            if type(thing := _held(place)) in (Array, int, float):
                self._found.append((place, thing))
            elif len(places) < _MOST_PLACES and id(thing) not in seen:
                seen.add(id(thing))
                places += _inside(place.label, thing)

    def warn_of_state(self, kind: str, traced: Traced) -> None:
        """Warn if the function, now traced, has put another array in the place of one it read."""
        used = set(map(id, traced.captured))
        for place, old in self._found:
            new = _held(place)
            if (
                new is not old
                and type(new) is Array
                and (id(old) in used or type(old) is not Array)
            ):
                return warn(
                    f"{kind}: the body puts a new array in {place.label}, but its Python code runs "
                    "only while it is traced, so every step sees the first value. Put it in the "
                    "carry, or write into the array, as in `h[...] = new`."
                )
