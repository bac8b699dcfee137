"""Copies of a product's operands, laid out as the register tile reads them."""

from functools import cache

from rabbet.backends.cpu.gemm.tiles import transposed
from rabbet.backends.cpu.target import Target
from rabbet.base import dtypes
from rabbet.base.dtypes import DType, int64
from rabbet.base.sizes import Dim, least
from rabbet.kernels import scalars
from rabbet.kernels.builder import Builder
from rabbet.kernels.ir import Function, Reg
from rabbet.schedule.buffers import StridedView

_AHEAD = 8  # rows


def layout(place: StridedView) -> str:
    """Which of a matrix's "rows" or "columns" are consecutive in memory, or else "neither"."""
    rows, columns = (n == 1 or s == 1 for n, s in zip(place.shape[:-3:-1], place.strides[:-3:-1]))
    return "rows" if rows else "columns" if columns else "neither"


@cache
def packer(target: Target, dtype: DType, layout: str) -> Function:
    """(source, row_stride, column_stride, rows, columns, panels, width, panel_stride)

    Copies a matrix into panels of `width` columns, a multiple of the lanes, padded to a
    whole vector. Half types are widened. Each panel needs room for a whole number of lanes of rows.
    """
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
