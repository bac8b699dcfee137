"""Copies of a product's operands in panels, which the micro-kernel reads consecutively."""

from collections.abc import Iterator, Sequence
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

_BAND = 8  # rows that are copied to each panel in turn
_AHEAD = 8  # rows that are prefetched

Layout = Literal["rows", "columns", "neither"]  # which of a matrix's are consecutive in memory


class Panels(NamedTuple):
    """Runs of `width` columns of a matrix, `stride` elements apart.

    The width is a whole number of vectors, and each panel has room for as many rows as fill some
    vectors. If the matrix has consecutive rows the width may also be less than a vector, with room
    for one after the last row. What a panel holds beyond the matrix is unspecified.
    """

    start: Reg
    width: Dim
    stride: Dim = 0


def layout(view: StridedView) -> Layout:
    rows, columns = (n == 1 or s == 1 for n, s in zip(view.shape[:-3:-1], view.strides[:-3:-1]))
    return "rows" if rows else "columns" if columns else "neither"


def pack(k: Kernel, view: StridedView, start: Reg, shape: Sequence[Dim], panels: Panels) -> None:
    """Copy the block of a view's last two axes that begins at `start`. Half types are widened."""
    k.call(packer(k.target, view.dtype, layout(view)), start, *view.strides[-2:], *shape, *panels)


def pack_transposed(
    k: Kernel, dtype: DType, start: Reg, stride: Dim, shape: Sequence[Dim], panels: Panels
) -> None:
    """Copy a matrix whose columns are consecutive, and begin `stride` elements apart."""
    k.call(packer(k.target, dtype, "columns"), start, 1, stride, *shape, *panels)


@cache
def packer(target: Target, dtype: DType, layout: Layout) -> Function:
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

    def each_panel() -> Iterator[tuple[Reg, Dim, Dim]]:
        """A loop that gives its start, its first column and its count of columns."""
        panel = k.variable(panels)
        with k.loop(columns, step=width) as first:
            start = k.get(panel)
            k.set(panel, k.offset(start, panel_stride * wide.itemsize))
            yield start, first, least(width, columns - first)

    if layout == "columns":
        for start, first, count in each_panel():
            with k.loop(count, step=lanes) as done, k.loop(rows, step=lanes) as row:
                mask, last = k.first_lanes(rows - row, lanes), count - 1
                lines = [
                    load((first + least(done + n, last)) * column_stride + row, mask)
                    for n in range(lanes)
                ]
                for n, line in enumerate(transposed(k, lines)):
                    k.store(start, (row + n) * width + done, line)
        return k.function
    # A few rows at a time, so that both the source and each panel are gone through in runs.
    with k.loop(rows, step=_BAND) as top:
        for start, first, count in each_panel():
            with k.loop(count, step=lanes) as done:
                mask = k.first_lanes(columns - first - done, lanes)
                with k.loop(least(_BAND, rows - top), certain=True) as n:
                    row = top + n
                    ahead = ((row + _AHEAD) * row_stride + first + done) * dtype.itemsize
                    k.emit("prefetch", (source, k.index(ahead)))
                    k.store(start, row * width + done, along_row(row, first + done, mask))
    return k.function
