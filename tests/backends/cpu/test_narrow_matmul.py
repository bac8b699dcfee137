"""Matmuls of bytes and of bfloat16, on every dot-product instruction and on none."""

import numpy as np
import pytest
from support import dots
from support.dots import BFLOAT_MACHINES, BYTE_MACHINES, SIGNS, each_of, some_bytes
from support.prepacking import kept_bytes

import rabbet as rb
from rabbet.jit import prepacking

SHAPES = [(13, 67, 37), (1, 64, 200), (50, 130, 5), (7, 4500, 70), (200, 256, 300), (3, 5, 4)]
LAYOUTS = {
    "rows": (lambda x: x, lambda x: x),
    "columns": (lambda x: x.T.copy(), lambda x: x.T),
    "offset": (lambda x: np.pad(x, (1, 3)), lambda x: x[1:-3, 1:-3]),
    "apart": (lambda x: x.repeat(2, 1), lambda x: x[:, ::2]),
}


@pytest.fixture(autouse=True)
def small_weights_are_prepacked(monkeypatch):
    monkeypatch.setattr(prepacking, "_LEAST_BYTES", 0)


def widened(a, b):
    return a.astype(rb.int32) @ b.astype(rb.int32)


def product_of(multiply, a, b, layouts, weight):
    """Compiled, of operands that lie in memory as `layouts` say. B may be a prepacked weight."""
    (store_a, view_a), (store_b, view_b) = (LAYOUTS[name] for name in layouts)
    if not weight:
        return rb.jit(lambda a, b: multiply(view_a(a), view_b(b)))(store_a(a), store_b(b))
    w = rb.asarray(store_b(b))
    return rb.jit(lambda a: multiply(view_a(a), view_b(w)))(store_a(a))


def cases(machine, seed, count):
    rng = np.random.default_rng(seed)
    for n in range(count):
        shape, layouts = SHAPES[(seed + n) % len(SHAPES)], rng.choice(list(LAYOUTS), 2)
        with dots.varied(rng, machine):
            yield rng, shape, layouts, bool(rng.integers(2))


@each_of(BYTE_MACHINES, 6, 48)
def test_bytes_multiply_exactly_for_every_mix_of_signs(machine, seed, count):
    with dots.on(*machine):
        for n, (rng, (m, k, columns), layouts, weight) in enumerate(cases(machine, seed, count)):
            left, right = SIGNS[(seed + n + n // 12) % 4]
            a, b = some_bytes(rng, left, (m, k)), some_bytes(rng, right, (k, columns))
            result = product_of(widened, a, b, layouts, weight)
            assert result.dtype == rb.int32
            assert np.array_equal(result, a.astype(int) @ b.astype(int)), (n, layouts, weight)


def test_sums_of_bytes_wrap_as_numpys_do():
    a, b = np.full((3, 40_000), 255, np.uint8), np.full((40_000, 4), 255, np.uint8)
    assert np.array_equal(rb.jit(widened)(a, b), widened(a, b))


def test_a_quantised_layer_packs_its_weights_once_for_any_batch():
    rng = np.random.default_rng(0)
    w, scale = some_bytes(rng, "int8", (125, 48)), rng.random(48, np.float32)
    weight = rb.asarray(w)

    def layer(x):
        return widened(x, weight).astype(rb.float32) * scale

    with dots.on("avx512", "avx512vnni"):
        compiled = rb.jit(layer).compile(rb.Spec(("n", 3, 125), rb.uint8))
        for batch in (1, 0, 29):
            x = some_bytes(rng, "uint8", (batch, 3, 125))
            assert np.array_equal(compiled(x), widened(x, w).astype(np.float32) * scale)
        assert kept_bytes(layer, x) == 32 * 48 * 4  # lanes of four bytes, at any vector width
        assert kept_bytes(layer, x.astype(np.int8)) == 32 * 48 * 4 + 48 * 4  # and the columns' sums


def test_stacks_of_bytes_multiply_in_a_loop():
    rng = np.random.default_rng(1)
    a, b = some_bytes(rng, "int8", (4, 2, 9, 21)), some_bytes(rng, "int8", (2, 21, 18))
    each = rb.jit(lambda a, b: rb.scan(lambda n, x: (n, widened(x, b)), 0, a)[1])
    assert np.array_equal(each(a, b), widened(a, b))


def rounded(a, b):
    return (a.astype(rb.bfloat16) @ b.astype(rb.bfloat16)).astype(rb.float32)


def as_bfloat16(x):
    return np.asarray(rb.asarray(x).astype(rb.bfloat16).astype(rb.float64))


@each_of(BFLOAT_MACHINES, 4, 36)
def test_bfloat16_products_are_summed_in_float32_and_rounded_once(machine, seed, count):
    with dots.on(*machine):
        for rng, (m, k, n), layouts, weight in cases(machine, 6 * seed, count):
            a, b = rng.standard_normal((m, k), np.float32), rng.standard_normal((k, n), np.float32)
            result = np.asarray(product_of(rounded, a, b, layouts, weight))
            a, b = as_bfloat16(a), as_bfloat16(b)
            bound = 2.0**-8 * abs(a @ b) + k * 2.0**-23 * (abs(a) @ abs(b))
            assert (abs(result - a @ b) <= bound).all(), (m, k, n, layouts, weight)
