"""Running a graph for many rows at once, through each primitive's batching rule."""

from collections.abc import Sequence
from typing import Any

from rabbet.base.errors import TraceError
from rabbet.base.sizes import Dim
from rabbet.graph.builder import bind
from rabbet.graph.interpreter import build, replay
from rabbet.graph.nodes import Graph, Node
from rabbet.graph.values import Type, Value
from rabbet.primitives.shapes import concat, full, reshaped, shifted, slice_axis, with_batch

Flagged = tuple[Value, bool]  # a value, and whether its first axis is the batch


def replay_batched(
    graph: Graph, size: Dim, inputs: Sequence[Value], batched: Sequence[bool]
) -> list[Flagged]:
    """Apply a graph to `size` rows at this thread's level. Unbatched work is done once."""

    def apply(node: Node, operands: tuple[Flagged, ...]) -> Sequence[Flagged]:
        values, flags = tuple([x for x, _ in operands]), tuple([flag for _, flag in operands])
        if not any(flags):
            return [(x, False) for x in bind(node.primitive, values, node.params)]
        if node.primitive.batch is None:
            return [(x, True) for x in _row_by_row(node, size, values, flags)]
        if node.primitive.batch == "leading_axis":
            return [(x, True) for x in _along_leading_axis(node, with_batch(size, values, flags))]
        result = node.primitive.batch(size, values, flags, **node.params)
        return [(result, True)] if isinstance(result, Value) else result

    flagged: list[Any] = list(zip(inputs, batched, strict=True))
    return replay(graph, flagged, apply)


def all_rows(
    graph: Graph, size: Dim, inputs: Sequence[Value], batched: Sequence[bool]
) -> list[Value]:
    """`replay_batched`, with rows in every result."""
    results = replay_batched(graph, size, inputs, batched)
    return with_batch(size, [x for x, _ in results], [has for _, has in results])


def batch_graph(
    graph: Graph, size: Dim, batched: Sequence[bool], force: Sequence[bool] | None = None
) -> tuple[Graph, list[bool]]:
    """The graph for `size` rows of the inputs flagged in `batched`, and which outputs have rows.

    Those flagged in `force` have them even where they depend on no batched input.
    """
    flags: list[bool] = []

    def body(*inputs: Value) -> list[Value]:
        outputs = replay_batched(graph, size, inputs, batched)
        forced = force or [False] * len(outputs)
        flags.extend(has or must for (_, has), must in zip(outputs, forced, strict=True))
        return [
            with_batch(size, [value], [has])[0] if must else value
            for (value, has), must in zip(outputs, forced)
        ]

    types = [
        Type(var.dtype, (size, *var.shape)) if has else var.type
        for var, has in zip(graph.inputs, batched, strict=True)
    ]
    return build(body, types), flags


def _along_leading_axis(node: Node, operands: Sequence[Value]) -> tuple[Value, ...]:
    params = dict(node.params)
    if "axis" in params:
        params["axis"] += 1
    if "axes" in params:
        params["axes"] = shifted(params["axes"])
    return bind(node.primitive, tuple(operands), params)


def _row_by_row(
    node: Node, size: Dim, values: Sequence[Value], flags: Sequence[bool]
) -> list[Value]:
    if not isinstance(size, int):
        raise TraceError(f"vmap: {node.primitive} cannot be mapped over the named size {size}")
    columns = [[full((0, *var.shape), 0, var.dtype)] for var in node.outputs]
    for row in range(size):
        operands = [
            reshaped(slice_axis(x, 0, row, 1), x.shape[1:]) if has else x
            for x, has in zip(values, flags)
        ]
        for column, result in zip(columns, bind(node.primitive, tuple(operands), node.params)):
            column.append(reshaped(result, (1, *result.shape)))
    return [concat(*(column[1:] or column), axis=0) for column in columns]
