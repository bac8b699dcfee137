"""Which gradient goes to which parameter."""

import copy
import pickle
from collections import OrderedDict, namedtuple
from dataclasses import make_dataclass

import numpy as np
import pytest

import rabbet as rb
from rabbet import nn, optim

pytestmark = pytest.mark.filterwarnings("error::rabbet.RabbetWarning")
MODES = pytest.mark.parametrize("mode", [lambda f: f, rb.jit], ids=["eager", "jit"])


def two_layers():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    return model.load_state_dict({"0.weight": [[2.0]], "1.weight": [[3.0]]}) and model


def output(model):
    return model(rb.ones(1)).sum()


def numbers(model):
    return [p.item() for p in model.parameters()]


@MODES
def test_two_optimizers_each_take_their_share_of_one_gradient(mode):
    model = two_layers()
    optimizers = optim.SGD(model[0], 1.0), optim.SGD([model[1].weight], 0.5)

    @mode
    def step():
        grads = rb.grad(output)(model)
        for optimizer in optimizers:
            optimizer.step(grads)

    step()
    assert numbers(model) == [2 - 3, 3 - 0.5 * 2]


@MODES
def test_optimizers_that_share_scaled_gradients_unscale_them_alike(mode):
    model, scaler = two_layers(), optim.GradScaler(4, growth_interval=1)
    optimizers = optim.SGD(model[0], 1.0), optim.SGD(model[1], 0.5)

    @mode
    def step():
        grads = rb.grad(lambda m: scaler.scale(output(m)))(model)
        for optimizer in optimizers:
            scaler.step(optimizer, grads)

    step()
    assert numbers(model) == [-1, 2] and scaler.get_scale() == 8


NESTS = {
    "dict": lambda a, b: {"z": a, "y": b},
    "numbered": lambda a, b: {1: a, 0: b},
    "reversed": lambda a, b: [b, a],
    "nested": lambda a, b: {"one": {"w": a}, "two": {"w": (b,)}},
    "layers": lambda a, b: [{"w": b}, {"w": a}],
}


@pytest.mark.parametrize("mode", ["eager", "captured", "argument"])
@pytest.mark.parametrize("given", NESTS)
@pytest.mark.parametrize("differentiated", NESTS)
def test_any_nest_of_parameters_is_matched_by_identity(mode, given, differentiated):
    a, b = nn.Parameter(2.0), nn.Parameter(3.0)
    sgd, params = optim.SGD(NESTS[given](a, b), 1.0), NESTS[differentiated](a, b)

    def step(params):
        sgd.step(rb.grad(lambda _: a * b)(params))

    calls = {"eager": step, "argument": rb.jit(step)}
    calls.get(mode, lambda _: rb.jit(lambda: step(params))())(params)
    assert (a.item(), b.item()) == (-1, 1)


@pytest.mark.parametrize("name", NESTS)
def test_the_gradient_of_parameters_is_a_tree_like_theirs(name, tmp_path):
    a, b = nn.Parameter(2.0), nn.Parameter(3.0)
    params, expected = NESTS[name](a, b), NESTS[name](3.0, 2.0)
    grads = rb.jit(lambda: rb.grad(lambda _: a * b)(params))()
    rb.save(tmp_path / "grads", grads)
    copies = copy.deepcopy(grads), pickle.loads(pickle.dumps(grads)), rb.load(tmp_path / "grads")
    assert all(each == expected for each in (grads, *copies))
    assert rb.tree.leaves(grads) == rb.tree.leaves(expected)
    for pair in ((params, grads), (grads, params)):
        assert rb.tree.map(rb.multiply, *pair) == NESTS[name](6.0, 6.0)
    assert rb.jvp(lambda _: a * b, (params,), (grads,))[1] == 13


def test_a_list_that_was_reordered_goes_by_position():
    a, b = nn.Parameter(2.0), nn.Parameter(3.0)
    grads = rb.grad(lambda _: a * b)([a, b])
    grads.reverse()
    optim.SGD([b, a], 1.0).step(grads)
    assert (a.item(), b.item()) == (-1, 1)


def test_the_gradients_of_copies_in_a_list_go_by_position_with_a_warning():
    master, narrow = nn.Parameter(2.0), nn.Parameter(2.0, dtype=rb.float16)
    with pytest.warns(rb.RabbetWarning, match="other Parameters"):
        optim.SGD([master], 1.0).step(rb.grad(lambda p: p[0] ** 2)([narrow]))
    assert master.item() == -2


@MODES
@pytest.mark.parametrize("given", [lambda m: m, list, lambda m: [*m.parameters()]])
def test_a_gradient_that_leaves_out_a_module_warns_once(mode, given):
    model = two_layers()
    sgd = optim.SGD(given(model), 1.0)
    with pytest.warns(rb.RabbetWarning, match="no gradient for") as notes:
        for _ in range(2):
            mode(lambda: sgd.step(rb.grad(output)(model[0])))()
    assert [note.filename for note in notes] == [__file__] and numbers(model) == [0, 3]


def test_a_module_that_is_frozen_unreached_or_skipped_by_none_is_not_left_out():
    model = two_layers()
    sgd = optim.SGD(model, 1.0)
    sgd.step(rb.grad(lambda m: output(m[0]))(model))
    sgd.step({"0.weight": np.ones((1, 1)), "1.weight": None})
    model[1].requires_grad_(False)
    sgd.step(rb.grad(output)(model[0]))
    assert numbers(model) == [-1, 3]


def test_a_layer_that_was_added_after_the_optimizer_is_refused():
    model = two_layers()
    sgd = optim.SGD(model)
    model.append(nn.Linear(1, 1))
    with pytest.raises(ValueError, match=r"'2\.weight'.*add_param_group"):
        sgd.step(rb.grad(output)(model))


Pair = namedtuple("Pair", "w b")
KINDS = [dict, OrderedDict, lambda w, b: [w, b], lambda w, b: (w, b), Pair]


@pytest.mark.parametrize("make", KINDS)
def test_a_gradient_passes_for_the_container_that_was_differentiated(make):
    params = make(w=nn.Parameter([1.0]), b=nn.Parameter([2.0]))
    grads = rb.jit(rb.grad(lambda p: rb.tree.leaves(p)[0].sum()))(params)
    own, theirs = (rb.tree.flatten(tree)[1] for tree in (grads, params))
    assert isinstance(grads, type(params)) and len({own, theirs}) == 1
    assert own == theirs and theirs == own and own != rb.tree.flatten([params])[1]
    assert type(pickle.loads(pickle.dumps(grads))) is type(params)
    assert type(rb.tree.map(rb.subtract, params, grads)) is type(params)
    assert rb.tree.leaves(copy.deepcopy(grads)) == [1, 0]


def test_the_gradients_of_several_parameters_take_a_list_of_out_axes():
    w, b = nn.Parameter([1.0]), nn.Parameter([2.0])
    slopes = rb.grad(lambda w, b, x: (w * b * x).sum(), (0, 1))
    rows = rb.vmap(slopes, (None, None, 0), [0, 1])(w, b, rb.arange(2, dtype=rb.float32))
    assert [row.tolist() for row in rows] == [[[0], [2]], [[0, 1]]]


def test_a_dataclass_of_parameters_is_not_matched_by_guesswork():
    params = make_dataclass("Weights", ["w"])(nn.Parameter([1.0]))
    with pytest.raises(rb.DTypeError, match=r"whose gradient Weights\.w is"):
        optim.SGD([params.w]).step(rb.grad(lambda p: p.w.sum())(params))
