"""Fit the polynomials of Rabbet's vector math, and write kernels/math/coefficients.py.

    python tools/fit_polynomials.py [NAME ...]

Each is a weighted minimax fit. Coefficients are rounded one at a time, lowest first, and the rest
are fitted again, so that they make up for the rounding. With names, only those are fitted anew.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import mpmath as mp
import numpy as np
from scipy.optimize import linprog

mp.mp.prec = 240
POINTS = 300
OUTPUT = Path(__file__).parents[1] / "src/rabbet/kernels/math/coefficients.py"


class Fit(NamedTuple):
    """P(x) approximates `function`; `weight` turns its error into the result's relative error."""

    form: str
    terms: int
    low: float
    high: float
    function: Callable
    weight: Callable


def odd_series(name, function, terms, high):
    """The fit of function(x) = x + x^3 P(x^2) up to `high`."""
    return Fit(
        f"{name}(x) = x + x^3 P(x^2)",
        terms,
        0,
        high**2,
        lambda s: (function(mp.sqrt(s)) / mp.sqrt(s) - 1) / s,
        lambda s: s * mp.sqrt(s) / function(mp.sqrt(s)),
    )


def fits(single):
    def pick(for_single, for_double):
        return for_single if single else for_double

    def log_ratio(s):
        return 2 * mp.atanh(mp.sqrt(s) / 2) / mp.sqrt(s)

    half_ln2, epsilon = 0.3467, pick(2.0**-24, 2.0**-53)
    return {
        "EXP": Fit(
            "exp(x) = 1 + x P(x)",
            pick(5, 11),
            -half_ln2,
            half_ln2,
            lambda x: mp.expm1(x) / x,
            lambda x: abs(x) / mp.exp(x),
        ),
        "EXPM1": Fit(
            "expm1(x) = x + x^2 P(x)",
            pick(5, 10),
            -half_ln2,
            half_ln2,
            lambda x: (mp.expm1(x) - x) / x**2,
            lambda x: x**2 / abs(mp.expm1(x)),
        ),
        "ERF": Fit(
            "log(erfc(x)) = x P(x) - x",
            pick(8, 24),
            0,
            pick(4, 6),
            lambda x: mp.log(mp.erfc(x)) / x + 1,
            # The floor keeps the far end close enough for the result to round to 1.
            lambda x: x * max(mp.erfc(x), 4 * epsilon) / mp.erf(x),
        ),
        "LOG": Fit(
            "log(1 + x) = x + x^2 P(x)",
            pick(8, 19),
            -0.25,
            0.5,
            lambda x: (mp.log1p(x) - x) / x**2,
            lambda x: x**2 / abs(mp.log1p(x)),
        ),
        "LOG_RATIO": Fit(
            "log((2 + x) / (2 - x)) = x + x^3 / 12 + x^5 P(x^2)",
            pick(3, 7),
            0,
            0.1601,
            lambda s: (log_ratio(s) - 1 - s / 12) / s**2,
            lambda s: s**2,
        ),
        "SIN": odd_series("sin", mp.sin, pick(4, 8), pick(1.59, 1.571)),
        "TAN": odd_series("tan", mp.tan, pick(6, 14), pick(0.795, 0.7855)),
        "ASIN": odd_series("asin", mp.asin, pick(5, 12), 0.5),
        "ATAN": odd_series("atan", mp.atan, pick(8, 19), 1),
        **error_function_fits(pick),
        **gamma_function_fits(pick),
    }


def error_function_fits(pick):
    def excess(q):
        x = 3 * (1 + q) / (1 - q)
        return ((x + 0.5) * mp.erfc(x) * mp.exp(x * x) - 0.5) / (x / (x + 3))

    def inverse(log_tail):
        return mp.findroot(lambda y: mp.log(mp.erfc(y)) - log_tail, mp.sqrt(-log_tail))

    def inverse_ratio(w):
        """erfinv(x) / x, where w = -log(1 - x^2)."""
        x = mp.sqrt(-mp.expm1(-w))
        return inverse(-w - mp.log1p(x)) / x

    return {
        "ERFCX": Fit(
            "(x + 1/2) erfcx(x) = 1/2 + s P(2 s - 1), where s = x / (x + 3)",
            pick(11, 25),
            -1,
            1,
            excess,
            lambda q: 1 + q,
        ),
        "ERFINV": Fit(
            "erfinv(x) = x + x P(w - 2), where w = -log(1 - x^2) is at most 5",
            pick(10, 22),
            -2,
            3,
            lambda d: inverse_ratio(d + 2) - 1,
            lambda d: 1 / inverse_ratio(d + 2),
        ),
        "ERFINV_TAIL": Fit(
            "erfcinv(y) = sqrt(w) + P(w^(-1/4) - 1/2), where w = -log(y) is above 5.6",
            pick(7, 23),
            pick(104, 745) ** -0.25 - 0.5,
            5.6**-0.25 - 0.5,
            lambda v: inverse(-((v + 0.5) ** -4)) - (v + 0.5) ** -2,
            lambda v: (v + 0.5) ** 2,
        ),
    }


