"""Sorting and searching along the last axis. The order is NumPy's, with NaN greatest."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rabbet.base import dtypes
from rabbet.base.sizes import Dim
from rabbet.graph.nodes import Application, Primitive
from rabbet.graph.values import Type, Value
from rabbet.primitives.indexing import scatter
from rabbet.primitives.shapes import full_like, like_first, one_dtype, positions, with_batch

_WORTH_SIFTING = 1024  # elements, below which one sort costs less than several passes of NumPy's


def _argsort(x: np.ndarray, descending: bool) -> np.ndarray:
    if descending:
        return x.shape[-1] - 1 - _argsort(x[..., ::-1], False)[..., ::-1]
    return dtypes.widened(x).argsort(stable=True)


def _sort(x: np.ndarray, descending: bool) -> np.ndarray:
    if descending:
        return _sort(x[..., ::-1], False)[..., ::-1]
    # Stability, which is slow, shows only in the order of signed zeros and of complex NaNs.
    stable = x.dtype in dtypes.COMPLEX or (x.dtype in dtypes.FLOAT and np.count_nonzero(x) < x.size)
    return dtypes.convert(np.sort(dtypes.widened(x), stable=bool(stable)), x.dtype)


def _sort_gradient(step: Application, g: Value) -> list[Value]:
    rows = [positions(g.shape, axis) for axis in range(g.ndim - 1)]
    order = argsort(*step.inputs, **step.params)
    return [scatter(full_like(g, 0), g, *rows, order, axes=tuple(range(g.ndim)), mode="add")]


# Both are stable, in either direction.
argsort = Primitive(
    "argsort",
    lambda x, descending: Type(dtypes.int64, x.shape),
    _argsort,
    batch="leading_axis",
)
sort = Primitive("sort", like_first, _sort, _sort_gradient, batch="leading_axis")


def _arg_top_k(x: np.ndarray, k: int, descending: bool) -> np.ndarray:
    length = x.shape[-1]
    if x.size < _WORTH_SIFTING or not 0 < 4 * k < length or x.dtype in dtypes.COMPLEX:
        return _argsort(x, descending)[..., :k]
    keys, place = dtypes.widened(x), length - k if descending else k - 1
    bound = np.partition(keys, place)[..., place, None]
    low, high = (keys, bound) if descending else (bound, keys)
    beaten = (low < high) | (np.isnan(high) & ~np.isnan(low))
    # Those that reach the bound, in their order. Rows with fewer ties are filled with beaten ones.
    left = beaten.argsort(stable=True)[..., : length - beaten.sum(-1).min()]
    order = _argsort(np.take_along_axis(keys, left, -1), descending)[..., :k]
    return np.take_along_axis(left, order, -1)


# The first k of what `argsort` gives. The rows have at least k elements.
arg_top_k = Primitive(
    "arg_top_k",
    lambda x, k, descending: Type(dtypes.int64, (*x.shape[:-1], k)),
    _arg_top_k,
    batch="leading_axis",
)


def _infer_search(table: Type, keys: Type, side: str) -> Type:
    one_dtype("searchsorted", table, keys)
    return Type(dtypes.int64, keys.shape)


def _search(table: np.ndarray, keys: np.ndarray, side: Any) -> np.ndarray:
    table, keys = dtypes.widened(table), dtypes.widened(keys)
    places = np.empty(keys.shape, np.int64)
    for row in np.ndindex(table.shape[:-1]):
        places[row] = np.searchsorted(table[row], keys[row], side)
    return places


def _batch_search(size: Dim, inputs: Sequence[Value], batched: Any, side: str) -> Value:
    if inputs[0].ndim == 1 and not batched[0]:
        return searchsorted(*inputs, side=side)
    return searchsorted(*with_batch(size, inputs, batched), side=side)


# Where keys belong in sorted rows. The keys' shape starts with the table's leading axes.
searchsorted = Primitive("searchsorted", _infer_search, _search, batch=_batch_search)
