"""Named sizes that may differ are compared at each call, which then does what eager code does."""

import math

import numpy as np
import pytest
from support.comparing import assert_near

import rabbet as rb
import rabbet.nn.functional as F

RNG = np.random.default_rng(0)
TABLE, WEIGHT = rb.asarray(RNG.normal(size=(8, 4))), rb.asarray(RNG.normal(size=(4, 4, 3)))
SPEC = rb.Spec(("b", "n", 4), rb.float64)


def halved(x):
    return F.conv1d(x, WEIGHT, stride=2, padding=1)


def interleaved(x):
    y = x * 2
    y[:, ::2] = x[:, 1::2]
    return y


def ones(n):
    return rb.ones(n, dtype=rb.float64)


# Each has the lengths that fit, and those that do not.
EVEN, SHORT, ANY = ((2, 6), (5, 7)), ((2, 5, 8), (9, 40)), ((3, 4, 7), ())
CASES = {
    "positions": (lambda x, b, n: x + TABLE[:n], SHORT),
    "last positions": (lambda x, b, n: x + TABLE[-n:], SHORT),
    "clamped": (lambda x, b, n: x[:, :8] * x, SHORT),
    "pairs": (lambda x, b, n: x.reshape(b, n // 2, 2, 4), EVEN),
    "inferred pairs": (lambda x, b, n: x.reshape(b, -1, 2, 4).reshape(b, -1, 4) + x, EVEN),
    "rounded up": (lambda x, b, n: x.reshape(b, (n + 1) // 2, 8), EVEN),
    "stack": (lambda x, b, n: rb.stack([x[:, ::2], x[:, 1::2]], 2), EVEN),
    "assignment": (lambda x, b, n: interleaved(x), EVEN),
    "glu": (lambda x, b, n: F.glu(x, 1), EVEN),
    "upsampled": (lambda x, b, n: F.interpolate(halved(x.mT), scale_factor=2) + x.mT, EVEN),
    "skip": (lambda x, b, n: rb.concat([F.max_pool1d(x.mT, 2).repeat(2, 2), x.mT], 1), EVEN),
    "scan": (
        lambda x, b, n: rb.scan(lambda c, p: (c, p[0] * p[1]), 0, (x[0, ::2], x[0, 1::2]))[1],
        EVEN,
    ),
    "vmap": (lambda x, b, n: rb.vmap(rb.multiply, 1)(x[:, ::2], x[:, 1::2]), EVEN),
    "under vmap": (lambda x, b, n: rb.vmap(lambda row: row[::2] * row[1::2])(x), EVEN),
    "attention": (lambda x, b, n: F.scaled_dot_product_attention(x, x[:, :8], x), SHORT),
    "matmul": (lambda x, b, n: ones(n - 1) @ x[0, 1:], ANY),
    "einsum": (lambda x, b, n: rb.einsum("l,bld->bd", ones(n - 1), x[:, 1:]), ANY),
    "tensordot": (lambda x, b, n: rb.tensordot(ones(n - 1), x[0, 1:], 1), ANY),
    "loss": (lambda x, b, n: F.mse_loss(F.conv1d(x.mT, WEIGHT), x.mT[..., 2:]), ANY),
    "labels": (lambda x, b, n: F.cross_entropy(x[:, 1:].mT, rb.zeros((b, n - 1), dtype=int)), ANY),
}


@pytest.mark.parametrize("name", CASES)
def test_a_call_gives_the_values_and_gradients_or_the_error_of_fixed_sizes(name):
    body, (fitting, others) = CASES[name]

    def function(x):
        return body(x, *x.shape[:2]), rb.grad(lambda x: rb.sin(body(x, *x.shape[:2])).sum())(x)

    with rb.config.override(guard_pages=True):
        compiled = rb.jit(function).compile(SPEC)
        for n in fitting:
            x = rb.asarray(RNG.normal(size=(2, n, 4)))
            assert_near(compiled(x), function(x))
        for n in others:
            for each in (function, compiled):
                with pytest.raises(rb.ShapeError):
                    each(ones((2, n, 4)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[:, 1:] * x[:, :-1],
        lambda x: halved(halved(x.mT)) + F.conv1d(x.mT, WEIGHT, stride=4, padding=1),
        lambda x: rb.concat([x[:, x.shape[1] // 2 :], x[:, : x.shape[1] // 2]], 1) + x,
    ],
)
def test_sizes_that_are_equal_as_expressions_need_no_check(function):
    assert "conform" not in str(rb.explain(function, SPEC))
    x = rb.asarray(RNG.normal(size=(2, 7, 4)))
    assert_near(rb.jit(function).compile(SPEC)(x), function(x))


def test_a_mask_may_name_the_length_of_a_cache_and_its_new_rows():
    def function(cache, x, mask):
        return rb.concat([cache, x]) * mask

    specs = [rb.Spec((name,), rb.float64) for name in ("past", "n", "total")]
    compiled = rb.jit(function).compile(*specs)
    assert compiled(ones(2), ones(1) * 3, np.arange(3.0)).tolist() == [0, 1, 6]
    with pytest.raises(
        rb.ShapeError, match=r"test_agreement.py.*total = 4, the size .* is 3, where 4"
    ):
        compiled(ones(2), ones(1), ones(4))


@pytest.mark.parametrize("rows", [lambda n: n // 2, lambda n: (n + 1) // 2])
def test_a_branch_checks_its_sizes_only_when_it_runs(rows):
    def function(x, paired):
        return rb.cond(paired, lambda: x.reshape(rows(x.shape[0]), 2).prod(1).sum(), x.sum)

    with rb.config.override(guard_pages=True):
        compiled = rb.jit(function).compile(rb.Spec(("n",), rb.float64), rb.Spec((), rb.bool))
        assert compiled(np.arange(4.0), np.True_) == 6
        assert compiled(np.arange(5.0), np.False_) == 10
        with pytest.raises(rb.ShapeError, match="reshape"):
            compiled(np.arange(5.0), np.True_)


@pytest.mark.parametrize(
    "function", [lambda x: x + TABLE, lambda x: x.mT @ x[:, 0], lambda x: x + rb.concat([x, x], 1)]
)
def test_sizes_that_only_chance_could_make_equal_are_refused_at_once(function):
    with pytest.raises(rb.ShapeError):
        rb.eval_shape(function, SPEC)


def test_the_square_root_of_a_named_size_has_a_remedy_that_works():
    with pytest.raises(rb.TraceError, match=r"size \*\* 0.5` or rb.sqrt\(size\)"):
        rb.eval_shape(lambda x: x / math.sqrt(x.shape[1]), SPEC)
    compiled = rb.jit(lambda x: x / rb.sqrt(x.shape[1]) / x.shape[1] ** 0.5).compile(SPEC)
    assert_near(compiled(ones((1, 4, 4))), np.full((1, 4, 4), 0.25))
