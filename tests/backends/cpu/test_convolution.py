import functools
import re

import ml_dtypes
import numpy as np
import pytest
import torch
from support import images
from support.comparing import assert_near
from support.images import assert_like_pytorch, normals

import rabbet as rb
import rabbet.nn.functional as F
from rabbet.backends.cpu.convolution import drivers, winograd
from rabbet.backends.cpu.target import TARGETS, host_targets

rng = np.random.default_rng
CHECKS = [images.check_random_convolution, images.check_random_layer, images.check_random_pooling]


@pytest.fixture(params=[*host_targets(), "neon's schedule"])
def target(request, monkeypatch, tmp_path):
    """A number for each target, on which no kernel may touch memory outside its arrays."""
    name = request.param
    if name not in TARGETS:
        name, neon = host_targets()[-1], TARGETS["neon"]
        host = TARGETS[name]._replace(vector_bytes=neon.vector_bytes, registers=neon.registers)
        monkeypatch.setitem(TARGETS, name, host)
    number = [*host_targets(), request.param].index(request.param)
    settings = {"target": name, "threads": (1, 3, 64)[number], "cache_dir": tmp_path}
    with rb.config.override(**settings, guard_pages=True):
        yield number


@pytest.fixture
def methods(monkeypatch):
    """The methods that have been planned."""
    found, best_plan = [], drivers.best_plan

    def watched(*arguments):
        found.append((plan := best_plan(*arguments)).method)
        return plan

    monkeypatch.setattr(drivers, "best_plan", watched)
    return found


@pytest.mark.parametrize("count", [2, pytest.param(60, marks=pytest.mark.full)])
@pytest.mark.parametrize("check", CHECKS)
def test_random_settings_give_pytorchs_values_and_gradients(target, check, count):
    for seed in range(count):
        check(1000 * target + count + seed)


@pytest.mark.parametrize(
    ("method", "x", "w", "settings"),
    [
        ("Winograd", (3, 32, 12, 12), (80, 32, 3, 3), {"padding": 1}),
        ("Winograd", (4, 40, 12, 17), (32, 40, 3, 5), {"padding": 2, "dilation": (2, 1)}),
        ("Narrow", (2, 32, 9, 10), (2, 32, 3, 3), {"stride": 2}),
        ("Direct", (2, 70, 9, 10), (70, 1, 3, 8), {"groups": 70, "stride": (1, 2)}),
        ("Direct", (2, 76, 9, 10), (76, 4, 3, 3), {"groups": 19, "stride": (2, 1)}),
        ("Direct", (2, 6, 9, 10), (12, 1, 3, 9), {"groups": 6}),
        ("Direct", (1, 300, 5, 5), (70, 300, 3, 3), {"stride": 2}),
    ],
)
def test_each_method_is_within_the_documented_bound(methods, method, x, w, settings):
    arrays = normals(rng(0), np.float32, x, w)
    assert_like_pytorch(lambda f, *xs: f.conv2d(*xs, **settings), arrays, "", 1e-5, last=True)
    assert type(methods[0]).__name__ == method


