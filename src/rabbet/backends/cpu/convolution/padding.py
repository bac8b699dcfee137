"""Borders of zeros around a convolution's images become its own padding, which is never stored."""

import operator
from collections.abc import Sequence

from rabbet.base.sizes import Dim
from rabbet.graph.nodes import Graph, Node
from rabbet.graph.rewriting import made_by
from rabbet.graph.values import Value
from rabbet.passes.simplify.rules import repeated_number
from rabbet.primitives import shapes
from rabbet.primitives.convolution import conv, conv_input, conv_weight
from rabbet.primitives.windows import Window


def fold_padding(graph: Graph, node: Node, operands: Sequence[Value]) -> list[Value] | None:
    """A `visit` for `rewrite`. The gradient of a border is a slice, which folds too."""
    if node.primitive is shapes.slice_:
        alone = graph.uses(node.inputs[0]) == 1
        return _cropped(operands[0], **node.params) if alone else None
    if node.primitive not in (conv, conv_weight):
        return None
    images, other = operands
    inner, before, after = _without_borders(images, range(1, images.ndim - 1))
    if inner.shape == images.shape:
        return None
    window = _widened(node.params["window"], before[1:-1], after[1:-1])
    return [node.primitive(inner, other, **node.params | {"window": window})]


def _widened(window: Window, before: Sequence[Dim], after: Sequence[Dim]) -> Window:
    return window._replace(
        before=tuple(map(operator.add, window.before, before)),
        after=tuple(map(operator.add, window.after, after)),
    )


def _without_borders(x: Value, axes: Sequence[int]) -> tuple[Value, list[Dim], list[Dim]]:
    """What lies within zeros along these axes, and each axis's widths before and after."""
    if node := made_by(x, shapes.transpose):
        order = node.params["axes"]
        inner, before, after = _without_borders(node.inputs[0], [order[axis] for axis in axes])
        return shapes.permuted(inner, order), [before[n] for n in order], [after[n] for n in order]
    node = made_by(x, shapes.concat)
    if node and (axis := node.params["axis"]) in axes:
        widths = [part.shape[axis] for part in node.inputs]
        filled = [n for n, part in enumerate(node.inputs) if repeated_number(part) != 0]
        if len(filled) == 1:
            (n,) = filled
            low, high = sum(widths[:n]), sum(widths[n + 1 :])
            if isinstance(low, int) and isinstance(high, int):
                others = [other for other in axes if other != axis]
                inner, before, after = _without_borders(node.inputs[n], others)
                before[axis], after[axis] = low, high
                return inner, before, after
    return x, [0] * x.ndim, [0] * x.ndim


def _cropped(
    x: Value, starts: Sequence[Dim], steps: Sequence[int], shape: Sequence[Dim]
) -> list[Value] | None:
    node = made_by(x, conv_input)
    if not node or set(steps) != {1} or (shape[0], shape[-1]) != (x.shape[0], x.shape[-1]):
        return None
    after = [size - start - kept for size, start, kept in zip(x.shape, starts, shape)]
    if 0 in shape or not all(isinstance(width, int) for width in (*starts, *after)):
        return None
    window = _widened(node.params["window"], starts[1:-1], after[1:-1])
    return [conv_input(*node.inputs, **node.params | {"window": window, "space": shape[1:-1]})]
