import numpy as np
import pytest
from support.array_cases import evaluate
from support.modes import assert_matches, sample

import rabbet as rb
import rabbet.nn.functional as F

# x has the shape (n, 4).
EXPRESSIONS = [
    "x / x.shape[0], x * x.shape[0] ** -0.5, x + (2 * x.size - 1) // 3, x.mean(0), x.var(0)",
    "xp.arange(x.shape[0]), xp.arange(1, x.shape[0] + 4, 2), xp.arange(x.shape[0], 0, -1)",
    "x.reshape(-1), x.reshape(-1, 2), x.reshape(2, x.shape[0], -1), xp.zeros((x.shape[0], 2))",
    "x[1:] - x[:-1], x[::-1], x[::2], x[:2], x[-2:], x[1:-1], x[-1], x[3:0:-2]",
    "x[1:4], x[3:1], x[-4:-1], x[-1:-3], x[1:6:2], x[-2:-7:-2]",
    "x[: x.shape[0] // 2], x[x.shape[0] // 2 :], x[: x.shape[0] - 1], y[: x.shape[0], 0]",
    "xp.tril(x @ x.T), xp.eye(x.shape[0]), xp.linspace(0, 1, x.shape[0]), xp.diff(x, axis=0)",
    "xp.roll(x, 2, axis=0), xp.concat([x, x]), xp.tile(x, (2, 1)), xp.repeat(x, 2, axis=0)",
    "xp.pad(x, 2), xp.pad(x, 3, 'reflect'), xp.sort(x, axis=0), xp.einsum('ij,kj->ik', x, x)",
    "xp.fft.fft(x, axis=0), xp.fft.fftfreq(x.shape[0]), xp.linalg.svdvals(x), x.diagonal(-1)",
    "xp.where(x.shape[0] > 2, x, 0), xp.fft.fftshift(x), xp.fft.ifftshift(x)",
]


def over_rows(function):
    return rb.jit(function).compile(rb.Spec(("n", 4), rb.float64))


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_one_program_serves_every_size(expression):
    y = sample((9, 2), "float64")
    function = over_rows(lambda x: evaluate(expression, rb, x, rb.asarray(y)))
    for rows in (1, 2, 5, 8):
        x = sample((rows, 4), "float64")
        assert_matches(function(x), evaluate(expression, np, x, y), f"{rows} rows", ulps=64)


@pytest.mark.parametrize(
    "expression",
    [
        "x - x[:1], x[-1:] * x, x[1:] / x[:1], x[:1] + x[-1:], x[:, None] - x[None, :1]",
        "x[2:] - x[1:2], x[-2:-1] * x[:-1], x[::2] + x[:1, :1], xp.where(x[:1] > 0, x, x[-1:])",
        "xp.broadcast_to(x[:1], x.shape), x[:, None] @ x[:1, :, None], x[:1] + xp.ones((1, 4))",
    ],
)
def test_a_slice_of_one_row_broadcasts(expression):
    function = over_rows(lambda x: evaluate(expression, rb, x, None))
    for rows in (0, 1, 2, 5):
        x = sample((rows, 4), "float64")
        assert_matches(function(x), evaluate(expression, np, x, None), f"{rows} rows", ulps=8)


def test_a_slice_of_one_row_broadcasts_in_assignments_and_gradients():
    def shifted(x):
        x[1:] = x[:1]
        return x

    assign, gradient = over_rows(shifted), over_rows(rb.grad(lambda x: ((x - x[:1]) ** 2).sum()))
    for rows in (0, 1, 5):
        x = sample((rows, 4), "float64")
        assert_matches(assign(rb.asarray(x)), shifted(x.copy()))
        expected = 2 * (x - x[:1])
        expected[:1] -= expected.sum(0)
        assert_matches(gradient(x), expected, ulps=16)


def test_a_slice_that_finds_no_row_does_not_broadcast():
    function = over_rows(lambda x: rb.ones((3, 4)) - x[1:2])
    x = sample((2, 4), "float64")
    assert_matches(function(x), np.ones((3, 4)) - x[1:2])
    with pytest.raises(ValueError, match=r"does not broadcast to shape \(3, 4\)"):
        function(x[:1])
    with pytest.raises(ValueError, match="do not broadcast"):
        over_rows(lambda x: x - rb.ones((2, 4)))


