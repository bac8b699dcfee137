"""Loops and branches stay as they are, but ONNX's Scan needs something to scan, and a step."""

from typing import Any

from rabbet.graph.interpreter import replay
from rabbet.graph.nodes import Graph
from rabbet.graph.values import Value
from rabbet.interop.onnx.exporter.operators.table import RULES
from rabbet.passes.simplify.rules import repeated_number
from rabbet.primitives import shapes
from rabbet.primitives.control import ScanBody, cond, loop_over, scan, split


def _scan(_: Any, *operands: Value, **params: Any) -> list[Value] | None:
    loop = ScanBody.of(**params)
    consts, start, xs = split(operands, len(loop.consts), len(loop.carries))
    if loop.length == 0:
        return start + [shapes.full((0, *y.shape), 0, y.dtype) for y in loop.ys]
    if xs:
        return None
    steps = [shapes.iota(size=loop.length)]
    carry, ys = loop_over(
        lambda fixed, carry, _: replay(loop.body, fixed + carry),
        *(consts, start, steps, loop.length, loop.reverse),
    )
    return carry + ys


def _known_branch(
    _: Any, predicate: Value, *operands: Value, branches: tuple[Graph, Graph]
) -> list[Value] | None:
    taken = repeated_number(predicate)
    return None if taken is None else replay(branches[taken], operands)


RULES[scan], RULES[cond] = [_scan], [_known_branch]
