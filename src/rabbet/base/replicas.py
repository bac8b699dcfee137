"""A caller's tree with other leaves, for a transformed function, and what that does to it."""

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from rabbet.base import trees
from rabbet.base.trees import Structure


class Box(NamedTuple):
    """One container: the caller's, the function's, and what the latter held at first."""

    original: Any
    given: Any
    children: list[Any]
    structure: Structure
    names: frozenset[str]  # in its own dict

    def has_changed(self) -> bool:
        if type(self.given) is tuple:
            return False
        now, around = trees.open_node(self.given)
        return around != self.structure or not all(map(operator.is_, now, self.children))


class Replica:
    """`tree` with `leaves` in place of its own.

    A container with no new leaf in it is the caller's own, if `keeps` agrees. With `ties`, one that
    comes twice is copied once, around the leaves of its first place.
    """

    def __init__(
        self,
        tree: Any,
        structure: Structure,
        leaves: Iterable[Any],
        keeps: Callable[[Any], bool] = lambda container: True,
        ties: bool = True,
    ) -> None:
        self._keeps, self._ties = keeps, ties
        self._copies: dict[int, Any] = {}
        self._originals: dict[int, Any] = {}
        self._boxes: dict[int, Box] = {}
        self._count = 0
        self.tree = self._copy(structure, tree, iter(leaves))

    def _copy(self, structure: Structure, node: Any, leaves: Iterator[Any]) -> Any:
        if structure.kind is None:
            self._originals[id(leaf := next(leaves))] = node
            return leaf
        if node is None:
            return None
        number, self._count = self._count, self._count + 1
        old = trees.children_of(structure, node)
        new = [self._copy(below, child, leaves) for below, child in zip(structure.children, old)]
        if id(node) in self._copies:
            return self._copies[id(node)]
        kept = all(map(operator.is_, old, new)) and self._keeps(node)
        given = node if kept else trees.rebuild(structure, new)
        if self._ties and not isinstance(node, tuple):
            self._copies[id(node)] = given
        self._originals[id(given)] = node
        self._boxes[number] = Box(node, given, *trees.open_node(given), frozenset(_own(given)))
        return given

    def boxes(self) -> dict[int, Box]:
        """The containers, numbered so that each comes before those inside it."""
        return self._boxes

    def changed(self) -> dict[int, Box]:
        return {number: box for number, box in self._boxes.items() if box.has_changed()}

    def write_back(self) -> None:
        """Do to the caller's containers what the function did to their copies."""
        for box in self.changed().values():
            if box.given is not box.original:
                children, around = trees.open_node(box.given)
                own = [self._originals.get(id(child), child) for child in children]
                trees.refill(box.original, trees.rebuild(around, own))

    def undo(self) -> bool:
        """Take back the function's changes, and say whether there were any."""
        changed = self.changed()
        for box in changed.values():
            trees.refill(box.given, trees.rebuild(box.structure, box.children))
        for box in self._boxes.values():
            for name in _own(box.given).keys() - box.names:  # what cached properties have kept
                del _own(box.given)[name]
        return bool(changed)


def _own(container: Any) -> dict[str, Any]:
    return getattr(container, "__dict__", {})
