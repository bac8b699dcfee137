"""Refusing values of named sizes at which some array of a program could not exist.

With fixed sizes the type rules see to that. Native code and its plan of memory rely on it.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import chain

from rabbet.base.errors import ShapeError
from rabbet.base.sizes import Dim, Shape, at_most, substitute
from rabbet.graph.nodes import Graph, Node
from rabbet.primitives.convolution import conv_weight


def size_check(graph: Graph, names: Sequence[str]) -> Callable[[tuple[int, ...]], None] | None:
    """A function that raises if the names' values are too small, or None if none can be."""
    limits = _limits(graph) if names else {}
    if not limits:
        return None

    @functools.lru_cache(256)
    def check(sizes: tuple[int, ...]) -> None:
        values = dict(zip(names, sizes))
        for (size, least), node in limits.items():
            if substitute(size, values) < least:
                raise ShapeError(_complaint(node, size, values))

    return check


def _limits(graph: Graph) -> dict[tuple[Dim, int], Node]:
    """Sizes with the least that each may be, and the first node that needs it."""
    limits: dict[tuple[Dim, int], Node] = {}
    # Windows go first, since their complaint says more.
    for node in sorted(graph.walk(), key=lambda node: "window" not in node.params):
        if "window" in node.params:
            for size in chain(*_spaces(node)):
                limits.setdefault((size, 1), node)
        for size in (node.params.get("length", 0), *(n for x in node.outputs for n in x.shape)):
            limits.setdefault((size, 0), node)
    return {
        (size, least): node
        for (size, least), node in limits.items()
        if not isinstance(size, int) and not at_most(least, size)
    }


def _spaces(node: Node) -> tuple[Shape, Shape]:
    """The sizes of the images on the two sides of a window. Filters are not images."""
    other = node.inputs[1] if node.primitive is conv_weight else node.outputs[0]
    return node.inputs[0].shape[1:-1], other.shape[1:-1]


def _complaint(node: Node, size: Dim, values: dict[str, int]) -> str:
    given = ", ".join(f"{name} = {value}" for name, value in values.items())
    start = f"{node.primitive}{f' (at {node.source})' if node.source else ''}: with {given},"
    if "window" not in node.params:
        return f"{start} the size {size} is {substitute(size, values)}, but cannot be negative."
    before, after = substitute(_spaces(node), values)
    return (
        f"{start} a window that covers {node.params['window'].reach} positions would take images "
        f"of size {before} to {after}. Use larger images, or change kernel_size, dilation or "
        "padding."
    )
