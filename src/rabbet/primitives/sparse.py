"""Products with a sparse matrix S, whose pattern is given by vectors of int32 or int64.

    minor       each stored value's column
    major       each stored value's row; or, if `compressed`, where each row's values begin, and
                last their count
    chosen      optional, if `compressed`: S has these rows of that matrix, in this order

Values at one place add up. Users' patterns are checked in `arrays/sparse/`, but a program may run
a check after the work that it guards, so no pattern may lead these outside their arrays.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rabbet.base import dtypes
from rabbet.base.errors import DTypeError, ShapeError
from rabbet.base.sizes import Dim, Shape
from rabbet.graph.nodes import Application, Cost, Primitive
from rabbet.graph.values import Type, Value
from rabbet.primitives.indexing import gather, scatter
from rabbet.primitives.pointwise import astype, widened
from rabbet.primitives.reductions import cumulative_sum, reduce_sum
from rabbet.primitives.shapes import (
    addressable,
    broadcast_to,
    concat,
    full,
    move_axis,
    one_dtype,
    positions,
    reshaped,
    size_value,
    slice_axis,
    with_batch,
)
from rabbet.primitives.windows import rows_joined

INDEX_DTYPES = frozenset({dtypes.int32, dtypes.int64})
Naming = Callable[[str, Dim], Dim]


def _rows_of(pattern: Sequence[Type], compressed: bool, otherwise: Dim) -> Dim:
    """How many rows S has. Only a compressed pattern tells."""
    minor, major, *chosen = pattern
    if any(index.dtype not in INDEX_DTYPES or len(index.shape) != 1 for index in pattern):
        raise DTypeError("a sparse pattern is made of int32 or int64 vectors")
    if compressed:
        return chosen[0].shape[0] if chosen else major.shape[0] - 1
    if chosen or major.shape != minor.shape:
        raise ShapeError("a pattern of coordinates has one row and one column for each value")
    return otherwise


def _infer_matmul(
    data: Type, x: Type, *pattern: Type, compressed: bool, transposed: bool, size: Dim
) -> Type:
    rows = x.shape[0] if transposed else size
    fits = len(x.shape) == 2 and data.shape == pattern[0].shape
    if not fits or _rows_of(pattern, compressed, rows) != rows:
        raise ShapeError(f"sparse_matmul: the pattern does not fit {data} and {x}")
    return addressable(one_dtype("sparse_matmul", data, x), (size, x.shape[1]))


def _infer_sampled(a: Type, b: Type, minor: Type, major: Type, compressed: bool) -> Type:
    fits = len(a.shape) == len(b.shape) == 2 and a.shape[1] == b.shape[1]
    if not fits or _rows_of((minor, major), compressed, a.shape[0]) != a.shape[0]:
        raise ShapeError(f"sampled_matmul: the pattern does not fit {a} and {b}")
    return Type(one_dtype("sampled_matmul", a, b), minor.shape)


def expanded(
    pointers: np.ndarray, count: int, chosen: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """For each value in the chosen rows of a compressed pattern, its place and its new row."""
    if chosen is None:
        pointers = np.maximum.accumulate(pointers)
        bounds = [pointers[:-1], pointers[1:]]
    else:
        bounds = [pointers.take(chosen + n, mode="clip") for n in (0, 1)]
    starts, stops = (bound.astype(np.int64).clip(0, count) for bound in bounds)
    lengths = np.maximum(stops - starts, 0)
    rows = np.repeat(np.arange(len(starts)), lengths)
    return np.arange(len(rows)) + (starts - (lengths.cumsum() - lengths))[rows], rows


def _entries(
    pattern: Sequence[np.ndarray], compressed: bool, shape: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The places, rows and columns of the values that lie within `shape`."""
    minor, major, *chosen = pattern
    places, rows = (
        expanded(major, len(minor), *chosen) if compressed else (np.arange(len(minor)), major)
    )
    columns = minor[places]
    inside = (rows >= 0) & (rows < shape[0]) & (columns >= 0) & (columns < shape[1])
    return places[inside], rows[inside], columns[inside]


# Both references take one dense column at a time, so that their memory follows the stored values.
def _matmul(
    data: np.ndarray,
    x: np.ndarray,
    *pattern: np.ndarray,
    compressed: bool,
    transposed: bool,
    size: int,
) -> np.ndarray:
    places, rows, columns = _entries(
        pattern, compressed, (len(x), size) if transposed else (size, len(x))
    )
    targets, sources = (columns, rows) if transposed else (rows, columns)
    factors = dtypes.widened(data[places])
    totals = np.zeros((x.shape[1], size), factors.dtype)
    for total, column in zip(totals, x.T):
        np.add.at(total, targets, factors * dtypes.widened(column[sources]))
    return dtypes.convert(totals.T, x.dtype)


