"""Which values a result is sure to depend on, and gradients that are marked accordingly.

As in PyTorch, it is the path that counts and not the slope: `0 * w` reaches `w`.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from typing import Any

from rabbet.arrays.core import Array
from rabbet.base import trees
from rabbet.base.dtypes import INEXACT
from rabbet.base.trees import Structure
from rabbet.graph.nodes import Application, Graph, Node, Primitive
from rabbet.graph.values import Value
from rabbet.primitives.control import cond, scan
from rabbet.primitives.shapes import stop_gradient
from rabbet.transforms.autodiff.owners import Owners, owned_kind
from rabbet.transforms.leaves import fresh, is_module

Steps = Sequence[tuple[Primitive, Application | Node, Any]]


def reach(outputs: Iterable[Value], steps: Steps, sources: set[Value]) -> dict[Value, Array | None]:
    """The sources that a gradient from `outputs` comes to. One that only a branch leads to has a
    flag, which is true if that branch is taken.
    """
    sure = _reached_from(outputs, steps)
    flags: dict[Value, Array] = {}
    for place, (primitive, step, _) in enumerate(steps if sources - sure else ()):
        if primitive is cond and any(wanted := [y in sure for y in step.outputs]):
            for side, branch in enumerate(step.params["branches"]):
                operands = compress(step.inputs[1:], _inputs(branch, wanted))
                taken = fresh(step.inputs[0]) == bool(side)
                for source in _reached_from(operands, steps[:place]) & (sources - sure):
                    flags[source] = flags[source] | taken if source in flags else taken
    return {**flags, **dict.fromkeys(sources & sure)}


def _reached_from(outputs: Iterable[Value], steps: Steps) -> set[Value]:
    """The values that a gradient from `outputs` comes to, whichever branch each `cond` takes."""
    found = set(outputs)
    for primitive, step, _ in reversed(steps):
        wanted = [y in found and y.dtype in INEXACT for y in step.outputs]
        if any(wanted) and primitive is not stop_gradient:
            found.update(_operands(primitive, step, wanted))
    return found


def _operands(
    primitive: Primitive, step: Application | Node, wanted: list[bool]
) -> Iterable[Value]:
    params = step.params
    if primitive is cond:
        both = zip(*[_inputs(branch, wanted) for branch in params["branches"]])
        return compress(step.inputs[1:], map(all, both))
    if primitive is scan:
        while True:  # A carry that one step needs is wanted of the step before.
            needed = _inputs(params["body"], wanted)
            carries = needed[params["consts"] :][: params["carries"]]
            more = [a or b for a, b in zip(wanted, carries)] + wanted[len(carries) :]
            if more == wanted:
                return compress(step.inputs, needed)
            wanted = more
    if "graph" in params:  # a jitted call, a checkpoint, or a function with a rule of its own
        ruled = params["ruled"] if "rule" in params and any(wanted[: params["results"]]) else ()
        needed = _inputs(params["graph"], wanted)
        return [x for at, x in enumerate(step.inputs) if needed[at] or at in ruled]
    return step.inputs


def _inputs(graph: Graph, wanted: list[bool]) -> list[bool]:
    steps = [(node.primitive, node, None) for node in graph.nodes]
    found = _reached_from(compress(graph.outputs, wanted), steps)
    return [var in found for var in graph.inputs]


def is_owner(leaf: Any) -> bool:
    """Whether it is a Module or a Parameter."""
    return is_module(leaf) or hasattr(type(leaf), "requires_grad")


def with_owners(
    gradients: Any, leaves: list[Any], structure: Structure, reached: dict[int, Array | None]
) -> Any:
    """The gradients of a tree, in containers that know the Parameters among its `leaves`.

    `reached` has what `reach` gave for each, by its id.
    """

    def marked(owners: Owners, keys: Iterable[Any]) -> Owners:
        found = {key: reached.get(id(owners[key]), False) for key in keys}
        flags = {key: flag for key, flag in found.items() if isinstance(flag, Array)}
        return owners.marked([key for key, flag in found.items() if flag is not None], flags)

    def rebuilt(node: Structure, pairs: Iterator[tuple[Any, Any]]) -> tuple[Any, Any]:
        """The leaf, if the node is one, and its gradient."""
        if node.kind is None:
            leaf, gradient = next(pairs)
            if is_module(leaf):
                gradient._owners = marked(gradient._owners, gradient)
                return None, gradient
            return leaf, gradient
        parts = [rebuilt(child, pairs) for child in node.children]
        children = [gradient for _, gradient in parts]
        named = {key: leaf for key, (leaf, _) in zip(node.keys, parts) if is_owner(leaf)}
        if not named or (kind := owned_kind(node.kind)) is None:
            return None, trees.rebuild(node, children)
        owners = marked(Owners(named), named)
        return None, kind._tree_unflatten(node.keys, children, owners)

    return rebuilt(structure, zip(leaves, trees.flatten_like(structure, gradients)))[1]
