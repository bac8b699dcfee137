"""Trees: nested tuples, lists, dicts and dataclasses, whose leaves are anything else.

As in JAX, a dict's leaves come in the order of its sorted keys, so equal trees give equal lists.
A dict that is rebuilt keeps its own order.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import count
from typing import Any

from rabbet.base import trees
from rabbet.base.trees import IsLeaf, Structure
from rabbet.transforms.autodiff.owners import marked_like, unmarked
from rabbet.transforms.autodiff.reachability import is_owner

__all__ = ["flatten", "leaves", "map", "unflatten"]


class _OfGradients(Structure):
    """It equals the structure of what was differentiated, though it rebuilds other containers."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Structure) and unmarked(self) == unmarked(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(unmarked(self))


def _order(structure: Structure, places: Iterator[int]) -> list[int]:
    """For each leaf in the order of sorted keys, its place in the order of insertion."""
    if structure.kind is None:
        return [next(places)]
    parts = [_order(child, places) for child in structure.children]
    if structure.kind in (dict, defaultdict) or hasattr(structure.kind, "_sorts_keys"):
        with suppress(TypeError):  # Keys that cannot be compared keep their order.
            parts = [part for _, part in sorted(zip(structure.keys, parts))]
    return [place for part in parts for place in part]


def flatten(tree: Any, is_leaf: IsLeaf = None) -> tuple[list[Any], Structure]:
    """The leaves, depth first and a dict's by sorted key, and the structure around them."""
    found, structure = trees.flatten(tree, is_leaf)
    shown = structure if unmarked(structure) == structure else _OfGradients(*structure)
    return [found[place] for place in _order(structure, count())], shown


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    """The tree with this structure and these leaves, which are in the order of `flatten`."""
    given, order = list(leaves), _order(structure, count())
    if len(given) == len(order):
        given = [leaf for _, leaf in sorted(zip(order, given))]
    return trees.unflatten(structure, given)


def leaves(tree: Any, is_leaf: IsLeaf = None) -> list[Any]:
    """The leaves of a tree, in the order of `flatten`."""
    found, structure = trees.flatten(tree, is_leaf)
    return [found[place] for place in _order(structure, count())]


def map(function: Callable[..., Any], tree: Any, *rest: Any, is_leaf: IsLeaf = None) -> Any:
    """The tree of `function`'s results on corresponding leaves of trees of one structure."""
    first, structure = trees.flatten(tree, is_leaf)
    others = [trees.flatten_like(structure, other, "a further tree") for other in rest]
    results = list(zip(first, *others))
    for place in _order(structure, count()):
        results[place] = function(*results[place])
    # Parameters less their gradients are no gradients.
    adopts = bool(rest) and not any(is_owner(leaf) for leaf in first)
    for other in rest:
        structure = marked_like(structure, other, adopts)
    return trees.unflatten(structure, results)
