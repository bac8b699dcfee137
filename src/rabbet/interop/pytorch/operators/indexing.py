"""Reading and writing by tensors of indices. One that is out of range raises IndexError."""

from typing import Any

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.arrays.convert import as_value
from rabbet.arrays.core import wrap
from rabbet.base import dtypes
from rabbet.base.arguments import as_size
from rabbet.interop.pytorch.operators.shapes import window
from rabbet.interop.pytorch.operators.table import Like, Scalar, Table, cast, refuse_unless
from rabbet.nn import functional as F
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


@table("masked_scatter")
def _masked_scatter(x: Array, mask: Array, source: Array, like: Like) -> Array:
    chosen = rb.reshape(rb.broadcast_to(mask, like.shape), -1)
    places = rb.where(chosen, rb.cumulative_sum(chosen) - 1, 0)
    taken = rb.reshape(rb.reshape(source, -1)[places], like.shape)
    return rb.where(mask, taken, x)


@table("embedding")
def _embedding(weight: Array, indices: Array, padding_idx: int) -> Array:
    return F.embedding(indices, weight, None if padding_idx == -1 else padding_idx)


@table("one_hot")
def _one_hot(x: Array, num_classes: Scalar) -> Array:
    return F.one_hot(x, num_classes)
