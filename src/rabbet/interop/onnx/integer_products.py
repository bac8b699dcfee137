"""Products of 8-bit integers less their zero points, with exact sums in int32.

The processor multiplies the 8-bit operands themselves, so the zero points are taken out afterwards:
sum((a - p) * (b - q)) = sum(a * b) - p * sum(b) - q * sum(a - p). A sum that is too large wraps.
"""

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.arrays.convert import as_value
from rabbet.arrays.core import wrap
from rabbet.base import dtypes
from rabbet.interop.arithmetic import cast
from rabbet.interop.onnx.operators.windows import Sliding
from rabbet.interop.onnx.values import folded
from rabbet.nn.functional.images import channels_first
from rabbet.primitives.convolution import conv


def _wide(x: Array) -> Array:
    return cast(x, dtypes.int32)


def _nonzero(zero_point: Array | None) -> Array | None:
    """Most weights are symmetric, and then half of the correction falls away."""
    data = None if zero_point is None else folded(zero_point)
    return zero_point if data is None or data.any() else None


def integer_matmul(a: Array, p: Array | None, b: Array, q: Array | None) -> Array:
    """(a - p) @ (b - q), where p is constant along a row of a, and q along a column of b."""
    if a.ndim == 1:
        return rb.squeeze(integer_matmul(a[None], p, b, q), -1 if b.ndim == 1 else -2)
    if b.ndim == 1:
        return integer_matmul(a, p, b[:, None], q)[..., 0]
    p, q = _nonzero(p), _nonzero(q)
    sums = _wide(a) @ _wide(b)
    if p is not None:
        sums = sums - _wide(p) * rb.sum(b, -2, dtype=dtypes.int32, keepdims=True)
    if q is not None:
        rows = _wide(a) if p is None else _wide(a) - _wide(p)
        sums = sums - _wide(q) * rb.sum(rows, -1, dtype=dtypes.int32, keepdims=True)
    return sums


def integer_conv(
    x: Array, p: Array | None, w: Array, q: Array | None, slide: Sliding, groups: int
) -> Array:
    """Of x - p and w - q, where p is one number, and q one number or one for each filter."""
    p, q = _nonzero(p), _nonzero(q)
    images, window = wrap(slide.images("ConvInteger", x if p is None else x - p)), slide.window
    if p is not None:
        # The padding stands for zero, so it must hold p. Both steps wrap around, and cancel.
        images = rb.pad(images, [(0, 0), *zip(window.before, window.after), (0, 0)]) + p
        window = window._replace(before=(0,) * (x.ndim - 2), after=(0,) * (x.ndim - 2))

    def with_filters(filters: Array) -> Array:
        operands = as_value(_wide(images)), as_value(_wide(filters))
        sums = wrap(conv(*operands, window=window, groups=groups))
        if p is None:
            return sums
        return sums - _wide(p) * rb.sum(filters, tuple(range(1, w.ndim)), dtype=dtypes.int32)

    sums = with_filters(w)
    if q is not None:
        totals = with_filters(rb.ones((groups, *w.shape[1:]), w.dtype))
        sums = sums - _wide(q) * rb.repeat(totals, w.shape[0] // groups, axis=-1)
    return wrap(channels_first(as_value(sums), as_value(x)))
