"""The attributes whose arrays a program reads at each call, and those that it assigns.

An attribute may hold another array at the next call, so a program knows it by its place and not by
its handle. The traced function gets a stand-in for it, as for an argument, and any use of the
array by another name is then a use of something else.
"""

from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from rabbet.array.core import Array, wrap
from rabbet.array.handle import Handle, peek
from rabbet.array.stateful import MISSING, Stateful, is_buffer, stored
from rabbet.base.errors import StateError
from rabbet.graph.builder import level
from rabbet.jit.guards import Guard


class Place(Handle):
    """Whichever array an attribute holds, at `indices` if the attribute is a tuple."""

    __slots__ = ("attributes", "indices", "label", "name")

    def __init__(self, owner: Stateful, name: str, indices: tuple[int, ...] = ()) -> None:
        # Only the dict, so that a program does not keep an argument alive.
        self.attributes, self.name, self.indices = stored(owner), name, indices
        self.label = f"{type(owner).__name__}.{name}"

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
        except (StateError, LookupError, AttributeError):
            return [None]


class Pinned(Guard):
    """That an attribute holds the very arrays that it held."""

    def current(self) -> list[Any]:
        return [self.place.get(self.key)]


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

    def __call__(self, owner: Stateful, name: str) -> Any:
        key, value = (id(stored(owner)), name), stored(owner).get(name)
        if key not in self._given:
            if not _holds_arrays(value) or is_buffer(owner, name):
                return MISSING
            if key in self._pinned:
                self._guards.append(Pinned(stored(owner), name, Place(owner, name).label, None))
            self._given[key] = MISSING if key in self._pinned else self._for(value, owner, name, ())
        return self._given[key]

    def _for(self, value: Any, owner: Stateful, name: str, indices: tuple[int, ...]) -> Any:
        if type(value) is tuple:
            return tuple(self._for(x, owner, name, (*indices, n)) for n, x in enumerate(value))
        if type(value) is not Array:
            return value
        with level(None):
            try:
                array = wrap(peek(value))
            except StateError:  # It was donated, and says so if it is used.
                return value
        array._is_slice = False
        self._made[id(array)] = _StandIn(array, Place(owner, name, indices))
        return array

    def place_of(self, handle: Any) -> Place | None:
        return self._made[id(handle)].place if id(handle) in self._made else None

    def guards(self, captured: tuple[Handle, ...]) -> Iterator[Guard]:
        """What the program's inputs do not check of themselves."""
        yield from self._guards
        for key in self._made.keys() - set(map(id, captured)):
            place = self._made[key].place
            yield Typed(place, None, f"the type of {place.label}", None)


def _holds_arrays(value: Any) -> bool:
    return type(value) is Array or (type(value) is tuple and any(map(_holds_arrays, value)))
