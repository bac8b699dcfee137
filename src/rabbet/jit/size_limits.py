"""Refusing values of named sizes at which two sizes that must agree do not, or at which some array
of a program could not exist.

With fixed sizes the type rules see to that. Native code and its plan of memory rely on it.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import chain

from rabbet.base.errors import ShapeError
from rabbet.base.sizes import Dim, Shape, at_most, substitute
from rabbet.graph.nodes import Graph, Node
from rabbet.graph.rewriting import rewrite
from rabbet.graph.values import Value
from rabbet.primitives.agreement import conform
from rabbet.primitives.convolution import conv_weight
from rabbet.primitives.shapes import slice_


def size_check(graph: Graph, names: Sequence[str]) -> Callable[[tuple[int, ...]], None] | None:
    """A function that raises if the names' values do not fit, or None if all do."""
    limits = _limits(graph) if names else {}
    agreements = {(n.inputs[0].shape, n.outputs[0].shape): n for n in _agreements(graph)[::-1]}
    if not limits and not agreements:
        return None

    @functools.lru_cache(256)
    def check(sizes: tuple[int, ...]) -> None:
        values = dict(zip(names, sizes))
        for (size, least), node in limits.items():
            if substitute(size, values) < least:
                raise ShapeError(_complaint(node, size, values))
        for shapes, node in reversed(agreements.items()):
            for pair in zip(*shapes):
                if len(set(substitute(pair, values))) > 1:
                    raise node.params["error"](_disagreement(node, pair, values))

    return check


def after_size_check(graph: Graph) -> Graph:
    """The graph for calls that have passed `size_check`, in which sizes that agree cost nothing."""

    def view(node: Node, operands: tuple[Value, ...]) -> list[Value] | None:
        if node.primitive is not conform:
            return None
        (x,), shape = operands, node.params["shape"]
        return [slice_(x, starts=(0,) * x.ndim, steps=(1,) * x.ndim, shape=shape)]

    return rewrite(graph, view) if _agreements(graph) else graph


def _agreements(graph: Graph) -> list[Node]:
    """Those of a branch or a loop's body are left to the program, since they may never run."""
    return [node for node in graph.nodes if node.primitive is conform]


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


def _circumstances(node: Node, values: dict[str, int]) -> str:
    given = ", ".join(f"{name} = {value}" for name, value in values.items())
    return f"{f' (at {node.source})' if node.source else ''}: with {given},"


def _disagreement(node: Node, pair: tuple[Dim, Dim], values: dict[str, int]) -> str:
    found, wanted = substitute(pair, values)
    return (
        f"{node.params['message']}{_circumstances(node, values)} the size {pair[0]} is {found}, "
        f"where {wanted} is needed."
    )


def _complaint(node: Node, size: Dim, values: dict[str, int]) -> str:
    start = f"{node.primitive}{_circumstances(node, values)}"
    if "window" not in node.params:
        return f"{start} the size {size} is {substitute(size, values)}, but cannot be negative."
    before, after = substitute(_spaces(node), values)
    return (
        f"{start} a window that covers {node.params['window'].reach} positions would take images "
        f"of size {before} to {after}. Use larger images, or change kernel_size, dilation or "
        "padding."
    )
