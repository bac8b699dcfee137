"""Tables whose gradient is wanted as the rows that were looked up, and not as a whole array."""

from collections.abc import Iterable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from rabbet.base import dtypes
from rabbet.base.errors import DTypeError
from rabbet.base.sizes import Dim
from rabbet.graph.nodes import Application, Cost, Graph, Node, Primitive
from rabbet.graph.values import Type, Value
from rabbet.primitives.composite import Composite
from rabbet.primitives.indexing import gather, scatter
from rabbet.primitives.pointwise import astype, widened
from rabbet.primitives.shapes import as_column, copy, full, identity, positions, with_batch


def _batch_lookup(size: Dim, inputs: Sequence[Value], batched: Any, axes: tuple[int, ...]) -> Value:
    assert callable(gather.batch)
    if batched[0]:
        return gather.batch(size, inputs, batched, axes=axes)
    return sparse_lookup(*inputs, axes=axes)


# A gather along the first axis, which asks for a sparse gradient.
sparse_lookup = Composite("sparse_lookup", gather, None, _batch_lookup, gather.infer)


def _overwritten(table: Value, rows: Value, *indices: Value) -> Value:
    return scatter(table, rows, *indices, axes=tuple(range(len(indices))), mode="set")


def _batch_overwrite(size: Dim, inputs: Sequence[Value], batched: Any) -> Value:
    table, rows, *indices = with_batch(size, inputs, batched)
    return overwrite_rows(table, rows, positions(indices[0].shape, 0), *indices)


# The table with other rows at some indices of its first axes. The gradient takes no notice.
overwrite_rows: Composite = Composite(
    "overwrite_rows",
    _overwritten,
    lambda step, g: [g, *[None] * len(step.inputs[1:])],
    _batch_overwrite,
)

# The cotangent of each one's result is that of its first operand.
TRANSPARENT = (identity, copy, overwrite_rows)


def _infer_first(keys: Type) -> Type:
    if keys.dtype != dtypes.int64 or not keys.shape:
        raise DTypeError(f"first_occurrence needs int64 keys along an axis, not {keys}")
    return Type(keys.dtype, keys.shape)


def _first_occurrence(keys: np.ndarray) -> np.ndarray:
    places = np.empty(keys.shape, np.int64)
    for row in np.ndindex(keys.shape[:-1]):
        _, firsts, groups = np.unique(keys[row], return_index=True, return_inverse=True)
        places[row] = firsts[groups]
    return places


# For each key, the first place along the last axis that holds an equal one.
first_occurrence = Primitive(
    "first_occurrence", _infer_first, _first_occurrence, batch="leading_axis", cost=Cost(24)
)


def _shared_gradient(step: Application, g: Value) -> list[Value | None]:
    firsts, wide = first_occurrence(step.inputs[1]), widened(g)
    places = [*(positions(firsts.shape, axis) for axis in range(firsts.ndim - 1)), firsts]
    zeros, ones = (full(firsts.shape, number, wide.dtype) for number in (0, 1))
    axes = tuple(range(firsts.ndim))
    counts = gather(scatter(zeros, ones, *places, axes=axes, mode="add"), *places, axes=axes)
    return [astype(wide / as_column(counts), g.dtype), None]


# Rows as they are, with a key for each. A row's gradient is divided by how often its key occurs.
share_gradient = Composite(
    "share_gradient", lambda rows, keys: identity(rows), _shared_gradient, batch="leading_axis"
)

Step = tuple[Primitive, Application | Node, Any]
# The values that rows are gathered from, each with whether every such gather is a sparse look-up.
Lookups = dict[Value, bool]
_of_graphs: WeakKeyDictionary[Graph, dict[int, bool]] = WeakKeyDictionary()


def sparse_tables(steps: Sequence[Step]) -> set[Value]:
    """The values that these steps look up sparsely, and gather from in no other way."""
    return {table for table, sparse in _lookups(steps).items() if sparse}


def sparse_inputs(graph: Graph) -> list[bool]:
    """For each input, whether it is such a table."""
    return [_inputs_looked_up(graph).get(at, False) for at in range(len(graph.inputs))]


def _lookups(steps: Sequence[Step]) -> Lookups:
    found: Lookups = {}
    for primitive, step, _ in reversed(steps):
        if primitive is sparse_lookup or primitive is gather:
            uses: Iterable[tuple[int, bool]] = [(0, primitive is sparse_lookup)]
        elif found and primitive in TRANSPARENT and step.outputs[0] in found:
            uses = [(0, found[step.outputs[0]])]
        elif not step.params:
            continue
        elif graph := step.params.get("graph") or step.params.get("body"):
            uses = _inputs_looked_up(graph).items()
        else:
            # The branch that is not taken would have to name rows that it never looked up.
            branches = step.params.get("branches", ())
            uses = [(at + 1, False) for graph in branches for at in _inputs_looked_up(graph)]
        for at, sparse in uses:
            found[step.inputs[at]] = sparse and found.get(step.inputs[at], True)
    return found


def _inputs_looked_up(graph: Graph) -> dict[int, bool]:
    if graph not in _of_graphs:
        found = _lookups([(node.primitive, node, None) for node in graph.nodes])
        _of_graphs[graph] = {at: found[x] for at, x in enumerate(graph.inputs) if x in found}
    return _of_graphs[graph]
