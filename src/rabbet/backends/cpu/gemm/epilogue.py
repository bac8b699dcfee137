"""The work that is fused after a product, done on each row of results while it is in the cache."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from rabbet.backends.cpu.codegen.kernel import Kernel, runs
from rabbet.backends.cpu.codegen.vectorization import LONG_BODY, widest_lanes
from rabbet.base.sizes import Dim, substitute
from rabbet.kernels import scalars
from rabbet.kernels.evaluate import Evaluator
from rabbet.kernels.ir import Reg
from rabbet.schedule.costs import additions
from rabbet.schedule.steps import Expr, Product, stride_along, walk


class Stream(NamedTuple):
    """An array like the product's result, with consecutive rows, that the epilogue goes through."""

    element: Expr
    by_row: Dim  # bytes
    read: bool
    written: bool


class Epilogue:
    """An index has a position on each axis of the step. Vectors run along the last."""

    def __init__(self, k: Kernel, step: Product) -> None:
        self.k, self.step, self.exprs = k, step, step.expressions()
        self.written = {store.target.detail for store in step.inner}
        dtype = step.node.outputs[0].dtype
        self.lanes = min(k.target.lanes(dtype), widest_lanes(self.exprs, k.target))
        down, across = step.axes[-2:]
        read = set(walk(store.value for store in step.inner))
        self.streams = [
            Stream(expr, by_row * expr.dtype.itemsize, expr in read, expr.detail in self.written)
            for expr in self.exprs
            if expr.kind == "load" and not expr.operands
            if stride_along(expr.address, across.name) == 1
            if (by_row := stride_along(expr.address, down.name)) is not None and by_row != 0
        ]

    def _position(self, index: Sequence[Dim]) -> dict[str, Dim]:
        return {axis.name: n for axis, n in zip(self.step.axes, index, strict=True)}

    def pointer(self, stream: Stream, index: Sequence[Dim]) -> Reg:
        element = stream.element
        address = substitute(element.address, self._position(index))
        return self.k.offset(self.k.pointer(element.detail), address * element.dtype.itemsize)

    def row(
        self, index: Sequence[Dim], count: Dim, results: Callable[[Dim], Sequence[Reg]]
    ) -> None:
        """Finish `count` points from `index` on. `results(n)` gives `lanes` points of each of the
        product's results, n points further on. It may read past the last.
        """
        k, (*outer, first), along = self.k, index, self.step.axes[-1].name
        once = k.target.cheap_masks and additions(self.exprs) > LONG_BODY
        for done, mask in runs(k, 0, count, self.lanes, once):
            position, values = self._position([*outer, first + done]), results(done)
            point = Evaluator(k, k.pointer, self.written, position, along, self.lanes, mask)
            for expr in self.exprs:
                if expr.kind == "product":
                    point.values[expr] = scalars.rounded(values[expr.detail], expr.dtype)
            point.store(self.step.inner)
