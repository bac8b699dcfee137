import copy
import pickle

import numpy as np
import pytest
import torch
from support.modes import sample
from support.pytorch import assert_same_state, copy_state
from support.transforms import both_modes

import rabbet as rb
from rabbet import nn

X = sample((4, 3), np.float32)


def tied_model(library=nn):
    class Tied(library.Module):
        def __init__(self):
            super().__init__()
            self.blocks = library.ModuleList([library.Linear(3, 3), library.BatchNorm1d(3)])
            self.heads = library.ModuleDict({"out": library.Linear(3, 3, bias=False)})
            self.heads["out"].weight = self.blocks[0].weight
            self.register_buffer("scratch", self.blocks[1].running_mean * 1, persistent=False)

        def forward(self, x):
            return self.heads["out"](self.blocks[1](self.blocks[0](x)))

    return Tied()


def lazy_model():
    return nn.Sequential(nn.Linear(None, 5), nn.BatchNorm1d(None), nn.Dropout(), nn.Linear(5, 2))


def values(model):
    return {name: array.tolist() for name, array in model.state_dict().items()}


@pytest.mark.parametrize("listing", ["parameters", "buffers", "modules", "children"])
def test_members_have_pytorchs_names_and_order(listing):
    ours, theirs = (
        getattr(tied_model(library), f"named_{listing}")() for library in (nn, torch.nn)
    )
    assert list(dict(ours)) == list(dict(theirs))


@both_modes
def test_a_tied_weight_gets_the_gradient_of_both_uses(mode):
    theirs = tied_model(torch.nn)
    ours = copy_state(tied_model(), theirs)
    theirs(torch.tensor(X)).sin().sum().backward()
    grads = mode(rb.grad(lambda m: rb.sin(m(X)).sum()))(ours)
    expected = theirs.blocks[0].weight.grad
    np.testing.assert_allclose(grads["blocks.0.weight"], expected, rtol=1e-3, atol=1e-4)
    assert "heads.out.weight" not in grads
    assert_same_state(ours, theirs)


def test_a_deep_copy_keeps_its_ties_and_shares_nothing():
    model = tied_model()
    twin = copy.deepcopy(model)
    assert twin.heads["out"].weight is twin.blocks[0].weight is not model.blocks[0].weight
    assert values(twin) == values(model)
    twin(X)
    assert int(model.blocks[1].num_batches_tracked) == 0


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_keeps_frozen_and_missing_parameters(clone):
    model = lazy_model()
    model[3].requires_grad_(False)
    twin = clone(model).init((2, 3))
    assert [p.requires_grad for p in twin.parameters()] == [True] * 4 + [False] * 2
    assert model[0].weight.is_lazy


def test_state_dict_gives_live_handles():
    model = nn.Linear(2, 1)
    model.state_dict()["bias"][...] = 7
    assert model.bias.tolist() == [7]


@pytest.mark.parametrize("example", [(1, 3), rb.Spec(("n", 3), rb.float32), X])
def test_init_creates_what_is_missing_and_touches_nothing_else(example):
    model = lazy_model()
    last = model[3].weight.tolist()
    model.init(example)
    assert (model[0].weight.shape, model[3].weight.tolist()) == ((5, 3), last)
    assert (model[1].running_var.tolist(), int(model[1].num_batches_tracked)) == ([1] * 5, 0)
    before, position = values(model), rb.random.get_state()
    assert values(model.init(example)) == before
    assert rb.random.get_state() == position


def test_a_layer_that_is_made_under_jit_says_to_make_it_beforehand():
    with pytest.raises(rb.StateError, match="Make the layer beforehand"):
        rb.jit(lambda x: nn.Linear(3, 2)(x))(rb.ones((1, 3)))


def test_an_init_that_fails_leaves_the_sizes_open():
    model = nn.Sequential(nn.Linear(None, 5), nn.Linear(4, 2))
    with pytest.raises(rb.ShapeError):
        model.init((1, 3))
    assert model[0].weight.is_lazy
    with pytest.raises(rb.StateError, match=r"0\.weight.*model\.init"):
        model.state_dict()


def test_loading_resolves_sizes_and_casts():
    source = lazy_model().init((1, 3)).to(rb.float64)
    model = lazy_model()
    model.load_state_dict(source.state_dict())
    assert values(model) == values(source)
    assert (model[0].in_features, model[0].weight.dtype) == (3, rb.float32)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("3.bias"), "missing keys: '?3.bias"),
        (lambda state: state.update(extra=X), "unexpected keys: '?extra"),
        (lambda state: state.update({"3.bias": X}), r"3.bias has shape \(2,\).*\(4, 3\)"),
        (lambda state: state.update({"3.bias": "text"}), "3.bias"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(change, message):
    model, state = lazy_model().init((1, 3)), lazy_model().init((1, 3)).state_dict()
    before = values(model)
    change(state)
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict(state)
    assert values(model) == before


def test_a_lenient_load_lists_what_did_not_match():
    assert nn.Linear(1, 1).load_state_dict({"bias": [1], "b": X}, False) == (["weight"], ["b"])


@both_modes
def test_only_parameters_that_require_it_are_differentiated(mode):
    model = lazy_model().init((1, 3))
    model[:2].requires_grad_(False)
    assert list(mode(rb.grad(lambda m: m(X).sum()))(model)) == ["3.weight", "3.bias"]


def test_layers_in_plain_lists_are_found():
    model = nn.Module()
    model.stack = [nn.Linear(1, 1, bias=False), {"drop": nn.Dropout()}]
    assert list(model.eval().state_dict()) == ["stack.0.weight"]
    assert not model.stack[1]["drop"].training


def test_sequential_is_edited_like_a_list():
    first, second, third = nn.ReLU(), nn.Tanh(), nn.Sigmoid()
    model = nn.Sequential(first).append(third).insert(1, second)
    assert list(model) == [first, second, third]
    assert model.pop(0) is first
    assert list(dict(model.named_children())) == ["0", "1"]
    assert repr(model) == "Sequential(\n  (0): Tanh()\n  (1): Sigmoid()\n)"
    with pytest.raises(TypeError, match=r"Did you mean ReLU\(\)"):
        model.append(nn.ReLU)


def test_layers_cast_their_input_and_to_moves_parameters_in_place():
    model = lazy_model().init((1, 3))
    weight = model[0].weight
    assert model(X.astype(np.float64)).dtype == rb.float32
    assert model.to(rb.float64)(X).dtype == weight.dtype == rb.float64
    assert model[1].num_batches_tracked.dtype == rb.int64
