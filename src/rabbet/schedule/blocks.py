"""Scans over independent rows become blocks of rows, each of which runs through all of the steps.

A block needs no barrier between steps, and its carry can stay in one core's cache.
"""

import math
from collections.abc import Callable, Sequence

from rabbet.base import machine
from rabbet.base.sizes import Dim, ceil_div, estimate, greatest, least, named
from rabbet.graph.builder import bind
from rabbet.graph.interpreter import build, replay
from rabbet.graph.nodes import Graph, Node, map_graphs
from rabbet.graph.rewriting import rewrite
from rabbet.graph.values import Type, Value, Var
from rabbet.passes.loops.rows import Classes, counts_along
from rabbet.primitives import costs, shapes
from rabbet.primitives.blocks import Split, block_count, blocks
from rabbet.primitives.control import ScanBody, scan
from rabbet.primitives.indexing import gather, scatter
from rabbet.schedule.kinds import Capabilities, Kind, has_complex, kind_of

_NAMES = ("#block", "#rows")
_LEAST_WORK = machine.WORTH_SHARING * machine.LANES  # additions in the whole scan
_SPLIT = 0.9  # the least share of it that has the rows' axis
_FEWEST_ROWS = 8  # for the cache's sake; fewer would leave a product waiting on its loads
_REUSE = 12  # rows over which it pays to read weights that the cache cannot hold


def split_scans(
    graph: Graph, device: Capabilities, block_size: Callable[["Rows"], Dim | None]
) -> Graph:
    """`block_size` gives the rows of a block, or None to leave a scan whole."""

    def visit(node: Node, operands: tuple[Value, ...]) -> Sequence[Value] | None:
        rows = _best_rows(node) if node.primitive is scan and _native(node, device) else None
        size = block_size(rows) if rows else None
        return rows.apply(operands, size) if rows and size is not None else None

    if not any(node.primitive is scan for node in graph.walk()):
        return graph
    return rewrite(graph, visit, bodies=lambda body: split_scans(body, device, block_size))


def _native(loop: Node, device: Capabilities) -> bool:
    """Whether a loop never calls the host, which only the calling thread may do."""
    nodes = loop.params["body"].walk()
    calls = [node for node in nodes if kind_of(node, device) is Kind.CALL]
    return not (loop.ordered or has_complex(loop)) and all(map(device.operands_of, calls))


def _best_rows(node: Node) -> "Rows | None":
    classes, nodes = Classes(node), list(node.params["body"].walk())
    work = {inner.outputs[0]: costs.arithmetic(inner) for inner in nodes if inner.outputs}
    whole = sum(work.values())
    options = []
    for axes in classes.sound():
        total = _common_factor([var.shape[axis] for var, axis in axes.items()])
        # Every block repeats whatever lacks the axis.
        if total not in (0, 1) and sum(work.get(var, 0) for var in axes) >= _SPLIT * whole:
            options.append((max(axes.values()), Rows(node, classes.operands, axes, total)))
    if not options or whole * estimate(node.params["length"]) < _LEAST_WORK:
        return None
    return min(options, key=lambda option: option[0])[1]


def _common_factor(sizes: list[Dim]) -> Dim:
    if len(known := [size for size in sizes if isinstance(size, int)]) == len(sizes):
        return math.gcd(*known)
    fitting = [one for one in sizes if all(isinstance(size // one, int) for size in sizes)]
    return next((one for one in fitting if all(size % one == 0 for size in sizes)), 1)


class Rows:
    """A scan, and the axis of each value that holds its `total` rows."""

    def __init__(self, node: Node, operands: list[Var], axes: dict[Var, int], total: Dim) -> None:
        self.node, self.operands, self.axes, self.total = node, operands, axes, total

    def block_size(self, threads: int, cache: int) -> Dim | None:
        """For a processor's threads."""
        loop, total = ScanBody.of(**self.node.params), estimate(self.total)
        whole = sum(costs.nbytes(var) for var in loop.consts if var not in self.axes)
        each = [var for var in loop.body.inputs + loop.body.outputs if var in self.axes]
        row_bytes = 2 * sum(map(costs.nbytes, each)) // total
        count = min(threads, total)
        if whole > cache and total < _REUSE * count:
            return None
        roomy = whole < cache // 2
        while roomy and total >= 2 * count * _FEWEST_ROWS:
            if total // count * row_bytes < cache // 2:
                break
            count *= 2
        if count == 1:
            return None
        if count > threads and not isinstance(self.total, int):
            # The rows that fit the cache do not depend on the guess, as the count of blocks does.
            return greatest(least(ceil_div(self.total, threads), ceil_div(total, count)), 1)
        return greatest(ceil_div(self.total, count), 1)

    def split(self, var: Var) -> Split:
        axis = self.axes.get(var)
        return None if axis is None else (axis, int(var.shape[axis] // self.total))

    def apply(self, operands: Sequence[Value], size: Dim) -> list[Value]:
        node = self.node
        self.start = named(_NAMES[0], block_count(self.total, size) - 1) * size
        self.rows = size if self.total % size == 0 else named(_NAMES[1], size)
        params = map_graphs(node.params, self.graph)
        body = build(lambda *parts: bind(scan, parts, params), map(self.type, self.operands))
        results = tuple(map(self.split, node.outputs))
        sides = {"operands": tuple(map(self.split, self.operands)), "results": results}
        made = blocks.bind(*operands, body=body, size=size, total=self.total, names=_NAMES, **sides)
        return [
            value if split else shapes.reshaped(shapes.slice_axis(value, 0, 0, 1), var.shape)
            for value, split, var in zip(made, results, node.outputs)
        ]

    def type(self, var: Var) -> Type:
        split = self.split(var)
        shape = shapes.resized(var.shape, split[0], self.rows * split[1]) if split else var.shape
        return var.type._replace(shape=shape)

    def graph(self, graph: Graph) -> Graph:
        return build(lambda *inputs: replay(graph, inputs, self.part), map(self.type, graph.inputs))

    def part(self, node: Node, operands: tuple[Value, ...]) -> Sequence[Value]:
        """A node, applied to one block."""
        params = map_graphs(node.params, self.graph)
        if node.primitive in (shapes.broadcast, shapes.reshape, shapes.slice_):
            params["shape"] = self.type(node.outputs[0]).shape
        if node.primitive in (gather, scatter):
            axes, indices = params["axes"], list(operands[-len(params["axes"]) :])
            for number, axis in enumerate(axes):
                along = counts_along(node, number)
                if along is not None and self.axes.get(node.inputs[0]) == axis:
                    indices[number] = shapes.positions(indices[number].shape, along)
            operands = (*operands[: -len(axes)], *indices)
        results = bind(node.primitive, operands, params)
        if node.inputs or not (split := self.split(node.outputs[0])):
            return results
        axis, unit = split
        return [shapes.slice_axis(results[0], axis, self.start * unit, self.rows * unit)]
