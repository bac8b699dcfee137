"""The gamma distribution, and those whose draws are made of its draws."""

import math
from typing import Any

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.distributions import constraints
from rabbet.distributions.constraints import positive
from rabbet.distributions.draws import above_zero, dirichlet, inside_unit, log_gamma, normal
from rabbet.distributions.family import Family, cast
from rabbet.special import betaln, digamma, expit, gammainc, gammaln, xlog1py, xlogy


class Gamma(Family):
    """The gamma distribution, whose mean is `concentration / rate`."""

    has_rsample = True
    _SUPPORT, _CANCELS = constraints.nonnegative, True
    concentration: Array
    rate: Array

    def __init__(self, concentration: Any, rate: Any, validate_args: bool | None = None) -> None:
        self._hold(validate_args, concentration=(concentration, positive), rate=(rate, positive))

    @property
    def mean(self) -> Array:
        return self.concentration / self.rate

    @property
    def mode(self) -> Array:
        return rb.maximum(self.concentration - 1, 0) / self.rate

    @property
    def variance(self) -> Array:
        return self.mean / self.rate

    def rsample(self, sample_shape: Any = ()) -> Array:
        standard = rb.exp(log_gamma(self.concentration, self._extended_shape(sample_shape)))
        return above_zero(standard / cast(self.rate, standard.dtype), self.rate.dtype)

    def _log_prob(self, value: Array) -> Array:
        a, rate = self.concentration, self.rate
        return xlogy(a - 1, value) - rate * value + (a * rb.log(rate) - gammaln(a))

    def _cdf(self, value: Array) -> Array:
        return gammainc(self.concentration, rb.where(value < 0, 0, value * self.rate))

    def _entropy(self) -> Array:
        a = self.concentration
        return a - rb.log(self.rate) + gammaln(a) + (1 - a) * digamma(a)


class Beta(Family):
    """Numbers from 0 to 1, with mean `concentration1 / (concentration1 + concentration0)`."""

    has_rsample = True
    _SUPPORT, _CANCELS = constraints.unit_interval, True
    concentration1: Array
    concentration0: Array

    def __init__(
        self, concentration1: Any, concentration0: Any, validate_args: bool | None = None
    ) -> None:
        self._hold(
            validate_args,
            concentration1=(concentration1, positive),
            concentration0=(concentration0, positive),
        )

    def _as_dirichlet(self) -> "Dirichlet":
        pair = rb.stack([self.concentration1, self.concentration0], -1)
        return Dirichlet(pair, validate_args=False)

    @property
    def mean(self) -> Array:
        return self.concentration1 / (self.concentration1 + self.concentration0)

    @property
    def mode(self) -> Array:
        return self._as_dirichlet().mode[..., 0]

    @property
    def variance(self) -> Array:
        total = self.concentration1 + self.concentration0
        return self.mean * (self.concentration0 / total) / (total + 1)

    def rsample(self, sample_shape: Any = ()) -> Array:
        shape = self._extended_shape(sample_shape)
        odds = log_gamma(self.concentration1, shape) - log_gamma(self.concentration0, shape)
        return inside_unit(expit(odds), self._first.dtype)

    def _log_prob(self, value: Array) -> Array:
        a, b = self.concentration1, self.concentration0
        return xlogy(a - 1, value) + xlog1py(b - 1, -value) - betaln(a, b)

    def _entropy(self) -> Array:
        return self._as_dirichlet()._entropy()


class Dirichlet(Family):
    """Shares that sum to 1 along the last axis, on average in proportion to `concentration`."""

    has_rsample = True
    _EVENT_AXES, _SUPPORT, _CANCELS = 1, constraints.simplex, True
    concentration: Array

    def __init__(self, concentration: Any, validate_args: bool | None = None) -> None:
        self._hold(validate_args, concentration=(concentration, positive))

    @property
    def _total(self) -> Array:
        return self.concentration.sum(-1, keepdims=True)

    @property
    def mean(self) -> Array:
        return self.concentration / self._total

    @property
    def mode(self) -> Array:
        a = self.concentration
        excess = rb.maximum(a - 1, 0)
        corner = rb.arange(a.shape[-1], device=a.device) == a.argmax(-1, keepdims=True)
        peak = excess / excess.sum(-1, keepdims=True)
        return rb.where((a < 1).all(-1, keepdims=True), corner, peak)

    @property
    def variance(self) -> Array:
        total = self._total
        return self.mean * ((total - self.concentration) / total) / (total + 1)

    def rsample(self, sample_shape: Any = ()) -> Array:
        return dirichlet(self.concentration, self._extended_shape(sample_shape))

    def _log_normalizer(self) -> Array:
        return gammaln(self.concentration).sum(-1) - gammaln(self.concentration.sum(-1))

    def _mean_logarithm(self) -> Array:
        return digamma(self.concentration) - digamma(self._total)

    def _log_prob(self, value: Array) -> Array:
        return xlogy(self.concentration - 1, value).sum(-1) - self._log_normalizer()

    def _entropy(self) -> Array:
        return self._log_normalizer() - ((self.concentration - 1) * self._mean_logarithm()).sum(-1)


class StudentT(Family):
    """Student's t distribution with `df` degrees of freedom, moved by `loc` and `scale`.

    The mean is NaN up to 1 degree, and the variance is infinite from there up to 2.
    """

    has_rsample = True
    _CANCELS = True
    df: Array
    loc: Array
    scale: Array

    def __init__(
        self, df: Any, loc: Any = 0.0, scale: Any = 1.0, validate_args: bool | None = None
    ) -> None:
        self._hold(
            validate_args, df=(df, positive), loc=(loc, constraints.finite), scale=(scale, positive)
        )

    @property
    def mean(self) -> Array:
        return rb.where(self.df > 1, self.loc, math.nan)

    @property
    def mode(self) -> Array:
        return self.loc.copy()

    @property
    def variance(self) -> Array:
        ratio = rb.where(self.df > 2, self.df / (self.df - 2), math.inf)
        return rb.where(self.df > 1, self.scale**2 * ratio, math.nan)

    def rsample(self, sample_shape: Any = ()) -> Array:
        shape, half = self._extended_shape(sample_shape), self.df / 2
        logarithm = log_gamma(half, shape)
        spread = rb.exp((rb.log(cast(half, logarithm.dtype)) - logarithm) / 2)
        noise = normal(half, shape)
        return self.loc + self.scale * noise * cast(spread, half.dtype)

    def _log_normalizer(self) -> Array:
        return rb.log(self.scale) + rb.log(self.df) / 2 + betaln(self.df / 2, 0.5)

    def _log_prob(self, value: Array) -> Array:
        z = (value - self.loc) / self.scale
        return (self.df + 1) * -0.5 * rb.log1p(z * z / self.df) - self._log_normalizer()

    def _entropy(self) -> Array:
        half = self.df / 2
        return self._log_normalizer() + (half + 0.5) * (digamma(half + 0.5) - digamma(half))
