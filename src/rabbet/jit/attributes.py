"""The attributes whose arrays a program reads at each call, and those that it assigns.

An attribute may hold another array at the next call, so a program knows it by its place and not by
its handle. The traced function gets a stand-in for it, as for an argument, and any use of the
array by another name is then a use of something else.
"""

from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from rabbet.arrays.core import Array, wrap
from rabbet.arrays.handle import Handle, peek
from rabbet.arrays.stateful import (
    MISSING,
    Stateful,
    changed_under_trace,
    holds_arrays,
    is_buffer,
    is_stateful,
    outline,
    stored,
)
from rabbet.base import trees
from rabbet.base.errors import StateError
from rabbet.base.replicas import Box
from rabbet.graph.builder import level
from rabbet.jit.guards.checks import Guard


class Place(Handle):
    """Whichever array an attribute holds, at `indices` if the attribute is a container."""

    __slots__ = ("attributes", "indices", "is_buffer", "label", "name")

    def __init__(self, owner: Stateful, name: str, indices: tuple[Any, ...] = ()) -> None:
        # Only the dict, so that a program does not keep an argument alive.
        self.attributes, self.name, self.indices = stored(owner), name, indices
        self.label, self.is_buffer = f"{type(owner).__name__}.{name}", is_buffer(owner, name)

    @property
    def key(self) -> tuple[int, str]:
        return id(self.attributes), self.name

    def held(self) -> Any:
        found = self.attributes[self.name]
        for index in self.indices:
            found = found[index]
        return found

    @property
    def _value(self) -> Any:
        return peek(self.held())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Place) and (self.key, self.indices) == (other.key, other.indices)

    def __hash__(self) -> int:
        return hash((self.key, self.indices))


class Typed(Guard):
    """The type of an attribute's array, where the function used no more of it than that."""

    def current(self) -> list[Any]:
        try:
            return [str(self.place._value.type)]
        except (StateError, LookupError, AttributeError, TypeError):
            return [None]


class Pinned(Guard):
    """That an attribute holds the very arrays that it held."""

    def current(self) -> list[Any]:
        value = self.place.get(self.key)
        return [value, *trees.leaves(value, is_stateful)]


class Outlined(Guard):
    """The layout of an attribute's lists and dicts of arrays, which may be changed in place."""

    def current(self) -> list[Any]:
        return [outline(self.place.get(self.key))]


class _StandIn(NamedTuple):
    array: Array
    place: Place


class StandIns:
    """One trace's stand-ins. The attributes in `pinned` get none, and are known by identity."""

    def __init__(self, pinned: Container[tuple[int, str]]) -> None:
        self._pinned = pinned
        self._given: dict[tuple[int, str], Any] = {}
        self._made: dict[int, _StandIn] = {}
        self._guards: list[Guard] = []
        self._copies: list[tuple[Box, type, str]] = []  # of lists and dicts, with whose they are

    def __call__(self, owner: Stateful, name: str) -> Any:
        key, value = (id(stored(owner)), name), stored(owner).get(name)
        if key not in self._given:
            if not holds_arrays(value) or is_buffer(owner, name):
                return MISSING
            label, copies = Place(owner, name).label, len(self._copies)
            self._given[key] = MISSING if key in self._pinned else self._for(value, owner, name, ())
            if key in self._pinned:
                self._guards.append(Pinned(stored(owner), name, label, None))
            elif len(self._copies) > copies:
                self._guards.append(Outlined(stored(owner), name, label, None))
        return self._given[key]

    def _for(self, value: Any, owner: Stateful, name: str, indices: tuple[Any, ...]) -> Any:
        if not holds_arrays(value):
            return value
        if type(value) is not Array:
            children, around = trees.open_node(value)
            keys = around.keys if type(value) is dict else range(len(children))
            own = [self._for(x, owner, name, (*indices, k)) for k, x in zip(keys, children)]
            copy = trees.rebuild(around, own)
            if not isinstance(value, tuple):
                self._copies.append((Box(value, copy, own, around, frozenset()), type(owner), name))
            return copy
        with level(None):
            try:
                array = wrap(peek(value))
            except StateError:  # It was donated, and says so if it is used.
                return value
        array._is_slice = False
        self._made[id(array)] = _StandIn(array, Place(owner, name, indices))
        return array

    def refuse_changes(self) -> None:
        for box, kind, name in self._copies:
            if box.has_changed():
                raise changed_under_trace(kind, name, "jit")

    def place_of(self, handle: Any) -> Place | None:
        return self._made[id(handle)].place if id(handle) in self._made else None

    def guards(self, captured: tuple[Handle, ...]) -> Iterator[Guard]:
        """What the program's inputs do not check of themselves."""
        yield from self._guards
        for key in self._made.keys() - set(map(id, captured)):
            place = self._made[key].place
            yield Typed(place, None, f"the type of {place.label}", None)
