import copy
import pickle

import numpy as np
import pytest
import torch
from support.comparing import assert_near
from support.pytorch import assert_like_tensor, assert_same_state, copy_state

import rabbet as rb
from rabbet import nn, optim

pytestmark = pytest.mark.filterwarnings("ignore:`torch.nn.utils.weight_norm` is deprecated")
X = np.random.default_rng(0).normal(size=(2, 4, 4)).astype(np.float32)
NORMS = {
    "weight": lambda nn: nn.utils.weight_norm,
    "spectral": lambda nn: nn.utils.spectral_norm,
    "new weight": lambda nn: nn.utils.parametrizations.weight_norm,
    "new spectral": lambda nn: nn.utils.parametrizations.spectral_norm,
}
LAYERS = {
    "transposed": lambda nn, norm: norm(nn.ConvTranspose1d(4, 3, 2)),
    "linear": lambda nn, norm: norm(nn.Linear(4, 3)),
    "last axis": lambda nn, norm: norm(nn.Conv1d(4, 3, 2), dim=2),
    "whole": lambda nn, norm: norm(nn.Linear(4, 3), dim=None),
    "bias": lambda nn, norm: norm(nn.Linear(4, 3), "bias"),
    "cell": lambda nn, norm: norm(nn.GRUCell(4, 3), "weight_ih"),
}
each_norm = pytest.mark.parametrize("norm", NORMS)


def pair(layer, norm):
    torch.manual_seed(0)
    ours, theirs = (LAYERS[layer](library, NORMS[norm](library)) for library in (nn, torch.nn))
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter.uniform_(-1, 1)
    return copy_state(ours, theirs), theirs


@each_norm
@pytest.mark.parametrize(
    ("layer", "wrap"),
    [
        ("linear", rb.jit),
        ("transposed", lambda f: f),
        *[pytest.param(layer, rb.jit, marks=pytest.mark.full) for layer in LAYERS],
    ],
)
def test_training_follows_pytorchs_in_every_key(norm, layer, wrap):
    (ours, theirs), x = pair(layer, norm), X[0] if layer == "cell" else X
    sgd, reference = optim.SGD(ours, 0.01), torch.optim.SGD(theirs.parameters(), 0.01)
    # The weight is used twice, with other singular vectors, before its gradient is taken.
    step = wrap(lambda x: sgd.step(rb.grad(lambda m: (m(x) * m(x + 1)).mean())(ours)))
    for _ in range(2):
        step(x), repr(ours)
        reference.zero_grad()
        (theirs(torch.tensor(x)) * theirs(torch.tensor(x + 1))).mean().backward()
        reference.step()
    assert_like_tensor(ours.eval()(x), theirs.eval()(torch.tensor(x)), tolerance=2e-4)
    assert_same_state(ours, theirs, 2e-4)


@each_norm
def test_a_norm_survives_copies_and_vmap_and_leaves_its_weight_when_removed(norm):
    ours = pair("linear", norm)[0].eval()
    expected, compiled = ours(X), rb.jit(ours)
    for twin in copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), rb.vmap(ours), compiled:
        assert_near(twin(X), expected)
    if norm.startswith("new"):
        nn.utils.parametrize.remove_parametrizations(ours, "weight")
    else:
        getattr(nn.utils, f"remove_{norm}_norm")(ours)
    assert list(ours.state_dict()) == ["bias", "weight"]
    assert_near(ours.train()(X), expected)
    ours.weight = rb.zeros((3, 4))
    assert_near(compiled(X)[0, 0], ours.bias)


@each_norm
def test_a_converted_model_keeps_its_norm(norm):
    theirs = pair("linear", norm)[1]
    ours = nn.from_torch(theirs)
    assert_like_tensor(rb.jit(ours)(X), theirs(torch.tensor(X)))
    assert_same_state(ours, theirs)


@each_norm
def test_the_first_weight_is_the_old_one_or_has_a_spectral_norm_of_one(norm):
    rb.random.seed(0)
    layer = nn.Linear(4, 3)
    before = np.asarray(layer.weight)
    NORMS[norm](nn)(layer)
    for _ in range(40):
        layer(X)
    scale = np.linalg.norm(before, 2) if "spectral" in norm else 1
    assert_near(layer.weight, before / scale, 1e-3)


def test_parametrizations_of_ones_own_stack():
    def made(nn):
        class Symmetric(nn.Module):
            def forward(self, w):
                return w + w.T

        layer = nn.Linear(4, 4)
        for each in Symmetric(), nn.PReLU():
            nn.utils.parametrize.register_parametrization(layer, "weight", each)
        return layer

    theirs = made(torch.nn)
    ours = copy_state(made(nn), theirs)
    assert_like_tensor(ours(X), theirs(torch.tensor(X)))
    assert nn.utils.parametrize.is_parametrized(ours, "weight")
    for library, layer in (nn, ours), (torch.nn, theirs):
        library.utils.parametrize.remove_parametrizations(layer, "weight", False)
    assert_same_state(ours, theirs)


def test_mistakes_are_refused():
    layer = nn.utils.weight_norm(nn.Linear(4, 3))
    register = nn.utils.parametrize.register_parametrization
    for mistake, message in [
        (lambda: nn.utils.weight_norm(layer), "computed from other parameters already"),
        (lambda: nn.utils.spectral_norm(layer, "gain"), "Linear.gain is not a Parameter"),
        (lambda: nn.utils.weight_norm(nn.Linear(None, 3)), "no values yet"),
        (lambda: nn.utils.remove_spectral_norm(layer), "no spectral_norm to remove"),
        (lambda: setattr(layer, "weight", rb.ones((3, 4))), "computed from other parameters"),
        (lambda: register(layer, "bias", nn.Linear(3, 2)), "unsafe=True"),
        (rb.jit(lambda: nn.utils.weight_norm(layer, "bias")), "Call it outside"),
    ]:
        with pytest.raises(rb.RabbetError, match=message):
            mistake()
    assert list(layer.state_dict()) == ["bias", "weight_g", "weight_v"]
