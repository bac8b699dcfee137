"""Resize and Upsample: interpolation along one axis after another."""

import math
from fractions import Fraction
from typing import Any, Literal, NamedTuple

import numpy as np

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.base import dtypes
from rabbet.base.arguments import as_axes
from rabbet.base.errors import ShapeError
from rabbet.interop.arithmetic import cast
from rabbet.interop.onnx.operators.table import Buffer, Ints, Known, Table, refuse_unless
from rabbet.nn import functional as F
from rabbet.nn.functional.sampling import interpolation_weights

table = Table()
Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
# The nearest-neighbour rules under which a whole scale just repeats each element.
_REPEATING = {("asymmetric", "floor"), ("tf_half_pixel_for_nn", "floor")} | {
    (coordinates, rounding)
    for coordinates in ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
    for rounding in ("round_prefer_floor", "round_prefer_ceil")
}
_ASYMMETRIC: dict[str, Any] = {"coordinate_transformation_mode": "asymmetric"}
_LARGEST_DENOMINATOR = 4096  # chosen: any side of a usual image, and yet few chance matches


class _Axis(NamedTuple):
    """Sizes may be named. The scale is `up / down`, so that a tie between neighbours is exact."""

    size: Any
    count: Any
    up: Any
    down: Any

    @property
    def whole_scale(self) -> int | None:
        scale = self.count // self.size if _differs(self.size, 0) else 1
        exact = isinstance(scale, int) and not _differs(self.up, scale * self.down)
        return scale if exact else None


def _differs(a: Any, b: Any) -> bool:
    """Whether two sizes are not known to be equal."""
    return not isinstance(a - b, int) or a - b != 0


