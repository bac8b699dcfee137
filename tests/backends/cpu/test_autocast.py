"""Each way of asking for bfloat16 reaches the dot product, and learns as float32 does."""

import json

import numpy as np
import pytest
import torch
from support import dots, onnx_models
from support.comparing import assert_near
from support.runs import command

import rabbet as rb
from rabbet import nn
from rabbet.backends.cpu.gemm import microkernel

pytestmark = pytest.mark.full


@pytest.fixture
def products(monkeypatch):
    """Whether each call of the micro-kernel that is compiled has a dot product."""
    found, call = [], microkernel.MicroKernel.call

    def watched(self, k):
        found.append(self.dot is not None)
        call(self, k)

    monkeypatch.setattr(microkernel.MicroKernel, "call", watched)
    with dots.on("avx512", "avx512bf16"), rb.config.override(cache_size=0):
        yield found


class Mixed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.patches = torch.nn.Conv2d(16, 32, 3, 2)
        self.layer = torch.nn.TransformerEncoderLayer(32, 2, 48, 0.0, "gelu", batch_first=True)

    def forward(self, x):
        return self.layer(self.patches(x).flatten(2).mT)[..., :5].float().square().mean()


def exact_gradients(model, x):
    return [g.numpy() for g in torch.autograd.grad(model(x), list(model.parameters()))]


def assert_close_in_norm(ours, exact):
    ours, exact = (np.concatenate([np.ravel(g) for g in each]) for each in (ours, exact))
    assert ours.dtype == np.float32
    assert 1e-4 < np.linalg.norm(ours - exact) / np.linalg.norm(exact) < 3e-2


def test_a_module_under_autocast(products):
    model, x = Mixed(), torch.randn(4, 16, 13, 13)
    ours = nn.from_torch(model).autocast(rb.bfloat16)
    grads = rb.jit(rb.grad(lambda m, x: m(x)))(ours, x.numpy())
    assert_close_in_norm(
        [grads[name] for name, _ in model.named_parameters()], exact_gradients(model, x)
    )
    assert products and all(products)


def test_pytorchs_autocast_with_our_back_end(products):
    model, x = Mixed(), torch.randn(4, 16, 13, 13)
    with torch.autocast("cpu", torch.bfloat16):
        loss = torch.compile(model, backend="rabbet")(x)
    grads = torch.autograd.grad(loss, list(model.parameters()))
    assert_close_in_norm([g.numpy() for g in grads], exact_gradients(model, x))
    assert products and all(products)


@pytest.mark.parametrize("dtype", [rb.bfloat16, None])
def test_an_onnx_model_is_narrowed_only_when_asked(products, dtype):
    proto, x = onnx_models.classifier(), onnx_models.normal(9, 24)
    result = rb.jit(onnx_models.load(proto).autocast(dtype))(x)
    assert_near(result, onnx_models.expected(proto, x)[0], 2e-5 if dtype is None else 3e-2)
    assert set(products) == {dtype is not None}


def test_the_convnet_learns_fashion_mnist_as_well_as_in_float32(tmp_path, monkeypatch):
    """It needs Debian's dataset-fashion-mnist, and uses the instructions of this processor."""
    monkeypatch.chdir(tmp_path)
    options = (
        "--data /usr/share/datasets/fashion-mnist --model convnet --epochs 5 --no-plots --json"
    )
    wide, narrow = (
        json.loads(command("train", *options.split(), "--precision", name).out)["test_accuracy"]
        for name in ("float32", "bfloat16")
    )
    print(f"float32 {wide}, bfloat16 {narrow}")
    assert narrow >= wide - 0.005 and wide >= 0.9
