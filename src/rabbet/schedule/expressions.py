"""A group of fusion nodes as one loop over expressions."""

from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from rabbet.base import dtypes
from rabbet.base.dtypes import DType, bool_, int64
from rabbet.base.sizes import Dim, Shape, Size, dense_strides, named, product, substitute, terms_of
from rabbet.graph.nodes import Node
from rabbet.graph.values import Var
from rabbet.primitives import elementwise as ew
from rabbet.primitives import shapes
from rabbet.primitives.indexing import COMBINE, check_index, gather
from rabbet.primitives.matmul import matmul
from rabbet.primitives.pointwise import Elementwise, cast, where
from rabbet.schedule.buffers import StridedView
from rabbet.schedule.fusion import Group
from rabbet.schedule.fusion_nodes import FusionGraph, FusionNode
from rabbet.schedule.kinds import Kind, side_results
from rabbet.schedule.steps import (
    Axis,
    Check,
    Expr,
    ExprKind,
    Loop,
    Matmul,
    Product,
    Store,
    stride_along,
)


class Point(NamedTuple):
    """A position in `shape`, and so in any shape with as many elements."""

    shape: Shape
    position: tuple[Dim, ...]

    def within(self, shape: Shape) -> tuple[Dim, ...]:
        if shape == self.shape:
            return self.position
        own = [(size, position) for size, position in zip(self.shape, self.position) if size != 1]
        ends = {product(size for size, _ in own[:n]): n for n in range(len(own) + 1)}
        index: list[Dim] = []
        first = 0
        for axis in range(len(shape)):
            # Axes are converted in the shortest runs that hold the same elements on both sides.
            last = ends.get(product(shape[: axis + 1]))
            if last is not None:
                flat: Dim = 0
                for size, position in own[first:last]:
                    flat = flat * size + position
                for stride in dense_strides(shape[len(index) : axis + 1]):
                    index.append(flat if stride == 1 else flat // stride)
                    flat = 0 if stride == 1 else flat % stride
                first = last
        return tuple([0 if size == 1 else position for size, position in zip(shape, index)])

    def address(self, view: StridedView) -> Dim:
        fitted = view.reshaped(self.shape)
        return fitted.address(self.position) if fitted else view.address(self.within(view.shape))


def _point(axes: Sequence[Axis]) -> Point:
    index = [0 if size == 1 else named(name, size - 1) for size, _, name in axes]
    return Point(tuple([axis.size for axis in axes]), tuple(index))


class _Expressions:
    """The expressions of one loop, with common subexpressions made once."""

    def __init__(self, graph: FusionGraph, locate: Callable[[Var], StridedView]) -> None:
        self.graph, self.locate = graph, locate
        self.made: dict[Hashable, Expr] = {}
        self.values: dict[tuple[Var, Point], Expr] = {}
        self.defined: dict[Var, Expr] = {}

    def make(self, kind: ExprKind, dtype: DType, detail: Any = None, *rest: Any) -> Expr:
        key = (kind, dtype, repr(detail) if kind == "number" else detail, *rest)
        if key not in self.made:
            self.made[key] = Expr(kind, dtype, detail, *rest)
        return self.made[key]

    def apply(self, primitive: Elementwise, dtype: DType, *operands: Expr) -> Expr:
        return self.make("apply", dtype, primitive, operands)

    def element(self, view: StridedView, point: Point) -> Expr:
        return self.make("load", view.dtype, view.storage, (), point.address(view))

    def picked(self, view: StridedView, node: Node, indices: Sequence[Var], index: Shape) -> Expr:
        """The element of `view` that a gather or a scatter names at a position."""
        axes, shape = node.params["axes"], indices[0].shape
        picks = tuple([self.at(var, Point(shape, index[: len(shape)])) for var in indices])
        rest = view.permuted([axis for axis in range(len(view.shape)) if axis not in axes])
        strides = tuple([view.strides[axis] for axis in axes])
        address = rest.address(index[len(shape) :])
        return self.make("load", view.dtype, view.storage, picks, address, strides)

    def at(self, var: Var, point: Point) -> Expr:
        if var in self.defined:
            return self.defined[var]
        if (var, point) not in self.values:
            if var.node is None or var in self.graph.buffers.materialized:
                self.values[var, point] = self.element(self.locate(var), point)
            else:
                self.values[var, point] = self.result(var.node, point)
        return self.values[var, point]

    def result(self, node: Node, point: Point) -> Expr:
        primitive, params, (result,) = node.primitive, node.params, node.outputs
        if isinstance(primitive, Elementwise):
            return self.apply(primitive, result.dtype, *[self.at(x, point) for x in node.inputs])
        if primitive is shapes.constant:
            return self.make("number", result.dtype, dtypes.widened(params["value"].data).item())
        if primitive is shapes.size_value:
            return self.make("index", int64, None, (), params["size"])
        if primitive is shapes.reshape:
            return self.at(node.inputs[0], point)
        if primitive is shapes.broadcast and node.inputs[0].type.size == 1:
            return self.at(node.inputs[0], Point((), ()))
        index = point.within(result.shape)
        if primitive is shapes.iota:
            return self.make("index", int64, None, (), index[0])
        x = node.inputs[0]
        if primitive is gather:
            table = self.graph.tables[node].located(self.locate)
            return self.picked(table, node, node.inputs[1:], index)
        if primitive is shapes.transpose:
            inner = [index[axis] for axis in shapes.inverse_order(params["axes"])]
        elif primitive is shapes.slice_:
            inner = [a + step * i for a, step, i in zip(params["starts"], params["steps"], index)]
        else:
            inner = [0 if n == 1 else i for n, i in zip(x.shape, index[len(index) - x.ndim :])]
        return self.at(x, Point(x.shape, tuple(inner)))


def _named(axes: Iterable[Axis]) -> list[Axis]:
    return [Axis(axis.size, axis.role, f"#{n}") for n, axis in enumerate(axes)]


def loop_of(
    group: Group, graph: FusionGraph, locate: Callable[[Var], StridedView], stored: Container[Var]
) -> Loop:
    """`stored` has the values that must reach memory, as opposed to those that only it reads."""
    first = group.nodes[0]
    if group.kind in _ORDERED:
        loop = _ORDERED[group.kind](first.node, _Expressions(graph, locate))
        loop.writes = [(first.value, locate(first.value))]
        return collapsed(loop)
    axes = group.domain
    while True:
        loop = _fused(group, _named(axes), _Expressions(graph, locate), stored)
        if group.kind is Kind.PRODUCT:
            return loop
        if not (axes := _untangled(loop)):
            return collapsed(loop)


def _fused(group: Group, axes: list[Axis], make: _Expressions, stored: Container[Var]) -> Loop:
    loop = Loop(axes, [])
    inner, outer = _point(axes), _point([axis for axis in axes if axis.role == "free"])
    for each in group.nodes:
        late = each.kind is Kind.REDUCE or each in group.outer
        node, point = each.node, outer if late else inner
        if each.kind is Kind.REDUCE:
            operand = make.at(node.inputs[0], inner)
            values = [make.make("total", each.value.dtype, node.primitive, (operand,))]
        elif each.kind is Kind.PRODUCT:
            loop = _as_product(loop, each, make.locate)
            values = [make.make("product", var.dtype, n) for n, var in enumerate(node.outputs)]
        else:
            values = [make.at(each.copied, point) if each.copied else make.result(node, point)]
        for target, value in zip(each.targets, values):
            if each.kind is Kind.PRODUCT and target in side_results(node):
                continue
            if each.window is None:
                make.defined[target] = value
            if each.window or target in stored:
                view = make.locate(target)
                view = view.window(*each.window, each.value.shape) if each.window else view
                (loop.outer if late else loop.inner).append(Store(make.element(view, point), value))
                loop.writes.append((each.copied or target, view))
    return loop


def _as_product(loop: Loop, made: FusionNode, locate: Callable[[Var], StridedView]) -> Product:
    node, sides = made.node, {var: locate(var) for var in side_results(made.node)}
    return (Matmul if node.primitive is matmul else Product)(
        loop.axes,
        loop.inner,
        writes=[*loop.writes, *sides.items()],
        node=node,
        operands=[operand.located(locate) for operand in made.operands],
        side_results=list(sides.values()),
    )


def _cumulative(node: Node, make: _Expressions) -> Loop:
    (x,), (result,), along = node.inputs, node.outputs, node.params["axis"]
    axes = _named(Axis(size, "running" if n == along else "free") for n, size in enumerate(x.shape))
    point = _point(axes)
    if node.params["reverse"]:
        backward = x.shape[along] - 1 - point.position[along]
        point = Point(x.shape, shapes.resized(point.position, along, backward))
    total = make.make("total", x.dtype, node.primitive, (make.at(x, point),))
    return Loop(axes, [Store(make.element(make.locate(result), point), total)])


def _scatter(node: Node, make: _Expressions) -> Loop:
    _, update, *indices = node.inputs
    picks = indices[0].ndim
    axes = _named(Axis(s, "ordered" if n < picks else "free") for n, s in enumerate(update.shape))
    point = _point(axes)
    target = make.picked(make.locate(node.outputs[0]), node, indices, point.position)
    value = make.at(update, point)
    if node.params["mode"] != "set":
        value = make.apply(COMBINE[node.params["mode"]], update.dtype, target, value)
    return Loop(axes, [Store(target, value)])


def _check(node: Node, make: _Expressions) -> Loop:
    (x,), (result,) = node.inputs, node.outputs
    axes = _named(Axis(size, "ordered") for size in x.shape)
    point = _point(axes)
    value = make.at(x, point)
    quoted = value if x.dtype == int64 else make.apply(cast, int64, value)
    if node.primitive is check_index:
        value, size = quoted, make.make("index", int64, None, (), node.params["size"])
        zero = make.make("number", int64, 0)
        if node.params["wrap"] and x.dtype in dtypes.SIGNED:
            below = make.apply(ew.less, bool_, value, zero)
            value = make.apply(where, int64, below, make.apply(ew.add, int64, value, size), value)
        low = make.apply(ew.less, bool_, value, zero)
        high = make.apply(ew.less_equal, bool_, size, value)
        fails = make.apply(ew.bitwise_or, bool_, low, high)
    else:
        fails = make.apply(ew.bitwise_invert, bool_, value)
    store = Store(make.element(make.locate(result), point), value)
    return Loop(axes, [store], checks=[Check(fails, quoted, node)])


_ORDERED = {Kind.CUMULATIVE: _cumulative, Kind.SCATTER: _scatter, Kind.CHECK: _check}


def _untangled(loop: Loop) -> list[Axis]:
    """The axes with one split in two, if an address divides its name by a factor of its size."""
    position = {axis.name: n for n, axis in enumerate(loop.axes)}
    for expr in loop.expressions():
        for atom in (atom for atoms in terms_of(expr.address) for atom in atoms):
            if atom.op in ("//", "%") and repr(atom.args[0]) in position:
                n, divisor = position[repr(atom.args[0])], atom.args[1]
                size, role, _ = loop.axes[n]
                if size % divisor == 0 and size != divisor:
                    parts = Axis(size // divisor, role), Axis(divisor, role)
                    return [*loop.axes[:n], *parts, *loop.axes[n + 1 :]]
    return []


def collapsed(loop: Loop) -> Loop:
    """Join neighbouring axes that every address runs through evenly."""
    exprs = [expr for expr in loop.expressions() if isinstance(expr.address, Size)]
    axes: list[Axis] = []
    strides: list[Dim | None] = []
    gone = {}
    for axis in (axis for axis in loop.axes if axis.size != 1):
        outer, strides = strides, [stride_along(expr.address, axis.name) for expr in exprs]
        pairs = zip(outer, strides)
        even = all(inner is not None and wide == inner * axis.size for wide, inner in pairs)
        if axes and axes[-1].role == axis.role and even:
            gone[axes[-1].name] = 0
            axis = axis._replace(size=axes.pop().size * axis.size)
        axes.append(axis)
    if gone:
        for expr in exprs:
            expr.address = substitute(expr.address, gone)
    loop.axes = axes
    return loop
