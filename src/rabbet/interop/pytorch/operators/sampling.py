"""The draws of `torch.distributions`, and their implicit gradients."""

import numpy as np

from rabbet import arrays as rb
from rabbet import special
from rabbet.arrays import Array, random
from rabbet.base import dtypes
from rabbet.distributions import constraints, draws
from rabbet.interop.arithmetic import check
from rabbet.interop.pytorch.operators.table import Like, Scalar, Table, cast

table = Table()

# The trapezoid rule in u, for an integral over exp(u - exp(-u)) from 0 to about 8,000.
_STEP = 1 / 8
_U = np.arange(-3, 9, _STEP)
_POINTS = np.exp(_U - np.exp(-_U))
_WEIGHTS = _POINTS * (1 + np.exp(-_U)) * _STEP


@table("multinomial")
def _multinomial(x: Array, num_samples: Scalar, replacement: bool = False) -> Array:
    check(
        constraints.weights.holds(x), f"multinomial: the weights must {constraints.weights.words}"
    )
    logits = rb.log(cast(x, dtypes.float64))
    if replacement:
        return random.categorical(logits[..., None, :], (*x.shape[:-1], num_samples))
    return rb.top_k(logits + random.gumbel(size=x.shape), num_samples)[1]


@table("poisson")
def _poisson(x: Array, like: Like) -> Array:
    check(x >= 0, "poisson: a rate must not be negative")
    return draws.poisson(x, like.shape)


@table("_standard_gamma")
def _standard_gamma(x: Array, like: Like) -> Array:
    return draws.above_zero(rb.exp(draws.log_gamma(x, like.shape)), like.dtype)


@table("_sample_dirichlet")
def _sample_dirichlet(x: Array, like: Like) -> Array:
    return draws.dirichlet(x, like.shape)


@table("_dirichlet_grad")
def _dirichlet_grad(x: Array, alpha: Array, total: Array) -> Array:
    """How a beta number moves with alpha at a fixed quantile, over 1 - x.

    That is x times how its logit moves: the integral of the density's slope by alpha over the tail
    that leads away from the mode, divided by the density at x.
    """
    x, a, total = (cast(each, dtypes.float64)[..., None] for each in (x, alpha, total))
    falling = total * x - a
    reach = rb.where(falling > 0, 1, -1) / (abs(falling) + rb.sqrt(total * x * (1 - x)))
    shift = reach * _POINTS
    log_x = special.log_expit(special.logit(x) + shift)
    heights = rb.exp(total * (log_x - rb.log(x)) - (total - a) * shift)
    slopes = log_x + (special.digamma(total) - special.digamma(a))
    return (x * reach * slopes * heights * _WEIGHTS).sum(-1)
