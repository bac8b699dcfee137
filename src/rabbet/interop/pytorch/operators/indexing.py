"""Reading and writing by tensors of indices. One that is out of range raises IndexError."""

import math
from typing import Any

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.arrays.convert import as_value
from rabbet.arrays.core import wrap
from rabbet.base import dtypes
from rabbet.base.arguments import as_size
from rabbet.interop.pytorch.operators.shapes import window
from rabbet.interop.pytorch.operators.table import Like, Scalar, Table, cast, refuse_unless
from rabbet.interop.pytorch.tensors import promoted_dtype
from rabbet.nn import functional as F
from rabbet.nn.functional.bags import MODES
from rabbet.nn.functional.dense import renormalize
from rabbet.primitives.indexing import check_index

table = Table()


def _checked(index: Array, size: Scalar) -> Array:
    """These operators do not count from the end."""
    message = "index {index} is out of bounds for a dimension of size {size}"
    return wrap(
        check_index(as_value(index), size=as_size(size, "size"), wrap=False, message=message)
    )


def _key(indices: list[Array | None]) -> tuple[Any, ...]:
    refuse_unless(not any(x is not None and x.dtype == dtypes.uint8 for x in indices), "byte masks")
    return tuple(slice(None) if index is None else index for index in indices)


def _along(x: Array, dim: int, index: Array) -> tuple[Any, ...]:
    refuse_unless(x.ndim and index.ndim, "a tensor with no axes")
    return (slice(None),) * (dim % x.ndim) + (_checked(index, x.shape[dim]),)


def _everywhere(x: Array, dim: int, index: Array) -> tuple[Array, ...]:
    """The key with `index` along one axis, and each element's own position along the others."""
    refuse_unless(x.ndim and index.ndim == x.ndim, "a tensor with no axes")
    key = [rb.arange(n)[(..., *[None] * (x.ndim - 1 - at))] for at, n in enumerate(index.shape)]
    key[dim] = _checked(index, x.shape[dim])
    return tuple(key)


def _corner(src: Array | Scalar, index: Array, dtype: dtypes.DType) -> Array:
    src = cast(src, dtype)
    for axis, size in enumerate(index.shape[: src.ndim]):
        src = window(src, axis, 0, size)
    return src


@table("index _unsafe_index")
def _index(x: Array, indices: list[Array | None]) -> Array:
    return x[_key(indices)]


@table("index_put _unsafe_index_put")
def _index_put(x: Array, indices: list[Array | None], values: Array, accumulate: bool) -> Array:
    values = cast(values, x.dtype)
    mask = indices[0] if len(indices) == 1 else None
    if mask is not None and mask.dtype == dtypes.bool_ and values.ndim <= x.ndim - mask.ndim:
        mask = mask[(..., *[None] * (x.ndim - mask.ndim))]
        return rb.where(mask, x + values if accumulate else values, x)
    place = x.at[_key(indices)]
    return place.add(values) if accumulate else place.set(values)


@table("index_select")
def _index_select(x: Array, dim: int, index: Array) -> Array:
    return x[_along(x, dim, rb.reshape(index, -1))]


@table("index_add")
def _index_add(x: Array, dim: int, index: Array, source: Array, alpha: Scalar) -> Array:
    return x.at[_along(x, dim, index)].add(source * cast(alpha, x.dtype))


@table("index_copy")
def _index_copy(x: Array, dim: int, index: Array, source: Array) -> Array:
    return x.at[_along(x, dim, index)].set(source)


@table("gather")
def _gather(x: Array, dim: int, index: Array) -> Array:
    return x[_everywhere(x, dim, index)]


@table("scatter.src scatter.value")
def _scatter(x: Array, dim: int, index: Array, src: Any = None, value: Scalar = None) -> Array:
    given = _corner(value if src is None else src, index, x.dtype)
    return x.at[_everywhere(x, dim, index)].set(given)


@table("scatter_add")
def _scatter_add(x: Array, dim: int, index: Array, src: Array) -> Array:
    return x.at[_everywhere(x, dim, index)].add(_corner(src, index, x.dtype))


def _reduced(x: Array, key: tuple[Any, ...], src: Array, reduce: str, include_self: bool) -> Array:
    refuse_unless(x.dtype in dtypes.FLOAT and reduce != "prod", "integers and products")
    counts = rb.zeros_like(x).at[key].add(rb.ones_like(src))
    start = {"amax": -math.inf, "amin": math.inf}.get(reduce, 0)
    place = (x if include_self else rb.where(counts > 0, start, x)).at[key]
    total = {"amax": place.max, "amin": place.min}.get(reduce, place.add)(src)
    return total / rb.maximum(counts + int(include_self), 1) if reduce == "mean" else total


@table("scatter_reduce.two")
def _scatter_reduce(
    x: Array, dim: int, index: Array, src: Array, reduce: str, include_self: bool
) -> Array:
    src = _corner(src, index, x.dtype)
    return _reduced(x, _everywhere(x, dim, index), src, reduce, include_self)


@table("index_reduce")
def _index_reduce(
    x: Array, dim: int, index: Array, source: Array, reduce: str, include_self: bool
) -> Array:
    return _reduced(x, _along(x, dim, index), source, reduce, include_self)


@table("searchsorted")
def _searchsorted(edges: Array, self: Any, out_int32: bool, right: bool, side: str | None) -> Array:
    refuse_unless(edges.ndim == 1, "several sequences")
    edges, keys = (cast(x, promoted_dtype(edges, self)) for x in (edges, self))
    return rb.searchsorted(edges, keys, "right" if right or side == "right" else "left")


@table("bucketize")
def _bucketize(x: Array | Scalar, boundaries: Array, out_int32: bool, right: bool) -> Array:
    return _searchsorted(boundaries, x, out_int32, right, None)


@table("masked_scatter")
def _masked_scatter(x: Array, mask: Array, source: Array, like: Like) -> Array:
    chosen = rb.reshape(rb.broadcast_to(mask, like.shape), -1)
    places = rb.where(chosen, rb.cumulative_sum(chosen) - 1, 0)
    taken = rb.reshape(rb.reshape(source, -1)[places], like.shape)
    return rb.where(mask, taken, x)


@table("embedding")
def _embedding(
    weight: Array, indices: Array, padding_idx: int, scale_grad_by_freq: bool, sparse: bool
) -> Array:
    padding = None if padding_idx == -1 else padding_idx
    return F.embedding(
        indices, weight, padding, scale_grad_by_freq=scale_grad_by_freq, sparse=sparse
    )


@table("embedding_renorm")
def _embedding_renorm(weight: Array, indices: Array, max_norm: float, norm_type: float) -> Array:
    renormalize("embedding", indices, weight := weight.copy(), max_norm, norm_type)
    return weight


@table("embedding_bag")
def _embedding_bag(
    weight: Array,
    indices: Array,
    offsets: Array,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Array | None,
    include_last_offset: bool,
    padding_idx: int | None = None,
) -> Array:
    # PyTorch's kernel divides some rows by the count of another.
    refuse_unless(not scale_grad_by_freq, "its option scale_grad_by_freq")
    return F.embedding_bag(
        indices,
        weight,
        offsets,
        mode=MODES[mode],
        sparse=sparse,
        per_sample_weights=per_sample_weights,
        include_last_offset=include_last_offset,
        padding_idx=padding_idx,
    )


@table("one_hot")
def _one_hot(x: Array, num_classes: Scalar) -> Array:
    return F.one_hot(x, num_classes)
