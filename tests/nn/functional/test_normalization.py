"""Batch norm's one pass of moments, and its closed-form gradients."""

import numpy as np
import pytest
import torch
from support.comparing import assert_near
from support.images import normals

import rabbet as rb
import rabbet.nn.functional as F


def _normalized(f, x, weight, bias):
    return f.batch_norm(x, None, None, weight, bias, training=True)


@pytest.mark.parametrize("mode", [lambda function: function, rb.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("shape", [(64, 3, 9, 9), (2, 3, 40, 70), (3, 3)])
def test_the_variance_survives_a_large_mean_and_a_first_row_unlike_the_rest(mode, shape):
    (x,) = normals(np.random.default_rng(0), np.float32, shape)
    x[:, 0] += 1e4
    x[: max(1, len(x) // 16), 1] += 1e3
    x[:, 2] = 1e3 / 3
    mean, variance = rb.zeros(3, dtype=rb.float32), rb.ones(3, dtype=rb.float32)
    mode(lambda x: F.batch_norm(x, mean, variance, training=True, momentum=1.0))(x)
    exact = np.moveaxis(x, 1, 0).reshape(3, -1).astype(float)
    np.testing.assert_allclose(np.asarray(mean), exact.mean(1), 1e-6)
    np.testing.assert_allclose(np.asarray(variance), exact.var(1, ddof=1), 2e-5, 1e-12)


def test_second_derivatives_under_vmap_are_pytorchs():
    arrays = normals(np.random.default_rng(1), float, (2, 5, 3, 4), (2, 3), (3,))

    def penalty(f, grad):
        def outer(*xs):
            slopes = grad(lambda *xs: (_normalized(f, *xs) ** 3).sum(), (0, 1, 2))(*xs)
            return sum((slope**3).sum() for slope in slopes)

        return grad(outer, (0, 1, 2))

    wanted = torch.vmap(penalty(torch.nn.functional, torch.func.grad), (0, 0, None))
    got = rb.jit(rb.vmap(penalty(F, rb.grad), (0, 0, None)))(*arrays)
    assert_near(got, [x.numpy() for x in wanted(*map(torch.tensor, arrays))], 1e-10)