def gamma_function_fits(pick):
    def relative(form, terms, low, high, function):
        return Fit(form, terms, low, high, function, lambda x: 1 / abs(function(x)))

    def of_inverse_square(form, terms, function, weight):
        return Fit(form, terms, 0, 1 / 25, lambda s: function(1 / mp.sqrt(s)), weight)

    def log_factorial(q):
        u = (1 + 3 * q) / (1 - q)
        return mp.loggamma(1 + u) / (u * (u - 1))

    def digamma(q):
        u = (1.5 + 3.5 * q) / (1 - q)
        return mp.digamma(1 + u) / (1 + u - root)

    def trigamma(q):
        u = 3 * (1 + q) / (1 - q)
        return (u + 0.5) * mp.psi(1, 1 + u) - 1

    root = mp.findroot(mp.digamma, 1.46)
    return {
        "LOG_FACTORIAL": relative(
            "log(u!) = u (u - 1) P((u - 1) / (u + 3)), from -1/2 to 5",
            pick(15, 33),
            -0.6,
            0.5,
            log_factorial,
        ),
        "STIRLING": of_inverse_square(
            "log(u!) = (u + 1/2) log(u) - u + log(2 pi) / 2 + P(1 / u^2) / u, from 5 on",
            pick(3, 8),
            lambda u: u * (mp.loggamma(1 + u) - (u + 0.5) * mp.log(u) + u - mp.log(2 * mp.pi) / 2),
            lambda s: s,
        ),
        "DIGAMMA": relative(
            "digamma(1 + u) = (1 + u - its root) P((u - 3/2) / (u + 7/2)), from 0 to 5",
            pick(12, 26),
            -3 / 7,
            7 / 17,
            digamma,
        ),
        "DIGAMMA_TAIL": of_inverse_square(
            "digamma(1 + u) = log(u) + 1 / (2 u) + P(1 / u^2) / u^2, from 5 on",
            pick(3, 8),
            lambda u: u * u * (mp.digamma(1 + u) - mp.log(u) - 0.5 / u),
            lambda s: s / 2,
        ),
        "TRIGAMMA": Fit(
            "(u + 1/2) trigamma(1 + u) = 1 + P((u - 3) / (u + 3))",
            pick(16, 32),
            -1,
            1,
            trigamma,
            lambda q: mp.mpf(1),
        ),
        "SINPI": odd_series("sin(pi x) / pi = f", lambda x: mp.sinpi(x) / mp.pi, pick(4, 8), 0.5),
        "COTPI": Fit(
            "pi cot(pi x) = 1 / x + x P(x^2)",
            pick(7, 15),
            0,
            0.25,
            lambda s: (mp.pi * mp.sqrt(s) * mp.cot(mp.pi * mp.sqrt(s)) - 1) / s,
            lambda s: s,
        ),
    }


def orthonormal(xs, weights, count):
    """Polynomials that are orthonormal under the weights: weighted values, and coefficients."""
    values, monomials = weights, np.array([mp.mpf(1)] + [mp.mpf(0)] * (count - 1))
    basis = []
    for _ in range(count):
        for earlier, its_monomials in basis[-2:]:
            overlap = mp.fdot(values, earlier)
            values, monomials = values - earlier * overlap, monomials - its_monomials * overlap
        norm = mp.sqrt(mp.fdot(values, values))
        basis.append((values / norm, monomials / norm))
        values, monomials = values * xs, np.roll(monomials, 1)
    return map(np.array, zip(*basis))


def minimax(xs, weights, residual, count):
    """The coefficients of the P that makes `residual - weights * P(xs)` least at its worst."""
    columns, monomials = orthonormal(xs, weights, count)
    # Least squares in full precision leaves a remainder that float64 can level.
    amounts = np.array([mp.fdot(column, residual) for column in columns])
    rest = residual - amounts @ columns
    size = max(abs(rest))
    matrix, target = columns.T.astype(float), (rest / size).astype(float)
    ones = np.ones((len(xs), 1))
    solution = linprog(
        [0] * count + [1],
        np.block([[matrix, -ones], [-matrix, -ones]]),
        np.concatenate([target, -target]),
        bounds=(None, None),
    )
    return (amounts + solution.x[:count].astype(object) * size) @ monomials


def solve(fit, dtype):
    """The rounded coefficients, lowest first, and the worst weighted error that they leave."""
    nodes = [(1 - mp.cospi(mp.mpf(2 * k + 1) / (2 * POINTS))) / 2 for k in range(POINTS)]
    xs = np.array([fit.low + (fit.high - fit.low) * node for node in nodes])
    weights = np.array([fit.weight(x) for x in xs])
    residual = np.array([fit.function(x) for x in xs]) * weights
    coefficients = []
    for count in range(fit.terms, 0, -1):
        coefficients.append(dtype(float(minimax(xs, weights, residual, count)[0])))
        residual = residual - weights * mp.mpf(float(coefficients[-1]))
        weights = weights * xs
    return coefficients, float(max(abs(residual)))


def main():
    lines = [
        '"""Coefficients, lowest first, by item size. Written by tools/fit_polynomials.py."""',
        "",
        "Polynomial = dict[int, tuple[float, ...]]",
    ]
    written = OUTPUT.read_text().strip().split("\n\n")
    for name, first in fits(True).items():
        if sys.argv[1:] and name not in sys.argv[1:]:
            lines += ["", *[block for block in written if f"\n{name}: " in block]]
            continue
        lines += ["", f"# {first.form}", f"{name}: Polynomial = {{"]
        for dtype in (np.float32, np.float64):
            fit = fits(dtype is np.float32)[name]
            coefficients, error = solve(fit, dtype)
            lines.append(f"    {dtype().itemsize}: (  # relative error {error:.1e}")
            lines += [f"        {coefficient!s}," for coefficient in coefficients]
            lines.append("    ),")
        lines.append("}")
    OUTPUT.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
