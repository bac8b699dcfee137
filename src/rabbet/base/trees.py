"""Nested tuples, lists, dicts and dataclasses as a list of leaves and a structure."""

import dataclasses
import functools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from rabbet.base.errors import ShapeError

DEEPEST = 200
IsLeaf = Callable[[Any], bool] | None
Opened = tuple[Iterable[Any], Iterable[Any], Any]


class Structure(NamedTuple):
    """A tree without its leaves. A leaf is `LEAF`, and None is a tree with no leaves.

    A class joins in with `_tree_flatten(self) -> (keys, children, extra)` and a static
    `_tree_unflatten(keys, children, extra)`; `extra` must be hashable. One that has `_tree_parts`
    in place of `_tree_flatten` is a leaf, except to those who ask for parts. In one that sets
    `_tree_indexed`, the first child has the values, and the others and `extra` say where they lie.
    """

    kind: Any
    keys: tuple[Any, ...]
    children: tuple["Structure", ...]
    extra: Any = None

    def __str__(self) -> str:
        if self.kind is None or self.kind is type(None):
            return "*" if self.kind is None else "None"
        if plain(self.kind) in (tuple, list):
            return f"{plain(self.kind).__name__}({', '.join(map(str, self.children))})"
        items = ", ".join(f"{key!r}: {child}" for key, child in zip(self.keys, self.children))
        return f"{self.kind.__name__}({items})"

    def paths(self, prefix: str = "") -> Iterator[str]:
        """How Python would reach each leaf, such as `[0]['w']`."""
        if self.kind is None:
            yield prefix
        for key, child in zip(self.keys, self.children):
            indexed = issubclass(self.kind, dict) or isinstance(key, int)
            yield from child.paths(f"{prefix}[{key!r}]" if indexed else f"{prefix}.{key}")

    def indices(self) -> Iterator[bool]:
        """For each leaf, whether it only says where another's values lie."""
        if self.kind is None:
            yield False
        elif hasattr(self.kind, "_tree_indexed"):
            yield from (n > 0 for n, child in enumerate(self.children) for _ in child.paths())
        else:
            for child in self.children:
                yield from child.indices()


LEAF = Structure(None, (), ())


class Attributes:
    """What a dataclass holds beside its children. Copies share it, and it tells no trees apart."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values

    def __hash__(self) -> int:
        return hash(None)

    def __eq__(self, other: object) -> bool:
        return other is None or isinstance(other, Attributes)


class _Pinned(Attributes):
    """Those of an OrderedDict. They are never children, so it is they that tell two apart."""

    __hash__ = Attributes.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Pinned) and self._ids() == other._ids()

    def _ids(self) -> dict[str, int]:
        return {name: id(value) for name, value in self.values.items()}


def _public(container: Any) -> dict[str, Any]:
    """Not the `_metadata` of PyTorch's state_dict, which is new each time."""
    return {name: value for name, value in vars(container).items() if not name.startswith("_")}


def _open_dataclass(tree: Any, is_child: IsLeaf) -> Opened:
    kind = type(tree)
    children = {field.name: None for field in dataclasses.fields(kind) if hasattr(tree, field.name)}
    others = {
        name: value
        for name, value in sorted(getattr(tree, "__dict__", {}).items())
        # A cached property follows from the fields, and so a copy works it out again.
        if name not in children
        and not isinstance(getattr(kind, name, None), functools.cached_property)
    }
    names = [*children, *(name for name, value in others.items() if is_child and is_child(value))]
    rest = {name: value for name, value in others.items() if name not in names}
    return names, [getattr(tree, name) for name in names], Attributes(rest) if rest else None


def _open(tree: Any, is_child: IsLeaf = None, parts: bool = False) -> Opened | None:
    """A container's keys, its children, and what else rebuilding it takes."""
    kind = type(tree)
    if kind is tuple or kind is list:
        return range(len(tree)), tree, None
    if kind is OrderedDict:
        return tree, tree.values(), _Pinned(own) if (own := _public(tree)) else None
    if kind is dict or kind is defaultdict:
        return tree, tree.values(), getattr(tree, "default_factory", None)
    if tree is None:
        return (), (), None
    if hasattr(kind, "_tree_flatten"):
        return tree._tree_flatten()
    if parts and hasattr(kind, "_tree_parts"):
        return tree._tree_parts()
    if isinstance(tree, tuple) and hasattr(kind, "_fields"):
        return kind._fields, tree, None
    if dataclasses.is_dataclass(kind):
        return _open_dataclass(tree, is_child)
    return None


def flatten(
    tree: Any, is_leaf: IsLeaf = None, is_child: IsLeaf = None, parts: bool = False
) -> tuple[list[Any], Structure]:
    """The leaves, depth first and a dict's in its own order, and the structure around them.

    A dataclass's children are its fields, and any other attributes whose values `is_child` takes.
    """
    found: list[Any] = []
    return found, _flatten(tree, is_leaf, is_child, parts, found, 0)


