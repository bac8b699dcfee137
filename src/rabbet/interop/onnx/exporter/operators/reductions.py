"""Reductions, running totals, products of matrices, and sorting."""

import functools
import math

from rabbet.base import dtypes
from rabbet.base.sizes import Dim, Shape, product
from rabbet.graph.rewriting import made_by
from rabbet.graph.values import Value
from rabbet.interop.onnx.exporter.operators.table import (
    FLOATS,
    INTEGERS,
    SINGLE_OR_HALF,
    USUAL,
    integers,
    number,
    op,
    operator,
    ops,
    translates,
)
from rabbet.passes.simplify.views import distinct
from rabbet.primitives import elementwise as ew
from rabbet.primitives import linalg, reductions, shapes
from rabbet.primitives.control import loop_over, loop_while
from rabbet.primitives.indexing import picked_along
from rabbet.primitives.matmul import matmul
from rabbet.primitives.pointwise import astype, where
from rabbet.primitives.sorting import arg_top_k, argsort, searchsorted, sort


def _without(shape: Shape, axes: tuple[int, ...]) -> Shape:
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def reduced(name: str, x: Value, axes: tuple[int, ...]) -> Value:
    return op(name, x, integers(axes), shape=_without(x.shape, axes), keepdims=0) if axes else x


def _has_nan(x: Value, axes: tuple[int, ...]) -> Value:
    return reduced("ReduceMax", astype(ew.isnan(x), dtypes.int32), axes) > 0


def _extreme(name: str, x: Value, axes: tuple[int, ...]) -> Value:
    """Runtimes pass over a NaN, or not, by where it lies."""
    result = reduced(name, x, axes)
    return where(_has_nan(x, axes), math.nan, result) if x.dtype in FLOATS else result


def _position(name: str, x: Value, axis: int) -> Value:
    shape = _without(x.shape, (axis,))
    first = functools.partial(op, dtype=dtypes.int64, shape=shape, axis=axis, keepdims=0)
    if x.dtype not in FLOATS:
        return first(name, x)
    first_nan = first("ArgMax", astype(ew.isnan(x), dtypes.int32))
    return where(_has_nan(x, (axis,)), first_nan, first(name, x))


translates(reductions.reduce_sum, runs=FLOATS)(functools.partial(reduced, "ReduceSum"))
translates(reductions.reduce_prod, runs=FLOATS)(functools.partial(reduced, "ReduceProd"))
translates(reductions.reduce_prod, runs=dtypes.BOOL)(reductions.reduce_min)
translates(reductions.reduce_max)(functools.partial(_extreme, "ReduceMax"))
translates(reductions.reduce_min)(functools.partial(_extreme, "ReduceMin"))
translates(reductions.argmax)(functools.partial(_position, "ArgMax"))
translates(reductions.argmin)(functools.partial(_position, "ArgMin"))


