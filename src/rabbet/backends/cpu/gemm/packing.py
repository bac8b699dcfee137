"""Copies of a product's operands in panels, which the micro-kernel reads consecutively.

Panels hold an `element` type of their own. If that is narrower than 32 bits, the elements of two or
four consecutive rows share a lane, as a dot-product instruction takes them, and zeros complete the
last such group. Sizes and strides of panels then count lanes.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Literal, NamedTuple

from rabbet.backends.cpu.codegen.kernel import Kernel, runs
from rabbet.backends.cpu.codegen.shuffles import transposed
from rabbet.backends.cpu.dots import terms_of
from rabbet.backends.cpu.gemm.formats import sums_of
from rabbet.backends.cpu.target import Target
from rabbet.base import dtypes
from rabbet.base.dtypes import DType, int64, uint32
from rabbet.base.sizes import Dim, at_most, ceil_div, least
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


def pack(
    k: Kernel,
    view: StridedView,
    start: Reg,
    shape: Sequence[Dim],
    panels: Panels,
    element: DType | None = None,
) -> None:
    """Copy the block of a view's last two axes that begins at `start`.

    Unless an `element` is given, narrow types are widened.
    """
    function = packer(k.target, view.dtype, layout(view), element)
    k.call(function, start, *view.strides[-2:], *shape, *panels)


def pack_transposed(
    k: Kernel, dtype: DType, start: Reg, stride: Dim, shape: Sequence[Dim], panels: Panels
) -> None:
    """Copy a matrix whose columns are consecutive, and begin `stride` elements apart, and
    widen it.
    """
    k.call(packer(k.target, dtype, "columns"), start, 1, stride, *shape, *panels)


def load_run(
    k: Builder, target: Target, source: Reg, index: Dim, dtype: DType, lanes: int, count: Dim
) -> Reg:
    """Consecutive elements as they are stored, with zeros after the first `count`."""
    stored = scalars.stored_as(dtype)
    if target.cheap_masks or dtype.itemsize >= 4 or at_most(lanes, count):
        return k.load(source, index, stored, lanes, k.first_lanes(count, lanes))
    # There is no masked load of narrow elements, and LLVM would branch on every lane.
    value, start = k.variable(k.literal(0, stored, lanes)), k.offset(source, index * dtype.itemsize)
    with k.when(k.index(count) >= lanes):
        k.set(value, k.load(start, 0, stored, lanes))
    with k.otherwise():
        copy = k.local(lanes * dtype.itemsize)
        k.store(copy, 0, k.get(value))
        with k.loop(count) as n:
            k.store(copy, n, k.load(start, n, stored))
        k.set(value, k.load(copy, 0, stored, lanes))
    return k.get(value)


def converted(x: Reg, dtype: DType, element: DType) -> Reg:
    """What was loaded as `dtype`, as it is stored in a panel."""
    if dtype == element:
        return x
    if element in dtypes.INTEGER:
        return x.convert(element)
    return scalars.before_store(scalars.after_load(x, dtype), element)


def load_wide(
    k: Builder, start: Reg, index: Dim | Reg, dtype: DType, lanes: int, mask: Reg | None
) -> Reg:
    """Elements in the dtype of their sums."""
    stored = k.load(start, index, scalars.stored_as(dtype), lanes, mask)
    return converted(stored, dtype, sums_of(dtype))


def side_by_side(k: Builder, x: Reg) -> Reg:
    """A lane for each group of consecutive narrow elements."""
    return x if terms_of(x.dtype) == 1 else k.reinterpret(x, uint32)


def interleaved(rows: Sequence[Reg]) -> Reg:
    """A lane for each column of so many rows as share one."""
    if len(rows) == 1:
        return rows[0]
    dtype = rows[0].dtype
    first, *others = (x.bitcast(dtypes.unsigned_like(dtype)).convert(uint32) for x in rows)
    for n, x in enumerate(others, 1):
        first = first | x << 8 * dtype.itemsize * n
    return first


@cache
def row_copier(target: Target, dtype: DType, element: DType) -> Function:
    """(source, row_stride, rows, columns, copy, pitch): an A whose rows are consecutive, and stay
    so. Here it is columns that share a lane. Each row has room for whole vectors.
    """
    k, terms = Builder("copy_rows", frozenset({target.name})), terms_of(element)
    source, (stride, rows, columns) = k.parameter(None), _sizes(k, 3)
    copy, (pitch,), lanes = k.parameter(None), _sizes(k, 1), target.lanes(element) * terms
    with k.loop(rows) as row:
        for first, mask in runs(k, 0, columns, lanes):
            count = lanes if mask is None else columns - first
            x = load_run(k, target, source, row * stride + first, dtype, lanes, count)
            k.store(copy, row * pitch * terms + first, converted(x, dtype, element))
    return k.function


def _sizes(k: Builder, count: int) -> list[Dim]:
    return [k.name(k.parameter(int64)) for _ in range(count)]


@cache
def packer(target: Target, dtype: DType, layout: Layout, element: DType | None = None) -> Function:
    """(source, row_stride, column_stride, rows, columns, *panels)"""
    held = sums_of(dtype) if element is None else element
    k, terms, lanes = Builder("pack", frozenset({target.name})), terms_of(held), target.lanes(held)
    source, (row_stride, column_stride, rows, columns) = k.parameter(None), _sizes(k, 4)
    panels, (width, panel_stride) = k.parameter(None), _sizes(k, 2)
    groups = ceil_div(rows, terms)

    def load(index: Dim, lanes: int, count: Dim) -> Reg:
        return converted(load_run(k, target, source, index, dtype, lanes, count), dtype, held)

    def along_row(row: Dim, column: Dim) -> Reg:
        if layout == "rows":
            return load(row * row_stride + column, lanes, columns - column)
        each = k.name(k.lane_numbers(lanes)) + column
        index = k.index(row * row_stride + each * column_stride)
        mask = k.first_lanes(columns - column, lanes)
        return converted(k.load(source, index, scalars.stored_as(dtype), lanes, mask), dtype, held)

    def each_panel() -> Iterator[tuple[Reg, Dim, Dim]]:
        """A loop that gives its start, its first column and its count of columns."""
        panel = k.variable(panels)
        with k.loop(columns, step=width) as first:
            start = k.get(panel)
            k.set(panel, k.offset(start, panel_stride * held.itemsize * terms))
            yield start, first, least(width, columns - first)

    if layout == "columns":
        for start, first, count in each_panel():
            with k.loop(count, step=lanes) as done, k.loop(groups, step=lanes) as group:
                row, last = group * terms, count - 1
                starts = [(first + least(done + n, last)) * column_stride for n in range(lanes)]
                lines = [side_by_side(k, load(n + row, lanes * terms, rows - row)) for n in starts]
                for n, line in enumerate(transposed(k, lines)):
                    k.store(start, (group + n) * width + done, line)
        return k.function

    def copy_band(top: Dim, height: Dim, present: Dim) -> None:
        """So many groups, of which each has `present` rows."""
        for start, first, count in each_panel():
            with k.loop(count, step=lanes) as done, k.loop(height, certain=True) as group:
                lines = []
                for n in range(terms):
                    row = (top + group) * terms + (least(n, present - 1) if n else 0)
                    ahead = ((row + _AHEAD * terms) * row_stride + first + done) * dtype.itemsize
                    k.emit("prefetch", (source, k.index(ahead)))
                    line = along_row(row, first + done)
                    whole = n == 0 or present == terms
                    lines.append(line if whole else k.select(k.index(present) > n, line, 0))
                k.store(start, (top + group) * width + done, interleaved(lines))

    # A few rows at a time, so that both the source and each panel are gone through in runs.
    with k.loop(rows // terms, step=_BAND) as top:
        copy_band(top, least(_BAND, rows // terms - top), terms)
    if terms > 1:
        with k.when(k.index(rows % terms) > 0):
            copy_band(rows // terms, 1, rows % terms)
    return k.function
