"""Views, and the operators that join, split, repeat or pad."""

import math
from typing import Any, Literal

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.arrays.convert import as_value
from rabbet.arrays.core import wrap
from rabbet.arrays.named import shown
from rabbet.base.arguments import as_axes, as_axis, as_size
from rabbet.base.errors import ShapeError
from rabbet.base.sizes import Dim, ceil_div, greatest, least, may_agree
from rabbet.interop.onnx.operators.table import Ints, Table
from rabbet.interop.onnx.values import Symbolic, as_array, of_sizes
from rabbet.nn.functional.shuffles import depth_to_space, space_to_depth
from rabbet.primitives.agreement import conformed
from rabbet.primitives.shapes import resized, slice_axis

table = Table()
_ENDLESS = 2**62  # A slice's bound beyond this stands for none.


@table("Identity")
def _identity(x: Any) -> Any:
    return x


def _sizes(x: Any) -> tuple[Any, ...]:
    return x.shape if isinstance(x, Symbolic) else as_array(x).shape


@table("Shape")
def _shape(x: Any, *, start: int = 0, end: int | None = None) -> Any:
    return of_sizes(_sizes(x)[start:end])


@table("Size")
def _size(x: Any) -> Any:
    return of_sizes(math.prod(_sizes(x)))


@table("Reshape")
def reshape(x: Array, shape: Ints, *, allowzero: int = 0) -> Array:
    copied = [not allowzero and type(size) is int and size == 0 for size in shape]
    if any(copied[x.ndim :]):
        raise ShapeError(f"the shape {shape} copies a size that shape {x.shape} does not have")
    return rb.reshape(x, [x.shape[n] if copied[n] else size for n, size in enumerate(shape)])


@table("Flatten")
def _flatten(x: Array, *, axis: int = 1) -> Array:
    axis = axis if axis == x.ndim else as_axis(axis, x.ndim)
    return rb.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@table("Squeeze")
def _squeeze(x: Array, axes: Ints | None = None) -> Array:
    return rb.squeeze(x, None if axes is None else tuple(axes))


@table("Unsqueeze")
def _unsqueeze(x: Array, axes: Ints) -> Array:
    return rb.expand_dims(x, tuple(axes))


@table("Transpose")
def _transpose(x: Array, *, perm: list[int] | None = None) -> Array:
    return x.T if perm is None else rb.permute_dims(x, tuple(perm))


@table("Expand")
def _expand(x: Array, shape: Ints) -> Array:
    return rb.broadcast_to(x, rb.broadcast_shapes(x.shape, shape))


@table("Tile", since=6)
def _tile(x: Array, repeats: Ints) -> Array:
    if len(repeats) != x.ndim:
        raise ShapeError(f"shape {x.shape} needs {x.ndim} repeats, not {repeats}")
    return rb.tile(x, repeats)


@table("Concat")
def _concat(*inputs: Array, axis: int = 1) -> Array:
    return rb.concat(inputs, axis=axis)


def pieces(x: Array, axis: int, sizes: list[Any]) -> list[Array]:
    """Consecutive parts that make up an axis."""
    value, axis = as_value(x), as_axis(axis, x.ndim)
    counts = [as_size(size, "the size of a part") for size in sizes]
    message = f"parts of sizes {counts} do not make up axis {axis} of shape {value.shape}"
    if not may_agree(sum(counts), value.shape[axis]):
        raise ShapeError(message)
    value = conformed(value, resized(value.shape, axis, sum(counts)), lambda: message)
    return [wrap(slice_axis(value, axis, sum(counts[:n]), size)) for n, size in enumerate(counts)]


