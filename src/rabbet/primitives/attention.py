"""Attention and its gradient, as operations that never hold a whole table of scores.

With any leading axes, L queries of H heads and S keys of G heads, where G divides H:

    attention(q, k, v, *extras) -> out, peak, share
    attention_backward(q, k, v, g, peak, share, delta, *extras) -> dq, dk, dv

    q (L, H, D)    k (S, G, D)    v (S, G, E)    out and g (L, H, E)    peak, share, delta (H, L)

Heads come after positions, so that splitting a layer's output into heads, and merging them again,
moves nothing. A query's weight on a key is exp(score - peak) * share: two numbers, since their
logarithmic sum would lose the share beside a mask of -1e9. A query that sees no key has share 0.
`delta` is the sum of g * out over E. All three are float32 for the half types.

The parameters are `scale`, and `causal`, which hides key j from query i where j > i. The extras are
    mask (H, L, S), if there is one: bool, and true where a key is seen, or floats added to scores;
    seeds and limits (H, L), uint32, under dropout: a weight becomes zero, and the others stay as
    they are, where `noise` of its row's seed and its key's number is below the row's limit.
"""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from rabbet.base import dtypes
from rabbet.base.errors import ShapeError
from rabbet.base.sizes import Dim, Shape, product
from rabbet.graph.nodes import Application, Cost, Primitive
from rabbet.graph.values import Type, Value
from rabbet.primitives import elementwise as ew
from rabbet.primitives import shapes
from rabbet.primitives.composite import reference_of
from rabbet.primitives.matmul import matmul
from rabbet.primitives.pointwise import astype, where, widened
from rabbet.primitives.reductions import reduce_max, reduce_sum
from rabbet.primitives.shapes import matrix_transpose, move_axis, one_dtype, reshaped, unreduced
from rabbet.primitives.tape import or_zeros

T = TypeVar("T")


class Extras(NamedTuple, Generic[T]):
    mask: T | None
    dropout: tuple[T, T] | None  # seeds and limits


def split_extras(extras: Sequence[T]) -> Extras[T]:
    dropout = (extras[-2], extras[-1]) if len(extras) >= 2 else None
    return Extras(extras[0] if len(extras) % 2 else None, dropout)


def noise(seed: T, key: T, shift_right: Callable[[Any, int], Any]) -> T:
    """Evenly spread uint32s, of values or of registers: MurmurHash3's finaliser of a Weyl sequence.

    The seeds come from the generator. Its cipher for every weight would cost more than attention.
    """
    x: Any = key
    x = x * 0x9E3779B9 + seed
    for distance, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = (x ^ shift_right(x, distance)) * factor
    return x


def lowest_peak(dtype: dtypes.DType) -> float:
    """Peaks start here, so that no -inf is ever taken from another."""
    return float(np.finfo(dtype).min)


def swap_heads(x: Value) -> Value:
    """Between (..., length, heads, depth) and (..., heads, length, depth)."""
    return move_axis(x, x.ndim - 2, x.ndim - 3)


