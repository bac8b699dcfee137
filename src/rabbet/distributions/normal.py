"""The normal distribution, and that of its exponential."""

import math
from typing import Any

from rabbet import arrays as rb
from rabbet import special
from rabbet.arrays import Array
from rabbet.distributions import constraints, draws
from rabbet.distributions.family import Family

LOG_ROOT_TAU = math.log(2 * math.pi) / 2


class _Gaussian(Family):
    has_rsample = True
    loc: Array
    scale: Array

    def __init__(self, loc: Any, scale: Any, validate_args: bool | None = None) -> None:
        self._hold(
            validate_args, loc=(loc, constraints.finite), scale=(scale, constraints.positive)
        )

    def rsample(self, sample_shape: Any = ()) -> Array:
        noise = draws.normal(self.loc, self._extended_shape(sample_shape))
        return self.loc + noise * self.scale

    def _log_prob(self, value: Array) -> Array:
        z = (value - self.loc) / self.scale
        return z * z * -0.5 - (rb.log(self.scale) + LOG_ROOT_TAU)

    def _cdf(self, value: Array) -> Array:
        return special.ndtr((value - self.loc) / self.scale)

    def _icdf(self, value: Array) -> Array:
        return self.loc + special.ndtri(value) * self.scale

    def _entropy(self) -> Array:
        return rb.log(self.scale) + (LOG_ROOT_TAU + 0.5)


class Normal(_Gaussian):
    """The normal distribution with mean `loc` and standard deviation `scale`."""

    @property
    def mean(self) -> Array:
        return self.loc.copy()

    @property
    def mode(self) -> Array:
        return self.loc.copy()

    @property
    def variance(self) -> Array:
        return self.scale * self.scale

    @property
    def stddev(self) -> Array:
        return self.scale.copy()


class LogNormal(_Gaussian):
    """The distribution of `exp(x)`, where x is `Normal(loc, scale)`."""

    _SUPPORT = constraints.positive

    @property
    def mean(self) -> Array:
        return rb.exp(self.loc + self.scale**2 / 2)

    @property
    def mode(self) -> Array:
        return rb.exp(self.loc - self.scale**2)

    @property
    def variance(self) -> Array:
        return rb.expm1(self.scale**2) * rb.exp(2 * self.loc + self.scale**2)

    def rsample(self, sample_shape: Any = ()) -> Array:
        return rb.exp(super().rsample(sample_shape))

    def _log_prob(self, value: Array) -> Array:
        logarithm = rb.log(value)
        return super()._log_prob(logarithm) - logarithm

    def _cdf(self, value: Array) -> Array:
        return rb.where(value <= 0, 0, super()._cdf(rb.log(value)))

    def _icdf(self, value: Array) -> Array:
        return rb.exp(super()._icdf(value))

    def _entropy(self) -> Array:
        return super()._entropy() + self.loc
