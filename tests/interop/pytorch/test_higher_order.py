"""`torch.autograd.Function`, `checkpoint` and `torch.cond`, through both doors."""

import numpy as np
import pytest
import torch
from support.torch_backend import Applying, assert_as_eager, compiled, leaf

import rabbet as rb
from rabbet import nn


def as_a_module(function, *tensors, wrap):
    model = nn.from_torch(Applying(function))
    step = rb.value_and_grad(lambda xs: rb.sin(model(*xs)).sum())
    loss, gradients = wrap(step)([rb.asarray(x.detach().numpy()) for x in tensors])
    expected = function(*tensors).sin().sum()
    expected.backward()
    np.testing.assert_allclose(loss, expected.item(), rtol=1e-5)
    for found, x in zip(gradients, tensors):
        np.testing.assert_allclose(found, 0 if x.grad is None else x.grad, rtol=1e-4, atol=1e-5)


DOORS = {
    "back end": lambda function, *tensors: assert_as_eager(function, *tensors, fullgraph=True),
    "eager": lambda *given: as_a_module(*given, wrap=lambda f: f),
    "jit": lambda *given: as_a_module(*given, wrap=rb.jit),
}


@pytest.fixture(params=DOORS)
def check(request):
    with rb.config.override(backend="interpreter"):
        yield lambda function: DOORS[request.param](function, leaf(3, 4), leaf(4, seed=1))


def test_a_function_has_its_own_backward(check):
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.view_as(x))
        backward = staticmethod(lambda ctx, g: -g)

    class Rounded(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w, scale):
            y, signs = (x * w * scale).round(), x.sign()
            ctx.save_for_backward(x, y)
            ctx.mark_non_differentiable(signs)
            ctx.scale, ctx.row = scale, w[None]
            return y, signs, x.argmax()

        @staticmethod
        def backward(ctx, g, *_):
            x, y = ctx.saved_tensors
            return g * ctx.row + y, g * x * ctx.scale, None  # the second is to be summed

    reverse = Reversed.apply

    def program(x, w):
        y, signs, place = Rounded.apply(reverse(x * 2), w, 3)
        return y * signs + x + place

    check(program)


def test_a_function_that_writes_its_input_or_gives_no_gradient(check):
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda x, w: (x.mul_(2), x)[1])
        setup_context = staticmethod(lambda ctx, inputs, output: ctx.mark_dirty(inputs[0]))
        backward = staticmethod(lambda ctx, g: (g * 7, None))

    def program(x, w):
        z = x + 1
        return Doubled.apply(z, w) + z

    check(program)


def test_a_saved_output_has_a_second_derivative():
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(y := x.exp())
            return y

        backward = staticmethod(lambda ctx, g: g * ctx.saved_tensors[0])

    second = rb.grad(rb.grad(nn.from_torch(Applying(Exp.apply))))
    for function in second, rb.jit(second):
        np.testing.assert_allclose(function(rb.asarray(0.5)), np.exp(0.5), rtol=1e-5)


def test_a_backward_that_cannot_be_converted_is_an_error_only_for_a_gradient():
    class Hard(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, g: torch.i0(g))

    model, x = nn.from_torch(Applying(Hard.apply)), rb.ones(())
    assert rb.jit(model)(x) == 2
    with pytest.raises(rb.TraceError, match=r"backward of Hard.*i0.*test_higher_order.py"):
        rb.grad(model)(x)


def test_a_backward_that_keeps_statistics_runs_in_pytorch():
    class Counted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, total):
            ctx.total = total
            return x * 2

        @staticmethod
        def backward(ctx, g):
            ctx.total.add_(g)
            return g, None

    program = lambda x, total: Counted.apply(x, total)  # noqa: E731
    assert_as_eager(program, leaf(3), torch.zeros(3), falls_back="writes to a tensor")


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint(check, reentrant):
    from torch.utils.checkpoint import checkpoint

    def program(x, w):
        def block(h, scale):
            y = (h * w).tanh() * scale
            return y, y[0]

        y, row = checkpoint(block, x.sin(), 2, use_reentrant=reentrant)
        return y + row

    check(program)


def test_a_checkpoint_is_recomputed_with_the_same_draws():
    from torch.utils.checkpoint import checkpoint

    def program(x):
        return checkpoint(lambda h: torch.dropout(h, 0.5, True).exp(), x, use_reentrant=False)

    x = torch.ones(64, requires_grad=True)
    y = compiled(program)(x)
    assert all(saved.shape != x.shape or saved is x for saved in y.grad_fn.saved_tensors)
    y.sum().backward()
    torch.testing.assert_close(x.grad, y.detach() * y.detach().log())


def test_what_a_checkpoint_writes_and_keeps_is_there_afterwards():
    from torch.utils.checkpoint import checkpoint

    class Block(torch.nn.BatchNorm1d):
        def inner(self, x):
            self.extra = x.square().sum()
            return super().forward(x)

        def forward(self, x):
            return checkpoint(self.inner, x, use_reentrant=False).sum() + self.extra

    model, x = nn.from_torch(Block(4)), leaf(3, 4).detach().numpy()
    np.testing.assert_allclose(rb.jit(rb.grad(model))(x), 2 * x, atol=1e-4)
    np.testing.assert_allclose(model.running_mean, x.mean(0) / 10, atol=1e-6)


@pytest.mark.parametrize("sign", [1, -1])
def test_cond(check, sign):
    def program(x, w):
        return torch.cond(x.sum() * sign > 0, lambda h: h.cos() * w, lambda h: h * 3, (x,))

    check(program)
