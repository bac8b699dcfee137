"""Convolution and pooling. Our primitives take images channels-last, and ONNX channels-first.

What ONNX lacks, or ONNX Runtime lacks for float64, is written over the slices that the taps read.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rabbet.base import dtypes
from rabbet.base.sizes import Dim, Shape, product
from rabbet.graph.interpreter import build, replay
from rabbet.graph.values import Const, Value
from rabbet.interop.onnx.exporter.operators.table import (
    FLOATS,
    SINGLE_OR_HALF,
    op,
    translates,
)
from rabbet.primitives import elementwise as ew
from rabbet.primitives import shapes
from rabbet.primitives.convolution import conv, conv_input, conv_weight
from rabbet.primitives.fourier import fitted
from rabbet.primitives.matmul import matmul
from rabbet.primitives.pointwise import astype, where
from rabbet.primitives.pooling import choice_dtype, max_pool, sum_pool, unpool
from rabbet.primitives.shapes import full, move_axis, reshaped
from rabbet.primitives.tape import pullback
from rabbet.primitives.windows import Window


def on_images(
    name: str, x: Value, *others: Value | None, space: Shape, channels: Dim, **attributes: Any
) -> Value:
    """An operator of channels-first images. Its transpositions cancel with the layer's own."""
    shape = (x.shape[0], channels, *space)
    y = op(name, move_axis(x, x.ndim - 1, 1), *others, shape=shape, **attributes)
    return move_axis(y, 1, x.ndim - 1)


def _slid(name: str, x: Value, *others: Value, window: Window, **attributes: Any) -> Value:
    if max(window.dilation) > 1:
        attributes["dilations"] = window.dilation
    attributes |= {"kernel_shape": window.size, "strides": window.stride}
    attributes.setdefault("space", window.result(x.shape[1:-1]))
    attributes.setdefault("channels", x.shape[-1])
    return on_images(name, x, *others, pads=window.before + window.after, **attributes)


def _padded(x: Value, window: Window, fill: Any) -> tuple[Value, Window]:
    """The images with their padding in place, and the window that then has none."""
    for axis, (before, after) in enumerate(zip(window.before, window.after), 1):
        low, high = (
            full(shapes.resized(x.shape, axis, max(n, 0)), fill, x.dtype) for n in (before, after)
        )
        x = shapes.concat(low, x, high, axis=axis)
        x = shapes.slice_axis(x, axis, 0, x.shape[axis] + min(after, 0))
    none = (0,) * len(window.size)
    return x, window._replace(before=none, after=none)


def _taps(x: Value, window: Window, fill: Any = 0) -> list[Value]:
    """For each tap, what it reads in every window."""
    shape = (x.shape[0], *window.result(x.shape[1:-1]), x.shape[-1])
    x, steps = _padded(x, window, fill)[0], (1, *window.stride, 1)
    offsets = [range(0, reach, gap) for reach, gap in zip(window.reach, window.dilation)]
    return [
        shapes.slice_(x, starts=(0, *tap, 0), steps=steps, shape=shape)
        for tap in itertools.product(*offsets)
    ]


def _transposed(linear: Callable[..., Value], shape: Shape, g: Value, *others: Value) -> Value:
    """The transpose of a function that is linear in its first operand, which has this shape."""

    def pulled(g: Value, *others: Value) -> Any:
        return pullback(lambda x: [linear(x, *others)], [full(shape, 0, g.dtype)], [True])[1]([g])

    # In a graph of its own, so that the tape sees no node that a rule makes.
    return replay(build(pulled, [x.type for x in (g, *others)]), [g, *others])[0]


@translates(conv, runs=SINGLE_OR_HALF)
def convolved(x: Value, w: Value, *bias: Value, window: Window, groups: Dim) -> Value | None:
    if not isinstance(groups, int):
        return None
    if min(window.after) < 0:
        x, window = _padded(x, window, 0)
    return _slid("Conv", x, w, *bias, window=window, channels=w.shape[0], group=groups)


@translates(conv_input, runs=SINGLE_OR_HALF)
def spread(
    g: Value, w: Value, *bias: Value, window: Window, groups: Dim, space: Shape
) -> Value | None:
    if not isinstance(groups, int):
        return None
    covered = [(n - 1) * s + r for n, s, r in zip(g.shape[1:-1], window.stride, window.reach)]
    after: Any = tuple(whole - low - n for whole, low, n in zip(covered, window.before, space))
    settings: dict[str, Any] = {"channels": w.shape[1] * groups, "group": groups}
    if all(isinstance(n, int) and -n < step for n, step in zip(after, window.stride)):
        settings["output_padding"] = tuple(max(-n, 0) for n in after)
        window = window._replace(after=tuple(max(n, 0) for n in after))
        return _slid("ConvTranspose", g, w, *bias, window=window, space=space, **settings)
    none = (0,) * len(space)
    bare = window._replace(before=none, after=none)
    x = _slid("ConvTranspose", g, w, window=bare, space=tuple(covered), **settings)
    for axis, (low, n) in enumerate(zip(window.before, space), 1):
        x = shapes.slice_axis(fitted(x, axis, low + n), axis, low, n)
    return x + bias[0] if bias else x


