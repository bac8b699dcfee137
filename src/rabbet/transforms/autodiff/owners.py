"""Containers of gradients that remember whose they are, and which the loss did not reach.

Both are part of a tree's structure, so they pass through `rb.tree.map` and `jit`.
"""

import copy
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any, Self

from rabbet.arrays.core import Array
from rabbet.arrays.handle import is_visible
from rabbet.arrays.stateful import is_stateful
from rabbet.base import trees
from rabbet.base.trees import Structure
from rabbet.graph.builder import thread


class Owners:
    """The Parameters that gradients belong to, by key or position. It does not keep them alive.

    `unreached` has the keys of gradients that the loss did not, or may not, reach. Such a one
    counts as absent for as long as it is all zeros, so nothing that is added to it is lost. Where
    only the running program knows, as after a sum over ranks, `flags` has a bool for the key
    that is true if it was reached all the same.
    """

    def __init__(
        self,
        parameters: Mapping[Any, Any],
        unreached: Iterable[Any] = (),
        flags: Mapping[Any, Array] | None = None,
    ) -> None:
        self._references = {key: weakref.ref(p) for key, p in parameters.items()}
        self._key = tuple(map(id, parameters.values()))
        self.unreached, self.flags = frozenset(unreached), flags or {}
        if thread.trace is None:  # A jitted function that is given these is keyed by the marks.
            self.unreached -= {key for key, flag in self.flags.items() if flag}
            self.flags = {}

    def marked(self, unreached: Iterable[Any], flags: Mapping[Any, Array] | None = None) -> Self:
        """The same owners, with other gradients unreached."""
        twin = type(self)({}, unreached, flags)
        twin._references, twin._key = self._references, self._key
        return twin

    def flag(self, key: Any) -> Array | None:
        """Flags are no leaves, so a jitted function does not return them with the gradients."""
        flag = self.flags.get(key)
        return flag if flag is not None and is_visible(flag) else None

    def joined(self, other: "Owners") -> Self:
        """Those of a sum. Either term may be an accumulator's zeros, whose marks mean nothing."""
        unreached, flags = self.unreached | other.unreached, {}
        for key in unreached:
            if found := [x for x in (self.flag(key), other.flag(key)) if x is not None]:
                flags[key] = found[0] | found[-1]
        return self.marked(unreached, flags)

    def parameters(self) -> list[Any]:
        """The Parameters, with None for any that has died."""
        return [reference() for reference in self._references.values()]

    def __contains__(self, key: Any) -> bool:
        return key in self._references

    def __getitem__(self, key: Any) -> Any:
        return self._references[key]()

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        # An id may have passed to a new Parameter, so equal ids are not enough.
        return (
            isinstance(other, Owners)
            and self._key == other._key
            and self.unreached == other.unreached
            and all(key in other and self[key] is other[key] for key in self._references)
        )


class Owned:
    """A dict, list or tuple of gradients. Among trees it matches one of the kind `_tree_kind`."""

    _tree_kind: Any
    _owners = Owners({})

    @classmethod
    def _tree_unflatten(cls, keys: Iterable[Any], children: Iterable[Any], owners: Owners) -> Self:
        items = zip(keys, children) if issubclass(cls, dict) else children
        self = cls(items)  # type: ignore[call-arg]
        self._owners = owners
        return self

    def _tree_flatten(self: Any) -> tuple[Iterable[Any], Iterable[Any], Owners]:
        if issubclass(self._tree_kind, dict):
            return self, self.values(), self._owners
        return range(len(self)), self, self._owners

    def __copy__(self) -> Self:
        return self._tree_unflatten(*self._tree_flatten())

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        keys, children, owners = self._tree_flatten()
        return self._tree_unflatten(keys, copy.deepcopy(list(children), memo), owners)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._tree_kind, (self._tree_kind(self),)


class Gradients(Owned, dict[Any, Any]):
    """A Module's gradient: a dict from its parameters' names to arrays, in their order."""

    _tree_kind = dict
    copy = Owned.__copy__


class GradientDict(Gradients):
    """The gradient of a dict of Parameters. Its leaves come by sorted key, as that dict's do."""

    _sorts_keys = True


