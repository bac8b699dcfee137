"""The axes along which a loop's work falls into independent rows.

Axes that an operation carries from operands to results are tied into one class. A class is spoilt
where an operation mixes its positions, as a sum or a shifted slice does.
"""

from collections.abc import Iterable, Sequence

from rabbet.base.sizes import product
from rabbet.graph.nodes import Graph, Node
from rabbet.graph.values import Var
from rabbet.primitives import shapes
from rabbet.primitives.checks import require
from rabbet.primitives.control import ScanBody, cond, scan, split, while_
from rabbet.primitives.indexing import check_index, counted_axis, gather, scatter
from rabbet.primitives.matmul import matmul
from rabbet.primitives.pointwise import Elementwise
from rabbet.primitives.reductions import Cumulative, Reduction

Side = tuple[Var, int]  # one axis of one value


def counts_along(node: Node, number: int) -> int | None:
    """The axis of a gather's or scatter's index that runs through the whole axis that it picks."""
    index = node.inputs[number - len(node.params["axes"])]
    axis, size = counted_axis(index), node.inputs[0].shape[node.params["axes"][number]]
    return axis if axis is not None and index.shape[axis] == size else None


class Classes:
    """The classes of the axes in a loop and its body, as a union-find forest."""

    def __init__(self, node: Node) -> None:
        self.parent: dict[Side, Side] = {}
        self.spoilt: list[Side] = []
        self.values: dict[Var, None] = {}
        # Stand-ins, since one value may be two operands that are split in different ways.
        self.operands = [Var(var.type) for var in node.inputs]
        self._node(node, self.operands)

    def find(self, side: Side) -> Side:
        root = side
        while root in self.parent:
            root = self.parent[root]
        while side != root:
            self.parent[side], side = root, self.parent[side]
        return root

    def sound(self) -> list[dict[Var, int]]:
        """Each unspoilt class, as the axis that it has in each of its values."""
        spoilt = set(map(self.find, self.spoilt))
        classes: dict[Side, dict[Var, int]] = {}
        for var in self.values:
            for axis in range(var.ndim):
                root = self.find((var, axis))
                if classes.setdefault(root, {}).setdefault(var, axis) != axis:
                    spoilt.add(root)
        return [axes for root, axes in classes.items() if root not in spoilt]

    def _tie(self, a: Var, b: Var, pairs: Iterable[tuple[int, int]]) -> None:
        """Every other axis of `a` is spoilt."""
        tied = dict(pairs)
        for axis in range(a.ndim):
            if axis in tied:
                first, second = self.find((a, axis)), self.find((b, tied[axis]))
                if first != second:
                    self.parent[first] = second
            else:
                self.spoilt.append((a, axis))

    def _both(self, a: Var, b: Var, pairs: Sequence[tuple[int, int]]) -> None:
        self._tie(a, b, pairs)
        self._tie(b, a, [(second, first) for first, second in pairs])

    def _alike(self, some: Iterable[Var], others: Iterable[Var]) -> None:
        """Tie values to equal ones, or to stacks of them."""
        for a, b in zip(some, others):
            self._both(a, b, [(axis, axis + b.ndim - a.ndim) for axis in range(a.ndim)])

    def _graph(self, graph: Graph, inputs: Sequence[Var], outputs: Sequence[Var]) -> None:
        self.values.update(dict.fromkeys(graph.inputs))
        self._alike(graph.inputs + graph.outputs, [*inputs, *outputs])
        for node in graph.nodes:
            self._node(node, node.inputs)

    def _node(self, node: Node, inputs: Sequence[Var]) -> None:
        primitive, params, outputs = node.primitive, node.params, node.outputs
        self.values.update(dict.fromkeys([*inputs, *outputs]))
        if primitive is scan:
            self._graph(params["body"], inputs, outputs)
            self._alike(ScanBody.of(**params).carries, outputs)
        elif primitive is while_:
            self._graph(params["test"], inputs, ())
            self._graph(params["body"], inputs, outputs)
            self._alike(split(inputs, params["consts"])[1], outputs)
        elif primitive is cond:
            for branch in params["branches"]:
                self._graph(branch, inputs[1:], outputs)
        elif primitive in (gather, scatter):
            self._indexed(node)
        elif primitive is matmul:
            (a, b), (c,), rank = inputs, outputs, outputs[0].ndim
            self._tie(a, c, [(axis, axis) for axis in range(rank - 1)])
            self._tie(b, c, [(axis, axis) for axis in range(rank) if axis != rank - 2])
        elif primitive is shapes.broadcast:
            (x,), (y,) = inputs, outputs
            pairs = enumerate(range(y.ndim - x.ndim, y.ndim))
            self._tie(x, y, [(a, b) for a, b in pairs if x.shape[a] == y.shape[b]])
        else:
            for x in inputs:
                for y in outputs:
                    self._both(x, y, _kept_axes(node, x, y))

    def _indexed(self, node: Node) -> None:
        x, axes = node.inputs[0], node.params["axes"]
        indices = node.inputs[-len(axes) :]
        picked = node.outputs[0] if node.primitive is gather else node.inputs[1]
        rest = [axis for axis in range(x.ndim) if axis not in axes]
        pairs = [(axis, indices[0].ndim + n) for n, axis in enumerate(rest)]
        for number, index in enumerate(indices):
            along = counts_along(node, number)
            pairs += [] if along is None else [(axes[number], along)]
            self._tie(index, picked, [(axis, axis) for axis in range(index.ndim)])
        if node.primitive is gather:
            self._tie(x, picked, pairs)
        else:
            self._both(x, picked, pairs)
            self._alike([x], node.outputs)


def _kept_axes(node: Node, x: Var, y: Var) -> list[tuple[int, int]]:
    """The axes of an operand whose positions reach a result unmixed, and where they go."""
    primitive, params = node.primitive, node.params
    axes: Iterable[int] = range(x.ndim)
    if primitive is shapes.transpose:
        return [(source, axis) for axis, source in enumerate(params["axes"])]
    if primitive is shapes.reshape:
        starts = {product(y.shape[:axis]): axis for axis in range(y.ndim) if y.shape[axis] != 1}
        pairs = [(axis, starts.get(product(x.shape[:axis]))) for axis in axes if x.shape[axis] != 1]
        return [(a, b) for a, b in pairs if b is not None]
    if isinstance(primitive, Reduction):
        return [(a, b) for b, a in enumerate(a for a in axes if a not in params["axes"])]
    if primitive in (shapes.slice_, shapes.update_slice):
        axes = [a for a in axes if x.shape[a] == y.shape[a] and params["steps"][a] == 1]
    elif primitive is shapes.concat or isinstance(primitive, Cumulative):
        axes = [a for a in axes if a != params["axis"]]
    elif not (isinstance(primitive, Elementwise) or primitive in (check_index, require)):
        axes = []
    return [(axis, axis) for axis in axes]