def _as_last(x: Value, axes: tuple[int, ...]) -> Value:
    """x with these axes joined into its last."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    shape = (*_without(x.shape, axes), product(x.shape[axis] for axis in axes))
    return shapes.reshaped(shapes.permuted(x, [*kept, *axes]), shape)


@translates(reductions.reduce_sum, runs=INTEGERS)
def _integer_sum(x: Value, axes: tuple[int, ...]) -> Value:
    """ONNX Runtime reduces integers as floats, which round and saturate. Counts are safe."""
    node = made_by(x, operator)
    if node and node.params["name"] == "Cast" and node.inputs[0].dtype == dtypes.bool_:
        return reduced("ReduceSum", x, axes)
    rows = _as_last(x, axes)
    return op("MatMul", rows, shapes.full(rows.shape[-1:], 1, x.dtype), shape=rows.shape[:-1])


@translates(reductions.reduce_prod, runs=INTEGERS)
def _integer_product(x: Value, axes: tuple[int, ...]) -> Value:
    rows = _as_last(x, axes)
    return _multiplied(rows, rows.ndim - 1, False)[0][0]


@translates(reductions.cumulative_sum)
def _running_sum(x: Value, axis: int, reverse: bool) -> Value:
    return op("CumSum", x, number(axis), reverse=int(reverse))


def _multiplied(x: Value, axis: int, reverse: bool) -> list[list[Value]]:
    """The product along an axis, and the running products."""
    rows = shapes.move_axis(x, axis, 0)
    start = shapes.full(rows.shape[1:], 1, x.dtype)
    return loop_over(
        lambda _, carry, row: [carry[0] * row[0]] * 2, [], [start], [rows], x.shape[axis], reverse
    )


@translates(reductions.cumulative_prod)
def _running_product(x: Value, axis: int, reverse: bool) -> Value:
    return shapes.move_axis(_multiplied(x, axis, reverse)[1][0], 0, axis)


def gemm(a: Value, b: Value, *bias: Value) -> Value:
    """A product of two matrices, which reads a transposed one as it lies."""
    of_a, of_b = made_by(a, shapes.transpose), made_by(b, shapes.transpose)
    operands = of_a.inputs[0] if of_a else a, of_b.inputs[0] if of_b else b
    shape = a.shape[0], b.shape[1]
    return op("Gemm", *operands, *bias, shape=shape, transA=int(bool(of_a)), transB=int(bool(of_b)))


@translates(matmul, runs=USUAL)
def _matmul(a: Value, b: Value) -> Value:
    shape = (*a.shape[:-1], b.shape[-1])
    if a.shape[-1] == 0:
        return shapes.full(shape, 0, a.dtype)
    if a.ndim == 2 and a.dtype in dtypes.FLOAT and made_by(b, shapes.transpose):
        return gemm(a, b)
    if distinct(b).shape[-2:] == b.shape[-2:]:
        b = distinct(b)
    return op("MatMul", a, b, shape=shape)


@translates(linalg.det, runs=SINGLE_OR_HALF)
def _det(x: Value) -> Value:
    return op("Det", x, shape=x.shape[:-2])


def _top(x: Value, k: Dim, descending: bool) -> tuple[Value, ...]:
    """The values and their positions. TopK is stable."""
    shape = (*x.shape[:-1], k)
    types = [(x.dtype, shape), (dtypes.int64, shape)]
    return ops("TopK", [x, integers([k])], types, largest=int(descending))


def _picked(x: Value, order: Value) -> Value:
    return op("GatherElements", x, order, axis=-1)


@translates(arg_top_k)
def _arg_top_k(x: Value, k: Dim, descending: bool) -> Value:
    if 0 in (*x.shape, k):
        return shapes.full((*x.shape[:-1], k), 0, dtypes.int64)
    if x.dtype not in FLOATS:
        return _top(x, k, descending)[1]
    # TopK has no place for NaN. It is ranked as infinity, and then those two among themselves.
    capped = where(ew.isnan(x), math.inf, x)
    beyond = astype(ew.equal(capped, math.inf), dtypes.int32) + astype(ew.isnan(x), dtypes.int32)
    kinds, among_themselves = _top(beyond, k, descending)
    return where(kinds > 0, among_themselves, _top(capped, k, descending)[1])


@translates(argsort)
def _argsort(x: Value, descending: bool) -> Value:
    return _arg_top_k(x, x.shape[-1], descending)


@translates(sort)
def _sort(x: Value, descending: bool) -> Value:
    return x if 0 in x.shape else _picked(x, argsort(x, descending=descending))


def _precedes(a: Value, b: Value) -> Value:
    return (a < b) | (ew.isnan(b) & ~ew.isnan(a)) if a.dtype in FLOATS else a < b


@translates(searchsorted)
def _searchsorted(table: Value, keys: Value, side: str) -> Value:
    """Bisection of all keys at once. Each one's place lies from `low` to `low + span`."""
    axis, shape = table.ndim - 1, keys.shape
    keys = shapes.reshaped(keys, (*shape[:axis], product(shape[axis:])))

    def halve(given: list[Value], carry: list[Value]) -> list[Value]:
        (table, keys), (low, span) = given, carry
        half = ew.right_shift(span + 1, 1)
        entry = picked_along(table, low + (half - 1), axis)
        beyond = _precedes(entry, keys) if side == "left" else ~_precedes(keys, entry)
        return [where(beyond, low + half, low), span - half]

    start = [shapes.full(keys.shape, 0, dtypes.int64), number(table.shape[-1])]
    places, _ = loop_while(lambda _, carry: carry[1] > 0, halve, [table, keys], start)
    return shapes.reshaped(places, shape)
