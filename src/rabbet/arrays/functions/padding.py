"""NumPy's `pad`."""

from collections.abc import Callable
from typing import Any

from rabbet.arrays.convert import as_value, as_value_of, inexact
from rabbet.arrays.core import Array, wrap_from
from rabbet.arrays.fast_path import fast
from rabbet.arrays.functions import reductions
from rabbet.arrays.functions.creation import linspace
from rabbet.arrays.functions.manipulation import flipped, taken
from rabbet.arrays.functions.sorting import sort
from rabbet.arrays.selection import counting
from rabbet.base import dtypes
from rabbet.base.arguments import as_axis, as_sequence, as_size
from rabbet.base.errors import ShapeError
from rabbet.base.sizes import Dim, greatest, least
from rabbet.graph.values import Value
from rabbet.primitives import elementwise as ew
from rabbet.primitives import shapes
from rabbet.primitives.checks import require
from rabbet.primitives.pointwise import astype, where

# Each mode's one option, and its default.
_OPTIONS: dict[str, dict[str, Any]] = {
    "constant": {"constant_values": 0},
    "empty": {},
    "edge": {},
    "wrap": {},
    "reflect": {"reflect_type": "even"},
    "symmetric": {"reflect_type": "even"},
    "linear_ramp": {"end_values": 0},
    **{mode: {"stat_length": None} for mode in ("maximum", "minimum", "mean", "median")},
}


@fast()
def pad(x: Any, /, pad_width: Any, mode: str = "constant", **options: Any) -> Array:
    """The array with `pad_width` more elements before and after along each axis, as in NumPy.

    `pad_width` is one count, a (before, after) pair, a pair for each axis, or a dict by axis.
    The modes and their options are "constant" (`constant_values`), "edge", "wrap", "empty",
    "reflect" and "symmetric" (`reflect_type`), "linear_ramp" (`end_values`), and "maximum",
    "minimum", "mean" and "median" (`stat_length`).
    """
    if not isinstance(mode, str) or mode not in _OPTIONS:
        raise ValueError(f"pad: mode must be one of {tuple(_OPTIONS)}, not {mode!r}")
    if unknown := options.keys() - _OPTIONS[mode].keys():
        raise ValueError(f"pad: mode {mode!r} does not take {', '.join(sorted(unknown))}")
    name, option = next(iter((_OPTIONS[mode] | options).items()), ("", 0))
    if name == "reflect_type" and option not in ("even", "odd"):
        raise ValueError(f'pad: reflect_type must be "even" or "odd", not {option!r}')
    result = value = as_value(x)
    if isinstance(pad_width, dict):
        given = {as_axis(axis, value.ndim): _pairs(n, 1)[0] for axis, n in pad_width.items()}
        pad_width = [given.get(axis, (0, 0)) for axis in range(value.ndim)]
    settings = _pairs(option, value.ndim, name)
    for axis, pair in enumerate(_pairs(pad_width, value.ndim)):
        before, after = widths = [as_size(width, "pad_width") for width in pair]
        if widths == [0, 0]:
            continue
        if value.shape[axis] == 0 and mode not in ("constant", "empty"):
            raise ShapeError(f"pad: mode {mode!r} cannot extend axis {axis} of shape {value.shape}")
        parts = [result]
        if before != 0:
            parts.insert(0, _border(result, axis, before, False, mode, settings[axis][0]))
        if after != 0:
            parts.append(_border(result, axis, after, True, mode, settings[axis][1]))
        result = shapes.concat(*parts, axis=axis)
    return wrap_from(value, result)


def _pairs(given: Any, rank: int, name: str = "pad_width") -> list[tuple[Any, ...]]:
    """An argument as a (before, after) pair for each axis."""
    items = tuple(given) if getattr(given, "ndim", 0) == 2 else as_sequence(given)
    nested = all(isinstance(item, tuple | list) or getattr(item, "ndim", 0) for item in items)
    rows = [as_sequence(item) for item in items] if nested else [items]
    if len(rows) not in (1, rank) or any(len(row) not in (1, 2) for row in rows):
        raise ShapeError(
            f"pad: {name} must be one value, a pair, or a pair for each of the {rank} axes, "
            f"not {given!r}"
        )
    return [(row[0], row[-1]) for row in (rows * rank if len(rows) == 1 else rows)]


def _border(x: Value, axis: int, width: Dim, after: bool, mode: str, setting: Any) -> Value:
    """What goes before x along an axis, or after it."""
    size, shape = x.shape[axis], shapes.resized(x.shape, axis, width)
    if mode in ("constant", "empty"):
        return shapes.broadcast_to(as_value_of(setting, x.dtype), shape)
    if not isinstance(size, int):
        message = f"pad: mode {mode!r} cannot extend an empty axis"
        require(as_value(size) > 0, message=message, of_sizes=True)
    if mode in ("wrap", "reflect", "symmetric"):
        return _repeating(x, axis, counting(size if after else -width, width), mode, setting)
    if mode in ("edge", "linear_ramp") or setting is not None:
        count = 1 if mode not in _STATISTICS else least(as_size(setting, "stat_length", 1), size)
        x = shapes.slice_axis(x, axis, size - count if after else 0, count)
    if mode == "linear_ramp":
        edge = shapes.reshaped(x, x.shape[:axis] + x.shape[axis + 1 :])
        ramp = linspace(setting, edge, width, dtype=x.dtype, endpoint=False)
        border = shapes.move_axis(as_value(ramp), 0, axis)
        return flipped(border, axis) if after else border
    if mode != "edge":
        statistic = as_value(_STATISTICS[mode](x, axis, keepdims=True))
        rounds = x.dtype in dtypes.INTEGER and statistic.dtype in dtypes.FLOAT
        x = astype(ew.round_(statistic) if rounds else statistic, x.dtype)
    return shapes.broadcast_to(x, shape)


def _repeating(x: Value, axis: int, places: Value, mode: str, kind: Any) -> Value:
    """The elements at places beyond the ends of x, which repeats or is mirrored there."""
    size = x.shape[axis]
    if mode == "wrap":
        return taken(x, ew.remainder(places, as_value(size)), axis)
    half = greatest(size - 1, 1) if mode == "reflect" else size
    phase, last = ew.remainder(places, as_value(2 * half)), as_value(size - 1)
    mirrored = phase > last
    back = as_value(2 * half - (mode == "symmetric")) - phase
    border = taken(x, ew.minimum(where(mirrored, back, phase), last), axis)
    if kind == "even":
        return border
    # An odd reflection turns about the end, so each period adds twice the rise from end to end.
    first, end = (shapes.slice_axis(x, axis, place, 1) for place in (0, size - 1))
    column = (places.shape[0], *(1,) * (x.ndim - axis - 1))
    periods = shapes.reshaped(ew.floor_divide(places, as_value(2 * half)), column)
    reflected = where(shapes.reshaped(mirrored, column), 2 * end - border, border)
    return reflected + astype(periods, x.dtype) * (2 * (end - first))


def _median(x: Value, axis: int, keepdims: bool) -> Array:
    ordered, size = inexact(as_value(sort(x, axis))), x.shape[axis]
    low, high, last = (
        shapes.slice_axis(ordered, axis, place, 1)
        for place in ((size - 1) // 2, size // 2, size - 1)
    )
    return wrap_from(x, where(ew.isnan(last), last, (low + high) / 2))


_STATISTICS: dict[str, Callable[..., Array]] = {
    "maximum": reductions.max,
    "minimum": reductions.min,
    "mean": reductions.mean,
    "median": _median,
}
