"""Finding the Modules, parameters and buffers in a Module, and copying it around new arrays."""

import copy
from collections.abc import Container, Iterator, Mapping
from typing import Any, TypeGuard

from rabbet.arrays.core import Array
from rabbet.arrays.random import Generator
from rabbet.arrays.sparse.formats import SparseArray
from rabbet.arrays.stateful import Stateful, attributes, seen_attributes
from rabbet.base import trees
from rabbet.nn.parameter import Parameter

_CONTAINERS = (list, tuple, dict)


class Holder(Stateful):
    """The part of Module that this file works with."""

    # Tuples, since jit would have to check a mutable container at every call.
    _buffers: tuple[str, ...] = ()
    _unsaved: tuple[str, ...] = ()

    @classmethod
    def _buffer_names(cls, attributes: Mapping[str, Any]) -> Container[str]:
        return attributes.get("_buffers", cls._buffers)


def joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _inside(name: str, container: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    seen.add(id(container))
    for key, item in container.items() if type(container) is dict else enumerate(container):
        if id(item) in seen:
            continue
        if isinstance(item, Holder | Parameter):
            yield f"{name}.{key}", item
        elif type(item) in _CONTAINERS:
            yield from _inside(f"{name}.{key}", item, seen)


def members(module: Holder) -> Iterator[tuple[str, Any]]:
    """A module's own Modules and Parameters, with those in its public lists, tuples and dicts."""
    own = attributes(module)
    direct = {id(value) for value in own.values() if isinstance(value, Holder | Parameter)}
    for name, value in list(own.items()):
        if isinstance(value, Holder | Parameter):
            yield name, value
        elif type(value) in _CONTAINERS and not name.startswith("_"):
            yield from _inside(name, value, direct)
        elif _is_learnt(value) and id(value._data) not in direct:
            yield f"{name}.data", value._data


def _is_learnt(value: Any) -> TypeGuard[SparseArray]:
    """Whether it is a sparse array whose stored values are a Parameter."""
    return issubclass(type(value), SparseArray) and isinstance(value._data, Parameter)


def _parts(name: str, array: SparseArray) -> Iterator[tuple[str, Array]]:
    """The dense arrays that it is made of, but for a Parameter."""
    leaves, structure = trees.flatten(array)
    found = zip(structure.paths(name), leaves)
    return ((path, leaf) for path, leaf in found if not isinstance(leaf, Parameter))


def modules(module: Any, prefix: str, once: bool, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Depth first. Without `once`, a shared module comes under each of its names."""
    seen.add(id(module))
    yield prefix, module
    for name, child in members(module):
        if isinstance(child, Holder) and id(child) not in seen:
            yield from modules(child, joined(prefix, name), once, seen)
    if not once:
        seen.remove(id(module))


def own_parameters(module: Holder) -> Iterator[tuple[str, Parameter]]:
    return ((name, item) for name, item in members(module) if isinstance(item, Parameter))


def own_buffers(module: Holder) -> Iterator[tuple[str, Any]]:
    """Dense and sparse arrays. The indices of a sparse array that is learnt are buffers too."""
    own = attributes(module)
    for name in module._buffers:
        if own.get(name) is not None and not _is_learnt(own[name]):
            yield name, own[name]
    for name, value in list(own.items()):
        if _is_learnt(value):
            yield from _parts(name, value)


def own_arrays(module: Holder) -> Iterator[tuple[str, Array]]:
    """With a sparse buffer as its parts."""
    yield from own_parameters(module)
    for name, buffer in own_buffers(module):
        yield from _parts(name, buffer) if isinstance(buffer, SparseArray) else [(name, buffer)]


def own_state(module: Holder) -> Iterator[tuple[str, Any]]:
    found = (*own_parameters(module), *own_buffers(module))
    return ((name, array) for name, array in found if name not in module._unsaved)


def generators(module: Holder) -> dict[str, Generator]:
    """The random streams that a module and those below it keep. Checkpoints store these names."""
    return {
        f"{path}.{name}": value
        for path, each in modules(module, "", True, set())
        for name, value in vars(each).items()
        if isinstance(value, Generator)
    }


def gathered(module: Holder, own: Any, prefix: str, recurse: bool, once: bool) -> Iterator[Any]:
    """What `own` finds in a module and those below it, under dotted names."""
    seen: set[int] = set()
    for path, each in modules(module, prefix, once, set()) if recurse else [(prefix, module)]:
        for name, array in own(each):
            if not (once and id(array) in seen):
                seen.add(id(array))
                yield joined(path, name), array


class Parameters(Iterator[Any]):
    """What `Module.parameters` gives. An optimizer learns from it whose parameters they are."""

    def __init__(self, module: Any, items: Iterator[Any]) -> None:
        self.module, self._items = module, items

    def __next__(self) -> Any:
        return next(self._items)


class Skeleton:
    """A Module as a tree's structure. Modules with the same classes in the same places match."""

    def __init__(self, module: Holder, arrays: list[Array]) -> None:
        self._module, self._arrays = module, arrays
        self._key = tuple((name, type(each)) for name, each in modules(module, "", True, set()))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Skeleton) and self._key == other._key

    def around(self, leaves: list[Any]) -> Any:
        """New Modules with `leaves` in the arrays' places, and the other attributes shared."""
        made = {id(old): _like(old, leaf) for old, leaf in zip(self._arrays, leaves)}
        return _rebuilt(self._module, made)


def _like(old: Array, leaf: Any) -> Any:
    if not isinstance(old, Parameter) or isinstance(leaf, Parameter):
        return leaf
    if not hasattr(leaf, "dtype") or not hasattr(leaf, "__array__"):
        return leaf
    return Parameter(leaf, old.requires_grad and leaf.dtype.kind not in "biu")


def _rebuilt(thing: Any, made: dict[int, Any]) -> Any:
    if id(thing) in made:
        return made[id(thing)]
    if isinstance(thing, Holder):
        twin = made[id(thing)] = copy.copy(thing)
        own = seen_attributes(thing)
        vars(twin).update({name: _rebuilt(value, made) for name, value in own.items()})
        return twin
    if isinstance(thing, SparseArray):
        return trees.map_leaves(lambda part: made.get(id(part), part), thing)
    if type(thing) is dict:
        return {key: _rebuilt(value, made) for key, value in thing.items()}
    if type(thing) in _CONTAINERS:
        return type(thing)(_rebuilt(item, made) for item in thing)
    return thing
