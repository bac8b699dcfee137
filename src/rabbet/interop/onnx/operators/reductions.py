"""Sums, extremes, running totals and the top k. A result has its input's dtype."""

import math
from collections.abc import Callable
from typing import Any

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.arrays.functions.norms import vector_norm
from rabbet.base import dtypes
from rabbet.base.arguments import as_axes, as_axis
from rabbet.interop.arithmetic import cast, truncated_divide, widened
from rabbet.interop.onnx.operators.table import Int, Ints, Table
from rabbet.transforms import scan, stop_gradient

table = Table()
Axes = tuple[int, ...]
Reduction = Callable[[Array, Axes], Array]


def _reduction(function: Reduction) -> Callable[..., Array]:
    def reduce(
        x: Array, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Array:
        """Over no axes, the steps before and after the reduction itself are still taken."""
        chosen = as_axes(axes or (() if noop_with_empty_axes else None), x.ndim)
        y = cast(function(widened(x), chosen), x.dtype)
        return y.reshape(_kept(x, chosen)) if keepdims else y

    return reduce


def _kept(x: Array, axes: Axes) -> tuple[Any, ...]:
    return tuple(1 if axis in axes else n for axis, n in enumerate(x.shape))


def _real(x: Array) -> Array:
    return x if x.dtype in dtypes.FLOAT else cast(x, dtypes.float64)


def _extreme(largest: bool) -> Reduction:
    def find(x: Array, axes: Axes) -> Array:
        if x.dtype == dtypes.bool_:
            return rb.any(x, axes) if largest else rb.all(x, axes)
        if not any(isinstance(x.shape[axis], int) and x.shape[axis] == 0 for axis in axes):
            return rb.max(x, axes) if largest else rb.min(x, axes)
        floats = x.dtype in dtypes.FLOAT
        low, high = (-rb.inf, rb.inf) if floats else (rb.iinfo(x.dtype).min, rb.iinfo(x.dtype).max)
        return rb.full_like(rb.sum(x, axes), low if largest else high, x.dtype)

    return find


def _mean(x: Array, axes: Axes) -> Array:
    if x.dtype in dtypes.FLOAT:
        return rb.mean(x, axes)
    total = rb.sum(x, axes)
    return truncated_divide(total, cast(math.prod(x.shape[axis] for axis in axes), total.dtype))


def _log_sum_exp(x: Array, axes: Axes) -> Array:
    peak = stop_gradient(_extreme(True)(_real(x), axes))
    shift = rb.where(rb.isfinite(peak), peak, 0)
    return rb.log(rb.sum(rb.exp(x - shift.reshape(_kept(x, axes))), axes)) + shift


_REDUCTIONS: dict[str, Reduction] = {
    "Sum": rb.sum,
    "Prod": rb.prod,
    "Mean": _mean,
    "Max": _extreme(True),
    "Min": _extreme(False),
    "L1": lambda x, axes: rb.sum(abs(x), axes),
    "L2": lambda x, axes: vector_norm(_real(x), axis=axes),
    "SumSquare": lambda x, axes: rb.sum(x * x, axes),
    "LogSum": lambda x, axes: rb.log(rb.sum(_real(x), axes)),
    "LogSumExp": _log_sum_exp,
}
for _name, _function in _REDUCTIONS.items():
    table(f"Reduce{_name}")(_reduction(_function))


def _position(function: Callable[..., Array]) -> Callable[..., Array]:
    def find(x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
        places = function(rb.flip(x, axis) if select_last_index else x, axis, keepdims=keepdims)
        return x.shape[axis] - 1 - places if select_last_index else places

    return find


table("ArgMax")(_position(rb.argmax))
table("ArgMin")(_position(rb.argmin))


def _first(x: Array, axis: int, count: Any) -> Array:
    return x[(slice(None),) * as_axis(axis, x.ndim) + (slice(count),)]


def _running(function: Callable[..., Array]) -> Callable[..., Array]:
    def run(x: Array, axis: Int, *, exclusive: int = 0, reverse: int = 0) -> Array:
        y = function(rb.flip(x, axis) if reverse else x, axis, include_initial=bool(exclusive))
        y = cast(_first(y, axis, x.shape[axis]), x.dtype)
        return rb.flip(y, axis) if reverse else y

    return run


table("CumSum")(_running(rb.cumulative_sum))
table("CumProd")(_running(rb.cumulative_prod))


@table("LogCumSumExp")
def _log_cumulative_sum_exp(x: Array, *, axis: int = 0) -> Array:
    """Step by step, since no one shift would keep every prefix from underflowing."""
    rows = rb.moveaxis(widened(x), axis, 0)
    start = rb.full(rows.shape[1:], -rb.inf, rows.dtype)
    totals = scan(lambda total, row: (rb.logaddexp(total, row),) * 2, start, rows)[1]
    return cast(rb.moveaxis(totals, 0, axis), x.dtype)


@table("TopK")
def _top_k(
    x: Array, k: Int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Array, Array]:
    """Of equal elements the first comes first. The order is free where `sorted` is 0."""
    values, indices = rb.top_k(x, k, axis, mode="largest" if largest else "smallest")
    return values, indices
