"""Discrete Fourier transforms: the Array API standard's `fft` extension.

`n`, or `s` for several axes, is the signal's length; the input is cut or filled with zeros to fit.
`norm` says which direction is divided by it: "backward", "forward", or by its root both, "ortho".
"""

from typing import Any

from rabbet.arrays.convert import as_value, as_value_of, inexact
from rabbet.arrays.core import Array, wrap, wrap_from
from rabbet.arrays.devices import placed
from rabbet.arrays.functions.manipulation import roll
from rabbet.base import dtypes
from rabbet.base.arguments import as_axes, as_axis, as_sequence, as_size
from rabbet.base.errors import DTypeError, ShapeError
from rabbet.graph.values import Value
from rabbet.primitives import shapes
from rabbet.primitives.fourier import OPPOSITE_NORM, fitted, fourier
from rabbet.primitives.linalg import conjugated
from rabbet.primitives.pointwise import astype, where, widened

__all__ = [
    "fft",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfftn",
    "rfft",
    "rfftfreq",
    "rfftn",
]


def _norm(norm: str | None) -> str:
    if norm is not None and norm not in OPPOSITE_NORM:
        raise ValueError(f"norm must be one of {tuple(OPPOSITE_NORM)}, not {norm!r}")
    return norm or "backward"


def _along(kind: str, x: Value, n: Any, axis: Any, norm: str | None) -> Value:
    axis = as_axis(axis, x.ndim)
    if n is None:
        n = 2 * (x.shape[axis] - 1) if kind == "irfft" else x.shape[axis]
    length = as_size(n, f"{kind}: the signal's length n", 1)
    data = widened(inexact(x))
    if kind != "rfft":
        data = astype(data, dtypes.promote_pair(data.dtype, dtypes.complex64))
    data = fitted(data, axis, length // 2 + 1 if kind == "irfft" else length)
    result = fourier(data, kind=kind, length=length, axis=axis, norm=_norm(norm))
    return astype(result, x.dtype) if kind == "irfft" and x.dtype in dtypes.HALF else result


def _over(kind: str, x: Any, s: Any, axes: Any, norm: str | None) -> Array:
    """Transforms along several axes, of which only the last may be real."""
    result = value = as_value(x)
    if axes is None:
        axes = range(-(value.ndim if s is None else len(as_sequence(s))), 0)
    axes = [as_axis(axis, value.ndim, "axes") for axis in as_sequence(axes)]
    lengths = [None] * len(axes) if s is None else as_sequence(s)
    if len(lengths) != len(axes) or (not axes and "r" in kind):
        raise ShapeError(f"{kind}n: s is {s!r} and axes is {axes}; give one length for each axis")
    steps = []
    for place, (axis, n) in enumerate(zip(axes, lengths), 1):
        whole = n is not None and as_size(n, "s", -1) == -1
        step = kind if place == len(axes) else kind.replace("r", "")
        steps.append((step, value.shape[axis] if whole else n, axis))
    for step, n, axis in steps if kind == "irfft" else steps[::-1]:
        result = _along(step, result, n, axis, norm)
    return wrap_from(value, result)


def fft(x: Any, /, n: Any = None, axis: Any = -1, norm: str | None = "backward") -> Array:
    """The transform along one axis."""
    return wrap(_along("fft", as_value(x), n, axis, norm))


def ifft(x: Any, /, n: Any = None, axis: Any = -1, norm: str | None = "backward") -> Array:
    """The inverse of `fft`."""
    return wrap(_along("ifft", as_value(x), n, axis, norm))


def rfft(x: Any, /, n: Any = None, axis: Any = -1, norm: str | None = "backward") -> Array:
    """The transform of a real signal: its `n // 2 + 1` frequencies that are not negative."""
    return wrap(_along("rfft", as_value(x), n, axis, norm))


def irfft(x: Any, /, n: Any = None, axis: Any = -1, norm: str | None = "backward") -> Array:
    """The inverse of `rfft`. Without `n`, the signal's length is taken to be even."""
    return wrap(_along("irfft", as_value(x), n, axis, norm))


def hfft(x: Any, /, n: Any = None, axis: Any = -1, norm: str | None = "backward") -> Array:
    """The real transform of a Hermitian signal, from its first half."""
    return wrap(_along("irfft", conjugated(as_value(x)), n, axis, OPPOSITE_NORM[_norm(norm)]))


def ihfft(x: Any, /, n: Any = None, axis: Any = -1, norm: str | None = "backward") -> Array:
    """The inverse of `hfft`."""
    return wrap(conjugated(_along("rfft", as_value(x), n, axis, OPPOSITE_NORM[_norm(norm)])))


def fftn(x: Any, /, s: Any = None, axes: Any = None, norm: str | None = "backward") -> Array:
    """The transform along several axes, by default all."""
    return _over("fft", x, s, axes, norm)


def ifftn(x: Any, /, s: Any = None, axes: Any = None, norm: str | None = "backward") -> Array:
    """The inverse of `fftn`."""
    return _over("ifft", x, s, axes, norm)


def rfftn(x: Any, /, s: Any = None, axes: Any = None, norm: str | None = "backward") -> Array:
    """`rfft` along the last of the axes, and `fft` along the others."""
    return _over("rfft", x, s, axes, norm)


def irfftn(x: Any, /, s: Any = None, axes: Any = None, norm: str | None = "backward") -> Array:
    """The inverse of `rfftn`."""
    return _over("irfft", x, s, axes, norm)


def _frequencies(cycles: Value, n: Any, d: Any, dtype: Any, device: Any) -> Array:
    dtype = dtypes.float64 if dtype is None else dtypes.as_dtype(dtype)
    if dtype not in dtypes.FLOAT:
        raise DTypeError(f"frequencies need a real floating dtype, not {dtype}")
    unit = 1 / (as_value_of(n, dtypes.float64) * as_value_of(d, dtypes.float64))
    return wrap(placed(astype(astype(cycles, dtypes.float64) * unit, dtype), device))


def fftfreq(n: Any, /, d: Any = 1.0, *, dtype: Any = None, device: Any = None) -> Array:
    """The frequencies of `fft`'s results, for `n` samples that lie `d` apart."""
    count = as_size(n, "n", 1)
    places = shapes.iota(size=count)
    cycles = where(places * 2 < as_value(count), places, places - as_value(count))
    return _frequencies(cycles, count, d, dtype, device)


def rfftfreq(n: Any, /, d: Any = 1.0, *, dtype: Any = None, device: Any = None) -> Array:
    """The frequencies of `rfft`'s results, for `n` samples that lie `d` apart."""
    count = as_size(n, "n", 1)
    return _frequencies(shapes.iota(size=count // 2 + 1), count, d, dtype, device)


def _shifted(x: Any, axes: Any, direction: int) -> Array:
    value = as_value(x)
    axes = as_axes(axes, value.ndim, "axes")
    return roll(value, [direction * (value.shape[axis] // 2) for axis in axes], axes)


def fftshift(x: Any, /, axes: Any = None) -> Array:
    """A spectrum with frequency zero moved to the middle of these axes, by default all."""
    return _shifted(x, axes, 1)


def ifftshift(x: Any, /, axes: Any = None) -> Array:
    """The inverse of `fftshift`."""
    return _shifted(x, axes, -1)
