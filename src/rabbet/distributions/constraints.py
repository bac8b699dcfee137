"""The sets in which parameters and values must lie. None of them holds NaN."""

import math
from collections.abc import Callable
from typing import NamedTuple

from rabbet import arrays as rb
from rabbet.arrays import Array

_SLACK = 1e-4  # for the roundings of float32, in what should be equal


class Constraint(NamedTuple):
    words: str  # what follows "must"
    holds: Callable[[Array], Array]


def _is_symmetric(x: Array) -> Array:
    root = rb.sqrt(abs(diagonal(x)))
    return abs(x - x.mT) <= _SLACK * root[..., None] * root[..., None, :]


def diagonal(x: Array) -> Array:
    return x.diagonal(0, -2, -1)


real = Constraint("not be NaN", lambda x: ~rb.isnan(x))
finite = Constraint("be finite", rb.isfinite)
positive = Constraint("be positive and finite", lambda x: (x > 0) & (x < math.inf))
nonnegative = Constraint("be finite and not negative", lambda x: (x >= 0) & (x < math.inf))
unit_interval = Constraint("be from 0 to 1", lambda x: (x >= 0) & (x <= 1))
boolean = Constraint("be 0 or 1", lambda x: (x == 0) | (x == 1))
count = Constraint(
    "be a whole number that is not negative", lambda x: nonnegative.holds(x) & (rb.floor(x) == x)
)
simplex = Constraint(
    "sum to 1 along its last axis, and not be negative",
    lambda x: (x >= 0) & (abs(x.sum(-1, keepdims=True) - 1) < _SLACK),
)
weights = Constraint(
    "not be negative, and have a positive and finite sum along its last axis",
    lambda x: (x >= 0) & positive.holds(x.sum(-1, keepdims=True)),
)
log_weights = Constraint(
    "have no NaN or +inf, and in each row something above -inf", lambda x: rb.isfinite(x.max(-1))
)
symmetric = Constraint("be symmetric and finite", _is_symmetric)
lower_cholesky = Constraint(
    "be lower triangular and finite, with a positive diagonal",
    lambda x: (rb.triu(x, k=1) == 0) & rb.isfinite(x) & (diagonal(x)[..., None] > 0),
)
