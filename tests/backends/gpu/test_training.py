"""Models on a device, and the faults of older libraries that happened on one."""

import json

import numpy as np
import pytest
from support.comparing import assert_rounded
from support.device_programs import below, floats, with_gradients
from support.devices import on
from support.runs import command

import rabbet as rb
import rabbet.nn.functional as F
from rabbet import nn, optim


@pytest.mark.full
@pytest.mark.parametrize("model", ["mlp", "convnet"])
def test_the_command_line_trains_on_a_device_and_predicts_on_the_cpu(device, model, tmp_path):
    options = ("--device", device, "--model", model, "--epochs", 3, "--out", tmp_path / "run")
    ending = command("train", "--json", "--no-plots", *options)
    assert ending.status == 0, ending.err
    assert json.loads(ending.out)["test_accuracy"] > 0.85
    assert {p.device for p in rb.train.load(tmp_path / "run").model.parameters()} == {"cpu"}


@pytest.mark.full
@pytest.mark.parametrize("mode", [lambda f: f, rb.jit], ids=["eager", "jit"])
def test_a_half_precision_model_with_dropout_learns_what_it_does_on_the_cpu(device, mode):
    def losses(place):
        rb.random.seed(0)
        layers = nn.Linear(6, 8), nn.GroupNorm(2, None), nn.Dropout(0.3), nn.Linear(8, 3)
        model = nn.Sequential(*layers).init((1, 6)).autocast(rb.float16).to(place)
        adam, scaler = optim.Adam(model, 0.05), optim.GradScaler(64)

        @mode
        def step(x, y):
            loss, grads = rb.value_and_grad(lambda m: scaler.scale(F.cross_entropy(m(x), y)))(model)
            scaler.step(adam, grads)
            return loss

        return [float(step(floats(20, 6), below(3, 20))) for _ in range(4)]

    np.testing.assert_allclose(losses(device), losses("cpu"), rtol=0.01)


@pytest.mark.parametrize("layout", [np.asarray, np.asfortranarray, lambda x: x.astype(">f8")])
def test_a_float64_value_of_any_layout_is_copied_into_a_float16_array(device, layout):
    target, value = rb.zeros((2, 3), rb.float16, device=device), floats(2, 3, dtype="float64")
    rb.copyto(target, layout(value))
    assert target.device == device
    np.testing.assert_array_equal(target, value.astype("float16"), strict=True)


def test_a_folded_ceil_gives_a_shape(device):
    def padded(x):
        rows = rb.astype(rb.ceil(rb.asarray(x.shape[0] / 3, device=device)), rb.int64)
        return rb.zeros((rows, 2), rb.float32) + x[0]

    result = rb.jit(padded)(rb.ones(10, rb.float32, device=device))
    assert (result.device, result.tolist()) == (device, [[1, 1]] * 4)


def test_columns_of_an_int8_mask_are_set_inside_a_differentiated_scan(device):
    def loss(x, columns):
        def step(mask, chosen):
            mask = mask.at[:, chosen].set(1)
            return mask, (mask * x).sum()

        return rb.scan(step, rb.zeros((2, 4), rb.int8), columns)[1].sum()

    gradient = rb.jit(rb.grad(loss))(*on(device, floats(2, 4), np.array([[3, 3], [0, 3], [1, 0]])))
    assert gradient.tolist() == [[2, 1, 0, 3]] * 2


def test_a_dilated_network_takes_its_sizes_as_numpy_integers(device):
    def network(x, w):
        y = F.conv2d(x, w, padding=np.int64(2), dilation=np.uint8(2))
        return F.max_pool2d(y, np.int8(2))

    operands = floats(*np.array([2, 3, 6, 6])), floats(4, 3, 3, 3)
    program = rb.jit(lambda x, w: with_gradients(network, x, w))
    assert_rounded(program(*on(device, *operands)), program(*operands))
