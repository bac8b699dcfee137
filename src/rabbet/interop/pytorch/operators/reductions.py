"""Sums, extremes, running totals and sorting. A tensor with no axes takes the `dim` 0 or -1."""

from collections.abc import Callable
from typing import Any

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.arrays.functions.norms import vector_norm
from rabbet.base import dtypes
from rabbet.interop.pytorch.operators.table import Like, Scalar, Table, cast, refuse_unless, wide

table = Table()
Dims = int | list[int] | None


def _axes(x: Array, dim: Dims) -> tuple[int, ...] | None:
    """An empty list stands for every axis."""
    if dim is None or dim == [] or not x.ndim:
        return None
    return (dim,) if isinstance(dim, int) else tuple(dim)


def _with_axis(x: Array) -> Array:
    return x if x.ndim else x[None]


def _reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    def reduce(x: Array, like: Like, dim: Dims = None, keepdim: bool = False) -> Array:
        total = function(wide(cast(x, like.dtype), like), axis=_axes(x, dim))
        return rb.reshape(total, like.shape)

    return reduce


def _logical(function: Callable[..., Array]) -> Callable[..., Array]:
    def reduce(x: Array, like: Like, dim: Dims = None, keepdim: bool = False) -> Array:
        axes = () if dim == [] else _axes(x, dim)
        return rb.reshape(function(cast(x, dtypes.bool_), axis=axes), like.shape)

    return reduce


def _running(function: Callable[..., Array]) -> Callable[..., Array]:
    def run(x: Array, dim: int, like: Like) -> Array:
        return rb.reshape(function(_with_axis(cast(x, like.dtype)), axis=dim), like.shape)

    return run


def _position(function: Callable[..., Array]) -> Callable[..., Array]:
    def find(x: Array, like: Like, dim: int | None = None, keepdim: bool = False) -> Array:
        return rb.reshape(function(_with_axis(x), axis=dim), like.shape)

    return find


def _extreme(function: Callable[..., Array]) -> Callable[..., list[Array]]:
    """Only the first of equal extremes gets a gradient."""

    def find(x: Array, dim: int, keepdim: bool, like: Like) -> list[Array]:
        places = function(_with_axis(x), axis=dim, keepdims=True)
        values = rb.take_along_axis(_with_axis(x), places, axis=dim)
        return [rb.reshape(y, like.shape) for y in (values, places)]

    return find


table("sum")(_reduction(rb.sum))
table("mean")(_reduction(rb.mean))
table("prod")(_reduction(rb.prod))
table("amax max.default")(_reduction(rb.max))
table("amin min.default")(_reduction(rb.min))
table("all")(_logical(rb.all))
table("any")(_logical(rb.any))
table("cumsum")(_running(rb.cumulative_sum))
table("cumprod")(_running(rb.cumulative_prod))
table("argmax")(_position(rb.argmax))
table("argmin")(_position(rb.argmin))
table("max.dim")(_extreme(rb.argmax))
table("min.dim")(_extreme(rb.argmin))


@table("var.correction")
def _var(x: Array, dim: Dims, correction: Scalar, keepdim: bool, like: Like) -> Array:
    lost = 1 if correction is None else correction
    return rb.reshape(rb.var(wide(x, like), axis=_axes(x, dim), correction=lost), like.shape)


@table("std.correction")
def _std(x: Array, dim: Dims, correction: Scalar, keepdim: bool, like: Like) -> Array:
    variance = _var(x, dim, correction, keepdim, like)
    return rb.where(variance == 0, 0, rb.sqrt(variance))  # whose gradient at zero is zero


@table("var_mean.correction")
def _var_mean(x: Array, dim: Dims, correction: Scalar, keepdim: bool, like: Like) -> list[Array]:
    mean = rb.mean(wide(x, like), axis=_axes(x, dim))
    return [_var(x, dim, correction, keepdim, like), rb.reshape(mean, like.shape)]


@table("linalg_vector_norm")
def _norm(x: Array, ord: float, dim: Dims, keepdim: bool, like: Like) -> Array:
    return rb.reshape(vector_norm(wide(x, like), axis=_axes(x, dim), ord=ord), like.shape)


@table("sort")
def _sort(x: Array, dim: int, descending: bool, like: Like, stable: Any = None) -> list[Array]:
    order = rb.argsort(_with_axis(x), axis=dim, descending=descending)
    values = rb.take_along_axis(_with_axis(x), order, axis=dim)
    return [rb.reshape(y, like.shape) for y in (values, order)]


@table("topk")
def _topk(x: Array, k: Scalar, dim: int, largest: bool, sorted: bool, like: Like) -> list[Array]:
    """Among equal elements PyTorch promises no order, and ours is the stable one."""
    found = rb.top_k(
        _with_axis(x), k if x.ndim else 1, dim, mode="largest" if largest else "smallest"
    )
    return [rb.reshape(y, like.shape) for y in found]


@table("_cdist_forward")
def _cdist(x1: Array, x2: Array, p: float, compute_mode: int | None) -> Array:
    refuse_unless(p in (1, 2), "other norms than 1 and 2")
    return vector_norm(x1[..., None, :] - x2[..., None, :, :], axis=-1, ord=p)