@pytest.mark.parametrize("count", [3, pytest.param(80, marks=pytest.mark.full)])
def test_depthwise_kernels_copy_no_patches_and_give_pytorchs_results(target, methods, count):
    for seed in range(count):
        draw = rng([target, count, seed])
        rank, channels = draw.choice([1, 2, 2, 2, 3]), int(draw.choice([2, 8, 19, 32, 70]))
        size, stride, dilation, padding = (
            tuple(draw.choice(options, rank).tolist())
            for options in (
                [2, 3, 3, 5, 7],
                [1, 1, 2, 2, 3, 4],
                [1, 1, 1, 2],
                [0, 1, 1, 3, 14 // rank],
            )
        )
        least = np.maximum((np.array(size) - 1) * dilation + 1 - 2 * np.array(padding), 2)
        space = least + draw.integers([1, 60, 30, 6][rank], size=rank)
        shapes = (64 if target == 2 else 3, channels, *space), (channels, 1, *size), channels

        def layer(f, x, w, b, settings=(stride, padding, dilation, channels), rank=rank):
            return f.tanh(getattr(f, f"conv{rank}d")(f.tanh(x), w / 8, b, *settings))

        arrays = normals(draw, np.float32 if seed % 4 else np.float64, *shapes)
        assert_like_pytorch(layer, arrays, (seed, shapes), 1e-5 if seed % 4 else None, last=True)
    assert not methods


def test_depthwise_kernels_serve_a_named_batch_and_height(methods):
    def total(x, w):
        return (F.conv2d(rb.moveaxis(x, -1, 1), w, None, 2, 1, groups=12) ** 2).sum()

    (w,), gradient = normals(rng(12), np.float32, (12, 1, 3, 3)), rb.grad(total, (0, 1))
    with rb.config.override(threads=4, guard_pages=True):
        program = rb.jit(gradient).compile(rb.Spec(("n", "h", 31, 12), rb.float32), w)
        for x in normals(rng(13), np.float32, (0, 4, 31, 12), (1, 1, 31, 12), (5, 38, 31, 12)):
            with rb.config.override(backend="interpreter"):
                expected = gradient(x, w)
            assert_near(program(x, w), expected, 1e-5, least=0)
    assert not methods


@pytest.mark.parametrize("taps", [2, 3, 4, 5])
def test_winograds_matrices_give_a_correlation_for_every_tile(taps):
    for points in (n for n in winograd.POINTS if n > taps):
        data, filters, results = map(np.array, winograd.matrices(points - taps + 1, taps))
        x, w = normals(rng(1), float, points, taps)
        assert_near(results.T @ (data @ x * (filters @ w)), np.correlate(x, w), 1e-14, least=0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_winograd_keeps_the_zeros_of_a_weight_gradient_which_adam_would_magnify(methods, dtype):
    x, g, w = normals(rng(8), dtype, (16, 32, 8, 8), (16, 64, 8, 8), (64, 32, 3, 3))
    # Only a window's top row ever holds an input that is not zero.
    x[:, :, 1:], g[:, :, 0] = 0, 0
    gradient = rb.jit(rb.grad(lambda w, x, g: (F.conv2d(x, w, padding=1) * g).sum()))(w, x, g)
    assert type(methods[-1]).__name__ == "Winograd"
    assert np.count_nonzero(np.asarray(gradient)[:, :, 1:]) <= 0.001 * w.size
    assert np.count_nonzero(np.asarray(gradient)[:, :, 0]) >= 0.999 * w.size / 3


@pytest.mark.parametrize(
    "settings", [{"stride": 10**6, "padding": 1}, {"dilation": 10**5, "padding": 10**5}]
)
def test_a_stride_or_dilation_far_beyond_the_image_costs_nothing(settings):
    def total(x, w):
        return (F.conv2d(x, w, **settings) ** 2).sum()

    arrays = normals(rng(9), np.float32, (2, 3, 5, 4), (4, 3, 3, 3))
    with rb.config.override(backend="interpreter"):
        expected = rb.grad(total, (0, 1))(*arrays)
    for got, wanted in zip(rb.jit(rb.grad(total, (0, 1)))(*arrays), expected):
        assert_near(got, wanted, 1e-5, least=0)


def test_named_sizes_may_leave_threads_with_few_boxes_or_none():
    w, b = normals(rng(10), np.float32, (20, 16, 3, 3), (20,))
    gradient = rb.grad(lambda *xs: (_layer(F, *xs) ** 2).sum(), (0, 1, 2))
    with rb.config.override(threads=4, guard_pages=True):
        program = rb.jit(gradient).compile(rb.Spec(("n", 16, "h", "w"), rb.float32), w, b)
        for x in normals(rng(11), np.float32, (0, 16, 4, 4), (1, 16, 2, 3), (3, 16, 37, 9)):
            with rb.config.override(backend="interpreter"):
                expected = gradient(x, w, b)
            for got, wanted in zip(program(x, w, b), expected):
                assert_near(got, wanted, 1e-4, least=0)


def _layer(f, x, w, b):
    return f.max_pool2d(f.relu(f.conv2d(x, w, b, padding=1)), 2)


def test_bias_relu_and_pooling_leave_nothing_unpooled_in_memory():
    arrays = normals(rng(2), np.float32, (2, 16, 10, 10), (24, 16, 3, 3), (24,))
    text = str(rb.profile(rb.grad(lambda *xs: _layer(F, *xs).sum(), (0, 1, 2)), *arrays))
    assert "uint8[2, 5, 5, 24]" in text
    assert "[2, 10, 10, 24]" not in text
    assert "unpool" not in text


def _kernels(function, *arrays):
    """The words for what each kernel computes, by `rb.explain`."""
    rows = re.findall(r" cpu .*: (.*) ->", rb.explain(function, *arrays))
    return [set(re.findall(r"[a-z_]+", row)) for row in rows]


# Of the results, an array like them, and a number for each channel; and a word for what they do.
EPILOGUES = {
    "gelu": (lambda f, y, like, c: f.gelu(y + c), "multiply"),
    "silu": (lambda f, y, like, c: f.silu(y), "multiply"),
    "relu6": (lambda f, y, like, c: f.relu6(y + c), "add"),
    "residual": (lambda f, y, like, c: f.relu(y * c + c + like), "relu"),
    "two results": (lambda f, y, like, c: (f.tanh(y) * like, y - like), "tanh"),
}
CONVOLUTIONS = {
    "Winograd": ("conv2d", (3, 32, 12, 13), (43, 32, 3, 3), {"padding": 1}),
    "Winograd, dilated": ("conv2d", (4, 40, 13, 17), (32, 40, 3, 3), {"dilation": (2, 1)}),
    "Winograd, transposed": ("conv_transpose2d", (3, 32, 12, 12), (32, 40, 3, 3), {}),
    "Direct": ("conv2d", (2, 10, 9, 21), (42, 5, 3, 2), {"stride": 2, "groups": 2}),
    "depthwise": ("conv2d", (2, 37, 9, 10), (37, 1, 3, 3), {"groups": 37}),
    "Direct, transposed": ("conv_transpose2d", (2, 5, 4, 9), (5, 19, 4, 4), {"stride": 2}),
    "Narrow": ("conv2d", (2, 32, 9, 10), (2, 32, 3, 3), {"stride": 2}),
    "matmul": ("conv2d", (2, 12, 5, 6), (21, 12, 1, 1), {}),
}


def _check_epilogue(convolution, epilogue, last):
    (name, x, w, settings), (after, word) = CONVOLUTIONS[convolution], EPILOGUES[epilogue]
    x, w = normals(rng(12), np.float32, x, w)
    y = getattr(torch.nn.functional, name)(torch.tensor(x), torch.tensor(w), **settings)
    like, c = normals(rng(13), np.float32, y.shape, (y.shape[1], 1, 1))
    arrays = [np.moveaxis(a, 1, -1).copy() if last else a for a in (x, like)] + [w / 8, c]

    def layer(f, move, x, like, w, c):
        x, like = (move(a, -1, 1) if last else a for a in (x, like))
        results = after(f, getattr(f, name)(x, w, **settings), like, c)
        return rb.tree.map(lambda y: move(y, 1, -1) if last else y, results)

    wanted = layer(torch.nn.functional, torch.moveaxis, *(torch.tensor(a).double() for a in arrays))
    ours = functools.partial(layer, F, rb.moveaxis)
    assert_near(rb.jit(ours)(*arrays), wanted, 1e-5)
    (kernel,) = _kernels(ours, *arrays)
    assert word in kernel and kernel & {"fused_conv", "fused_conv_input", "matmul"}


@pytest.mark.parametrize(("n", "convolution"), list(enumerate(CONVOLUTIONS)))
@pytest.mark.parametrize("last", [True, False])
def test_each_method_does_elementwise_work_in_its_own_kernel(methods, n, convolution, last):
    with rb.config.override(guard_pages=True):
        _check_epilogue(convolution, list(EPILOGUES)[(2 * n + last) % len(EPILOGUES)], last)
    if convolution.islower():  # for channels-last images these need no method
        assert [type(method).__name__ for method in methods[:1]] == ([] if last else ["Direct"])
    else:
        assert type(methods[0]).__name__ == convolution.split(",")[0]


@pytest.mark.full
@pytest.mark.parametrize("epilogue", EPILOGUES)
@pytest.mark.parametrize("convolution", CONVOLUTIONS)
def test_every_epilogue_follows_every_convolution(target, convolution, epilogue):
    for last in (True, False):
        _check_epilogue(convolution, epilogue, last)


def test_an_activations_gradient_is_done_by_the_convolution_that_gives_its_cotangent():
    def network(f, x, w, v):
        return f.conv2d(f.tanh(f.conv2d(x, w, padding=1) / 8), v)

    arrays = normals(rng(14), np.float32, (2, 9, 7, 8), (20, 9, 3, 3), (10, 20, 2, 2))
    assert_like_pytorch(network, arrays)
    kernels = _kernels(
        rb.grad(lambda w, x, v: network(F, x, w, v).sum()), *arrays[1::-1], arrays[2]
    )
    assert any({"fused_conv_input", "multiply"} <= kernel for kernel in kernels)


def test_work_after_pooling_is_done_in_the_convolutions_kernel():
    def layer(f, x, w, b):
        return f.silu(f.max_pool2d(f.conv2d(x, w, b), 2))

    arrays = normals(rng(15), np.float32, (2, 3, 9, 12), (21, 3, 3, 3), (21,))
    assert_like_pytorch(layer, arrays)
    assert len(_kernels(lambda *xs: rb.moveaxis(layer(F, *xs), 1, -1), *arrays)) == 1


@pytest.mark.parametrize("last", [True, False])
def test_an_epilogue_may_change_dtype_gather_and_write_part_of_an_array(target, last):
    x, w, table = normals(rng(16), np.float32, (2, 4, 6, 21), (19, 4, 3, 3), (7,))
    x, w, axis = x.round(), w.round(), -1 if last else 1  # whole numbers, whose sums are exact
    y = np.moveaxis(torch.nn.functional.conv2d(torch.tensor(x), torch.tensor(w)).numpy(), 1, axis)
    picks = rng(17).integers(7, size=y.shape[-1])

    def after(xp, y, table, other):
        wide = xp.exp(y.astype(xp.float64) / 8) * table[picks]
        return wide, y > 0, y.astype(xp.float16), xp.concat([other, xp.abs(y)], axis=-1)

    def layer(x, w, *others):
        return after(rb, rb.moveaxis(F.conv2d(x, w), 1, axis), *others)

    assert_near(rb.jit(layer)(x, w, table, y), after(np, y, table, y), 1e-14)
    (kernel,) = [words for words in _kernels(layer, x, w, table, y) if "fused_conv" in words]
    assert {"exp", "abs", "cast"} <= kernel


def test_an_epilogue_does_not_overwrite_the_pixels_that_are_still_to_be_read():
    x, w = normals(rng(18), np.float32, (1, 200, 200, 8), (8, 8, 3, 3))

    def step(f, move, x, w):
        return x + move(f.conv2d(move(x, -1, 1), w, padding=1), 1, -1)

    wanted = step(torch.nn.functional, torch.moveaxis, torch.tensor(x), torch.tensor(w))
    in_place = rb.jit(functools.partial(step, F, rb.moveaxis), donate_argnums=0)
    assert_near(in_place(rb.asarray(x, copy=True), w), wanted)


def test_fused_pooling_treats_ties_dead_units_and_nan_as_the_references_do():
    x = rng(3).integers(-2, 2, (2, 1, 8, 8)).astype(np.float32)
    w, b = rng(4).integers(-1, 2, (5, 1, 3, 3)).astype(np.float32), np.float32([0, 1, -1, -9, 2])
    x[0, 0, 3, 4] = np.nan

    def pool(x, w, b):
        return F.max_pool2d(F.relu(F.conv2d(x, w, b)), 2, return_indices=True)

    with rb.config.override(backend="interpreter"):
        expected = pool(x, w, b)
    for got, wanted in zip(rb.jit(pool)(x, w, b), expected):
        np.testing.assert_array_equal(got, wanted)


def test_a_result_that_is_used_twice_is_not_fused_away():
    def both(f, x, w, b):
        y = f.relu(f.conv2d(x, w, b, padding=1))
        return f.max_pool2d(y, 2) + y[:, :, ::2, ::2]

    assert_like_pytorch(both, normals(rng(5), np.float32, (2, 3, 6, 6), (4, 3, 3, 3), (4,)))


def test_without_winograd_a_nan_reaches_only_the_windows_that_hold_it():
    x, w = normals(rng(6), np.float32, (2, 32, 16, 16), (32, 32, 3, 3))
    x[0, 0, 8, 8] = np.nan
    with rb.config.override(disabled_passes=["winograd"]):
        assert np.isnan(F.conv2d(x, w, padding=1)).any(1).sum() == 9


def test_convolutions_in_a_loop_have_kernels_and_gradients():
    def repeated(f, x, w):
        def step(x, _=None):
            return f.tanh(f.conv2d(x, w, padding=1) / 4), None

        return rb.scan(step, x, None, 2)[0] if f is F else step(step(x)[0])[0]

    arrays = normals(rng(7), np.float32, (2, 3, 6, 6), (3, 3, 3, 3))
    assert_like_pytorch(repeated, arrays)
    assert " host " not in rb.explain(lambda *xs: repeated(F, *xs), *arrays)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_types_are_rounded_once(dtype):
    x, w = normals(rng(8), dtype, (2, 19, 7, 7), (21, 19, 3, 3))
    wide = torch.nn.functional.conv2d(*(torch.tensor(a.astype(float)) for a in (x, w)))
    got = rb.jit(lambda x, w: F.max_pool2d(F.conv2d(x, w), 3, 1))(x, w)
    wanted = torch.nn.functional.max_pool2d(wide, 3, 1).numpy()
    assert got.dtype == dtype
    assert_near(got, wanted, float(rb.finfo(dtype).eps) / 2, least=0)
