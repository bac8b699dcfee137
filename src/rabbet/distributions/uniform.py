"""The uniform distribution on an interval."""

import math
from typing import Any

from rabbet import arrays as rb
from rabbet.arrays import Array, random
from rabbet.distributions import constraints, draws
from rabbet.distributions.constraints import Constraint
from rabbet.distributions.family import Family


class Uniform(Family):
    """Equally likely numbers from `low` to `high`. Rounding may give `high` itself, which is in."""

    has_rsample = True
    low: Array
    high: Array

    def __init__(self, low: Any, high: Any, validate_args: bool | None = None) -> None:
        self._hold(validate_args, low=(low, constraints.finite), high=(high, constraints.finite))
        self._check("high - low", self.high - self.low, constraints.positive)

    @property
    def mean(self) -> Array:
        return self.low / 2 + self.high / 2

    @property
    def variance(self) -> Array:
        return (self.high - self.low) ** 2 / 12

    def rsample(self, sample_shape: Any = ()) -> Array:
        unit = random.random(self._extended_shape(sample_shape), self.low.dtype)
        return self._icdf(draws.beside(self.low, unit))

    def _log_prob(self, value: Array) -> Array:
        inside = Constraint("be from low to high", lambda x: (x >= self.low) & (x <= self.high))
        self._check("the value given to log_prob", value, inside)
        outside = rb.where(rb.isnan(value), value, -math.inf)
        return rb.where(inside.holds(value), -self._entropy(), outside)

    def _cdf(self, value: Array) -> Array:
        return rb.clip((value - self.low) / (self.high - self.low), 0, 1)

    def _icdf(self, value: Array) -> Array:
        point = self.low + value * (self.high - self.low)
        return rb.where(point > self.high, self.high, point)

    def _entropy(self) -> Array:
        return rb.log(self.high - self.low)
