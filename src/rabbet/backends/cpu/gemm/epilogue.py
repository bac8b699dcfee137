"""The work that is fused after a product, done on each row of results while it is in the cache."""

from collections.abc import Callable, Iterator, Sequence

from rabbet.backends.cpu.codegen.kernel import Kernel, runs
from rabbet.backends.cpu.codegen.vectorization import LONG_BODY, widest_lanes
from rabbet.backends.cpu.gemm.prefetch import Region
from rabbet.base.sizes import Dim, substitute
from rabbet.kernels import scalars
from rabbet.kernels.evaluate import Evaluator
from rabbet.kernels.ir import Reg
from rabbet.schedule.costs import additions
from rabbet.schedule.steps import Product, stride_along, walk


class Epilogue:
    """An index has a position on each axis of the step. Vectors run along the last."""

    def __init__(self, k: Kernel, step: Product) -> None:
        self.k, self.step, self.exprs = k, step, step.expressions()
        self.written = {store.target.detail for store in step.inner}
        dtype = step.node.outputs[0].dtype
        self.lanes = min(k.target.lanes(dtype), widest_lanes(self.exprs, k.target))
        down, across = step.axes[-2:]
        # Its streams are the arrays that it goes through row by row, with each one's stride.
        self.streams = {
            expr: by_row
            for expr in self.exprs
            if expr.kind == "load" and not expr.operands
            if stride_along(expr.address, across.name) == 1
            if (by_row := stride_along(expr.address, down.name)) is not None and by_row != 0
        }
        self.streams_read = len(self.streams.keys() & walk(store.value for store in step.inner))

    def _position(self, index: Sequence[Dim]) -> dict[str, Dim]:
        return {axis.name: n for axis, n in zip(self.step.axes, index, strict=True)}

    def regions(self, index: Sequence[Dim], rows: Dim, columns: Dim) -> Iterator[Region]:
        """What it will touch of each stream, for a block of results from `index` on."""
        for expr, by_row in self.streams.items():
            address, size = substitute(expr.address, self._position(index)), expr.dtype.itemsize
            start = self.k.offset(self.k.pointer(expr.detail), address * size)
            yield Region(start, columns * size, rows, by_row * size, expr.detail in self.written)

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
