"""Kullback-Leibler divergences, by the classes of the two distributions."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.base.errors import DTypeError, ShapeError
from rabbet.distributions.base import Distribution, joint_shape, sizes
from rabbet.distributions.discrete import Bernoulli, Categorical, Poisson, weighted
from rabbet.distributions.family import Family, cast
from rabbet.distributions.gamma import Beta, Dirichlet, Gamma
from rabbet.distributions.independent import Independent
from rabbet.distributions.multivariate_normal import MultivariateNormal
from rabbet.distributions.normal import LogNormal, Normal
from rabbet.distributions.uniform import Uniform
from rabbet.special import digamma, gammaln

Rule = Callable[[Any, Any], Array]
Registered = TypeVar("Registered", bound=Rule)

_RULES: dict[tuple[type, type], Rule] = {}


def register_kl(type_p: type, type_q: type) -> Callable[[Registered], Registered]:
    """A decorator for the function of `(p, q)` that `kl_divergence` calls for these classes.

    It serves their subclasses too. The rule that is nearest for p, and then for q, is taken.
    """
    for kind in (type_p, type_q):
        if not (isinstance(kind, type) and issubclass(kind, Distribution)):
            raise DTypeError(f"register_kl takes subclasses of Distribution, not {kind!r}")

    def register(function: Registered) -> Registered:
        _RULES[type_p, type_q] = function
        return function

    return register


def kl_divergence(p: Distribution, q: Distribution) -> Array:
    """The mean of `p.log_prob(x) - q.log_prob(x)` over draws x from p, in closed form."""
    for pair in [(first, second) for first in type(p).__mro__ for second in type(q).__mro__]:
        if pair in _RULES:
            if sizes(p.event_shape) != sizes(q.event_shape):
                raise ShapeError(
                    f"kl_divergence: the events have the shapes {p.event_shape} and {q.event_shape}"
                )
            joint_shape("kl_divergence's batches", p.batch_shape, q.batch_shape)
            return _RULES[pair](p, q)
    raise NotImplementedError(
        f"kl_divergence has no rule for {type(p).__name__} and {type(q).__name__}. Give one with "
        "register_kl, or average p.log_prob(x) - q.log_prob(x) over x = p.rsample(...)."
    )


def _rule(type_p: type[Family], type_q: type[Family]) -> Callable[[Registered], Registered]:
    """Register a function that is given both distributions in one dtype."""

    def register(function: Registered) -> Registered:
        def in_one_dtype(p: Family, q: Family) -> Array:
            dtype = p._dtype_beside(q._first, q._weak)
            p = p._working(dtype)
            return cast(function(p, q._in(p._first.dtype)), dtype)

        register_kl(type_p, type_q)(in_one_dtype)
        return function

    return register


@_rule(Normal, Normal)
@_rule(LogNormal, LogNormal)
def _normal(p: Normal, q: Normal) -> Array:
    ratio, distance = p.scale / q.scale, (p.loc - q.loc) / q.scale
    return ((ratio - 1) * (ratio + 1) + distance * distance) / 2 - rb.log(ratio)


@_rule(Beta, Normal)
@_rule(Gamma, Normal)
@_rule(LogNormal, Normal)
@_rule(Uniform, Normal)
def _from_normal(p: Family, q: Normal) -> Array:
    return p.variance / q.variance / 2 - q._log_prob(p.mean) - p._entropy()


@_rule(MultivariateNormal, MultivariateNormal)
def _multivariate_normal(p: MultivariateNormal, q: MultivariateNormal) -> Array:
    squares = q._whitened_square(p._lower) + q._whitened_square((p.loc - q.loc)[..., None])
    volumes = q._half_log_determinant() - p._half_log_determinant()
    return (squares - p.event_shape[0]) / 2 + volumes


@_rule(Uniform, Uniform)
def _uniform(p: Uniform, q: Uniform) -> Array:
    return rb.where((q.low > p.low) | (q.high < p.high), math.inf, q._entropy() - p._entropy())


@_rule(Beta, Uniform)
def _beta_from_uniform(p: Beta, q: Uniform) -> Array:
    return rb.where((q.low > 0) | (q.high < 1), math.inf, q._entropy() - p._entropy())


@_rule(Gamma, Gamma)
def _gamma(p: Gamma, q: Gamma) -> Array:
    a, b, ratio = p.concentration, q.concentration, q.rate / p.rate
    return (a - b) * digamma(a) + gammaln(b) - gammaln(a) + a * (ratio - 1) - b * rb.log(ratio)


@_rule(Dirichlet, Dirichlet)
def _dirichlet(p: Dirichlet, q: Dirichlet) -> Array:
    gaps = (p.concentration - q.concentration) * p._mean_logarithm()
    return gaps.sum(-1) + q._log_normalizer() - p._log_normalizer()


@_rule(Beta, Beta)
def _beta(p: Beta, q: Beta) -> Array:
    return _dirichlet(p._as_dirichlet(), q._as_dirichlet())


def _relative(chance: Array, log_p: Array, log_q: Array) -> Array:
    """Infinite where only q rules the outcome out, even if p's chance has rounded to 0."""
    impossible = (log_q == -math.inf) & (log_p > -math.inf)
    return rb.where(impossible, math.inf, weighted(chance, rb.where(impossible, 0, log_p - log_q)))


@_rule(Bernoulli, Bernoulli)
def _bernoulli(p: Bernoulli, q: Bernoulli) -> Array:
    zero, one = (_relative(*own, other[1]) for own, other in zip(p._outcomes(), q._outcomes()))
    return zero + one


@_rule(Categorical, Categorical)
def _categorical(p: Categorical, q: Categorical) -> Array:
    ours, theirs = sizes((p._first.shape[-1], q._first.shape[-1]))
    if ours != theirs:
        raise ShapeError(f"kl_divergence: p has {ours} categories, and q has {theirs}")
    return _relative(p.probs, p.logits, q.logits).sum(-1)


@_rule(Poisson, Poisson)
def _poisson(p: Poisson, q: Poisson) -> Array:
    return _relative(p.rate, rb.log(p.rate), rb.log(q.rate)) + q.rate - p.rate


@register_kl(Independent, Independent)
def _independent(p: Independent, q: Independent) -> Array:
    return p._summed(kl_divergence(p.base_dist, q.base_dist))
