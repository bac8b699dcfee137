import copy

import numpy as np
import pytest
import torch
from support.modes import sample
from support.pytorch import assert_like_tensor
from support.transforms import both_modes

import rabbet as rb
import rabbet.nn.functional as F
from rabbet import nn, optim

X, Y = sample((32, 6), np.float32), sample(32, np.uint8)


@both_modes
@pytest.mark.parametrize("dtype", [rb.float16, rb.bfloat16])
def test_a_model_with_group_norm_learns_in_half_precision_with_float32_weights(mode, dtype):
    rb.random.seed(0)
    wide = nn.Sequential(
        nn.Linear(6, 16), nn.GroupNorm(2, None), nn.GELU(), nn.BatchNorm1d(None), nn.Linear(16, 5)
    )
    narrow = copy.deepcopy(wide).autocast(dtype)

    def losses(model):
        sgd, scaler = optim.SGD(model.init(X), 0.2), optim.GradScaler(1024)

        @mode
        def step(x, y):
            loss, grads = rb.value_and_grad(lambda m: scaler.scale(F.cross_entropy(m(x), y)))(model)
            assert {grad.dtype for grad in grads.values()} == {np.dtype(np.float32)}
            loss = scaler.unscale(loss)
            scaler.step(sgd, grads)
            return loss

        return [float(step(X, Y)) for _ in range(10)]

    expected = losses(wide)
    assert expected[-1] < 0.8 * expected[0]
    np.testing.assert_allclose(losses(narrow), expected, rtol=0.02)
    assert [narrow[:n](X).dtype for n in range(1, 6)] == [dtype] * 5
    assert [a.dtype for a in rb.tree.leaves(narrow)] == [a.dtype for a in rb.tree.leaves(wide)]


@both_modes
def test_statistics_of_float16_values_do_not_overflow(mode):
    x = (sample((2, 4, 50), np.float32) * 3000 + 20000).astype(np.float16)
    norm = nn.GroupNorm(2, 4).autocast(rb.float16)
    expected = torch.nn.functional.group_norm(torch.tensor(x).double(), 2).half()
    assert_like_tensor(mode(lambda x: norm(x))(x), expected, tolerance=1e-3)


@both_modes
def test_the_scaler_skips_steps_and_moves_its_scale_as_pytorchs_does(mode):
    ours, theirs = nn.Parameter([1.0, 2.0]), torch.nn.Parameter(torch.tensor([1.0, 2.0]))
    adam, their_adam = optim.Adam([ours], 0.1), torch.optim.Adam([theirs], 0.1)
    scaler = optim.GradScaler(growth_interval=3)
    their_scaler = torch.amp.GradScaler("cpu", growth_interval=3)
    step = mode(lambda k: scaler.step(adam, rb.grad(lambda p: scaler.scale((p * k).sum()))(ours)))
    for k in [1.0, np.inf, 2.0, -3.0, 0.5, 1.0, np.nan, 1e35, 1.0]:
        their_adam.zero_grad()
        their_scaler.scale((theirs * k).sum()).backward()
        their_scaler.step(their_adam)
        their_scaler.update()
        assert bool(step(k)) == (abs(k) < 1e35)
        assert scaler.state_dict() == their_scaler.state_dict()
        assert_like_tensor(ours, theirs)
    resumed = optim.GradScaler()
    resumed.load_state_dict(their_scaler.state_dict())
    assert resumed.state_dict() == scaler.state_dict()


def test_half_parameters_keep_float32_moments():
    weight = nn.Parameter([1.0], dtype=rb.float16)
    optim.Adam([weight], 0.25).step([rb.asarray([1e-4], rb.float16)])
    assert (weight.dtype, weight.tolist()) == (rb.float16, [0.75])
