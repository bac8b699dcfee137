"""A loop's expressions as loop IR, at one point or at a run of points along one axis."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from rabbet.base.dtypes import accumulator, int64
from rabbet.base.sizes import Dim, substitute
from rabbet.graph.nodes import Node
from rabbet.kernels import scalars
from rabbet.kernels.builder import Builder
from rabbet.kernels.ir import Reg
from rabbet.schedule.buffers import Storage
from rabbet.schedule.steps import Expr, Store, stride_along, walk


def can_evaluate(node: Node) -> bool:
    """Whether an Elementwise node may be one of a loop's expressions."""
    operands = [var.dtype for var in node.inputs]
    return scalars.has_kernel(node.primitive.name, operands, node.outputs[0].dtype)


class Evaluator:
    """`position` gives each axis's name a value. With `along`, the name of an axis, registers hold
    `lanes` consecutive points of it, of which `mask` tells those that exist; one always does.

    `written` are the storages that the kernel changes. The caller puts each "total" and "product"
    in `values` before it is needed.
    """

    def __init__(
        self,
        builder: Builder,
        pointer: Callable[[Storage], Reg],
        written: Collection[Storage],
        position: Mapping[str, Dim],
        along: str | None = None,
        lanes: int = 1,
        mask: Reg | None = None,
    ) -> None:
        self.builder, self.pointer = builder, pointer
        self.written, self.position = written, position
        self.along, self.lanes, self.mask = along if lanes > 1 else None, lanes, mask
        self.values: dict[Expr, Reg] = {}

    def __call__(self, root: Expr) -> Reg:
        """The value, which has one lane if it is the same in all."""
        if root not in self.values:
            self.compute([root])
        return self.values[root]

    def compute(self, roots: Iterable[Expr]) -> None:
        for expr in walk(roots, into_totals=False):
            if expr not in self.values:
                self.values[expr] = self._value(expr)

    def _value(self, expr: Expr) -> Reg:
        builder, dtype = self.builder, expr.dtype
        if expr.kind == "number":
            return builder.literal(expr.detail, accumulator(dtype))
        if expr.kind == "index":
            index, consecutive = self._address(expr)
            start = builder.index(index)
            return start + builder.lane_numbers(self.lanes) if consecutive else start
        if expr.kind == "apply":
            regs, types = zip(*[(self.values[x], x.dtype) for x in expr.operands])
            return scalars.apply(expr.detail.name, regs, types, dtype)
        index, consecutive = self._address(expr)
        varies = consecutive or (isinstance(index, Reg) and index.lanes > 1)
        lanes, mask = (self.lanes, self.mask) if varies else (1, None)
        fixed, stored = expr.detail not in self.written, scalars.stored_as(dtype)
        loaded = builder.load(self.pointer(expr.detail), index, stored, lanes, mask, fixed)
        return scalars.after_load(loaded, dtype)

    def _address(self, expr: Expr) -> tuple[Any, bool]:
        """An index, and whether the lanes take the elements that follow it."""
        builder, along = self.builder, self.along
        stride = 0 if along is None else stride_along(expr.address, along)
        index: Any
        if along is not None and stride is None:
            each = builder.name(builder.lane_numbers(self.lanes)) + self.position[along]
            index = builder.index(substitute(expr.address, {**self.position, along: each}))
        else:
            index = substitute(expr.address, self.position)
        for operand, distance in zip(expr.operands, expr.strides):
            index = builder.index(index) + self.values[operand] * builder.index(distance)
        if stride is None or stride == 0:
            return index, False
        if stride == 1 and not (isinstance(index, Reg) and index.lanes > 1):
            return index, True
        spread = builder.lane_numbers(self.lanes, int64) * builder.index(stride)
        return builder.index(index) + spread, False

    def store(self, stores: Iterable[Store]) -> None:
        """Compute every value, and then write them."""
        stores = list(stores)
        self.compute(expr for target, value in stores for expr in (*target.operands, value))
        for target, value in stores:
            index, _ = self._address(target)
            bits = self.builder.splat(scalars.as_stored(self(value), target.dtype), self.lanes)
            self.builder.store(self.pointer(target.detail), index, bits, self.mask)
