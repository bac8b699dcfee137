"""A group of members as one loop over expressions."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rabbet.base import dtypes
from rabbet.base.dtypes import DType, bool_, int64
from rabbet.base.sizes import Dim, Shape, Size, dense_strides, named, product, substitute, terms_of
from rabbet.graph.nodes import Node
from rabbet.graph.values import Var
from rabbet.primitives import elementwise as ew
from rabbet.primitives import shapes
from rabbet.primitives.indexing import COMBINE, check_index, gather
from rabbet.primitives.pointwise import Elementwise, cast, where
from rabbet.schedule.buffers import StridedView
from rabbet.schedule.fusion import Group
from rabbet.schedule.materialization import Member, Members
from rabbet.schedule.steps import Axis, Check, Expr, Loop, Matmul, Store, stride_along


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

    def address(self, place: StridedView) -> Dim:
        fitted = place.reshaped(self.shape)
        return fitted.address(self.position) if fitted else place.address(self.within(place.shape))


def _point(axes: Sequence[Axis]) -> Point:
    index = [0 if size == 1 else named(name, size - 1) for name, size, _ in axes]
    return Point(tuple([axis.size for axis in axes]), tuple(index))


class _Expressions:
    """The expressions of one loop, each made once."""

    def __init__(self, members: Members, place: Callable[[Var], StridedView]) -> None:
        self.members, self.place = members, place
        self.made: dict[Any, Expr] = {}
        self.values: dict[tuple[Var, Point], Expr] = {}
        self.defined: dict[Var, Expr] = {}

    def make(self, kind: str, dtype: DType, detail: Any = None, *rest: Any) -> Expr:
        key = (kind, dtype, repr(detail) if kind == "number" else detail, *rest)
        if key not in self.made:
            self.made[key] = Expr(kind, dtype, detail, *rest)
        return self.made[key]

    def apply(self, primitive: Elementwise, dtype: DType, *operands: Expr) -> Expr:
        return self.make("apply", dtype, primitive, operands)

    def element(self, place: StridedView, point: Point) -> Expr:
        return self.make("load", place.dtype, place.storage, (), point.address(place))

    def picked(self, place: StridedView, node: Node, indices: Sequence[Var], index: Shape) -> Expr:
        """The element of `place` that a gather or a scatter names at a position."""
        axes, shape = node.params["axes"], indices[0].shape
        picks = tuple([self.at(var, Point(shape, index[: len(shape)])) for var in indices])
        rest = place.permuted([axis for axis in range(len(place.shape)) if axis not in axes])
        strides = tuple([place.strides[axis] for axis in axes])
        address = rest.address(index[len(shape) :])
        return self.make("load", place.dtype, place.storage, picks, address, strides)

    def at(self, var: Var, point: Point) -> Expr:
        if var in self.defined:
            return self.defined[var]
        if (var, point) not in self.values:
            kept = var in self.members.kept
            expr = self.element(self.place(var), point) if kept else self.result(var.node, point)
            self.values[var, point] = expr
        return self.values[var, point]

    def result(self, node: Any, point: Point) -> Expr:
        primitive, params, (result,) = node.primitive, node.params, node.outputs
        if isinstance(primitive, Elementwise):
            return self.apply(primitive, result.dtype, *[self.at(x, point) for x in node.inputs])
        if primitive is shapes.constant:
            number = params["value"].data
            return self.make("number", result.dtype, dtypes.convert(number, _wide(number)).item())
        if primitive is shapes.size_value:
            return self.make("index", int64, None, (), params["size"])
        if primitive in (shapes.reshape, shapes.copy):
            return self.at(node.inputs[0], point)
        if primitive is shapes.broadcast and node.inputs[0].type.size == 1:
            return self.at(node.inputs[0], Point((), ()))
        index = point.within(result.shape)
        if primitive is shapes.iota:
            return self.make("index", int64, None, (), index[0])
        x = node.inputs[0]
        if primitive is gather:
            ref = self.members.gathered[node]
            return self.picked(ref.place(self.place(ref.root)), node, node.inputs[1:], index)
        if primitive is shapes.transpose:
            inner = [index[axis] for axis in shapes.inverse_order(params["axes"])]
        elif primitive is shapes.slice_:
            inner = [a + step * i for a, step, i in zip(params["starts"], params["steps"], index)]
        else:
            inner = [0 if n == 1 else i for n, i in zip(x.shape, index[len(index) - x.ndim :])]
        return self.at(x, Point(x.shape, tuple(inner)))


def _wide(number: Any) -> DType:
    return dtypes.accumulator(number.dtype)


def target_of(member: Member, place: Callable[[Var], StridedView]) -> StridedView:
    whole = place(member.targets[0])
    return whole.window(*member.window, member.value.shape) if member.window else whole


def _axes(sizes: Sequence[Dim], roles: Sequence[str]) -> list[Axis]:
    return [Axis(f"#{n}", size, role) for n, (size, role) in enumerate(zip(sizes, roles))]


def loop_of(
    group: Group,
    members: Members,
    place: Callable[[Var], StridedView],
    stored: Callable[[Var], bool],
) -> Loop:
    """`stored` tells the values that must reach memory from those that only this group reads."""
    first = group.members[0]
    if group.kind in ("running", "scatter", "check"):
        loop = _ORDERED[group.kind](first.node, _Expressions(members, place))
        loop.writes = [(first.targets[0], place(first.targets[0]))]
        return _collapsed(loop)
    roles = ["reduced" if reduced else "free" for _, reduced in group.domain]
    axes = _axes([size for size, _ in group.domain], roles)
    while True:
        loop = _fused(group, axes, _Expressions(members, place), stored)
        if group.kind == "matmul":
            return loop
        split = _untangled(loop)
        if split is None:
            return _collapsed(loop)
        axes = split


def _fused(group: Group, axes: list[Axis], make: _Expressions, stored: Any) -> Loop:
    loop = Loop([], {}, [], axes, [])
    inner, outer = _point(axes), _point([axis for axis in axes if axis.role == "free"])
    for member in group.members:
        late = member.kind == "reduce" or member in group.outer
        target, point = member.targets[0], outer if late else inner
        if member.kind == "reduce":
            operand = make.at(member.node.inputs[0], inner)
            value = make.make("total", target.dtype, member.node.primitive, (operand,))
        elif member.kind == "matmul":
            a, b = (ref.place(make.place(ref.root)) for ref in member.operands)
            loop = Matmul([], {}, loop.writes, axes, loop.inner, a=a, b=b)
            value = make.make("product", target.dtype)
        else:
            value = make.result(member.node, point) if member.node else make.at(member.value, point)
        if member.window is None:
            make.defined[target] = value
        if member.window or stored(target):
            destination = target_of(member, make.place)
            (loop.outer if late else loop.inner).append(
                Store(make.element(destination, point), value)
            )
            loop.writes.append((member.value or target, destination))
    return loop


def _running(node: Node, make: _Expressions) -> Loop:
    (x,), (result,), along = node.inputs, node.outputs, node.params["axis"]
    axes = _axes(x.shape, ["running" if n == along else "free" for n in range(x.ndim)])
    point = _point(axes)
    if node.params["reverse"]:
        turned = x.shape[along] - 1 - point.position[along]
        point = Point(x.shape, shapes.resized(point.position, along, turned))
    total = make.make("total", x.dtype, node.primitive, (make.at(x, point),))
    return Loop([], {}, [], axes, [Store(make.element(make.place(result), point), total)])


def _scatter(node: Node, make: _Expressions) -> Loop:
    _, update, *indices = node.inputs
    roles = ["ordered" if n < indices[0].ndim else "free" for n in range(update.ndim)]
    axes = _axes(update.shape, roles)
    point = _point(axes)
    target = make.picked(make.place(node.outputs[0]), node, indices, point.position)
    value = make.at(update, point)
    if node.params["mode"] != "set":
        value = make.apply(COMBINE[node.params["mode"]], update.dtype, target, value)
    return Loop([], {}, [], axes, [Store(target, value)])


def _check(node: Node, make: _Expressions) -> Loop:
    (x,), (result,) = node.inputs, node.outputs
    axes = _axes(x.shape, ["ordered"] * x.ndim)
    point = _point(axes)
    value = make.at(x, point)
    quoted = value if x.dtype == int64 else make.apply(cast, int64, value)
    if node.primitive is check_index:
        value, size = quoted, make.make("index", int64, None, (), node.params["size"])
        zero = make.make("number", int64, 0)
        if node.params["wrap"] and x.dtype in dtypes.SIGNED:
            wrapped = make.apply(ew.add, int64, value, size)
            value = make.apply(
                where, int64, make.apply(ew.less, bool_, value, zero), wrapped, value
            )
        low, high = (
            make.apply(ew.less, bool_, value, zero),
            make.apply(ew.less_equal, bool_, size, value),
        )
        fails = make.apply(ew.bitwise_or, bool_, low, high)
    else:
        fails = make.apply(ew.bitwise_invert, bool_, value)
    store = Store(make.element(make.place(result), point), value)
    return Loop([], {}, [], axes, [store], checks=[Check(fails, quoted, node)])


_ORDERED = {"running": _running, "scatter": _scatter, "check": _check}


def _untangled(loop: Loop) -> list[Axis] | None:
    """The axes with one split in two, if an address divides its name by a factor of its size."""
    position = {axis.name: n for n, axis in enumerate(loop.axes)}
    for expr in loop.expressions():
        for atom in (atom for atoms in terms_of(expr.address) for atom in atoms):
            if atom.op in ("//", "%") and repr(atom.args[0]) in position:
                n, divisor = position[repr(atom.args[0])], atom.args[1]
                _, size, role = loop.axes[n]
                if size % divisor == 0 and size != divisor:
                    parts = [Axis("", size // divisor, role), Axis("", divisor, role)]
                    _, sizes, roles = zip(*loop.axes[:n], *parts, *loop.axes[n + 1 :])
                    return _axes(sizes, roles)
    return None


def _collapsed(loop: Loop) -> Loop:
    """Join neighbouring axes that every address runs through evenly."""
    exprs = [expr for expr in loop.expressions() if isinstance(expr.address, Size)]
    axes: list[Axis] = []
    strides: list[Any] = []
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