def _by_scale(size: Any, scale: float) -> _Axis:
    """A float32 scale is taken for the simple fraction that rounds to it: 0.7 of 10 is 7."""
    if not 0 < scale < rb.inf:
        raise ShapeError(f"a scale must be a positive number, not {scale}")
    ratio = Fraction(scale).limit_denominator(_LARGEST_DENOMINATOR)
    up, down = (ratio if np.float32(float(ratio)) == scale else scale).as_integer_ratio()
    return _Axis(size, size * up // down, up, down)


def _by_sizes(old: list[Any], new: list[Any], policy: str) -> list[_Axis]:
    if policy == "stretch":
        return [_Axis(size, count, count, size) for size, count in zip(old, new)]
    fixed = all(isinstance(n, int) and n > 0 for n in (*old, *new))
    refuse_unless(fixed, f"keep_aspect_ratio_policy {policy!r} with named or empty sizes")
    up, down = (min if policy == "not_larger" else max)(map(Fraction, new, old)).as_integer_ratio()
    return [_Axis(size, (2 * size * up + down) // (2 * down), up, down) for size in old]


def _sources(axis: _Axis, coordinates: str, region: tuple[Any, Any]) -> Array:
    """The position in the input that each result stands for."""
    size, count, up, down = (cast(n, dtypes.float64) for n in axis)
    steps, (start, stop) = rb.arange(axis.count, dtype=dtypes.float64), region
    if coordinates == "asymmetric":
        return steps * down / up
    if coordinates == "align_corners":
        return steps * (size - 1) / rb.maximum(count - 1, 1)
    if coordinates == "tf_crop_and_resize":
        span = (stop - start) * (size - 1)
        return start * (size - 1) + rb.where(count > 1, steps * span / (count - 1), span / 2)
    centres = (steps + 0.5) * down / up
    if coordinates == "half_pixel_symmetric":
        return centres - 0.5 + (size - count * down / up) / 2
    if coordinates == "pytorch_half_pixel":
        return rb.where(count > 1, centres - 0.5, 0)
    return centres if coordinates == "tf_half_pixel_for_nn" else centres - 0.5


def _nearest(sources: Array, rounding: str) -> Array:
    if rounding.startswith("round"):
        return rb.floor(sources + 0.5) if rounding.endswith("ceil") else rb.ceil(sources - 0.5)
    return rb.floor(sources) if rounding == "floor" else rb.ceil(sources)


def _taken(x: Array, axis: int, places: Array) -> Array:
    return rb.take(x, rb.clip(cast(places, dtypes.int64), 0, x.shape[axis] - 1), axis)


def _column(values: Array, x: Array, axis: int) -> Array:
    return values[(..., *[None] * (x.ndim - 1 - axis))]


def _blended(
    x: Array, axis: int, sources: Array, cubic: float | None, stretch: float, inside: int
) -> Array:
    """With a kernel `stretch` times as wide. Taps beyond an edge repeat it, unless `inside`."""
    reach = math.ceil((1 if cubic is None else 2) * stretch)
    places = rb.floor(sources) + rb.arange(1 - reach, 1 + reach)[:, None]
    weights = interpolation_weights((places - sources) / stretch, cubic)
    if inside:
        weights = rb.where((places >= 0) & (places < x.shape[axis]), weights, 0)
    if inside or stretch > 1:
        weights = weights / rb.sum(weights, 0)
    weights = _column(cast(weights, x.dtype), x, axis)
    first, *rest = (_taken(x, axis, places[tap]) * weights[tap] for tap in range(2 * reach))
    return sum(rest, first)


def _plan(
    x: Array, axes: list[int] | None, scales: np.ndarray | None, sizes: Ints | None, policy: str
) -> dict[int, _Axis]:
    chosen, factors = as_axes(axes, x.ndim), [] if scales is None else scales.ravel().tolist()
    if sorted((len(factors), len(sizes or ()))) != [0, len(chosen)]:
        raise ShapeError(
            f"either scales or sizes must have {len(chosen)} numbers for an input of shape "
            f"{x.shape}, but they are {factors} and {sizes or []}"
        )
    old = [x.shape[axis] for axis in chosen]
    return dict(
        zip(chosen, _by_sizes(old, sizes, policy) if sizes else map(_by_scale, old, factors))
    )


def _repeated(x: Array, plan: dict[int, _Axis]) -> Array | None:
    """Images under whole scales, which have a kernel of their own."""
    scales = [plan[axis].whole_scale if axis in plan else 1 for axis in range(x.ndim)]
    if x.dtype in dtypes.FLOAT and 3 <= x.ndim <= 5 and scales[:2] == [1, 1] and all(scales):
        return F.interpolate(x, scale_factor=scales[2:])
    return None


@table("Resize", since=11)
def _resize(
    x: Array,
    roi: Buffer | None = None,
    scales: Known | None = None,
    sizes: Ints | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Array:
    coordinates, cubic = coordinate_transformation_mode, cubic_coeff_a if mode == "cubic" else None
    plan = _plan(x, axes, scales, sizes, keep_aspect_ratio_policy)
    repeats = mode == "nearest" and (coordinates, nearest_mode) in _REPEATING
    if repeats and (repeated := _repeated(x, plan)) is not None:
        return repeated
    crops = coordinates == "tf_crop_and_resize"
    if crops and (roi is None or roi.shape != (2 * len(plan),)):
        raise ShapeError(f"tf_crop_and_resize needs a roi of {2 * len(plan)} numbers")
    regions: Any = cast(roi, dtypes.float64).reshape(2, -1).T if crops else [(0, 1)] * len(plan)
    y = x if mode == "nearest" else cast(x, dtypes.promote_pair(x.dtype, dtypes.float32))
    outside = rb.asarray(False)
    for (axis, along), region in zip(plan.items(), regions):
        if along.whole_scale == 1 and not crops:
            continue
        sources = _sources(along, coordinates, (region[0], region[1]))
        if mode == "nearest":
            y = _taken(y, axis, _nearest(sources, nearest_mode))
        else:
            y = _blended(y, axis, sources, cubic, _stretch(along, antialias), exclude_outside)
        if crops:
            outside = outside | _column((sources < 0) | (sources > along.size - 1), y, axis)
    y = rb.where(outside, cast(extrapolation_value, y.dtype), y) if crops else y
    return cast(y if x.dtype in dtypes.FLOAT or mode == "nearest" else rb.round(y), x.dtype)


def _stretch(axis: _Axis, antialias: int) -> float:
    if not antialias or axis.whole_scale:
        return 1.0
    fixed = isinstance(axis.up, int) and isinstance(axis.down, int)
    refuse_unless(fixed, "antialias with a scale that depends on a named size")
    return max(axis.down / max(axis.up, 1), 1.0)


@table("Upsample Resize")
def _upsample(x: Array, scales: Known, *, mode: Literal["nearest", "linear"] = "nearest") -> Array:
    """Before opset 11. As in ONNX Runtime, "nearest" rounds up along an axis that shrinks."""
    shrinking = np.where(scales < 1, scales, 1)
    if mode == "nearest" and (scales < 1).any():
        x = _resize(x, None, shrinking, nearest_mode="ceil", **_ASYMMETRIC)
        scales = scales / shrinking
    return _resize(x, None, scales, mode=mode, nearest_mode="floor", **_ASYMMETRIC)
