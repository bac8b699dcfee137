"""Views, and the operators that join, repeat or pad."""

from typing import Any

import torch

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.arrays.convert import as_value
from rabbet.arrays.core import wrap
from rabbet.base import dtypes
from rabbet.base.arguments import as_size
from rabbet.interop.pytorch.operators.table import Like, Scalar, Sizes, Table, cast, refuse_unless
from rabbet.nn import functional as F
from rabbet.primitives.shapes import slice_axis

table = Table()


def window(x: Array, dim: int, start: Scalar, count: Scalar, step: int = 1) -> Array:
    """A slice that PyTorch knows to lie within the axis, so that nothing need be clamped."""
    start, count = as_size(start, "start"), as_size(count, "count")
    return wrap(slice_axis(as_value(x), dim % x.ndim, start, count, step))


@table("view.default reshape _unsafe_view view_as reshape_as flatten unflatten ravel")
@table("squeeze unsqueeze")
def reshape(
    x: Array,
    like: Like,
    size: Sizes = None,
    shape: Sizes = None,
    sizes: Sizes = None,
    other: Array | None = None,
    dim: Any = None,
    start_dim: int = 0,
    end_dim: int = -1,
) -> Array:
    return rb.reshape(x, like.shape)


@table("expand expand_as broadcast_to")
def _expand(x: Array, like: Like, size: Sizes = None, other: Array | None = None) -> Array:
    return rb.broadcast_to(x, like.shape)


@table("permute")
def _permute(x: Array, dims: list[int]) -> Array:
    return rb.permute_dims(x, dims)


@table("transpose t")
def _transpose(x: Array, dim0: int = 0, dim1: int = -1) -> Array:
    return x.swapaxes(dim0, dim1) if x.ndim else x


def _from_front(name: str) -> Any:
    def prepare(arguments: dict[str, Any]) -> None:
        size, place = arguments["self"].shape[arguments["dim"]], arguments[name]
        if place is None:
            arguments[name] = 0
        elif place < 0:
            arguments[name] = 0 if place + size < 0 else place + size

    return prepare


@table("slice", _from_front("start"))
def _slice(x: Array, dim: int, start: Scalar, end: Scalar, step: int, like: Like) -> Array:
    return window(x, dim, start, like.shape[dim], int(step))


@table("select", _from_front("index"))
def _select(x: Array, dim: int, index: Scalar, like: Like) -> Array:
    return rb.reshape(window(x, dim, index, 1), like.shape)


@table("split_with_sizes")
def _split_with_sizes(x: Array, split_sizes: Sizes, dim: int) -> list[Array]:
    return [window(x, dim, sum(split_sizes[:n]), size) for n, size in enumerate(split_sizes)]


@table("unbind")
def _unbind(x: Array, dim: int) -> tuple[Array, ...]:
    return rb.unstack(x, axis=dim)


@table("diagonal")
def _diagonal(x: Array, offset: int, dim1: int, dim2: int) -> Array:
    return x.diagonal(offset, dim1, dim2)


@table("unfold")
def _unfold(x: Array, dimension: int, size: int, step: int, like: Like) -> Array:
    refuse_unless(x.ndim, "a tensor with no axes")
    axis = dimension % x.ndim
    places = rb.arange(like.shape[axis])[:, None] * step + rb.arange(size)
    return rb.moveaxis(x[(slice(None),) * axis + (places,)], axis + 1, -1)


def strided(flat: Array, shape: Sizes, strides: Sizes, offset: Scalar = 0) -> Array:
    """The elements that a shape and strides pick out of a vector."""
    places = rb.asarray(offset)
    for size, stride in zip(shape, strides):
        places = places[..., None] + rb.arange(size) * stride
    return flat[places]


def _within(arguments: dict[str, Any]) -> None:
    """An array has no memory, so the view must stay among the elements of a contiguous tensor."""
    x, reach = arguments["self"], span_length(arguments["size"], arguments["stride"])
    refuse_unless(x.is_contiguous() and reach <= x.numel(), "it depends on the layout of memory")


def span_length(shape: Sizes, strides: Sizes) -> Scalar:
    return sum((size - 1) * stride for size, stride in zip(shape, strides)) + 1


@table("as_strided", _within)
def _as_strided(x: Array, size: Sizes, stride: Sizes) -> Array:
    return strided(rb.reshape(x, -1), size, stride)


@table("cat")
def _cat(tensors: list[Array], dim: int, like: Like) -> Array:
    parts = [cast(x, like.dtype) for x in tensors if x.ndim == len(like.shape)]
    return rb.concat(parts, axis=dim)


@table("stack")
def _stack(tensors: list[Array], dim: int, like: Like) -> Array:
    return rb.stack([cast(x, like.dtype) for x in tensors], axis=dim)


@table("repeat")
def _repeat(x: Array, repeats: Sizes, like: Like) -> Array:
    sizes = (1,) * (len(repeats) - x.ndim) + x.shape
    spaced = rb.reshape(x, [n for size in sizes for n in (1, size)])
    whole = rb.broadcast_to(spaced, [n for pair in zip(repeats, sizes) for n in pair])
    return rb.reshape(whole, like.shape)


@table("flip")
def _flip(x: Array, dims: list[int]) -> Array:
    return rb.flip(x, axis=tuple(dims)) if x.ndim else x


@table("roll")
def _roll(x: Array, shifts: Sizes, dims: list[int]) -> Array:
    return rb.roll(x, tuple(shifts), axis=tuple(dims)) if dims else rb.roll(x, shifts[0])


@table("tril")
def _tril(x: Array, diagonal: Scalar) -> Array:
    return rb.where(_offsets(x) <= diagonal, x, cast(0, x.dtype))


@table("triu")
def _triu(x: Array, diagonal: Scalar) -> Array:
    return rb.where(_offsets(x) >= diagonal, x, cast(0, x.dtype))


def _offsets(x: Array) -> Array:
    rows, columns = (rb.arange(size, dtype=dtypes.int64) for size in x.shape[-2:])
    return columns - rows[:, None]


def _fake_padded(arguments: dict[str, Any]) -> Any:
    """PyTorch wraps around by copies between slices, which it checks for overlap."""
    x, pad, mode, value = arguments.values()
    if mode == "circular":
        x, mode = x.new_empty(x.shape), "constant"
    return torch.ops.aten.pad.default.decompose(x, pad, mode, value)


@table("pad", fake=_fake_padded)
@table("constant_pad_nd")
def _pad(x: Array, pad: Sizes, mode: str = "constant", value: Scalar = None) -> Array:
    return F.pad(x, pad, mode, value or None) if len(pad) else x
