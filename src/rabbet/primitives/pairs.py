"""Double-double arithmetic on NumPy arrays, for references that need more bits than float64 has.

`long double` would not do: on Windows and on Apple's processors it is float64. Arithmetic keeps
about 100 bits, and the functions 70. Infinities, NaNs and signed zeros behave as in float64, and
beyond 1e±290 the extra bits may be lost.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

_STEPS = 256  # of the table, in each unit


class Pair:
    """The sum of two float64 arrays, of which `high` is that sum, rounded."""

    __slots__ = ("high", "low")
    __array_ufunc__ = None  # so that an array on the left leaves the operation to this class

    def __init__(self, high: Any, low: Any = 0.0) -> None:
        self.high, self.low = high, low

    def __neg__(self) -> Pair:
        return Pair(-self.high, -self.low)

    def __abs__(self) -> Pair:
        return where(np.signbit(self.high), -self, self)

    def __add__(self, other: Any) -> Pair:
        other = _pair(other)
        total = self.high + other.high
        part = total - self.high
        error = (self.high - (total - part)) + (other.high - part)
        return _corrected(total, error + (self.low + other.low))

    def __sub__(self, other: Any) -> Pair:
        return self + -other

    def __rsub__(self, other: Any) -> Pair:
        return -self + other

    def __mul__(self, other: Any) -> Pair:
        other = _pair(other)
        product = self.high * other.high
        (a, b), (c, d) = _halves(self.high), _halves(other.high)
        error = a * c - product + a * d + b * c + b * d
        return _corrected(product, error + (self.high * other.low + self.low * other.high))

    def __truediv__(self, other: Any) -> Pair:
        other = _pair(other)
        quotient = np.divide(self.high, other.high)
        return _corrected(quotient, (self - other * quotient).high / other.high)

    def __rtruediv__(self, other: Any) -> Pair:
        return Pair(other) / self

    __radd__, __rmul__ = __add__, __mul__


PI = Pair(3.141592653589793, 1.2246467991473532e-16)
LOG_2 = Pair(0.6931471805599453, 2.3190468138462996e-17)
LOG_10 = Pair(2.302585092994046, -2.1707562233822494e-16)


def _pair(x: Any) -> Pair:
    return x if isinstance(x, Pair) else Pair(x)


def _halves(x: Any) -> tuple[Any, Any]:
    """Veltkamp's split into two numbers of 26 bits, whose products are exact."""
    scaled = x * (2.0**27 + 1)
    head = scaled - (scaled - x)
    return head, x - head


def _corrected(rough: Any, error: Any) -> Pair:
    excess = np.where(np.isfinite(error), 0 - error, 0)  # never -0, so a zero keeps its sign
    high = rough - excess
    return Pair(high, rough - high - excess)


def where(condition: Any, a: Any, b: Any) -> Pair:
    a, b = _pair(a), _pair(b)
    return Pair(np.where(condition, a.high, b.high), np.where(condition, a.low, b.low))


def ldexp(x: Pair, exponent: Any) -> Pair:
    return Pair(np.ldexp(x.high, exponent), np.ldexp(x.low, exponent))


def square(x: Any) -> Pair:
    return _pair(x) * x


def sqrt(x: Pair) -> Pair:
    root = np.sqrt(x.high)
    return _corrected(root, (x - square(root)).high / (2 * root))


def nearest_integer(x: Any) -> np.ndarray:
    """0 for what is not finite."""
    return np.rint(np.where(np.isfinite(x), x, 0)).astype(np.int32)


@functools.cache
def _table() -> dict[str, Pair]:
    """Three functions at each step from -pi to pi, by Taylor's series. Negative steps come last."""
    x = np.r_[0 : 3.2 * _STEPS, -int(3.2 * _STEPS) : 0] / _STEPS
    term, sums = Pair(np.ones_like(x)), [Pair(0.0)] * 4
    for n in range(48):
        sums[n % 4] += term
        term = term * x / (n + 1)
    a, b, c, d = sums
    return {"exp": a + b + c + d, "cos": a - c, "sin": b - d}


def _nearest_step(x: Any, *names: str) -> list[Pair]:
    """The step of the table that is nearest to x, and the named functions there."""
    k, table = nearest_integer(x * _STEPS), _table()
    return [Pair(k / _STEPS), *[Pair(table[name].high[k], table[name].low[k]) for name in names]]


def exp(x: Pair, times: Any = 1.0) -> Pair:
    """exp(x) * times, which may be in range where exp(x) is not."""
    x = where(abs(x.high) > 1500, np.copysign(1500, x.high), x)
    twos = nearest_integer(x.high / LOG_2.high)
    x -= LOG_2 * twos
    step, value = _nearest_step(x.high, "exp")
    r = (rest := x - step).high
    rest += r * r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r / 720))))
    fraction, more = np.frexp(_pair(times).high)
    return ldexp(
        value * (rest + 1) * Pair(fraction, np.ldexp(_pair(times).low, -more)), twos + more
    )


def sin(x: Pair) -> Pair:
    """For |x| up to pi."""
    step, cosine, sine = _nearest_step(x.high, "cos", "sin")
    r = (rest := x - step).high
    rest -= r * r * r * (1 / 6 - r * r * (1 / 120 - r * r / 5040))
    return sine + cosine * rest - sine.high * r * r * (1 / 2 - r * r * (1 / 24 - r * r / 720))


def _odd_series(x: Pair, s: Any) -> Pair:
    """x (1 + s/3 + s**2/5 + ...), which is atanh(x) for s = x**2 and atan(x) for s = -x**2."""
    return x + x.high * s * (1 / 3 + s * (1 / 5 + s * (1 / 7 + s / 9)))


def _log_of_ratio(gap: Pair, base: Any) -> Pair:
    """log(1 + gap / base), for a gap within a step."""
    x = gap / (ldexp(gap, -1) + base)
    return _odd_series(x, x.high * x.high / 4)


def log(x: Pair) -> Pair:
    rough = np.log(x.high)
    twos = nearest_integer(rough / LOG_2.high)
    step, value = _nearest_step(rough - twos * LOG_2.high, "exp")
    total = _log_of_ratio(ldexp(x, -twos) - value, value) + step + LOG_2 * twos
    return where(np.isfinite(rough), total, rough)


def log1p(x: Pair) -> Pair:
    return where(abs(x.high) < 0.5 / _STEPS, _log_of_ratio(x, 1.0), log(x + 1))


def atan2(y: Pair, x: Pair) -> Pair:
    """For a point whose distance from 0 is moderate."""
    step, cosine, sine = _nearest_step(np.arctan2(y.high, x.high), "cos", "sin")
    slope = (y * cosine - x * sine) / (x * cosine + y * sine)
    return step + _odd_series(slope, -slope.high * slope.high)
