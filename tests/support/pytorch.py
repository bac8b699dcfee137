"""Comparing Modules with PyTorch's."""

import copy

import numpy as np
import torch
from support.comparing import assert_near

import rabbet as rb


def assert_like_tensor(actual, expected, name="", tolerance=2e-5):
    """The same dtype and shape, and values within `tolerance` of the largest."""
    expected = expected.detach().numpy() if isinstance(expected, torch.Tensor) else expected
    actual = np.asarray(actual)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
    assert_near(actual, expected, tolerance, least=1e-2, name=name)


def assert_same_state(ours, theirs, tolerance=2e-5):
    state = ours.state_dict()
    assert list(state) == list(theirs.state_dict())
    for name, expected in theirs.state_dict().items():
        assert_like_tensor(state[name], expected, name, tolerance)


def copy_state(ours, theirs):
    ours.load_state_dict({name: data.numpy() for name, data in theirs.state_dict().items()})
    return ours


def assert_like_pytorch(ours, theirs, x, *others, tolerance=2e-5):
    """From the same random state, the result, the gradients of `x` and of the parameters, and
    the state afterwards are PyTorch's, eagerly and compiled.
    """
    torch.manual_seed(0)
    with torch.no_grad():
        for data in theirs.state_dict().values():
            if data.is_floating_point():
                data.uniform_(0.5, 1.5)
    copy_state(ours, theirs)
    leaf = torch.tensor(x, requires_grad=True)
    expected = theirs(leaf, *map(torch.tensor, others))
    cotangent = torch.randn_like(expected)
    expected.backward(cotangent)

    def forward_and_back(model, x, cotangent, *others):
        def weighted(model, x):
            y = model(x, *others)
            return (y * cotangent).sum(), y

        return rb.grad(weighted, (0, 1), has_aux=True)(model, x)

    for function in (forward_and_back, rb.jit(forward_and_back)):
        model = copy.deepcopy(ours)
        (grads, of_x), y = function(model, *map(rb.asarray, (x, cotangent.numpy(), *others)))
        assert_like_tensor(y, expected, "the result", tolerance)
        assert_like_tensor(of_x, leaf.grad, "the gradient of the input", tolerance)
        assert list(grads) == [name for name, _ in theirs.named_parameters()]
        for name, parameter in theirs.named_parameters():
            assert_like_tensor(grads[name], parameter.grad, name, tolerance)
        assert_same_state(model, theirs, tolerance)
