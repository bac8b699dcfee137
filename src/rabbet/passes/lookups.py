"""Working on a small table in place of the many rows that are looked up in it.

`table[ids] @ w` is `(table @ w)[ids]`, and the products in its gradient shrink likewise once the
cotangent's rows have been added up by id.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from rabbet.base import dtypes
from rabbet.base.sizes import SMALL_SIZE, Dim, estimate
from rabbet.graph.interpreter import replay
from rabbet.graph.nodes import Graph, Node
from rabbet.graph.rewriting import made_by, rewrite
from rabbet.graph.values import Value
from rabbet.passes.simplify.views import distinct
from rabbet.primitives import shapes
from rabbet.primitives.control import PendingScan, loop_over, scan
from rabbet.primitives.indexing import gather, scatter
from rabbet.primitives.matmul import matmul
from rabbet.primitives.pointwise import Elementwise, where
from rabbet.primitives.reductions import reduce_sum
from rabbet.primitives.shapes import broadcast_to, full, matrix_transpose, reshaped

_BY_ID = 12  # picking a row and adding it up by id cost about as much as a product this deep


class _Lookup(NamedTuple):
    """The rows of a matrix at some ids, along the last axis of a value of any shape."""

    table: Value
    ids: Value


def through_tables(graph: Graph) -> Graph:
    """The same function. The graph must be simplified, and needs no simplifying afterwards."""
    if not any(map(_is_lookup, graph.nodes)):
        return graph
    return rewrite(graph, _Rewriter(graph).visit)


def _is_lookup(node: Node) -> bool:
    if node.primitive is not gather or node.params["axes"] != (0,):
        return False
    table, ids = node.inputs
    if table.ndim != 2 or table.dtype not in (dtypes.float32, dtypes.float64):
        return False
    rows, width = map(estimate, table.shape)
    count = estimate(ids.type.size, SMALL_SIZE)  # too high a guess would multiply the work
    return (count - rows) * width > _BY_ID * count


def _rows_of(x: Any) -> Any:
    """The value behind any reshapes that keep the last axis."""
    while (node := made_by(x, shapes.reshape)) and node.inputs[0].shape[-1:] == x.shape[-1:]:
        x = node.inputs[0]
    return x


def _picked(lookup: _Lookup, like: Value) -> Value:
    return gather(lookup.table, reshaped(lookup.ids, like.shape[:-1]), axes=(0,))


class _Rewriter:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.lookups: dict[Value, _Lookup] = {}  # of the old graph's values
        self.products: dict[Value, tuple[Value, ...]] = {}  # the new operands of each old matmul
        self.summed: dict[tuple[Value, Value, Dim], Value] = {}
        self.used = cache(_used)

    def visit(self, node: Node, operands: tuple[Value, ...]) -> Sequence[Value] | None:
        primitive = node.primitive
        if _is_lookup(node):
            self.lookups[node.outputs[0]] = _Lookup(*operands)
        elif primitive is scan:
            return self._scan(node, operands)
        elif primitive is scatter:
            return self._table_gradient(node, *operands)
        elif primitive is reduce_sum:
            return self._total(node, *operands)
        elif isinstance(primitive, Elementwise):
            return self._elementwise(node, operands)
        elif primitive is matmul and operands[0].ndim == 2:
            self.products[node.outputs[0]] = operands
            return self._product(node, *operands)
        return None

    def _lookup(self, var: Value) -> _Lookup | None:
        return self.lookups.get(_rows_of(var))

    def _as_lookup(self, node: Node, table: Value, ids: Value) -> list[Value]:
        lookup = self.lookups[node.outputs[0]] = _Lookup(table, ids)
        return [_picked(lookup, node.outputs[0])]

    def _elementwise(self, node: Node, operands: tuple[Value, ...]) -> list[Value] | None:
        """Where each other operand is the same for all rows, as a bias is."""
        found = [self._lookup(var) for var in node.inputs]
        first = next(filter(None, found), None)
        if first is None or node.outputs[0].dtype != first.table.dtype:
            return None
        tables = []
        for lookup, x in zip(found, map(distinct, operands)):
            if lookup and lookup.ids is first.ids and lookup.table.shape == first.table.shape:
                tables.append(lookup.table)
            elif x.ndim and x.type.size == x.shape[-1]:
                tables.append(broadcast_to(reshaped(x, (1, x.shape[-1])), first.table.shape))
            else:
                return None
        return self._as_lookup(node, node.primitive(*tables, **node.params), first.ids)

    def _product(self, node: Node, a: Value, b: Value) -> list[Value] | None:
        left, right = node.inputs
        if lookup := self._lookup(left):
            return self._as_lookup(node, matmul(lookup.table, b), lookup.ids)
        for rows, lookup in self._contractions(node):
            if rows is right:
                return [matmul(matrix_transpose(self._masked(*lookup)), self._by_id(b, *lookup))]
            totals = self._by_id(made_by(a, shapes.transpose).inputs[0], *lookup)
            return [matmul(matrix_transpose(totals), self._masked(*lookup))]
        return None

    def _table_gradient(self, node: Node, base: Value, _: Value, *ids: Value) -> list[Value] | None:
        """Rows of `g @ w` that are added up by id, as those of g times w."""
        chain = [node.inputs[1]]
        while chain[-1] is not _rows_of(chain[0]):
            chain += made_by(chain[-1], shapes.reshape).inputs
        alone = all(self.graph.uses(x) == 1 for x in chain)
        looked_up = any(
            (x.ids, x.table.shape) == (ids[0], base.shape) for x in self.lookups.values()
        )
        adds_rows = node.params == {"axes": (0,), "mode": "add"} and base.dtype not in dtypes.HALF
        if not (alone and looked_up and adds_rows and chain[-1] in self.products):
            return None
        g, weight = self.products[chain[-1]]
        return [base + self._masked(matmul(self._by_id(g, base, ids[0]), weight), ids[0])]

    def _total(self, node: Node, x: Value) -> list[Value] | None:
        """The sum of all rows, from their sums by id if a weight's gradient needs those anyway."""
        if node.params["axes"] != tuple(range(x.ndim - 1)):
            return None
        views = [_rows_of(node.inputs[0])]
        for user in (user for view in views for user in self.graph.users[view]):
            if user.primitive in (shapes.reshape, shapes.transpose):
                views += user.outputs
            for rows, lookup in self._contractions(user):
                if _rows_of(rows) is views[0]:
                    return [reduce_sum(self._by_id(x, *lookup), axes=(0,))]
        return None

    def _contractions(self, node: Node) -> list[tuple[Value, _Lookup]]:
        """For `a.T @ b` where one side is a lookup: the other side, and that lookup."""
        transposed = node.primitive is matmul and made_by(node.inputs[0], shapes.transpose)
        if not transposed or node.inputs[0].ndim != 2:
            return []
        a, b = transposed.inputs[0], node.inputs[1]
        return [(x, lookup) for x, y in ((a, b), (b, a)) if (lookup := self._lookup(y))]

    def _by_id(self, x: Value, table: Value, ids: Value) -> Value:
        key, shape = (_rows_of(x), ids, table.shape[0]), (table.shape[0], x.shape[-1])
        if key not in self.summed:
            rows = reshaped(key[0], (*ids.shape, shape[1]))
            self.summed[key] = scatter(full(shape, 0, x.dtype), rows, ids, axes=(0,), mode="add")
        return self.summed[key]

    def _masked(self, table: Value, ids: Value) -> Value:
        """With zeros in the rows that no id names, since a NaN there must reach nothing."""
        return where(self.used(ids, table.shape[0]), table, 0)

    def _scan(self, node: Node, operands: tuple[Value, ...]) -> list[Value] | None:
        """Each step looks up its own rows, so that they are never all in memory."""
        given, old = PendingScan.of(node, operands), PendingScan.of(node, node.inputs)
        loop, found = given.loop, [self._lookup(x) if x.ndim > 1 else None for x in old.xs]
        if not any(found):
            return None
        xs = [reshaped(at.ids, x.shape[:-1]) if at else x for at, x in zip(found, given.xs)]

        def step(consts: list[Value], carry: list[Value], rows: list[Value]) -> list[Value]:
            tables = iter(consts[len(loop.consts) :])
            rows = [gather(next(tables), x, axes=(0,)) if at else x for at, x in zip(found, rows)]
            return replay(loop.body, consts[: len(loop.consts)] + carry + rows)

        consts = given.consts + [lookup.table for lookup in found if lookup]
        last, ys = loop_over(step, consts, given.start, xs, loop.length, loop.reverse)
        return last + ys


def _used(ids: Value, rows: Dim) -> Value:
    """A column that is true at each id."""
    nothing, marks = full((rows,), False, dtypes.bool_), full(ids.shape, True, dtypes.bool_)
    return reshaped(scatter(nothing, marks, ids, axes=(0,), mode="set"), (rows, 1))