@table("Split")
def _split(
    x: Array, split: Ints | None = None, *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> tuple[Array, ...]:
    if split is None:
        size = as_value(x).shape[as_axis(axis, x.ndim)]
        each = ceil_div(size, outputs)
        split = [each] * (outputs - 1) + [size - each * (outputs - 1) if num_outputs else each]
    if len(split) != outputs or num_outputs not in (0, outputs):
        raise ShapeError(f"it has {outputs} outputs for {num_outputs or len(split)} parts")
    return tuple(pieces(x, axis, split))


@table("Slice")
def _slice(
    x: Array, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Array:
    axes = list(range(len(starts))) if axes is None else axes
    steps = [1] * len(starts) if steps is None else steps
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise ShapeError(f"starts {starts}, ends {ends}, axes and steps differ in length")
    key = [slice(None)] * x.ndim
    for axis, start, end, step in zip(as_axes(axes, x.ndim), starts, ends, steps):
        size, direction = x.shape[axis], 1 if step > 0 else -1
        if step < 0 and type(start) is int and start < -1:  # Python's slice might be empty.
            start = shown(greatest(start, -greatest(as_size(size, "size"), 1)))
        first, last = _bound(start, -direction), _bound(end, direction)
        if step > 0:
            first, last = _clamped(first, size), _clamped(last, size)
        key[axis] = slice(first, last, step)
    return x[tuple(key)]


def _clamped(bound: Any, size: Any) -> Any:
    """Indexing would refuse a named bound that lies beyond the axis."""
    if bound is None or type(bound) is int:
        return bound
    return shown(least(as_size(bound, "a bound"), as_size(size, "size")))


def _bound(bound: Any, direction: int) -> Any:
    return None if type(bound) is int and bound * direction >= _ENDLESS else bound


@table("Pad", since=2)
def _pad(
    x: Array,
    pads: Ints,
    value: Array | None = None,
    axes: Ints | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Array:
    chosen = as_axes(axes, x.ndim)
    if len(pads) != 2 * len(chosen):
        raise ShapeError(f"{len(chosen)} axes need {2 * len(chosen)} pads, not {pads}")
    sizes = [as_size(width, "a pad", None) for width in pads]
    pairs = dict(zip(chosen, zip(sizes, sizes[len(chosen) :])))
    widths = {axis: [shown(greatest(n, 0)) for n in pair] for axis, pair in pairs.items()}
    if mode != "constant":
        return rb.pad(_cropped(x, pairs), widths, mode)
    fill = 0 if value is None else rb.reshape(value, ()).astype(x.dtype)
    return _cropped(rb.pad(x, widths, constant_values=fill), pairs)


def _cropped(x: Array, pads: dict[int, tuple[Dim, Dim]]) -> Array:
    for axis, pair in pads.items():
        first, last = (greatest(-width, 0) for width in pair)
        if (first, last) != (0, 0):
            x = pieces(x, axis, [first, as_value(x).shape[axis] - first - last, last])[1]
    return x


@table("CenterCropPad")
def _center_crop_pad(x: Array, shape: Ints, *, axes: list[int] | None = None) -> Array:
    sizes, chosen = as_value(x).shape, as_axes(axes, x.ndim)
    if len(shape) != len(chosen):
        raise ShapeError(f"{len(chosen)} axes cannot take the sizes {shape}")
    gaps = [as_size(size, "a size") - sizes[axis] for axis, size in zip(chosen, shape)]
    before = [greatest(gap, 0) // 2 - greatest(-gap, 0) // 2 for gap in gaps]
    return _pad(x, before + [gap - part for gap, part in zip(gaps, before)], None, list(chosen))


@table("DepthToSpace")
def _depth_to_space(x: Array, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Array:
    return depth_to_space("DepthToSpace", x, blocksize, mode == "DCR")


@table("SpaceToDepth")
def _space_to_depth(x: Array, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Array:
    return space_to_depth("SpaceToDepth", x, blocksize, mode == "DCR")


@table("Trilu")
def _trilu(x: Array, k: Array | None = None, *, upper: int = 1) -> Array:
    rows, columns = map(rb.arange, x.shape[-2:])
    height, limit = columns - rows[:, None], 0 if k is None else rb.reshape(k, ())
    return rb.where(height >= limit if upper else height <= limit, x, rb.zeros((), x.dtype))