class GradientOrderedDict(Owned, OrderedDict[Any, Any]):
    """The gradient of an OrderedDict of Parameters."""

    _tree_kind = OrderedDict
    copy = Owned.__copy__


def _disowning(method: Any) -> Any:
    def changed(self: "GradientList", *args: Any, **kwargs: Any) -> Any:
        self._owners = Owners({})
        return method(self, *args, **kwargs)

    return changed


class GradientList(Owned, list[Any]):
    """The gradient of a list of Parameters. It forgets them if its items change places."""

    _tree_kind = list
    copy = Owned.__copy__
    insert, pop, remove = map(_disowning, (list.insert, list.pop, list.remove))
    reverse, sort, __delitem__ = map(_disowning, (list.reverse, list.sort, list.__delitem__))


class GradientTuple(Owned, tuple[Any, ...]):
    """The gradient of a tuple of Parameters, or of several that are arguments."""

    _tree_kind = tuple


class _Fields(Owned):
    """What the gradient of a named tuple of Parameters has besides that tuple's class."""

    @classmethod
    def _tree_unflatten(cls, keys: Iterable[Any], children: Iterable[Any], owners: Owners) -> Self:
        self = cls(*children)
        self._owners = owners
        return self

    def _tree_flatten(self: Any) -> tuple[Iterable[Any], Iterable[Any], Owners]:
        return self._fields, self, self._owners

    def __reduce__(self: Any) -> tuple[Any, ...]:
        return self._tree_kind, tuple(self)


_OWNED: dict[type, type[Owned]] = {
    dict: GradientDict,
    OrderedDict: GradientOrderedDict,
    list: GradientList,
    tuple: GradientTuple,
}


def owned_kind(kind: type) -> type[Owned] | None:
    """The container for the gradients of Parameters that are in one of this kind, if it has any."""
    if kind not in _OWNED and hasattr(kind, "_fields") and not hasattr(kind, "_tree_flatten"):
        _OWNED.setdefault(kind, type(kind.__name__, (_Fields, kind), {"_tree_kind": kind}))
    return _OWNED.get(kind)


def marked_like(structure: Structure, tree: Any, adopts: bool = True) -> Structure:
    """The structure of what is computed from a tree of it and from `tree`, as a running sum is.

    What `tree` did not reach, the result may not have. With `adopts`, plain containers learn it.
    """
    if structure.kind is None or is_stateful(tree):
        return structure
    if isinstance(tree, Owned) and tree._owners.unreached:
        if isinstance(structure.extra, Owners):
            structure = structure._replace(extra=structure.extra.joined(tree._owners))
        elif adopts and structure.extra is None and (kind := owned_kind(structure.kind)):
            structure = structure._replace(kind=kind, extra=tree._owners)
    if all(child.kind is None for child in structure.children):
        return structure
    children, around = trees.open_node(tree)
    given, pairs = dict(zip(around.keys, children)), zip(structure.keys, structure.children)
    below = tuple(marked_like(child, given.get(key), adopts) for key, child in pairs)
    return structure._replace(children=below)


def unmarked(structure: Structure) -> Structure:
    """The structure as users compare it, in which a gradient is like what it is the gradient of."""
    kind, keys, children, extra = structure
    if kind is Gradients:
        extra = extra.marked(())
    elif isinstance(extra, Owners):
        kind, extra = kind._tree_kind, None
    return Structure(kind, keys, tuple(map(unmarked, children)), extra) if keys else structure


def either(first: Structure, second: Structure, is_first: Array) -> Structure:
    """The structure of a tree that is one of two alike: what one did not reach, it may not have."""
    others = dict(zip(second.keys, second.children))
    if first.kind is None or others.keys() != set(first.keys):
        return first
    extra = first.extra
    if isinstance(extra, Owners) and isinstance(second.extra, Owners):
        one, other = extra.unreached, second.extra.unreached
        flags = {key: is_first == (key in other) for key in one ^ other}
        extra = extra.marked(one | other, flags)
    pairs = zip(first.keys, first.children)
    children = tuple(either(child, others[key], is_first) for key, child in pairs)
    return first._replace(children=children, extra=extra)
