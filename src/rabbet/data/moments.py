"""Means and spreads in float64, taken a piece at a time."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rabbet.data.errors import DataError


def check_scaling(mean: Any, scale: Any, shape: tuple[int, ...]) -> None:
    """Refuse a stored mean and scale that `mean_and_scale` cannot have given for this shape."""
    for values in map(np.asarray, (mean, scale)):
        if values.dtype.kind != "f" or np.broadcast_shapes(values.shape, shape) != shape:
            raise ValueError(f"the scaling does not fit rows of shape {shape}")
    if not (np.isfinite(mean).all() and np.isfinite(scale).all() and np.min(scale) > 0):
        raise ValueError("a mean is not finite, or a scale is not positive")


def mean_and_scale(
    pieces: Iterable[NDArray[Any]], axes: tuple[int, ...], name: str
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The mean and the standard deviation over `axes`; the scale of a constant is 1.

    Axis 0, along which the pieces were cut, is dropped, and the other `axes` keep a size of 1.
    """
    count, origin = 0, None
    mean = spread = np.zeros(())
    with np.errstate(over="ignore", invalid="ignore"):
        for piece in pieces:
            if origin is None:
                # Measured from one of its own values, a constant has no spread at all.
                first = tuple(slice(1 if axis in axes else None) for axis in range(piece.ndim))
                origin = piece[first].astype(np.float64)
            values = piece - origin
            size = values.size // origin.size
            own_mean, own_spread = _moments(values, axes, piece.dtype == np.float64)
            count += size
            share, gap = size / count, own_mean - mean
            earlier = np.hypot(spread, gap * share**0.5) * (1 - share) ** 0.5
            spread, mean = np.hypot(earlier, own_spread * share**0.5), mean + gap * share
    assert origin is not None
    if not np.isfinite(spread).all():
        raise DataError(f"{name}: the values are too large to be scaled. Use a larger unit.")
    return (origin + mean)[0], np.where(spread > 0, spread, 1.0)[0]


def _moments(
    values: NDArray[np.float64], axes: tuple[int, ...], wide: bool
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The mean and the spread of `values`, which are overwritten.

    The square of a `wide` value may overflow or vanish, so those get a unit of their own.
    """
    unit = np.ones(())
    if wide:
        unit = np.ldexp(0.5, np.frexp(np.abs(values).max(axes, keepdims=True))[1])
        values /= unit
    mean = values.mean(axes, keepdims=True)
    values -= mean
    return mean * unit, np.sqrt(np.square(values, out=values).mean(axes, keepdims=True)) * unit
