"""The rewrites that planning relies on, which therefore cannot be switched off."""

from functools import cache
from typing import Any

from rabbet.base import dtypes
from rabbet.base.sizes import Shape
from rabbet.graph.nodes import Primitive
from rabbet.graph.rewriting import Rule
from rabbet.graph.values import Value
from rabbet.primitives import elementwise as ew
from rabbet.primitives import shapes
from rabbet.primitives.agreement import conform
from rabbet.primitives.checks import require
from rabbet.primitives.composite import Composite, inline
from rabbet.primitives.fourier import fitted
from rabbet.primitives.matmul import matmul
from rabbet.primitives.pointwise import astype, where
from rabbet.primitives.reductions import (
    Cumulative,
    Reduction,
    argmax,
    argmin,
    reduce_max,
    reduce_min,
    reduce_sum,
)
from rabbet.primitives.shapes import broadcast_to, full, reshaped, unreduced


def unchanged(_: Primitive, *operands: Value, **__: Any) -> tuple[Value, ...]:
    return operands


def _trivial_reduction(primitive: Reduction, x: Value, axes: tuple[int, ...]) -> Value | None:
    shape = shapes.without(x.shape, axes)
    if any(x.shape[axis] == 0 for axis in axes):
        return full(shape, primitive.neutral(x.dtype), x.dtype)
    if any(x.shape[axis] != 1 for axis in axes):
        return None
    # A sum starts from 0.0, so that of -0.0 alone is 0.0.
    signed_zeros = primitive is reduce_sum and x.dtype in dtypes.INEXACT
    return reshaped(x + 0 if signed_zeros else x, shape)


def _trivial_run(_: Primitive, x: Value, axis: int, reverse: bool) -> Value | None:
    return x if x.shape[axis] in (0, 1) else None


def _first_extreme(primitive: Primitive, x: Value, axis: int) -> Value | None:
    if x.dtype in dtypes.COMPLEX:
        return None
    extreme = (reduce_max if primitive is argmax else reduce_min)(x, axes=(axis,))
    found = ew.equal(x, unreduced(extreme, (axis,), x.shape))
    if x.dtype in dtypes.FLOAT:
        found = found | ew.isnan(x)
    return reduce_min(where(found, shapes.positions(x.shape, axis), 2**63 - 1), axes=(axis,))


def sum_of_products(a: Value, b: Value) -> Value:
    """A matmul as elementwise work and a sum, which fuse with their neighbours."""
    (*batch, m, k), n = a.shape, b.shape[-1]
    whole, wide = (*batch, m, k, n), dtypes.accumulator(a.dtype)
    left = broadcast_to(reshaped(astype(a, wide), (*batch, m, k, 1)), whole)
    right = broadcast_to(reshaped(astype(b, wide), (*batch, 1, k, n)), whole)
    return astype(reduce_sum(left * right, axes=(len(batch) + 1,)), a.dtype)


def _exact_matmul(_: Primitive, a: Value, b: Value) -> Value | None:
    plain = a.dtype in dtypes.INTEGER | dtypes.BOOL or a.shape[-1] == 0
    return sum_of_products(a, b) if plain else None


def _checked_sizes(_: Primitive, x: Value, shape: Shape, message: str, **__: object) -> Value:
    """A check may run after the work that it guards, so that work reads x cut or padded to fit."""
    for axis, (size, wanted) in enumerate(zip(x.shape, shape)):
        if size != wanted:
            gap = shapes.size_value(size=size - wanted)
            require(ew.equal(gap, 0), message=message, of_sizes=True)
            x = fitted(x, axis, wanted)
    return x


@cache
def required(primitive: Primitive) -> list[Rule]:
    if isinstance(primitive, Composite):
        return [inline]
    if isinstance(primitive, Reduction):
        return [_trivial_reduction]
    if isinstance(primitive, Cumulative):
        return [_trivial_run]
    if primitive in (shapes.identity, shapes.copy, shapes.stop_gradient):
        return [unchanged]
    if primitive is conform:
        return [_checked_sizes]
    if primitive in (argmax, argmin):
        return [_first_extreme]
    return [_exact_matmul] if primitive is matmul else []