def _sampled(a: np.ndarray, b: np.ndarray, *pattern: np.ndarray, compressed: bool) -> np.ndarray:
    places, rows, columns = _entries(pattern, compressed, (len(a), len(b)))
    totals = np.zeros(len(pattern[0]), dtypes.accumulator(a.dtype))
    for left, right in zip(a.T, b.T):
        totals[places] += dtypes.widened(left[rows]) * dtypes.widened(right[columns])
    return dtypes.convert(totals, a.dtype)


def _spread(x: Value, rows: Value, size: Dim) -> Value:
    """`size` rows of zeros, to which those of x are added at `rows`."""
    zeros = full((size, x.shape[1]), 0, dtypes.accumulator(x.dtype))
    total = scatter(zeros, widened(x), astype(rows, dtypes.int64), axes=(0,), mode="add")
    return astype(total, x.dtype)


def _picked(x: Value, rows: Value) -> Value:
    return gather(x, astype(rows, dtypes.int64), axes=(0,))


def _matmul_gradient(step: Application, g: Value) -> list[Value | None]:
    (data, x, *pattern), compressed = step.inputs, step.params["compressed"]
    transposed, (minor, major, *chosen) = step.params["transposed"], pattern
    of_data = of_x = None
    if step.needs[0]:
        a, b = (x, g) if transposed else (g, x)
        a = _spread(a, chosen[0], major.shape[0] - 1) if chosen else a
        of_data = sampled_matmul(a, b, minor, major, compressed=compressed)
    if step.needs[1]:
        of_x = sparse_matmul(
            data, g, *pattern, compressed=compressed, transposed=not transposed, size=x.shape[0]
        )
    return [of_data, of_x, *[None] * len(pattern)]


def _sampled_gradient(step: Application, g: Value) -> list[Value | None]:
    a, b, *pattern = step.inputs

    def times(x: Value, transposed: bool, like: Value) -> Value:
        return sparse_matmul(
            g, x, *pattern, **step.params, transposed=transposed, size=like.shape[0]
        )

    of_a = times(b, False, a) if step.needs[0] else None
    return [of_a, times(a, True, b) if step.needs[1] else None, None, None]


def _block_diagonal(pattern: Sequence[Value], compressed: bool, shape: Shape) -> list[Value]:
    """A stack of patterns of one shape, as that of the matrix with these along its diagonal."""

    def moved(index: Value, step: Dim) -> Value:
        offsets = positions(index.shape, 0) * broadcast_to(size_value(size=step), index.shape)
        return rows_joined(astype(index, dtypes.int64) + offsets)

    minor, major, *chosen = pattern
    if not compressed:
        return [moved(minor, shape[1]), moved(major, shape[0])]
    (batch, count), rows = minor.shape, major.shape[1] - 1
    end = reshaped(size_value(size=batch * count), (1,))
    pointers = concat(moved(slice_axis(major, 1, 0, rows), count), end, axis=0)
    return [moved(minor, shape[1]), pointers, *[moved(index, rows) for index in chosen]]


def _batch_matmul(
    batch: Dim,
    inputs: Sequence[Value],
    batched: Sequence[bool],
    compressed: bool,
    transposed: bool,
    size: Dim,
) -> Value:
    form = {"compressed": compressed, "transposed": transposed}
    if batched[1] and sum(batched) == 1:  # one product, with the rows' columns side by side
        data, x, *pattern = inputs
        _, depth, width = x.shape
        columns = reshaped(move_axis(x, 0, 1), (depth, batch * width))
        y = sparse_matmul(data, columns, *pattern, **form, size=size)
        return move_axis(reshaped(y, (size, batch, width)), 1, 0)
    data, x, *pattern = with_batch(batch, inputs, batched)
    shape = (x.shape[1], size) if transposed else (size, x.shape[1])
    pattern = _block_diagonal(pattern, compressed, shape)
    y = sparse_matmul(rows_joined(data), rows_joined(x), *pattern, **form, size=batch * size)
    return reshaped(y, (batch, size, x.shape[2]))


def _batch_sampled(
    batch: Dim, inputs: Sequence[Value], batched: Sequence[bool], compressed: bool
) -> Value:
    a, b, *pattern = with_batch(batch, inputs, batched)
    whole = _block_diagonal(pattern, compressed, (a.shape[1], b.shape[1]))
    y = sampled_matmul(rows_joined(a), rows_joined(b), *whole, compressed=compressed)
    return reshaped(y, pattern[0].shape)


