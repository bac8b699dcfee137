"""Discrete Fourier transforms along one axis, by NumPy's FFT."""

from typing import Any

import numpy as np

from rabbet.base import dtypes
from rabbet.base.errors import DTypeError, ShapeError
from rabbet.base.sizes import Dim, least
from rabbet.graph.nodes import Application, Primitive
from rabbet.graph.values import Type, Value
from rabbet.primitives import elementwise as ew
from rabbet.primitives import shapes
from rabbet.primitives.pointwise import where


def _infer(x: Type, kind: str, length: Dim, axis: int, norm: str) -> Type:
    if x.dtype not in (dtypes.FLOAT - dtypes.HALF if kind == "rfft" else dtypes.COMPLEX):
        raise DTypeError(f"{kind} is not defined for {x.dtype}")
    half = length // 2 + 1
    if length == 0 or x.shape[axis] != (half if kind == "irfft" else length):
        raise ShapeError(f"{kind} of length {length} does not fit axis {axis} of shape {x.shape}")
    dtype = dtypes.promote_pair(x.dtype, dtypes.complex64)
    shape = shapes.resized(x.shape, axis, half if kind == "rfft" else length)
    return shapes.addressable(dtypes.real_part(dtype) if kind == "irfft" else dtype, shape)


def _compute(x: np.ndarray, kind: str, length: int, axis: int, norm: str) -> np.ndarray:
    return getattr(np.fft, kind)(x, length, axis, norm)


def fitted(x: Value, axis: int, size: Dim) -> Value:
    """x cut to a size along an axis, or filled up to it with zeros."""
    from_x = least(size, x.shape[axis])
    kept = x if from_x == x.shape[axis] else shapes.slice_axis(x, axis, 0, from_x)
    if from_x == size:
        return kept
    zeros = shapes.full(shapes.resized(x.shape, axis, size - from_x), 0, x.dtype)
    return shapes.concat(kept, zeros, axis=axis)


def _gradient(step: Application, g: Value) -> list[Value]:
    """The matrices of the complex transforms are symmetric, so each is its own transpose."""
    params: Any = step.params
    kind, length, axis = params["kind"], params["length"], params["axis"]
    if kind == "rfft":
        return [ew.real(fourier(fitted(g, axis, length), **params | {"kind": "fft"}))]
    if kind != "irfft":
        return [fourier(g, **params)]
    opposite = params | {"kind": "rfft", "norm": OPPOSITE_NORM[params["norm"]]}
    half = ew.conj(fourier(g, **opposite))
    # Every frequency stands for its mirror image too, unless it is that itself.
    twice = shapes.positions(half.shape, axis) * 2
    alone = ew.equal(twice, 0) | ew.equal(twice, shapes.size_value(size=length))
    return [where(alone, half, half * 2)]


OPPOSITE_NORM = {"backward": "forward", "ortho": "ortho", "forward": "backward"}

# `kind` is "fft", "ifft", "rfft" or "irfft", and `length` that of the signal, which x must fit.
fourier = Primitive("fourier", _infer, _compute, _gradient, batch="leading_axis")
