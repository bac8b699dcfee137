"""Scaled dot-product attention."""

from collections.abc import Callable
from typing import Any

from rabbet.arrays import random
from rabbet.arrays.convert import as_value, promoted
from rabbet.arrays.core import Array, wrap
from rabbet.arrays.devices import alongside
from rabbet.arrays.fast_path import fast
from rabbet.base import dtypes
from rabbet.base.errors import DTypeError, ShapeError
from rabbet.base.sizes import Dim, Shape
from rabbet.graph.values import Value
from rabbet.nn.functional.operands import beside, check_fraction, floating, is_zero
from rabbet.primitives import elementwise as ew
from rabbet.primitives.agreement import agreeing
from rabbet.primitives.attention import attention, attention_weights, repeat_heads, swap_heads
from rabbet.primitives.neural import counted
from rabbet.primitives.pointwise import astype, where, widened
from rabbet.primitives.shapes import broadcast_to, common_shape, reshaped, stop_gradient

_NAME = "scaled_dot_product_attention"


@fast()
def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Array:
    """softmax(query @ key.mT * scale + attn_mask) @ value, in memory linear in the lengths.

    The shapes are (..., L, D), (..., S, D) and (..., S, E), and `scale` defaults to 1 / sqrt(D).
    A bool mask is true where a key is seen. `is_causal` hides key j from query i where j > i, on
    top of any mask. A query that sees no key gives zeros. With `enable_gqa`, each head (axis -3)
    of the keys and values serves a run of the query's heads.
    """
    return attend(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)[0]


def attend(
    query: Any,
    key: Any,
    value: Any,
    mask: Any,
    dropout_p: Any,
    causal: bool,
    scale: Any = None,
    grouped: bool = False,
) -> tuple[Array, Callable[[], Array]]:
    """Attention, and a function that gives the weights that it used."""
    check_fraction(_NAME, "dropout_p", dropout_p)
    q, k, v = (floating(_NAME, wrap(x)) for x in promoted(query, key, value))
    if min(k.ndim, v.ndim) > 1:
        k, v = agreeing(_NAME, (k, -2), (v, -2))
    lead = _leading_shape(q.shape, k.shape, v.shape, grouped)
    table = (*lead, q.shape[-2], k.shape[-2])
    extras = [] if mask is None else [_mask(mask, table)]
    if not is_zero(dropout_p):
        extras += [alongside(x, q) for x in _dropout(dropout_p, table[:-1])]
    q, factor = _scaled(q, scale)
    # Heads are stored after positions, which a lone leading axis is unlikely to want.
    axes = lead if len(lead) > 1 or grouped else (*lead, 1)
    extras = [reshaped(x, (*axes, *x.shape[len(lead) :])) for x in extras]
    groups = _groups(k, v, lead) if axes is lead else 1
    q, k, v = (
        _by_head(x, lead, (*axes[:-1], n)) for x, n in ((q, axes[-1]), (k, groups), (v, groups))
    )
    params: dict[str, Any] = {"scale": factor, "causal": bool(causal)}

    def finished(x: Value) -> Array:
        if not is_zero(dropout_p):
            left = 1 - beside(widened(x), dropout_p)
            x = widened(x) * where(left > 0, 1 / left, 0)
        return wrap(reshaped(astype(x, q.dtype), (*lead, *x.shape[-2:])))

    out = swap_heads(attention.bind(q, k, v, *extras, **params)[0])
    return finished(out), lambda: finished(attention_weights(q, k, *extras, **params))


def _leading_shape(q: Shape, k: Shape, v: Shape, grouped: bool) -> Shape:
    def refuse(problem: str) -> ShapeError:
        return ShapeError(f"{_NAME}: {problem}. The query has shape {q}, key {k} and value {v}.")

    if min(map(len, (q, k, v))) < 2 + grouped:
        raise refuse(f"each input needs the axes (..., {'heads, ' * grouped}length, features)")
    if q[-1] != k[-1]:
        raise refuse(f"queries have {q[-1]} features but keys have {k[-1]}")
    if k[-2] != v[-2]:
        raise refuse(f"there are {k[-2]} keys but {v[-2]} values")
    if grouped and any(x[-3] != q[-3] and (x[-3] == 0 or q[-3] % x[-3] != 0) for x in (k, v)):
        raise refuse("the numbers of heads of key and value must divide the query's")
    others = [(*x[:-3], 1) if grouped else x[:-2] for x in (k, v)]
    try:
        return common_shape(_NAME, q[:-2], *others)
    except ShapeError:
        hint = "" if grouped else " (for fewer heads of keys than of queries, set enable_gqa)"
        raise refuse(f"the leading axes do not broadcast{hint}") from None


def _groups(k: Value, v: Value, lead: Shape) -> Dim:
    counts = {x.shape[-3] if x.ndim > 2 else 1 for x in (k, v)}
    return counts.pop() if len(counts) == 1 else lead[-1]


def _by_head(x: Value, lead: Shape, axes: Shape) -> Value:
    """The operand with the leading `axes`, of which the last, the heads, goes behind positions."""
    if len(axes) > len(lead):
        x = reshaped(x, (*x.shape[:-2], 1, *x.shape[-2:]))
    elif x.ndim > 2 and x.shape[-3] != 1:
        x = repeat_heads(x, axes[-1])
    return swap_heads(broadcast_to(x, (*axes, *x.shape[-2:])))


def _scaled(q: Value, scale: Any) -> tuple[Value, float]:
    """The queries and a constant factor. One that is known only at run time goes into them."""
    depth, wide = q.shape[-1], dtypes.accumulator(q.dtype)
    if scale is None and isinstance(depth, int):
        return q, max(depth, 1) ** -0.5
    if scale is None:
        factor = 1 / ew.sqrt(counted(depth, wide))
    elif isinstance(scale, Array):
        factor = astype(as_value(scale), wide)
        if factor.shape != ():
            raise ShapeError(f"{_NAME}: scale must be one number, not of shape {factor.shape}")
    else:
        return q, float(scale)
    return astype(widened(q) * factor, q.dtype), 1.0


def _mask(mask: Any, table: Shape) -> Value:
    value = as_value(mask)
    if value.dtype not in dtypes.FLOAT | dtypes.BOOL:
        raise DTypeError(
            f"{_NAME}: the mask is {value.dtype}, but must be bool (true where a key is seen) or "
            "floating (added to the scores). For ones and zeros, give `mask != 0`."
        )
    try:
        return broadcast_to(value, table)
    except ShapeError:
        raise ShapeError(
            f"{_NAME}: a mask of shape {value.shape} does not broadcast to the scores' shape "
            f"{table}. One over each example's keys is `mask[:, None, None, :]`."
        ) from None


def _dropout(p: Any, rows: Shape) -> list[Value]:
    seeds = as_value(random.integers(2**32, size=rows, dtype=dtypes.uint32))
    chance = astype(stop_gradient(as_value(p)), dtypes.float32)
    return [seeds, broadcast_to(astype(chance * 2.0**32, dtypes.uint32), rows)]
