"""Convolutions of bytes and of bfloat16, on every dot-product instruction and on none."""

import numpy as np
import pytest
import torch
from support import dots
from support.dots import BFLOAT_MACHINES, BYTE_MACHINES, SIGNS, each_of, some_bytes

import rabbet as rb
import rabbet.nn.functional as F
from rabbet.backends.cpu.convolution import drivers
from rabbet.jit import prepacking

# Images, weights and settings.
LAYERS = [
    ((3, 19, 7, 9), (21, 19, 3, 3), {"padding": 1}),
    ((3, 3, 12, 21), (16, 3, 3, 5), {"padding": (1, 2), "stride": (2, 1)}),
    ((5, 16, 6, 7), (24, 16, 3, 2), {"stride": 2}),
    ((2, 24, 5, 6), (40, 24, 1, 1), {}),
    ((3, 22, 6, 9), (22, 1, 3, 3), {"padding": 1, "groups": 22}),
    ((1, 15, 8, 8), (18, 5, 2, 3), {"groups": 3, "dilation": 2, "padding": 2}),
    ((2, 64, 5, 6), (2, 64, 3, 3), {"padding": 1}),
    ((2, 12, 7, 7), (12, 4, 3, 3), {"groups": 3, "padding": 1}),
    ((3, 5, 6, 6), (10, 1, 3, 3), {"groups": 5}),
    ((4, 1, 9, 9), (8, 1, 3, 3), {"padding": 1}),
    ((4, 32, 12, 12), (48, 32, 3, 3), {"padding": 1}),
    ((3, 40, 7, 7), (32, 40, 1, 1), {"stride": 2}),
    ((2, 301, 4, 4), (70, 301, 3, 3), {"stride": 2, "padding": 1}),
]


def cases(machine, seed, count, monkeypatch):
    """Each layer in turn, with its channels first or last in memory."""
    monkeypatch.setattr(prepacking, "_LEAST_BYTES", 0)
    rng = np.random.default_rng(seed)
    for n in range(count):
        images, weights, settings = LAYERS[(seed + n) % len(LAYERS)]
        axis = (1, -1)[rng.integers(2)]

        def convolve(x, w, settings=settings, axis=axis):
            return rb.moveaxis(F.conv2d(rb.moveaxis(x, axis, 1), w, **settings), 1, axis)

        def expected(x, w, settings=settings, axis=axis):
            return torch.conv2d(x.movedim(axis, 1), w, **settings).movedim(1, axis)

        images = np.moveaxis(np.empty(images), 1, axis).shape
        with dots.varied(rng, machine):
            yield rng, images, weights, convolve, expected


def doubles(*arrays):
    return [torch.tensor(np.asarray(rb.asarray(x).astype(rb.float64))) for x in arrays]


@each_of(BYTE_MACHINES, 3, 26)
def test_bytes_convolve_exactly_for_every_mix_of_signs(machine, seed, count, monkeypatch):
    with dots.on(*machine):
        for n, (rng, images, weights, convolve, expected) in enumerate(
            cases(machine, seed, count, monkeypatch)
        ):
            x, w = map(some_bytes, [rng] * 2, SIGNS[(seed + n) % 4], (images, weights))
            held = rb.asarray(w) if rng.integers(2) else w  # only the first is prepacked
            result = rb.jit(lambda x: convolve(x.astype(rb.int32), held.astype(rb.int32)))(x)  # noqa: B023
            assert result.dtype == rb.int32
            assert np.array_equal(result, expected(*doubles(x, w))), (n, x.dtype, w.dtype)


def test_any_int32_convolves_exactly_and_so_does_the_transpose():
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-3000, 3000, shape, np.int32) for shape in [(2, 9, 11), (9, 9, 3)])
    assert np.array_equal(F.conv1d(x, w), torch.conv1d(*doubles(x, w)))
    spread = rb.jit(lambda *xs: F.conv_transpose1d(*(x.astype(rb.int32) for x in xs), stride=2))
    x, w = x.astype(np.int8), w.astype(np.int8)
    assert np.array_equal(spread(x, w), torch.conv_transpose1d(*doubles(x, w), stride=2))


def results_and_gradients(convolve, x, w, g):
    y, back = rb.vjp(convolve, x, w)
    return y, *back(g)


def assert_rounded_once(results, expected, x, w, g):
    x, w, g = (each.requires_grad_() for each in doubles(x, w, g))
    y = expected(x, w)
    for ours, exact in zip(doubles(*results), [y.detach(), *torch.autograd.grad(y, (x, w), g)]):
        assert ((ours - exact).abs() <= 2**-8 * exact.abs() + 1e-4 * exact.abs().max()).all()


def halves(rng, dtype, *shapes):
    return [rb.asarray(rng.standard_normal(shape)).astype(dtype) for shape in shapes]


@each_of(BFLOAT_MACHINES, 1, 26)
def test_half_results_and_gradients_are_rounded_once(machine, seed, count, monkeypatch):
    with dots.on(*machine):
        for n, (rng, images, weights, convolve, expected) in enumerate(
            cases(machine, seed, count, monkeypatch)
        ):
            x, w = halves(rng, rb.float16 if n % 5 == 4 else rb.bfloat16, images, weights)
            (g,) = halves(rng, x.dtype, expected(*doubles(x, w)).shape)
            both = rb.jit(lambda *xs: results_and_gradients(convolve, *xs))  # noqa: B023
            assert_rounded_once(both(x, w, g), expected, x, w, g)
            if count > 1:
                prepacked = rb.jit(lambda x: convolve(x, w))  # noqa: B023
                assert_rounded_once([prepacked(x)], expected, x, w, g)


@pytest.mark.full
def test_images_pair_up_in_a_batch_of_any_size_and_behind_pooling(monkeypatch):
    used, best_plan, rng = [], drivers.best_plan, np.random.default_rng(0)

    def watched(*arguments):
        used.append((plan := best_plan(*arguments)).method.problem)
        return plan

    def layer(x, w):
        return F.max_pool2d(F.conv2d(x, w, stride=2), 2)

    def expected(x, w):
        return torch.max_pool2d(torch.conv2d(x, w, stride=2), 2)

    monkeypatch.setattr(drivers, "best_plan", watched)
    shapes = ("n", 32, 9, 9), (32, 32, 3, 3), ("n", 32, 2, 2)
    with dots.on("avx512", "avx512bf16"):
        both = rb.jit(lambda *xs: results_and_gradients(layer, *xs))
        both = both.compile(*(rb.Spec(shape, rb.bfloat16) for shape in shapes))
        for n in (1, 2, 7):
            arrays = halves(
                rng, rb.bfloat16, *[[n if s == "n" else s for s in each] for each in shapes]
            )
            assert_rounded_once(both(*arrays), expected, *arrays)
    assert sorted((p.lane_images, p.lane_channels) for p in used) == [(1, 2), (1, 2), (2, 1)]