def _flatten(
    tree: Any, is_leaf: IsLeaf, is_child: IsLeaf, parts: bool, found: list[Any], depth: int
) -> Structure:
    opened = None if is_leaf and is_leaf(tree) else _open(tree, is_child, parts)
    if opened is None:
        found.append(tree)
        return LEAF
    if depth == DEEPEST:
        raise ShapeError(f"a tree nests deeper than {DEEPEST} levels. Does it contain itself?")
    keys, children, extra = opened
    below = tuple(
        [_flatten(child, is_leaf, is_child, parts, found, depth + 1) for child in children]
    )
    return Structure(type(tree), tuple(keys), below, extra)


def open_node(container: Any) -> tuple[list[Any], Structure]:
    """All that a container holds, and the one level of structure around that."""
    keys, children, extra = _open(container, lambda value: True, True) or ((), (), None)
    found = list(children)
    return found, Structure(type(container), tuple(keys), (LEAF,) * len(found), extra)


def children_of(structure: Structure, container: Any) -> list[Any]:
    """What a container has in the places of the structure that it was flattened to."""
    if structure.kind in (tuple, list, dict):
        return [*(container.values() if structure.kind is dict else container)]
    if _is_record(structure.kind):
        return [getattr(container, name) for name in structure.keys]
    return open_node(container)[0]


def _is_record(kind: Any) -> bool:
    return dataclasses.is_dataclass(kind) and not hasattr(kind, "_tree_flatten")


def refill(container: Any, contents: Any) -> None:
    """Make a container hold what another of its kind does."""
    if isinstance(container, list):
        container[:] = contents
    elif isinstance(container, dict):
        container.clear()
        container.update(contents)
        if type(container) is OrderedDict:
            vars(container).update(vars(contents))
    elif _is_record(type(container)):
        children, around = open_node(contents)
        for name in set(open_node(container)[1].keys).difference(around.keys):
            object.__delattr__(container, name)
        for name, child in zip(around.keys, children):
            object.__setattr__(container, name, child)
    else:
        vars(container).update(vars(contents))


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    """The tree with this structure and these leaves."""
    remaining = list(leaves)[::-1]
    given = len(remaining)
    if given != (wanted := _count(structure)):
        raise ShapeError(f"the tree {structure} has {wanted} leaves, but {given} were given")
    return _unflatten(structure, remaining)


def _count(structure: Structure) -> int:
    return 1 if structure.kind is None else sum([_count(child) for child in structure.children])


def _unflatten(structure: Structure, remaining: list[Any]) -> Any:
    if structure.kind is None:
        return remaining.pop()
    return rebuild(structure, [_unflatten(child, remaining) for child in structure.children])


def rebuild(structure: Structure, children: list[Any]) -> Any:
    """The outermost container of a structure, around finished children."""
    kind, keys, _, extra = structure
    if kind is tuple or kind is list:
        return kind(children)
    if kind is type(None):
        return None
    if hasattr(kind, "_tree_unflatten"):
        return kind._tree_unflatten(keys, children, extra)
    if issubclass(kind, dict):
        items = zip(keys, children)
        made = kind(extra, items) if kind is defaultdict else kind(items)
        if isinstance(extra, _Pinned):
            vars(made).update(extra.values)
        return made
    if issubclass(kind, tuple):
        return kind(*children)
    # Not through __init__, which may check or convert what it is given.
    instance = object.__new__(kind)
    for name, child in [*zip(keys, children), *(extra.values.items() if extra else ())]:
        object.__setattr__(instance, name, child)
    return instance


def plain(kind: Any) -> Any:
    """The built-in container that a container of gradients stands for, or else `kind` itself."""
    return getattr(kind, "_tree_kind", kind)


def _alike(*kinds: type) -> bool:
    """Whether containers may match. A Module's gradient matches a dict or Module by its names."""
    if plain(kinds[0]) is plain(kinds[1]):
        return True
    roles = [(issubclass(kind, dict), hasattr(kind, "_tree_flatten")) for kind in kinds]
    return any(map(all, roles)) and all(map(any, roles))


def flatten_like(structure: Structure, tree: Any, path: str = "the tree") -> list[Any]:
    """What `tree` has in the places of a structure's leaves. Dicts match in any order."""
    if structure.kind is None:
        return [tree]
    opened = _open(tree) if _alike(type(tree), structure.kind) else None
    children = dict(zip(opened[0], opened[1])) if opened else {}
    if opened and _is_record(type(tree)):
        children |= {name: getattr(tree, name) for name in structure.keys if hasattr(tree, name)}
    if opened is None or children.keys() != set(structure.keys):
        raise ShapeError(f"{path} is {flatten(tree)[1]} where {structure} is expected")
    if hasattr(structure.kind, "_tree_indexed") and opened[2] != structure.extra:
        raise ShapeError(f"{path} is a {opened[2]} where a {structure.extra} is expected")
    return [
        leaf
        for key, child in zip(structure.keys, structure.children)
        for leaf in flatten_like(child, children[key], f"{path}[{key!r}]")
    ]


def leaves(tree: Any, is_leaf: IsLeaf = None) -> list[Any]:
    """The leaves of a tree, in the order of `flatten`."""
    return flatten(tree, is_leaf)[0]


def map_leaves(function: Callable[[Any], Any], tree: Any, is_leaf: IsLeaf = None) -> Any:
    """The tree of `function`'s results on the leaves."""
    found, structure = flatten(tree, is_leaf)
    return unflatten(structure, map(function, found))
