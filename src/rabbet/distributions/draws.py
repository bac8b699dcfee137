"""Random numbers on their parameters' device. Gamma and Poisson ones are by rejection, in float64.

Each of those takes one key from the shared stream, and makes all its attempts from that. So the
stream moves on by one draw however many attempts there are.
"""

import math
from collections.abc import Callable
from typing import Any

from rabbet import arrays as rb
from rabbet import special
from rabbet.arrays import Array, random
from rabbet.arrays.convert import as_value
from rabbet.arrays.core import wrap
from rabbet.arrays.devices import alongside
from rabbet.base import dtypes
from rabbet.base.dtypes import DType
from rabbet.base.sizes import Shape
from rabbet.primitives.incomplete_gamma import log_poisson, log_quantile_slope
from rabbet.primitives.pointwise import chain
from rabbet.primitives.random import threefry
from rabbet.transforms import custom_vjp, stop_gradient, while_loop

_LEAST_FOR_REJECTION = 10  # Hörmann's constants hold from this rate on


def beside(parameter: Array, drawn: Array) -> Array:
    """Outside a trace, numbers are drawn on the host."""
    return wrap(alongside(as_value(drawn), as_value(parameter)))


def normal(parameter: Array, shape: Shape) -> Array:
    """Standard normal numbers, with the parameter's dtype and device."""
    return beside(parameter, random.standard_normal(shape, parameter.dtype))


def _keys(parameter: Array) -> Array:
    return beside(parameter, random.integers(0, 2**64, parameter.shape, dtypes.uint64))


def _uniform(keys: Array, counter: Array | int) -> Array:
    """Above 0 and below 1."""
    bits = wrap(threefry(as_value(keys), as_value(rb.asarray(counter, dtype=dtypes.uint64))))
    return ((bits >> 12).astype(dtypes.int64).astype(dtypes.float64) + 0.5) * 2.0**-52


def _first_accepted(keys: Array, attempt: Callable[[Array, Array], tuple[Array, Array]]) -> Array:
    """`attempt` gives, from two uniform numbers, a candidate and whether it is rejected."""

    def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        counter, found, pending = state
        candidate, rejected = attempt(_uniform(keys, counter), _uniform(keys, counter + 1))
        return counter + 2, rb.where(pending, candidate, found), pending & rejected

    unset = rb.zeros_like(keys, dtype=dtypes.float64), rb.ones_like(keys, dtype=dtypes.bool_)
    return while_loop(lambda state: state[2].any(), step, (rb.asarray(1), *unset))[1]


@custom_vjp
def _at_fixed_quantile(shape: Array, log_x: Array) -> Array:
    """log_x, with the implicit gradient of Figurnov, Mohamed and Mnih (2018)."""
    return log_x.copy()


def _with_residuals(shape: Array, log_x: Array) -> tuple[Array, tuple[Array, Array]]:
    result = _at_fixed_quantile(shape, log_x)
    return result, (shape, result)


def _pulled_back(residuals: tuple[Array, Array], g: Any) -> tuple[Array, None]:
    return wrap(chain(as_value(g), log_quantile_slope(*map(as_value, residuals)))), None


_at_fixed_quantile.defvjp(_with_residuals, _pulled_back)


def log_gamma(concentration: Array, shape: Shape) -> Array:
    """Logarithms of gamma numbers of rate 1, which underflow for no concentration.

    By Marsaglia and Tsang's method (2000). A concentration that is not positive gives NaN.
    """
    given = rb.broadcast_to(concentration.astype(dtypes.float64), shape)
    a, keys = stop_gradient(rb.where(given > 0, given, math.nan)), _keys(given)
    d = rb.where(a < 1, a + 1, a) - 1 / 3

    def attempt(u: Array, v: Array) -> tuple[Array, Array]:
        z = special.ndtri(u)
        t = z / (3 * rb.sqrt(d))
        log_cube = 3 * rb.log1p(t)
        bound = z * z / 2 + d * (log_cube - t * (3 + t * (3 + t)))
        return log_cube, (t <= -1) | (rb.log(v) > bound)

    lowered = rb.where(a < 1, rb.log(_uniform(keys, 0)) / a, 0)
    return _at_fixed_quantile(given, _first_accepted(keys, attempt) + rb.log(d) + lowered)


def above_zero(x: Array, dtype: DType) -> Array:
    """A draw in this dtype, kept off 0, where a density may be infinite."""
    return rb.maximum(x.astype(dtype), float(rb.finfo(dtype).smallest_normal))


def inside_unit(x: Array, dtype: DType) -> Array:
    x, most = above_zero(x, dtype), 1 - float(rb.finfo(dtype).eps) / 2
    return rb.where(x > most, most, x)


def dirichlet(concentration: Array, shape: Shape) -> Array:
    logarithms = log_gamma(concentration, shape)
    shares = rb.exp(logarithms - special.logsumexp(logarithms, -1, keepdims=True))
    return inside_unit(shares, concentration.dtype)


def _poisson_by_inversion(rate: Array, u: Array) -> Array:
    def goes_on(state: tuple[Array, Array, Array]) -> Array:
        _, chance, left = state
        return (left > chance) & (chance > 2.0**-60)  # Roundings may leave more than there is.

    def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (count, chance, left), more = state, goes_on(state)
        return count + more, rb.where(more, chance * rate / (count + 1), 0), left - chance

    start = rb.zeros_like(u), rb.exp(-rate), u
    return while_loop(lambda state: goes_on(state).any(), step, start)[0]


def _poisson_by_rejection(rate: Array, keys: Array) -> Array:
    """Hörmann's transformed rejection with a squeeze, PTRS (1993)."""
    b = 0.931 + 2.53 * rb.sqrt(rate)
    a = 0.02483 * b - 0.059

    def attempt(u: Array, v: Array) -> tuple[Array, Array]:
        edge = 0.5 - abs(u - 0.5)
        k = rb.floor((2 * a / edge + b) * (u - 0.5) + rate + 0.43)
        sure = (edge >= 0.07) & (v <= 0.9277 - 3.6224 / (b - 2))
        hat = rb.log(v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (edge * edge) + b))
        return k, ~sure & ((k < 0) | (hat > wrap(log_poisson(as_value(k), as_value(rate)))))

    return _first_accepted(keys, attempt)


def poisson(rate: Array, shape: Shape) -> Array:
    """A rate that is negative gives NaN."""
    rate = rb.broadcast_to(stop_gradient(rate).astype(dtypes.float64), shape)
    keys, small = _keys(rate), rate < _LEAST_FOR_REJECTION
    few = _poisson_by_inversion(rb.where(small, rate, 0), _uniform(keys, 0))
    many = _poisson_by_rejection(rb.where(small, math.nan, rate), keys)
    return rb.where(rate >= 0, rb.where(small, few, many), math.nan)
