"""Loops and products against NumPy, on each target, with and without threads and guard pages."""

import numpy as np
import pytest

import rabbet as rb
from rabbet.backends.cpu.target import host_targets

SETTINGS = [{"target": name, "threads": 3} for name in host_targets()]
SETTINGS.append({"threads": 1, "guard_pages": True})


@pytest.fixture(params=SETTINGS, ids=lambda s: "-".join(map(str, s.values())), autouse=True)
def settings(request):
    with rb.config.override(**request.param):
        yield


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)


def agree(function, *arrays, tolerance=2e-5):
    """`function(xp, *arrays)`, compiled, against NumPy's answer in float64."""
    found = rb.jit(lambda *xs: function(rb, *xs))(*arrays)
    expected = function(np, *[x.astype(np.float64) if x.dtype.kind == "f" else x for x in arrays])
    for a, b in zip(rb.tree.leaves(found), rb.tree.leaves(expected), strict=True):
        assert a.shape == np.shape(b)
        bound = tolerance * np.max(np.abs(b), initial=1)
        np.testing.assert_allclose(np.asarray(a).astype(np.float64), b, rtol=0, atol=bound)


SHAPES = [(1,), (3,), (37,), (5, 3), (33, 20), (4, 7, 130), (300, 1001), (70001,), (9000, 7)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_maps_and_reductions_over_every_axis(shape):
    def work(xp, x, row):
        y = xp.tanh(x) * row + 1
        each = [(xp.sum(y * x, axis=n), xp.max(x, axis=n)) for n in range(x.ndim)]
        return y, y.T if y.ndim == 2 else y[::-1], each, xp.sum(x * x), xp.argmin(x, axis=-1)

    agree(work, normal(*shape), normal(shape[-1]))


@pytest.mark.parametrize("shape", SHAPES[3:7], ids=str)
def test_running_sums_gathers_and_scatters(shape):
    def work(xp, x, picks):
        if xp is np:
            np.add.at(added := x.copy(), picks, 2 * x[picks])
        else:
            added = x.at[picks].add(2 * x[picks])
        running = [xp.cumulative_sum(x, axis=n) for n in (0, -1)]
        return running, x[..., picks], added, xp.concat([x * 2, x[1:], added], axis=0)

    agree(work, normal(*shape), np.array([2, 0, -1, 2, 1, 2]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, np.int8, np.int64])
@pytest.mark.parametrize("shape", [(2, 16, 32), (3, 37, 5), (1, 301, 203)], ids=str)
def test_transposed_operands_of_elementwise_work(shape, dtype):
    x, y = ((normal(*s) * 9).astype(dtype) for s in (shape, (shape[0], *shape[:0:-1])))
    agree(lambda xp, x, y: (x.mT, xp.maximum(x.mT, y), xp.minimum(x[:, ::-1].mT, y)), x, y)


def test_a_long_float32_sum_keeps_its_accuracy():
    agree(lambda xp, x: (xp.sum(x), xp.sum(x, axis=0)), np.full((400_000, 3), 0.1, np.float32))


@pytest.mark.parametrize("shape", [(2051, 19), (3, 701, 75), (1029, 2100)], ids=str)
def test_long_columns_end_within_a_band_of_rows(shape):
    def work(xp, x):
        y, axes = x[..., 1:, :] * 2, tuple(range(x.ndim - 1))
        return xp.sum(y * y, axis=axes), xp.max(y, axis=axes), y

    agree(work, normal(*shape))


PRODUCTS = [(5, 7, 3), (6, 64, 64), (13, 33, 130), (128, 300, 625), (61, 2500, 70), (700, 20, 10)]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
@pytest.mark.parametrize(("m", "k", "n"), PRODUCTS)
def test_products_in_every_layout(m, k, n, dtype):
    def work(xp, a, b, at, bt, bias):
        return xp.maximum(a @ b + bias, 0), at.T @ b, a @ bt.T, a[::-1, ::2] @ b[::2, ::-1]

    arrays = [normal(*shape, dtype=dtype) for shape in [(m, k), (k, n), (k, m), (n, k), (n,)]]
    agree(work, *arrays, tolerance=2e-3 if dtype == np.float16 else 2e-5)


def test_a_transposed_operand_ends_within_a_strip_and_a_band():
    agree(lambda xp, at, b: at.T @ b, normal(301, 203), normal(301, 75))


def test_stacked_products():
    agree(lambda xp, a, b: (a @ b, a @ a.mT), normal(3, 5, 17, 40), normal(3, 5, 40, 33))


@pytest.mark.parametrize("sizes", [(1, 1, 1), (7, 0, 3), (0, 5, 3), (50, 300, 90), (300, 9, 600)])
def test_named_sizes_reach_every_kind_of_kernel(sizes):
    def work(xp, a, b):
        c = a @ b + 1
        return c, a.T @ c, xp.sum(c, axis=0), xp.sum(c, axis=1), xp.sum(c), c @ b.T

    specs = rb.Spec(("m", "k"), rb.float32), rb.Spec(("k", "n"), rb.float32)
    a, b = normal(*sizes[:2]), normal(*sizes[1:])
    found = rb.jit(lambda a, b: work(rb, a, b)).compile(*specs)(a, b)
    for x, y in zip(found, work(np, a.astype(float), b.astype(float)), strict=True):
        np.testing.assert_allclose(x, y, rtol=0, atol=2e-5 * np.max(np.abs(y), initial=1))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
def test_extremes_against_a_constant_have_the_bits_of_those_against_an_array(dtype):
    x = np.array([np.nan, -np.inf, -6, -0.0, 0.0, 6, 7, np.inf], dtype)
    limits = [0.0, -0.0, 6.0, -np.inf, np.nan]

    def extremes(x, limits):
        sides = [pair for limit in limits for pair in ((x, limit), (limit, x))]
        return rb.stack([f(*pair) for pair in sides for f in (rb.maximum, rb.minimum)])

    found = rb.jit(lambda x: extremes(x, limits))(x)
    expected = rb.jit(extremes)(x, [np.full_like(x, limit) for limit in limits])
    assert np.asarray(found).tobytes() == np.asarray(expected).tobytes()
