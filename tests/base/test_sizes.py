"""Sizes against Python's integers, over random expressions."""

import operator
import random

import numpy as np
import pytest

from rabbet.base import sizes
from rabbet.base.errors import TraceError
from rabbet.base.sizes import (
    at_most,
    greatest,
    least,
    named,
    names_in,
    substitute,
    unravel,
    value_range,
)

N, M = named("n"), named("m")
NAMES = {"n": N, "m": M, "j": named("j", 19), "i": named("i", N)}
EXACT = [(f, f) for f in (operator.add, operator.add, operator.sub, operator.mul)]
EXACT += [(least, min), (greatest, max)]


def expression(rng, depth, points):
    """A size, and its value at each point."""
    if depth == 0 or rng.random() < 0.15:
        pick = rng.choice([*NAMES, *NAMES, -3, 0, 1, 2, 20, 60])
        return NAMES.get(pick, pick), [point.get(pick, pick) for point in points]
    a, xs = expression(rng, depth - 1, points)
    b, ys = expression(rng, depth - 1, points)
    ours, pythons = rng.choice(EXACT)
    if rng.random() < 0.35:
        ours = pythons = rng.choice([operator.floordiv, operator.mod])
        k = rng.choice([1, 2, 3, 20, 60])
        b, ys = rng.choice(
            [(k, [k] * len(points)), ((M + 1) * k, [(point["m"] + 1) * k for point in points])]
        )
    return ours(a, b), list(map(pythons, xs, ys))


@pytest.mark.parametrize("count", [1500, pytest.param(100_000, marks=pytest.mark.full)])
def test_simplified_sizes_keep_their_values_and_their_bounds_hold(count):
    rng = random.Random(0)
    points = [
        {"n": n, "m": rng.choice([0, 1, 7]), "j": rng.choice([0, 5, 19]), "i": i}
        for n in (0, 1, 6, 61)
        for i in (0, n)
    ]
    for _ in range(count):
        (a, xs), (b, ys) = expression(rng, 3, points), expression(rng, 2, points)
        assert [substitute(a, point) for point in points] == xs, a
        low, high = value_range(a)
        assert low <= min(xs) and max(xs) <= high, a
        assert not at_most(a, b) or all(map(operator.le, xs, ys)), (a, b)


def test_equal_expressions_compare_equal_and_become_integers_where_they_can():
    assert (N + 1) * (M + 2) == M * N + 2 * N + M + 2
    assert N * M // M == N
    assert N // 7 * 7 + N % 7 == N
    assert (N * 20 + NAMES["j"]) // 60 == N // 3
    assert type(N + 3 - N) is int
    assert names_in(least(N, M // 2)) == {"n", "m"}


@pytest.mark.parametrize("use", [bool, range, lambda size: size < 3])
def test_python_cannot_look_at_a_name(use):
    with pytest.raises(TraceError, match="named size n"):
        use(N)


@pytest.mark.parametrize("shape", [(), (N,), (2, 1, 3), (M, 4, N)])
def test_unravel_gives_numpys_index(shape):
    index, sizes = unravel(named("flat"), shape), {"n": 3, "m": 2}
    for flat, expected in enumerate(np.ndindex(substitute(shape, sizes))):
        assert substitute(index, sizes | {"flat": flat}) == expected


def test_clamped_sizes_keep_their_values_in_one_form_and_within_their_range():
    choose, n = random.Random(0), sizes.named("n")
    operations = [sizes.least, sizes.greatest, operator.add, operator.sub]

    def made(depth, base):
        if not depth:
            return choose.choice([base, base * 2, choose.randint(-4, 6), base - 3])
        return choose.choice(operations)(made(depth - 1, base), made(depth - 1, base))

    forms = {}
    for base in [n, n // 2] * 150:
        size = made(choose.randint(1, 3), base)
        form, (low, high) = sizes.canonical(size), sizes.value_range(size)
        count = sizes.steps_in(sizes.greatest(size, 0), 3)
        rows = [sizes.substitute((size, form, count), {"n": value}) for value in range(60)]
        assert all(low <= a == b <= high and c == len(range(0, a, 3)) for a, b, c in rows)
        assert forms.setdefault(tuple(rows), form) == form
