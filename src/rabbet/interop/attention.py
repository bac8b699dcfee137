"""Attention that a model spells out as products and a softmax, on the attention kernel."""

import math
from collections.abc import Callable

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.base import dtypes
from rabbet.nn.functional.attention import attend


def blind_rows(mask: Array) -> Array:
    """A column that is true for each query that sees no key."""
    hidden = ~mask if mask.dtype == dtypes.bool_ else mask == -math.inf
    return rb.all(hidden[None] if not mask.ndim else hidden, -1, keepdims=True)


def attend_as_written(
    query: Array, key: Array, value: Array, mask: Array | None, dropout: float, scale: float
) -> tuple[Array, Callable[[], Array]]:
    """As `attend`, but the softmax of a row with every key hidden is NaN, and not zeros."""
    out, table = attend(query, key, value, mask, dropout, False, scale)
    return out if mask is None else rb.where(blind_rows(mask), math.nan, out), table
