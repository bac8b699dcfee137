"""Limits on the size of gradients."""

import functools
import math
from typing import Any

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.base import trees
from rabbet.base.dtypes import accumulator
from rabbet.base.errors import SettingError
from rabbet.optim.reach import entries, map_reached
from rabbet.transforms.autodiff.sparse import is_sparse


def widened(gradient: Any) -> Array:
    array = rb.asarray(gradient)
    return array.astype(accumulator(array.dtype), copy=False)


def _check_limit(name: str, limit: Any) -> None:
    if not isinstance(limit, Array) and not limit >= 0:
        raise SettingError(f"{name} must be 0 or more, not {limit}")


def _norm(leaves: list[Array], order: float) -> Array:
    if not leaves:
        return rb.zeros((), rb.float32)
    if order == math.inf:
        return functools.reduce(rb.maximum, [abs(leaf).max() for leaf in leaves])
    if order == 2:
        return rb.sqrt(functools.reduce(rb.add, [(abs(g) * abs(g)).sum() for g in leaves]))
    return functools.reduce(rb.add, [(abs(leaf) ** order).sum() for leaf in leaves]) ** (1 / order)


def clip_grad_norm(grads: Any, max_norm: Any, norm_type: float = 2.0) -> tuple[Any, Array]:
    """The gradients, scaled down so that their joint norm is at most `max_norm`, and that norm
    as it was. `grads` is any tree of arrays.
    """
    _check_limit("max_norm", max_norm)
    if not float(norm_type) > 0:
        raise SettingError(f"norm_type must be above 0, not {norm_type}")
    leaves = [widened(entries(leaf)) for leaf in trees.leaves(grads)]
    norm = _norm([leaf for leaf in leaves if leaf.size], float(norm_type))
    factor = rb.minimum(rb.asarray(max_norm, norm.dtype) / (norm + 1e-6), 1)

    def scaled(gradient: Any) -> Array:
        wide = widened(gradient)
        return (wide * factor.astype(wide.dtype)).astype(rb.asarray(gradient).dtype, copy=False)

    return map_reached(scaled, grads), norm


def clip_grad_value(grads: Any, clip_value: Any) -> Any:
    """The gradients, with each element held within ±`clip_value`."""
    _check_limit("clip_value", clip_value)

    def clipped(gradient: Any) -> Array:
        if is_sparse(gradient):
            return gradient.with_values(clipped(gradient.coalesced()))
        limit = rb.asarray(clip_value, rb.asarray(gradient).dtype)
        return rb.clip(gradient, -limit, limit)

    return trees.map_leaves(clipped, grads)
