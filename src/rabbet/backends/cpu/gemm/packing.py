"""Copies of a product's operands in panels, which the micro-kernel reads consecutively."""

from collections.abc import Sequence
from functools import cache
from typing import Literal, NamedTuple

from rabbet.backends.cpu.codegen.kernel import Kernel
from rabbet.backends.cpu.codegen.shuffles import transposed
from rabbet.backends.cpu.target import Target
from rabbet.base import dtypes
from rabbet.base.dtypes import DType, int64
from rabbet.base.sizes import Dim, least
from rabbet.kernels import scalars
from rabbet.kernels.builder import Builder
from rabbet.kernels.ir import Function, Reg
from rabbet.schedule.buffers import StridedView

_AHEAD = 8  # rows that are prefetched

Layout = Literal["rows", "columns", "neither"]  # which of a matrix's are consecutive in memory


class Panels(NamedTuple):
    """Runs of `width` columns of a matrix, `stride` elements apart.

    The width is a whole number of vectors, and each panel has room for as many rows as fill some
    vectors. What a panel holds beyond the matrix is unspecified.
    """

    start: Reg
    width: Dim
    stride: Dim = 0


def layout(view: StridedView) -> Layout:
    rows, columns = (n == 1 or s == 1 for n, s in zip(view.shape[:-3:-1], view.strides[:-3:-1]))
    return "rows" if rows else "columns" if columns else "neither"


def pack(k: Kernel, view: StridedView, start: Reg, shape: Sequence[Dim], panels: Panels) -> None:
    """Copy the block of a view's last two axes that begins at `start`. Half types are widened."""
    k.call(_packer(k.target, view.dtype, layout(view)), start, *view.strides[-2:], *shape, *panels)


def pack_transposed(
    k: Kernel, dtype: DType, start: Reg, stride: Dim, shape: Sequence[Dim], panels: Panels
) -> None:
    """Copy a matrix whose columns are consecutive, and begin `stride` elements apart."""
    k.call(_packer(k.target, dtype, "columns"), start, 1, stride, *shape, *panels)


@cache
def _packer(target: Target, dtype: DType, layout: Layout) -> Function:
    """(source, row_stride, column_stride, rows, columns, *panels)"""
    k, wide = Builder("pack", frozenset({target.name})), dtypes.accumulator(dtype)
    lanes = target.lanes(wide)

    def size() -> Dim:
        return k.name(k.parameter(int64))

    source, row_stride, column_stride = k.parameter(None), size(), size()
    rows, columns = size(), size()
    panels, width, panel_stride = k.parameter(None), size(), size()

    def load(index: Dim | Reg, mask: Reg | None) -> Reg:
        return scalars.after_load(
            k.load(source, index, scalars.stored_as(dtype), lanes, mask), dtype
        )

    def along_row(row: Dim, column: Dim, mask: Reg | None) -> Reg:
        if layout == "rows":
            return load(row * row_stride + column, mask)
        each = k.name(k.lane_numbers(lanes)) + column
        return load(k.index(row * row_stride + each * column_stride), mask)

    panel = k.variable(panels)
    with k.loop(columns, step=width) as first:
        start, count = k.get(panel), least(width, columns - first)
        k.set(panel, k.offset(start, panel_stride * wide.itemsize))
        if layout == "columns":
            with k.loop(count, step=lanes) as done, k.loop(rows, step=lanes) as row:
                mask, last = k.first_lanes(rows - row, lanes), count - 1
                lines = [
                    load((first + least(done + n, last)) * column_stride + row, mask)
                    for n in range(lanes)
                ]
                for n, line in enumerate(transposed(k, lines)):
                    k.store(start, (row + n) * width + done, line)
        else:
            with k.loop(rows) as row, k.loop(count, step=lanes) as done:
                ahead = ((row + _AHEAD) * row_stride + first + done) * dtype.itemsize
                k.emit("prefetch", (source, k.index(ahead)))
                line = along_row(row, first + done, k.first_lanes(count - done, lanes))
                k.store(start, row * width + done, line)
    return k.function
