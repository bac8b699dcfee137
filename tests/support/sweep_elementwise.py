"""The sweep's cases for elementwise primitives. Each one enters through `support/oracles.py`."""

import platform

import numpy as np
from support import oracles
from support.edges import DTYPES, combinations, edge_values, identical, ulps
from support.sweep import Case

from rabbet.base import dtypes
from rabbet.graph.nodes import PRIMITIVES
from rabbet.primitives.pointwise import Elementwise

# Which of two zeros is NumPy's maximum depends on the processor.
_ANY_ZERO = () if platform.machine() in ("x86_64", "AMD64") else ("maximum", "minimum")


def is_entered(name):
    known = name in ("cast", "bitcast") or oracles.oracle(name) is not None
    return known and isinstance(PRIMITIVES[name], Elementwise)


def _within_4_ulp(name, operands):
    truth = oracles.true_values(name, *operands)
    expected = truth.astype(operands[0].dtype)

    def accepts(result):
        right = ulps(result, truth, floor=oracles.floor(name, operands[0])) <= 4
        if result.dtype in dtypes.COMPLEX:
            # A result with an infinite or NaN part has no modulus to be measured against.
            unbounded = ~np.isfinite(expected)
            if name == "power":  # which docs/accuracy.md bounds only so far
                unbounded |= abs(operands[1] * np.log(operands[0])) > 1e5
            right |= unbounded & identical(result, oracles.oracle(name)(*operands))
        return right

    return expected, accepts


@np.errstate(all="ignore")
def case_of(name, *operands, constants=()):
    dense = [x.copy() for x in np.broadcast_arrays(*operands)]
    if name not in oracles.EXACT and dense[0].dtype in dtypes.INEXACT and not _is_test(name):
        expected, accepts = _within_4_ulp(name, dense)
        return Case(name, operands, expected, None, accepts, constants)
    expected = oracles.oracle(name)(*dense)
    accepts = (lambda result: identical(result, expected, False)) if name in _ANY_ZERO else None
    return Case(name, operands, expected, None, accepts, constants)


def _is_test(name):
    result = PRIMITIVES[name].result
    return result is not None and result(dtypes.float32) == dtypes.bool_


def _choices(name, dtype):
    """The values of each operand."""
    edges = edge_values(dtype)
    if name == "where":
        return [edge_values(dtypes.bool_), edges, edges[::-5]]
    second = edges[::7] if dtype in dtypes.COMPLEX else edges
    if name == "power" and dtype in dtypes.SIGNED:
        second = edges[edges >= 0]  # the others are refused before they reach the primitive
    return [edges, second][: oracles.arity(name)]


def _conversions(name, dtype):
    (x,) = combinations(edge_values(dtype))
    for other in DTYPES:
        if name == "cast" and other != dtype:
            yield Case(name, (x,), oracles.cast(x, other), {"dtype": other})
        elif name == "bitcast" and other in dtypes.REAL and other.itemsize == dtype.itemsize:
            yield Case(name, (x,), x.view(other), {"dtype": other})


def _names(dtype):
    return [name for name in PRIMITIVES if is_entered(name) and dtype in PRIMITIVES[name].accepted]


def cases(dtype):
    """Every primitive that takes `dtype`, on every combination of edge values."""
    for name in _names(dtype):
        if name in ("cast", "bitcast"):
            yield from _conversions(name, dtype)
        else:
            yield case_of(name, *combinations(*_choices(name, dtype)))


def constant_cases(dtype, numbers, names=None):
    """Operations of two with one operand a constant, which tempts a compiler to simplify."""
    for name in names or _names(dtype):
        if name in _names(dtype) and name not in ("cast", "bitcast", "where"):
            choices = _choices(name, dtype)
            for number in numbers if len(choices) == 2 else ():
                first, second = (combinations(values)[0] for values in choices)
                yield case_of(name, np.array(number, dtype), second, constants=(0,))
                if not (name == "power" and dtype in dtypes.SIGNED and number < 0):
                    yield case_of(name, first, np.array(number, dtype), constants=(1,))


def tail_cases(dtype, length):
    """Each primitive on so few elements that the vector tail is most of them."""
    pick = np.random.default_rng(length).choice
    for name in _names(dtype):
        if name not in ("cast", "bitcast"):
            yield case_of(name, *[pick(values, length) for values in _choices(name, dtype)])