@translates(conv, runs=FLOATS)
def _by_patches(x: Value, w: Value, window: Window, groups: Dim) -> Value:
    taps, depth = _taps(x, window), product(w.shape[1:])
    shape = taps[0].shape[:-1]
    patches = shapes.concat(*[reshaped(tap, (*tap.shape, 1)) for tap in taps], axis=x.ndim)
    rows = move_axis(reshaped(patches, (product(shape), groups, depth)), 1, 0)
    filters = shapes.matrix_transpose(reshaped(w, (groups, w.shape[0] // groups, depth)))
    return reshaped(move_axis(matmul(rows, filters), 0, 1), (*shape, w.shape[0]))


@translates(conv_input, runs=FLOATS)
def _conv_input(g: Value, w: Value, window: Window, groups: Dim, space: Shape) -> Value:
    shape = (g.shape[0], *space, w.shape[1] * groups)
    return _transposed(lambda x, w: _by_patches(x, w, window, groups), shape, g, w)


@translates(conv_weight, runs=FLOATS)
def _conv_weight(x: Value, g: Value, window: Window, groups: Dim) -> Value:
    shape = (g.shape[-1], x.shape[-1] // groups, *window.size)
    return _transposed(lambda w, x: _by_patches(x, w, window, groups), shape, g, x)


def _pooled(name: str, x: Value, window: Window, fill: float, **attributes: Any) -> Value:
    """Runtimes want less padding than the window has taps."""
    if any(not 0 <= n < size for n, size in zip(window.before + window.after, window.size * 2)):
        x, window = _padded(x, window, fill)
    return _slid(name, x, window=window, **attributes)


def window_means(x: Value, window: Window) -> Value:
    return _pooled("AveragePool", x, window, 0, count_include_pad=1)


def window_maxima(x: Value, window: Window) -> Value:
    """Runtimes lose NaN, and make -inf finite. A second pooling finds the windows of either."""
    y = _pooled("MaxPool", x, window, -math.inf)
    kinds = astype(ew.isnan(x), x.dtype) - astype(x <= -math.inf, x.dtype)
    kind = _pooled("MaxPool", kinds, window, -1)
    # This is NaN for a kind of 1, -inf for -1, and 0 for 0.
    return y + ew.log(1 + kind - 3 * ew.relu(kind))


@translates(max_pool, runs=FLOATS)
def _maxima_and_choices(x: Value, window: Window) -> list[Value]:
    inside = _taps(full((1, *x.shape[1:-1], 1), True, dtypes.bool_), window, False)
    taps = _taps(x, window)
    y, choice = shapes.full_like(taps[0], -math.inf), full(taps[0].shape, 0, dtypes.int32)
    for place, tap in reversed(list(enumerate(taps))):
        wins = inside[place] & ((tap >= y) | ew.isnan(tap))
        y, choice = where(wins, tap, y), where(wins, place, choice)
    return [y, astype(choice, choice_dtype(window))]


def _summed_taps(x: Value, *choice: Value, window: Window) -> Value:
    taps = _taps(x, window)
    if choice:
        taps = [where(ew.equal(choice[0], place), tap, 0) for place, tap in enumerate(taps)]
    return sum(taps[1:], taps[0])


@translates(sum_pool, runs=FLOATS)
def _sum_pool(x: Value, *choice: Value, window: Window) -> Value:
    if choice or x.dtype == dtypes.float64:
        return _summed_taps(x, *choice, window=window)
    return window_means(x, window) * window.taps


@translates(unpool, runs=FLOATS)
def _unpool(g: Value, *choice: Value, window: Window, space: Shape) -> Value:
    tiled = tuple(n * size for n, size in zip(g.shape[1:-1], window.size))
    if choice or window != Window.tiling(window.size) or space != tiled:
        shape = (g.shape[0], *space, g.shape[-1])
        return _transposed(lambda *xs: _summed_taps(*xs, window=window), shape, g, *choice)
    if g.dtype == dtypes.float64:
        split = (g.shape[0], *itertools.chain(*zip(g.shape[1:-1], window.size)), g.shape[-1])
        repeated = shapes.unreduced(g, range(2, len(split) - 1, 2), split)
        return reshaped(repeated, (g.shape[0], *space, g.shape[-1]))
    scales = Const(np.array([1, 1, *window.size], np.float32))
    return on_images("Resize", g, None, scales, space=space, channels=g.shape[-1], mode="nearest")
