"""A small graph written out as Python that calls NumPy, to be run many times.

A recipe does the arithmetic that applying the nodes eagerly would do, in the same order, and so
gives the same bits. What it leaves out depends only on types: type rules, constants, and
broadcasts that NumPy makes itself.
"""

from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import Any

import numpy as np

from rabbet.base import upward
from rabbet.graph.builder import IGNORED, NUMPY_ERRORS, evaluate
from rabbet.graph.nodes import Graph, Node
from rabbet.graph.rewriting import rewrite
from rabbet.graph.values import Const, Var
from rabbet.primitives import shapes
from rabbet.primitives.composite import Composite, inline
from rabbet.primitives.pointwise import Elementwise
from rabbet.primitives.reductions import Reduction

# A recipe keeps its values until it ends, and beside work on more elements it saves little.
MOST_ELEMENTS = 1 << 16


def recipe(graph: Graph) -> Callable[..., np.ndarray] | None:
    """A function from the inputs' data to that of the one output, or None for a large graph."""
    graph = rewrite(graph, rules=lambda primitive: [inline] * isinstance(primitive, Composite))
    if any(var.type.size > MOST_ELEMENTS for node in graph.nodes for var in node.outputs):
        return None
    made = (var for node in graph.nodes for var in node.outputs)
    names = {var: f"v{n}" for n, var in enumerate((*graph.inputs, *made))}
    constants = _folded(graph)
    scope: dict[str, Any] = {names[var]: value.data for var, value in constants.items()}
    scope |= {"errors": NUMPY_ERRORS, "IGNORED": IGNORED, "asarray": np.asarray}
    (result,), lines = graph.outputs, []
    needed = {result}
    for n, node in enumerate(reversed(graph.nodes)):
        if node.outputs[0] in constants or (needed.isdisjoint(node.outputs) and not node.checks):
            continue
        scope[f"f{n}"], operands = _call(node)
        needed.update(operands)
        call = f"f{n}({', '.join(names[var] for var in operands)})"
        targets = ", ".join(names[var] for var in node.outputs)
        types = node.primitive.infer(*[var.type for var in node.inputs], **node.params)
        if node.primitive.heavy or type(types) is list:
            lines.append(f"  [{targets}] = map(asarray, {call})")
        else:
            # NumPy gives a scalar for no axes.
            lines.append(f"  {targets} = {call if types.shape else f'asarray({call})'}")
    header = f"def run({', '.join(names[var] for var in graph.inputs)}):"
    text = [header, " token = errors.set(IGNORED)", " try:", *reversed(lines)]
    text += [f"  return {names[result]}", " finally: errors.reset(token)"]
    exec(compile("\n".join(text), f"{__file__}<recipe>", "exec"), scope)
    return scope.pop("run")


def _folded(graph: Graph) -> dict[Var, Const]:
    constants: dict[Var, Const] = {}
    for node in graph.nodes:
        if all(var in constants for var in node.inputs):
            operands = [constants[var] for var in node.inputs]
            constants.update(zip(node.outputs, evaluate(node.primitive, operands, node.params)))
    return constants


def _call(node: Node) -> tuple[Callable[..., Any], tuple[Var, ...]]:
    """The cheapest function that does what eager mode does for a node, and its operands."""
    primitive, params, operands = node.primitive, node.params, node.inputs
    function: Any = primitive.reference
    if primitive.heavy:
        return partial(_executed, node), operands
    if primitive in (shapes.reshape, shapes.transpose):
        return methodcaller(primitive.name, *params.values()), operands
    if isinstance(primitive, Reduction) and primitive.is_plain(operands[0].type):
        reduce: Any = primitive.combine.function
        reduce, axes, dtype = reduce.reduce, params["axes"], operands[0].dtype
        return lambda x: reduce(x, axes, dtype), operands
    if isinstance(primitive, Elementwise) and primitive.is_plain(operands[-1].dtype):
        function, small = primitive.function, tuple(map(_unbroadcast, operands))
        whole = shapes.common_shape(primitive.name, *[x.shape for x in small]) == operands[0].shape
        if whole and (isinstance(function, np.ufunc) or function is np.where):
            operands = small
    return partial(function, **params) if params else function, operands


def _unbroadcast(var: Var) -> Var:
    return var.node.inputs[0] if var.node and var.node.primitive is shapes.broadcast else var


def _executed(node: Node, *arrays: np.ndarray) -> Any:
    return upward.executor.execute(node.primitive, list(map(Const, arrays)), node.params)
