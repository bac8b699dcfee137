import numpy as np
import pytest
import torch
from support.modes import sample
from support.pytorch import assert_like_pytorch, assert_like_tensor, assert_same_state, copy_state
from support.transforms import both_modes

import rabbet as rb
import rabbet.nn.functional as F
from rabbet import nn

ROWS, SERIES, IMAGES, VOLUMES = (5, 6), (3, 6, 7), (3, 6, 4, 5), (2, 6, 3, 2, 3)
PLAIN = "ReLU ReLU6 LeakyReLU ELU SELU GELU SiLU Mish Sigmoid LogSigmoid Tanh Hardtanh Hardsigmoid"
LAYERS = [
    *[(f"{name}()", ROWS) for name in f"{PLAIN} Hardswish Softplus Softsign GLU PReLU".split()],
    ("GELU('tanh')", ROWS),
    ("LeakyReLU(0.3)", ROWS),
    ("ELU(0.4)", ROWS),
    ("CELU(0.4)", ROWS),
    ("Hardshrink()", ROWS),
    ("Softshrink(0.3)", ROWS),
    ("Tanhshrink()", ROWS),
    ("Threshold(0.2, -3)", ROWS),
    ("Softmin(1)", SERIES),
    ("Hardtanh(-2, 0.5)", ROWS),
    ("Softplus(2, 3)", ROWS),
    ("Softmax(1)", SERIES),
    ("LogSoftmax(0)", SERIES),
    ("PReLU(6)", IMAGES),
    ("Linear(6, 3)", ROWS),
    ("Linear(6, 3)", (6,)),
    ("Linear(6, 3)", (0, 6)),
    ("Linear(7, 19, bias=False)", SERIES),
    ("Flatten()", IMAGES),
    ("Flatten(0, 2)", IMAGES),
    ("Unflatten(1, (2, -1))", SERIES),
    ("Identity()", ROWS),
    ("Dropout().eval()", ROWS),
    ("BatchNorm1d(6)", ROWS),
    ("BatchNorm1d(6, momentum=None)", SERIES),
    ("BatchNorm2d(6, 0.1, 0.3)", IMAGES),
    ("BatchNorm2d(6).eval()", IMAGES),
    ("BatchNorm2d(6, track_running_stats=False).eval()", IMAGES),
    ("BatchNorm3d(6, affine=False)", VOLUMES),
    ("InstanceNorm1d(3)", (3, 7)),
    ("InstanceNorm2d(6, affine=True, track_running_stats=True)", IMAGES),
    ("InstanceNorm3d(6, track_running_stats=True).eval()", VOLUMES),
    ("LayerNorm(7)", SERIES),
    ("LayerNorm((4, 5), 0.1, bias=False)", IMAGES),
    ("LayerNorm(6, elementwise_affine=False)", ROWS),
    ("RMSNorm(7)", SERIES),
    ("RMSNorm((4, 5), 0.1)", IMAGES),
    ("GroupNorm(2, 6)", IMAGES),
    ("GroupNorm(3, 6, affine=False)", SERIES),
    ("LocalResponseNorm(3, 0.5)", IMAGES),
    ("LocalResponseNorm(4, 0.5, 0.6, 2)", SERIES),
]


@pytest.mark.parametrize(("layer", "shape"), LAYERS)
def test_a_layer_gives_pytorchs_values_gradients_and_state(layer, shape):
    ours, theirs = eval(layer, dict(vars(nn))), eval(layer, dict(vars(torch.nn)))
    if "Linear" not in layer:
        assert_same_state(ours, theirs, tolerance=0)
    assert_like_pytorch(ours, theirs, sample(shape, np.float32) * 3)


@both_modes
@pytest.mark.parametrize(
    "call",
    [
        lambda F, x: F.normalize(x),
        lambda F, x: F.normalize(x, 3, 0),
        lambda F, x: F.normalize(x * 0),
        lambda F, x: F.cosine_similarity(x, x[:1] + 1),
        lambda F, x: F.one_hot((x > 0) * 2, 4),
        lambda F, x: F.softmax(x * 1e4, 1),
        lambda F, x: F.logsigmoid(x * 1e3),
        lambda F, x: F.layer_norm(x + 1e6, (6,)),
    ],
)
def test_a_function_gives_pytorchs_values(mode, call):
    x = sample(ROWS, np.float64)
    expected = call(torch.nn.functional, torch.tensor(x))
    assert_like_tensor(mode(lambda x: call(F, x))(rb.asarray(x)), expected, tolerance=1e-8)


