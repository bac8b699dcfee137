import numpy as np
import pytest
import torch
from scipy import stats
from support.devices import require

import rabbet as rb
from rabbet import nn
from rabbet.nn import init


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("uniform_", (-1, 3)),
        ("normal_", (2, 0.5)),
        ("trunc_normal_", ()),
        ("trunc_normal_", (0, 1, 0.2, 0.9)),
        ("trunc_normal_", (1, 2, -9, -2)),
        ("xavier_uniform_", (2,)),
        ("xavier_normal_", ()),
        ("kaiming_uniform_", (0.5,)),
        ("kaiming_normal_", (0, "fan_out", "tanh")),
        ("orthogonal_", (3,)),
    ],
)
def test_an_initializer_draws_from_pytorchs_distribution(name, arguments):
    torch.manual_seed(0)
    rb.random.seed(0)
    ours = getattr(init, name)(rb.zeros((80, 30, 3, 3), rb.float32), *arguments)
    theirs = getattr(torch.nn.init, name)(torch.zeros(80, 30, 3, 3), *arguments)
    assert ours.dtype == rb.float32
    assert stats.ks_2samp(np.ravel(ours), theirs.ravel()).pvalue > 1e-3


def test_a_linear_layer_starts_as_pytorchs_does():
    torch.manual_seed(0)
    rb.random.seed(0)
    for ours, theirs in zip(nn.Linear(9, 999).parameters(), torch.nn.Linear(9, 999).parameters()):
        assert stats.ks_2samp(np.ravel(ours), theirs.detach().ravel()).pvalue > 1e-3


@pytest.mark.parametrize(("name", "shape"), [("eye_", (3, 5)), ("dirac_", (4, 3, 3, 2))])
def test_identities_are_pytorchs(name, shape):
    expected = getattr(torch.nn.init, name)(torch.ones(shape))
    assert getattr(init, name)(rb.ones(shape)).tolist() == expected.tolist()


@pytest.mark.parametrize("shape", [(3, 8), (8, 3)])
def test_orthogonal_has_orthonormal_rows_or_columns(shape):
    np.testing.assert_allclose(np.linalg.svdvals(np.asarray(init.orthogonal_(rb.zeros(shape)))), 1)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("put", [init.constant_, rb.copyto])
@pytest.mark.parametrize("dtype", [np.int8, ">f8", np.float16, rb.bfloat16, bool])
def test_a_first_value_of_any_dtype_and_layout_lands_in_the_parameters_dtype(lazy, put, dtype):
    value = np.arange(12).reshape(3, 4).astype(dtype).T[::-2]
    layer = nn.Linear(None if lazy else 3, 2)
    put(layer.weight, value)
    put(layer.bias, value[0, 0])
    layer.init((1, 3))
    assert layer.weight.dtype == layer.bias.dtype == rb.float32
    assert layer.weight.tolist() == value.astype(float).tolist()
    assert layer.bias.tolist() == [float(value[0, 0])] * 2


def test_an_initializer_waits_for_a_lazy_parameters_sizes():
    layer = nn.Linear(None, 400)
    init.kaiming_normal_(layer.weight, generator=rb.random.default_rng(0))
    assert float(layer.init((1, 50)).weight.std()) == pytest.approx(0.2, rel=0.03)


def test_a_lazy_parameters_first_value_lands_on_its_device():
    layer = nn.Linear(None, 2).to(require("opencl"))
    rb.copyto(layer.weight, np.arange(6).reshape(3, 2).T)
    init.constant_(layer.bias, np.float16([1, 2]))
    for parameter in layer.init((1, 3)).parameters():
        assert parameter.device.startswith("opencl") and parameter.dtype == rb.float32
    assert (layer.weight.tolist(), layer.bias.tolist()) == ([[0, 2, 4], [1, 3, 5]], [1, 2])


def test_a_vector_of_integers_is_a_shape_unless_the_model_takes_ids():
    vector = np.array([2, 3, 9, 9], np.uint8)
    assert nn.Conv2d(None, 4, 3).init(vector).weight.shape == (4, 3, 3, 3)
    assert nn.Linear(None, 2).init(vector).weight.shape == (2, 9)
    words = nn.Sequential(nn.Embedding(10, 6), nn.Linear(None, 2)).init(vector)
    assert words[1].weight.shape == (2, 6)
