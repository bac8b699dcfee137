"""Reductions over axes, running sums and products, and the positions of extremes."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from rabbet.base import dtypes
from rabbet.base.dtypes import DType
from rabbet.base.errors import ShapeError
from rabbet.base.sizes import Shape, least, product
from rabbet.graph.nodes import Application, Primitive
from rabbet.graph.values import Type, Value
from rabbet.primitives import elementwise as ew
from rabbet.primitives import shapes
from rabbet.primitives.pointwise import Elementwise, astype, chain, where
from rabbet.primitives.shapes import unreduced

SMALL = 4096  # sums of more elements may accumulate in a wider dtype


def _without(name: str, shape: Shape, axes: Sequence[int], may_be_empty: bool) -> Shape:
    if not may_be_empty and any(shape[axis] == 0 for axis in axes):
        raise ShapeError(f"{name}: an array of shape {shape} has no elements along axes {axes}")
    return shapes.without(shape, axes)


class Reduction(Primitive):
    """`combine` over the sorted `axes`, which the result lacks. It keeps the operand's dtype."""

    def __init__(self, name: str, combine: Elementwise, gradient: Callable[..., Any]) -> None:
        super().__init__(name, self._infer, self._compute, gradient, batch="leading_axis")
        self.combine, self.ufunc = combine, cast(np.ufunc, combine.function)

    def neutral(self, dtype: DType) -> Any:
        """The number that `combine` leaves anything unchanged by."""
        if self.combine in (ew.add, ew.multiply):
            return int(self.combine is ew.multiply)
        if dtype in dtypes.INTEGER:
            ends: Any = (np.iinfo(dtype).min, np.iinfo(dtype).max)
        else:
            ends = (False, True) if dtype == dtypes.bool_ else (-np.inf, np.inf)
        return ends[self.combine is ew.minimum]

    def _infer(self, x: Type, axes: tuple[int, ...]) -> Type:
        name = self.name.removeprefix("reduce_")
        return Type(x.dtype, _without(name, x.shape, axes, self.combine in (ew.add, ew.multiply)))

    def may_widen(self, dtype: DType) -> bool:
        """Whether more than `SMALL` elements may be reduced in a wider dtype than fewer are."""
        return self.ufunc is np.add and dtypes.accumulator(dtype) == dtypes.float32

    def _compute(self, x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
        wide, ufunc = dtypes.accumulator(x.dtype), self.ufunc
        if x.size > SMALL and self.may_widen(x.dtype):
            # NumPy sums pairwise along the densest axis only; along others the error would grow.
            pairwise = x.flags.c_contiguous and axes == tuple(range(x.ndim - len(axes), x.ndim))
            if not pairwise and product(x.shape[axis] for axis in axes) > 1024:
                wide = dtypes.float64
        result = ufunc.reduce(dtypes.widened(x), axes, wide)
        return dtypes.convert(np.asarray(result), x.dtype)


def _extreme_gradient(step: Application, g: Value) -> list[Value]:
    """Equal shares for the elements that tie."""
    (x,), axes = step.inputs, step.params["axes"]
    chosen = ew.equal(x, unreduced(step.outputs[0], axes, x.shape))
    wide = dtypes.accumulator(x.dtype)
    count = reduce_sum(astype(chosen, wide), axes=axes)
    share = astype(astype(g, wide) / ew.maximum(count, 1), x.dtype)
    return [where(chosen, unreduced(share, axes, x.shape), 0)]


def _shift(x: Value, axis: int, fill: int, backward: bool, distance: int = 1) -> Value:
    """x moved `distance` places along an axis, with `fill` in the places that this opens."""
    gap = least(distance, x.shape[axis])
    rest = shapes.slice_axis(x, axis, gap if backward else 0, x.shape[axis] - gap)
    edge = shapes.full(shapes.resized(x.shape, axis, gap), fill, x.dtype)
    return shapes.concat(*((rest, edge) if backward else (edge, rest)), axis=axis)


def _product_gradient(step: Application, g: Value) -> list[Value]:
    """The product of the others, from running products: dividing would fail at zeros."""
    (x,), axes = step.inputs, step.params["axes"]
    order = [axis for axis in range(x.ndim) if axis not in axes] + list(axes)
    moved = shapes.permuted(x, order)
    rows = shapes.reshaped(moved, (*g.shape, product(moved.shape[g.ndim :])))
    before, after = (
        cumulative_prod(_shift(rows, g.ndim, 1, reverse), axis=g.ndim, reverse=reverse)
        for reverse in (False, True)
    )
    others = shapes.reshaped(before * after, moved.shape)
    return [
        chain(unreduced(g, axes, x.shape), shapes.permuted(others, shapes.inverse_order(order)))
    ]


reduce_sum = Reduction(
    "reduce_sum", ew.add, lambda step, g: [unreduced(g, step.params["axes"], step.inputs[0].shape)]
)
reduce_prod = Reduction("reduce_prod", ew.multiply, _product_gradient)
reduce_max = Reduction("reduce_max", ew.maximum, _extreme_gradient)
reduce_min = Reduction("reduce_min", ew.minimum, _extreme_gradient)


class Cumulative(Primitive):
    """The running `combine` along `axis`, from its end if `reverse`."""

    def __init__(self, name: str, combine: Elementwise, gradient: Callable[..., Any]) -> None:
        super().__init__(name, shapes.like_first, self._compute, gradient, batch="leading_axis")
        self.combine = combine

    def _compute(self, x: np.ndarray, axis: int, reverse: bool) -> np.ndarray:
        if reverse:
            return np.flip(self._compute(np.flip(x, axis), axis, False), axis)
        wide = dtypes.accumulator(x.dtype)
        ufunc: Any = self.combine.function
        return dtypes.convert(ufunc.accumulate(dtypes.widened(x), axis, wide), x.dtype)


def _running_product_gradient(step: Application, g: Value) -> list[Value]:
    """With t[i] = g[i] + x[i + 1] t[i + 1], found by doubling, it is y[i - 1] t[i]."""
    (x,), axis, reverse = step.inputs, step.params["axis"], step.params["reverse"]
    if not isinstance(length := x.shape[axis], int):
        return [_divided_gradient(x, step.outputs[0], g, axis, reverse)]
    factor, distance = _shift(x, axis, 1, not reverse), 1
    while distance < length:
        g = g + chain(_shift(g, axis, 0, not reverse, distance), factor)
        factor = factor * _shift(factor, axis, 1, not reverse, distance)
        distance *= 2
    return [chain(g, _shift(step.outputs[0], axis, 1, reverse))]


def _divided_gradient(x: Value, y: Value, g: Value, axis: int, reverse: bool) -> Value:
    """For a named size, which Python cannot double up to. Past the first zero nothing counts."""
    zero = ew.equal(x, 0)
    zeros = cumulative_sum(astype(zero, dtypes.int64), axis=axis, reverse=reverse)
    first = zero & ew.equal(zeros, 1)
    beyond = cumulative_prod(where(first, 1, x), axis=axis, reverse=reverse)
    usual, at_zero = (
        cumulative_sum(chain(g, products), axis=axis, reverse=not reverse)
        for products in (y, beyond)
    )
    return where(ew.equal(zeros, 0), usual / where(zero, 1, x), where(first, at_zero, 0))


cumulative_sum: Cumulative = Cumulative(
    "cumulative_sum",
    ew.add,
    lambda step, g: [
        cumulative_sum(g, axis=step.params["axis"], reverse=not step.params["reverse"])
    ],
)
cumulative_prod = Cumulative("cumulative_prod", ew.multiply, _running_product_gradient)


def _position_of(name: str, find: Callable[..., Any]) -> Primitive:
    """The first extreme along `axis`; a NaN counts as the extreme."""
    return Primitive(
        name,
        lambda x, axis: Type(dtypes.int64, _without(name, x.shape, (axis,), False)),
        lambda x, axis: find(dtypes.widened(x), axis),
        batch="leading_axis",
    )


argmax = _position_of("argmax", np.ndarray.argmax)
argmin = _position_of("argmin", np.ndarray.argmin)