def _named_pattern(name: Naming, pattern: Sequence[Shape], compressed: bool) -> list[Shape]:
    minor, major, *chosen = pattern
    values = (name("values", *minor),)
    if not compressed:
        return [values, values]
    return [values, (name("lines", major[0] - 1) + 1,), *[(name("chosen", *x),) for x in chosen]]


def _named_rows(name: Naming, pattern: Sequence[Shape], compressed: bool, rows: Dim) -> Dim:
    if not compressed:
        return name("rows", rows)
    return pattern[2][0] if pattern[2:] else pattern[1][0] - 1


def _varying_matmul(
    name: Naming, _: Shape, x: Shape, *given: Shape, compressed: bool, transposed: bool, size: Dim
) -> tuple[list[Shape], dict[str, Any]]:
    """Each batch of rows, and each graph, has its own sizes. Only the dense width is fixed."""
    pattern, order = _named_pattern(name, given, compressed), -1 if transposed else 1
    rows, columns = (size, x[0])[::order]
    size, depth = (_named_rows(name, pattern, compressed, rows), name("columns", columns))[::order]
    params = {"compressed": compressed, "transposed": transposed, "size": size}
    return [pattern[0], (depth, x[1]), *pattern], params


def _varying_sampled(
    name: Naming, a: Shape, b: Shape, *given: Shape, compressed: bool
) -> tuple[list[Shape], dict[str, Any]]:
    pattern = _named_pattern(name, given, compressed)
    rows, columns = _named_rows(name, pattern, compressed, a[0]), name("columns", b[0])
    return [(rows, a[1]), (columns, b[1]), *pattern], {"compressed": compressed}


# (data, x, *pattern): S @ x, or S.T @ x if `transposed`, which has `size` rows. x is a matrix.
# Half types accumulate in float32.
sparse_matmul: Primitive = Primitive(
    "sparse_matmul",
    _infer_matmul,
    _matmul,
    _matmul_gradient,
    _batch_matmul,
    cost=Cost(1, multiply_adds=lambda data, x, *_: data[0] * x[1]),
    heavy=True,
    varying=_varying_matmul,
)
# (a, b, minor, major): a @ b.T at each stored place, the sampled dense-dense product (SDDMM).
sampled_matmul: Primitive = Primitive(
    "sampled_matmul",
    _infer_sampled,
    _sampled,
    _sampled_gradient,
    _batch_sampled,
    cost=Cost(1, multiply_adds=lambda a, b, minor, *_: minor[0] * a[1]),
    heavy=True,
    varying=_varying_sampled,
)


def rows_of_values(pointers: Value, count: Dim) -> Value:
    """Each stored value's row, as int64: how many rows have ended at or before it.

    The pointers must lie from 0 to `count`, as those that come from `check_index` do.
    """
    ends = slice_axis(astype(pointers, dtypes.int64), 0, 1, pointers.shape[0] - 1)
    zeros, ones = full((count + 1,), 0, dtypes.int64), full(ends.shape, 1, dtypes.int64)
    marks = scatter(zeros, ones, ends, axes=(0,), mode="add")
    return cumulative_sum(slice_axis(marks, 0, 0, count), axis=0, reverse=False)


def plain_matmul(
    data: Value, x: Value, *pattern: Value, compressed: bool, transposed: bool, size: Dim
) -> Value:
    """`sparse_matmul` as a gather and a scatter, which hold a row of x for each stored value."""
    minor, major, *chosen = pattern
    if chosen:
        form, rows = {"compressed": True, "transposed": transposed}, major.shape[0] - 1
        if transposed:
            return plain_matmul(data, _spread(x, chosen[0], rows), minor, major, **form, size=size)
        return _picked(plain_matmul(data, x, minor, major, **form, size=rows), chosen[0])
    major = rows_of_values(major, minor.shape[0]) if compressed else major
    targets, sources = (minor, major) if transposed else (major, minor)
    terms = widened(_picked(x, sources)) * reshaped(widened(data), (*data.shape, 1))
    return astype(_spread(terms, targets, size), x.dtype)


def plain_sampled(a: Value, b: Value, minor: Value, major: Value, compressed: bool) -> Value:
    """`sampled_matmul` as two gathers and a sum."""
    major = rows_of_values(major, minor.shape[0]) if compressed else major
    terms = widened(_picked(a, major)) * widened(_picked(b, minor))
    return astype(reduce_sum(terms, axes=(1,)), a.dtype)