@pytest.mark.parametrize("extreme", [rb.max, rb.min, rb.argmax, rb.argmin])
def test_an_extreme_of_no_rows_raises_as_it_does_eagerly(extreme):
    function = over_rows(lambda x: extreme(x, axis=0))
    x = sample((3, 4), "float64")
    assert_matches(function(x), extreme(x, axis=0))
    with pytest.raises(ValueError, match=r"shape \(n, 4\) has no elements"):
        function(x[:0])


@pytest.mark.parametrize("backend", ["compiled", "interpreter"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[1:].argmin(),
        lambda x: rb.pad(x[1:], 1, "reflect"),
        lambda x: x.reshape(-1, 8),
        lambda x: x[1:2] + rb.ones((2, 4)),
        lambda x: F.batch_norm(x, None, None, training=True),
        lambda x: F.cross_entropy(x[1:].T, x[1:].T),
    ],
)
def test_a_size_that_does_not_fit_raises_the_error_of_eager_code(function, backend):
    with rb.config.override(backend=backend):
        for each in (function, over_rows(function)):
            with pytest.raises(rb.ShapeError):
                each(rb.ones((1, 4)))


def test_rolling_an_empty_axis_touches_no_memory():
    with rb.config.override(guard_pages=True):
        function = rb.jit(lambda x: rb.roll(x, 1, 1)).compile(rb.Spec((3, "n", 64), rb.float64))
        for n in (5, 0):
            x = sample((3, n, 64), "float64")
            assert_matches(function(x), np.roll(x, 1, 1))


def test_a_constant_with_no_elements_may_still_have_a_named_size():
    function = over_rows(lambda x: rb.broadcast_to(rb.ones(0), (x.shape[0], 0)) + x[:, :0])
    assert function(np.ones((3, 4))).shape == (3, 0)


def test_gradients_serve_every_size():
    gradient = rb.grad(lambda x: (x[1:] * x[:-1]).sum() + x.cumprod(0).mean() + x[::2].prod())
    function = over_rows(gradient)
    for rows in (1, 4, 7):
        x = sample((rows, 4), "float64").round(0)
        assert_matches(function(x), np.asarray(gradient(x)), ulps=64)


@pytest.mark.parametrize("shape", [lambda n: (-1, 2, 4), lambda n: (n // 2, 2, 4)])
def test_a_reshape_that_needs_a_multiple_is_checked_at_each_call(shape):
    function = over_rows(lambda x: x.reshape(shape(x.shape[0])))
    x = sample((6, 4), "float64")
    assert_matches(function(x), x.reshape(3, 2, 4))
    with pytest.raises(ValueError, match=r"shape \(n, 4\)"):
        function(x[:5])


def test_a_reshape_that_can_never_fit_raises_at_once():
    with pytest.raises(ValueError, match="reshape"):
        over_rows(lambda x: x.reshape(x.shape[0], 3))


def test_a_named_slice_beyond_the_axis_raises():
    function = over_rows(lambda x: x + rb.ones((3, 4))[: x.shape[0]])
    with pytest.raises(IndexError, match="size 3"):
        function(rb.ones((4, 4)))


@pytest.mark.parametrize(
    "function", [lambda x: x if x.shape[0] > 2 else -x, lambda x: range(x.shape[0]), len, list]
)
def test_python_cannot_branch_on_a_named_size(function):
    with pytest.raises(rb.TraceError, match="named size n"):
        over_rows(function)


def test_filters_of_no_channels_are_not_taken_for_empty_images():
    gradient = rb.grad(lambda w, x: F.conv1d(x, w).sum())
    specs = rb.Spec((2, "n", 3), rb.float64), rb.Spec((1, "n", 5), rb.float64)
    function = rb.jit(gradient).compile(*specs)
    for n in (2, 0):
        assert_matches(function(np.ones((2, n, 3)), np.ones((1, n, 5))), np.full((2, n, 3), 3.0))
