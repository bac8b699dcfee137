"""Measure the worst error of each float32 function, for the tables in docs/accuracy.md.

    python tools/measure_ulps.py [--stride N] [--device DEVICE] [NAME ...]

A compiled function of one operand is tried on every float32 (or every Nth), and one of two on
random pairs. Rabbet's float64 kernel only finds each chunk's worst input: the figure printed is
the error at the worst of those, according to mpmath. Eager functions are tried on a sample.
`--double N` tries float64 instead, on N random inputs, each against mpmath.
"""

import argparse
import sys
from pathlib import Path

import mpmath
import numpy as np

import rabbet as rb
from rabbet.arrays.convert import as_value
from rabbet.arrays.core import wrap
from rabbet.graph.nodes import PRIMITIVES

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import edges, oracles, special

CHUNK = 1 << 20
PAIR_CHUNKS = 128
EAGER_STRIDE = 61
OF_ONE = [
    "exp",
    "expm1",
    "log",
    "log1p",
    "log2",
    "log10",
    "sigmoid",
    "erf",
    "sinh",
    "cosh",
    "tanh",
    "asinh",
    "acosh",
    "atanh",
]
OF_ONE += ["sin", "cos", "tan", "asin", "acos", "atan"]
OF_ONE += special.TRUTHS
OF_TWO = ["power", "atan2", "hypot", "logaddexp"]
OWN_TRUTH = {
    **special.TRUTHS,
    "log2": lambda x: mpmath.log(x, 2),
    "logaddexp": lambda a, b: mpmath.log(mpmath.exp(a) + mpmath.exp(b)),
}
FLOAT32 = np.finfo(np.float32)


def applied(name, operands):
    return wrap(PRIMITIVES[name](*map(as_value, operands)))


def least_size(name, x):
    """The magnitude below which the unit of error stops shrinking."""
    if name in ("gammaln", "digamma"):
        terms = 2 * rb.abs(applied(name, [1 - rb.astype(x, rb.float64)]))
        return rb.where(x < 0, rb.maximum(terms, 1), float(FLOAT32.smallest_normal))
    return 1.0 if name == "logaddexp" else float(FLOAT32.smallest_normal)


def errors(name, result, operands):
    """Each result's distance in ULP from the float64 function."""
    truth = applied(name, [rb.astype(x, rb.float64) for x in operands])
    size = as_value(rb.clip(rb.abs(truth), least_size(name, operands[0]), float(FLOAT32.max)))
    exponent = wrap(PRIMITIVES["bitcast"](size, dtype=rb.int64)) & 0x7FF << 52
    unit = wrap(PRIMITIVES["bitcast"](as_value(exponent), dtype=rb.float64)) * float(FLOAT32.eps)
    distance = rb.abs(rb.astype(result, rb.float64) - truth) / unit
    agree = (result == rb.astype(truth, rb.float32)) | rb.isnan(result) & rb.isnan(truth)
    return rb.where(rb.isfinite(distance), distance, rb.where(agree, 0, rb.inf))


def confirmed(name, result, operands):
    least = float(least_size(name, rb.asarray(operands[0])))
    with mpmath.workprec(200):
        truth = (OWN_TRUTH.get(name) or getattr(mpmath, name))(*map(mpmath.mpf, operands))
        exponent = mpmath.floor(mpmath.log(max(abs(truth), least), 2))
        return float(abs(result - truth) / 2 ** (exponent - FLOAT32.nmant))


def every_float(stride):
    steps = np.arange(CHUNK, dtype=np.uint32) * np.uint32(stride)
    for start in range(0, 1 << 32, CHUNK * stride):
        yield [(steps + np.uint32(start)).view(np.float32)]


def pairs(name, stride):
    """Random bits, and moderate numbers; for a power, results from underflow to overflow."""
    rng = np.random.default_rng(0)
    for number in range(max(PAIR_CHUNKS // stride, 4)):
        x, y = rng.integers(0, 1 << 32, (2, CHUNK), np.uint32).view(np.float32)
        if number % 4:
            x, y = (rng.random((2, CHUNK), np.float32) - 0.5) * 4 ** (number % 4)
        if name == "power" and number % 4:
            with np.errstate(all="ignore"):
                x, y = abs(x), (rng.random(CHUNK, np.float32) * 194 - 104) / np.log(abs(x))
        yield [x, y]


def worst(name, stride, device, eager):
    @rb.jit
    def worst_of(operands, result):
        found = errors(name, result, operands)
        return rb.max(found), found

    function = rb.jit(lambda *operands: applied(name, operands))
    record, place = -1.0, None
    for chunk in pairs(name, stride) if name in OF_TWO else every_float(stride):
        operands = [rb.asarray(x, device=device) for x in chunk]
        result = applied(name, operands) if eager else function(*operands)
        most, found = worst_of(operands, result)
        if float(most) > record:
            at = int(rb.argmax(found))
            record, place = float(most), (float(result[at]), [float(x[at]) for x in chunk])
    return (confirmed(name, *place) if np.isfinite(record) else record), place[1]


def worst_double(name, count, device):
    """On equal shares of random bits and of ranges in which the functions do something."""
    rng, share = np.random.default_rng(0), count // 6
    parts = [rng.uniform(*ends, share) for ends in [(0, 1), (-2, 2), (-9, 9), (-40, 40)]]
    parts += [np.exp(rng.normal(size=share) * 9), rng.integers(0, 1 << 63, share).view(float)]
    x = np.concatenate(parts)
    result = np.asarray(rb.jit(lambda x: applied(name, [x]))(rb.asarray(x, device=device)))
    return edges.ulps(result, oracles.true_values(name, x), oracles.floor(name, x)).max()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=OF_ONE + OF_TWO)
    parser.add_argument("--stride", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--double", type=int, metavar="N")
    options = parser.parse_args()
    if options.double:
        for name in [name for name in options.names if name in OF_ONE]:
            print(f"| `{name}` | {worst_double(name, options.double, options.device):.2f} |")
        return
    print("| Function | Compiled | At | Eager |\n|---|---|---|---|")
    for name in options.names:
        compiled, place = worst(name, options.stride, options.device, eager=False)
        eager, _ = worst(name, options.stride * EAGER_STRIDE, options.device, eager=True)
        at = ", ".join(str(np.float32(x)) for x in place)
        print(f"| `{name}` | {compiled:.2f} | {at} | {eager:.2f} |", flush=True)


if __name__ == "__main__":
    main()