@pytest.mark.parametrize("name", ["gelu", "softplus", "softmax", "log_softmax", "layer_norm"])
def test_closed_form_gradients_hold_to_second_order(name):
    function = (lambda x: F.layer_norm(x, 6)) if name == "layer_norm" else getattr(F, name)
    x, weights = sample((2, 6), np.float64), sample((2, 6), np.float64, 1)
    rb.testing.check_grad(rb.grad(lambda x: (function(x) * weights).sum()), (x,))


@both_modes
def test_an_embedding_sums_repeated_rows_gradients_and_gives_the_padding_none(mode):
    theirs, ids = torch.nn.Embedding(5, 3, padding_idx=-1), np.array([[1, 4, 1], [0, 1, 2]])
    ours = copy_state(nn.Embedding(5, 3, padding_idx=-1), theirs)
    (theirs(torch.tensor(ids)) + 1).square().sum().backward()
    grads = mode(rb.grad(lambda m, ids: rb.square(m(ids) + 1).sum()))(ours, ids)
    assert_like_tensor(grads["weight"], theirs.weight.grad)
    with pytest.raises(IndexError, match="index -1 is out of range for a table of 5 rows"):
        mode(lambda ids: ours(ids))(np.array([0, -1]))


@pytest.mark.parametrize(("name", "shared"), [("dropout", ()), ("dropout2d", (2, 3))])
def test_dropout_keeps_the_mean_and_its_gradient_uses_the_same_mask(name, shared):
    def dropped(x):
        y, back = rb.vjp(lambda x: getattr(F, name)(x, 0.25), x)
        return y, back(rb.ones_like(y))[0]

    results = []
    for function in (dropped, rb.jit(dropped)):
        rb.random.seed(0)
        results += map(np.asarray, function(rb.ones((100, 100, 2, 2), rb.float32)))
    y = results[0]
    assert all(np.array_equal(other, y) for other in results)
    assert set(np.unique(y)) == {0, np.float32(4 / 3)}
    assert y.mean() == pytest.approx(1, abs=0.02)
    assert np.array_equal(y.min(shared), y.max(shared))
    assert not F.dropout(rb.full(3, np.inf), 1.0).any()


@pytest.mark.parametrize(
    ("layer", "shape", "message"),
    [
        (nn.Linear(4, 2), ROWS, r"6 features \(shape \(5, 6\)\).*expects 4"),
        (nn.BatchNorm2d(4), IMAGES, "6 channels.*the layer has 4"),
        (nn.BatchNorm2d(6), SERIES, "must have 4 axes"),
        (nn.BatchNorm1d(6), (1, 6), "one value for each channel"),
        (nn.LayerNorm(4), ROWS, r"must end in normalized_shape \(4,\)"),
        (nn.GroupNorm(4, None), IMAGES, "do not divide into 4 groups"),
        (nn.GLU(), SERIES, "even size"),
    ],
)
def test_an_input_that_does_not_fit_is_refused_with_its_shape(layer, shape, message):
    with pytest.raises(rb.ShapeError, match=message):
        layer(rb.ones(shape))


@both_modes
def test_an_empty_batch_leaves_the_running_statistics(mode):
    norm = nn.BatchNorm2d(3)
    assert mode(lambda x: norm(x))(rb.ones((0, 3, 2, 2))).shape == (0, 3, 2, 2)
    assert (norm.running_mean.tolist(), norm.running_var.tolist()) == ([0] * 3, [1] * 3)


def test_sizes_may_be_narrow_numpy_integers():
    n = np.uint8(200)
    model = nn.Sequential(nn.Linear(n, n), nn.GroupNorm(np.int8(100), n), nn.LayerNorm(n))
    assert model(rb.ones((2, 200))).shape == (2, 200)