def repeat_heads(x: Value, heads: Dim) -> Value:
    """(..., G, S, D) with each head repeated, to make `heads`."""
    *batch, groups, length, depth = x.shape
    if groups == heads:
        return x
    spread = unreduced(x, (x.ndim - 2,), (*batch, groups, heads // groups, length, depth))
    return reshaped(spread, (*batch, heads, length, depth))


def _matrices(*operands: Value) -> list[Value]:
    """Each as a wide matrix for every head of the first."""
    return [repeat_heads(swap_heads(widened(x)), operands[0].shape[-2]) for x in operands]


def _like(x: Value, operand: Value) -> Value:
    """The transpose of `_matrices`."""
    (*batch, heads, length, depth), groups = x.shape, operand.shape[-2]
    if groups != heads:
        grouped = reshaped(x, (*batch, groups, heads // groups, length, depth))
        x = reduce_sum(grouped, axes=(len(batch) + 1,))
    return astype(swap_heads(x), operand.dtype)


def _row_sums(x: Value) -> Value:
    return reduce_sum(x, axes=(x.ndim - 1,))


def _dots(a: Value, b: Value) -> Value:
    return matmul(a, matrix_transpose(b))


def _over_queries(table: Value, x: Value) -> Value:
    return matmul(matrix_transpose(table), x)


def _scores(q: Value, k: Value, extras: Sequence[Value], scale: float, causal: bool) -> Value:
    scores, mask = _dots(q * scale, k), split_extras(extras).mask
    if mask is not None:
        hides = mask.dtype == dtypes.bool_
        scores = where(mask, scores, -np.inf) if hides else scores + astype(mask, scores.dtype)
    if causal:
        query, key = (shapes.positions(scores.shape[-2:], axis) for axis in (0, 1))
        scores = where(key <= query, scores, -np.inf)
    return scores


def _kept(table: Value, extras: Sequence[Value]) -> Value:
    dropout = split_extras(extras).dropout
    if dropout is None:
        return table
    seeds, limits = map(shapes.as_column, dropout)
    keys = astype(shapes.iota(size=table.shape[-1]), dtypes.uint32)
    return where(noise(seeds, keys, ew.right_shift) < limits, 0, table)


def _softmax(scores: Value) -> tuple[Value, Value, Value]:
    peak = shapes.full(scores.shape[:-1], lowest_peak(scores.dtype), scores.dtype)
    if scores.shape[-1] != 0:
        peak = ew.maximum(reduce_max(shapes.stop_gradient(scores), axes=(scores.ndim - 1,)), peak)
    raised = ew.exp(scores - shapes.as_column(peak))
    total = _row_sums(raised)
    share = where(ew.equal(total, 0), 0, 1 / total)
    return raised * shapes.as_column(share), peak, share


def attention_weights(q: Value, k: Value, *extras: Value, scale: float, causal: bool) -> Value:
    """The whole table (H, L, S) that `attention` applies to the values."""
    q, k = _matrices(q, k)
    return _kept(_softmax(_scores(q, k, extras, scale, causal))[0], extras)


def plain_attention(q: Value, k: Value, v: Value, *extras: Value, **params: Any) -> list[Value]:
    """`attention` in other primitives, with the whole table."""
    queries, keys, values = _matrices(q, k, v)
    weights, peak, share = _softmax(_scores(queries, keys, extras, **params))
    return [_like(matmul(_kept(weights, extras), values), q), peak, share]


class _Backward:
    """The tables of the backward pass."""

    def __init__(self, operands: Sequence[Value], params: dict[str, Any]) -> None:
        self.q, self.k, self.v, self.g = _matrices(*operands[:4])
        peak, share, delta = map(shapes.as_column, operands[4:7])
        self.extras = extras = operands[7:]
        self.raised = ew.exp(_scores(self.q, self.k, extras, **params) - peak)
        self.weights = self.raised * share
        self.kept = _kept(self.weights, extras)
        self.excess = _kept(_dots(self.g, self.v), extras) - delta
        self.of_scores = self.weights * self.excess


def plain_backward(*operands: Value, **params: Any) -> list[Value]:
    """`attention_backward` in other primitives, with whole tables."""
    t, scale = _Backward(operands, params), params["scale"]
    dq, dk = matmul(t.of_scores, t.k) * scale, _over_queries(t.of_scores, t.q) * scale
    return list(map(_like, (dq, dk, _over_queries(t.kept, t.g)), operands))


def _of_extras(extras: Sequence[Value], of_scores: Value | None) -> list[Value | None]:
    of_mask = [] if of_scores is None else [astype(of_scores, extras[0].dtype)]
    return [*of_mask, *[None] * (len(extras) - len(of_mask))]


def _gradient(
    step: Application, g: Value | None, _: Value | None, of_share: Value | None
) -> list[Any]:
    """Nothing depends on the choice of peaks, so they count as constants."""
    (q, k, v, *extras), (out, peak, share) = step.inputs, step.outputs
    g = or_zeros(g, out)
    delta = matrix_transpose(_row_sums(widened(g) * widened(out)))
    if of_share is not None:
        delta = delta + of_share * share
    operands = (q, k, v, g, peak, share, delta, *extras)
    of_inputs = attention_backward.bind(*operands, **step.params) if any(step.needs[:3]) else None
    of_scores = _Backward(operands, step.params).of_scores if any(step.needs[3:]) else None
    return [*(of_inputs or [None] * 3), *_of_extras(extras, of_scores)]


def _second_gradient(step: Application, *cotangents: Value | None) -> list[Value | None]:
    t, scale = _Backward(step.inputs, step.params), step.params["scale"]
    cq, ck, cv = _matrices(*map(or_zeros, cotangents, step.outputs))
    pull = (_dots(cq, t.k) + _dots(t.q, ck)) * scale  # the cotangent of `t.of_scores`
    of_weights = pull * t.excess + _kept(_dots(t.g, cv), t.extras)
    of_scores, of_dots = of_weights * t.weights, pull * t.kept
    matrices = (
        (matmul(of_scores, t.k) + matmul(t.of_scores, ck)) * scale,
        (_over_queries(of_scores, t.q) + _over_queries(t.of_scores, cq)) * scale,
        _over_queries(of_dots, t.g),
        matmul(of_dots, t.v) + matmul(t.kept, cv),
    )
    return [
        *map(_like, matrices, step.inputs),
        None,
        _row_sums(of_weights * t.raised),
        -_row_sums(pull * t.weights),
        *_of_extras(t.extras, of_scores if any(step.needs[7:]) else None),
    ]


def _infer(q: Type, k: Type, v: Type, *extras: Type, **_: Any) -> list[Type]:
    dtype, (*batch, queries, heads, depth) = one_dtype("attention", q, k, v), q.shape
    keys, groups = k.shape[-3:-1]
    rows = (*batch, heads, queries)
    wanted = [(*rows, keys)] * (len(extras) % 2) + [rows, rows] * (len(extras) // 2)
    fits = k.shape == (*batch, keys, groups, depth) and v.shape[:-1] == k.shape[:-1]
    if not fits or [x.shape for x in extras] != wanted:
        listed = ", ".join(str(x.shape) for x in (q, k, v, *extras))
        raise ShapeError(f"attention: the shapes {listed} do not fit together")
    statistic = Type(dtypes.accumulator(dtype), rows)
    return [Type(dtype, (*q.shape[:-1], v.shape[-1])), statistic, statistic]


def _infer_backward(*operands: Type, **_: Any) -> list[Type]:
    _infer(*operands[:3], *operands[7:])
    return [Type(x.dtype, x.shape) for x in operands[:3]]


def _primitive(
    name: str, infer: Any, plain: Any, gradient: Any, passes: tuple[int, int]
) -> Primitive:
    """Each score takes part in so many `passes` over the depth of keys, and over that of values."""

    def multiply_adds(q: Shape, k: Shape, v: Shape, *_: Shape) -> Dim:
        return product(q[:-1]) * k[-3] * (passes[0] * q[-1] + passes[1] * v[-1])

    reference, cost = reference_of(plain), Cost(multiply_adds=multiply_adds)
    return Primitive(name, infer, reference, gradient, batch="leading_axis", cost=cost, heavy=True)


attention = _primitive("attention", _infer, plain_attention, _gradient, (1, 1))
attention_backward = _primitive(
    "attention_backward", _infer_backward, plain_backward, _second_gradient, (3, 2)
)
