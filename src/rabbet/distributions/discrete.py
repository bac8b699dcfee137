"""Distributions of whole numbers."""

import math
from typing import Any

from rabbet import arrays as rb
from rabbet import special
from rabbet.arrays import Array, random
from rabbet.arrays.convert import as_value
from rabbet.arrays.core import wrap
from rabbet.base import dtypes
from rabbet.base.sizes import Shape
from rabbet.distributions import constraints, draws
from rabbet.distributions.base import joint_shape
from rabbet.distributions.constraints import Constraint
from rabbet.distributions.family import Family, cast, one_of
from rabbet.primitives import neural

_MOST_SUMMED = 100  # the rate up to which the entropy is a sum, and from which it is a series
_ENTROPY_SERIES = (1 / 12, 1 / 24, 19 / 360, 9 / 80, 863 / 2520)


def weighted(chance: Array, logarithm: Array) -> Array:
    """Their product. What has no chance adds nothing to it or to its gradient."""
    return chance * rb.where((chance == 0) & ~rb.isfinite(logarithm), 0, logarithm)


class _Chances(Family):
    """It holds whichever of the two it was given, since each loses something of the other."""

    _probs: Array | None = None
    _logits: Array | None = None


class Bernoulli(_Chances):
    """1 with the chance `probs`, or `expit(logits)`, and otherwise 0. Draws are floats."""

    _SUPPORT = constraints.boolean

    def __init__(
        self, probs: Any = None, logits: Any = None, validate_args: bool | None = None
    ) -> None:
        if one_of("Bernoulli", probs=probs, logits=logits)[0] == "probs":
            self._hold(validate_args, _probs=(probs, constraints.unit_interval))
        else:
            self._hold(validate_args, _logits=(logits, constraints.real))

    @property
    def probs(self) -> Array:
        """The chance of a 1."""
        return special.expit(self._logits) if self._probs is None else self._probs.copy()

    @property
    def logits(self) -> Array:
        """The logarithm of the odds of a 1."""
        return special.logit(self._probs) if self._logits is None else self._logits.copy()

    def _outcomes(self) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        """For 0 and for 1: the chance, and its logarithm."""
        if (p := self._probs) is not None:
            return (1 - p, rb.log1p(-p)), (p, rb.log(p))
        zero, one = ((special.expit(x), special.log_expit(x)) for x in (-self._first, self._first))
        return zero, one

    @property
    def mean(self) -> Array:
        return self.probs

    @property
    def mode(self) -> Array:
        p = self.probs
        return rb.where(p == 0.5, math.nan, (p > 0.5).astype(p.dtype))

    @property
    def variance(self) -> Array:
        (q, _), (p, _) = self._outcomes()
        return p * q

    def sample(self, sample_shape: Any = ()) -> Array:
        # In float32 every chance would be rounded up to a multiple of 6e-8.
        unit = random.random(self._extended_shape(sample_shape), dtypes.float64)
        chance = self._in(dtypes.float64).probs
        return (draws.beside(chance, unit) < chance).astype(self._first.dtype)

    def _log_prob(self, value: Array) -> Array:
        (_, log_q), (_, log_p) = self._outcomes()
        return weighted(value, log_p) + weighted(1 - value, log_q)

    def _entropy(self) -> Array:
        zero, one = self._outcomes()
        return 0 - weighted(*zero) - weighted(*one)


class Categorical(_Chances):
    """An index along the last axis of `probs`, which need not sum to 1, or of `logits`.

    Draws are int64. A logit of -inf, like a chance of 0, rules its category out.
    """

    _EVENT_AXES = 1

    def __init__(
        self, probs: Any = None, logits: Any = None, validate_args: bool | None = None
    ) -> None:
        if one_of("Categorical", probs=probs, logits=logits)[0] == "probs":
            self._hold(validate_args, _probs=(probs, constraints.weights))
        else:
            self._hold(validate_args, _logits=(logits, constraints.log_weights))

    @property
    def event_shape(self) -> Shape:
        return ()

    @property
    def probs(self) -> Array:
        """The chances, which sum to 1."""
        if self._probs is None:
            return wrap(neural.softmax(as_value(self._logits), axis=len(self.batch_shape)))
        return self._probs / self._probs.sum(-1, keepdims=True)

    @property
    def logits(self) -> Array:
        """The logarithms of `probs`."""
        if self._logits is None:
            return rb.log(self.probs)
        return wrap(neural.log_softmax(as_value(self._logits), axis=len(self.batch_shape)))

    @property
    def mode(self) -> Array:
        return self._first.argmax(-1)

    def sample(self, sample_shape: Any = ()) -> Array:
        logits = rb.log(self._probs) if self._logits is None else self._logits
        return random.categorical(logits, self._extended_shape(sample_shape))

    def log_prob(self, value: Any) -> Array:
        (index, _), logits = self._value(value), self.logits
        count = logits.shape[-1]
        words = f"be a whole number from 0 and below {count}"
        among = Constraint(words, lambda x: (x >= 0) & (x < count) & (rb.floor(x) == x))
        self._check("the value given to log_prob", index, among)
        index = cast(index, dtypes.int64)
        index = rb.where(index < 0, count, index)  # which raises, and does not count from the end
        shape = joint_shape("Categorical", index.shape, self.batch_shape)
        logits = logits[(None,) * (len(shape) + 1 - logits.ndim)]
        return rb.take_along_axis(logits, rb.broadcast_to(index, shape)[..., None], -1)[..., 0]

    def _entropy(self) -> Array:
        return 0 - weighted(self.probs, self.logits).sum(-1)


class Poisson(Family):
    """The number of events that happen independently, `rate` on average. Draws are floats."""

    _SUPPORT, _CANCELS = constraints.count, True
    rate: Array

    def __init__(self, rate: Any, validate_args: bool | None = None) -> None:
        self._hold(validate_args, rate=(rate, constraints.nonnegative))

    @property
    def mean(self) -> Array:
        return self.rate.copy()

    @property
    def mode(self) -> Array:
        return rb.floor(self.rate)

    @property
    def variance(self) -> Array:
        return self.rate.copy()

    def sample(self, sample_shape: Any = ()) -> Array:
        return cast(draws.poisson(self.rate, self._extended_shape(sample_shape)), self.rate.dtype)

    def _log_prob(self, value: Array) -> Array:
        return special.xlogy(value, self.rate) - self.rate - special.gammaln(value + 1)

    def _cdf(self, value: Array) -> Array:
        return rb.where(value < 0, 0, special.gammaincc(rb.floor(value) + 1, self.rate))

    def _entropy(self) -> Array:
        rate, counts = self.rate, rb.arange(2.0 * _MOST_SUMMED, device=self.rate.device)
        logarithms = self._replaced({"rate": rate[..., None]})._log_prob(counts)
        summed = 0 - weighted(rb.exp(logarithms), logarithms).sum(-1)
        series = rb.zeros_like(rate)
        for coefficient in reversed(_ENTROPY_SERIES):
            series = (series + coefficient) / rate
        normal = rb.log(2 * math.pi * math.e * rate) / 2
        return rb.where(rate < _MOST_SUMMED, summed, normal - series)
