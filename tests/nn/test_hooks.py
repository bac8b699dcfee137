import copy
import pickle

import numpy as np
import pytest
import torch
from support.comparing import assert_near
from support.pytorch import assert_like_pytorch

import rabbet as rb
from rabbet import nn

X = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)


def doubled(module, args, output):
    return output * 2


def hooked(library):
    model = library.Sequential(library.Linear(3, 3), library.Tanh())
    model[0].register_forward_pre_hook(lambda module, args: args[0] + 1)
    model[0].register_forward_pre_hook(lambda module, args: (args[0] * 0.1,), prepend=True)
    model[0].register_forward_hook(lambda module, args, output: output * args[0] - module.bias)
    model[0].register_forward_hook(lambda module, args, output: None)
    model[0].register_forward_hook(lambda module, args, output: output * 0.2, prepend=True)
    model[1].register_forward_pre_hook(
        lambda module, args, kwargs: ((), {"input": -args[0]}), with_kwargs=True
    )
    model[1].register_forward_hook(
        lambda module, args, kwargs, output: output + kwargs["input"], with_kwargs=True
    )
    return model


def test_hooks_run_in_pytorchs_order_with_its_arguments():
    assert_like_pytorch(hooked(nn), hooked(torch.nn), X)


@pytest.mark.parametrize("argument", [False, True])
def test_jit_notices_a_hook_that_is_added_changed_or_removed(argument):
    model, options = nn.Sequential(nn.Identity()), {"scale": 3}
    function = rb.jit(lambda m, x: m(x)) if argument else rb.jit(lambda _, x: model(x))

    def run():
        return function(model if argument else None, rb.ones(())).item()

    assert run() == 1
    handle = model[0].register_forward_hook(lambda m, args, y: y * options["scale"])
    assert run() == 3
    options["scale"] = 5
    with model.register_forward_pre_hook(lambda m, args: args[0] + 1):
        assert run() == 10
    assert run() == 5
    handle.remove(), handle.remove()
    assert run() == 1


def test_activations_are_collected_inside_jit_and_vmap():
    model = nn.Sequential(nn.Linear(3, 2), nn.ReLU())

    def hidden(x):
        found = []
        with model[0].register_forward_hook(lambda m, args, y: found.append(y)):
            model(x)
        return found[0]

    compiled = rb.jit(rb.vmap(hidden))
    for x in X, -X:
        assert_near(compiled(x), model[0](x))
    assert compiled.cache_info().misses == 1


def test_a_hook_keeps_an_activation_on_its_module_at_each_compiled_call():
    model = nn.Sequential(nn.Tanh(), nn.ReLU())
    model[0].register_forward_hook(lambda m, args, y: setattr(m, "activation", y))
    compiled = rb.jit(model)
    for x in X, -X:
        compiled(x)
        assert_near(model[0].activation, np.tanh(x))


def test_a_hook_cannot_be_left_behind_by_a_trace():
    model = nn.Identity()
    with pytest.raises(rb.TraceError, match="changed inside jit"):
        rb.jit(lambda x: (model.register_forward_hook(doubled), x)[1])(1.0)
    assert model(1) == 1


def test_a_copy_keeps_hooks_of_its_own():
    model = nn.Identity()
    handle = model.register_forward_hook(doubled)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    handle.remove()
    assert [each(1) for each in (model, *copies)] == [1, 2, 2]


def test_children_of_a_converted_model_run_their_hooks():
    theirs = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.ReLU(True), torch.nn.Tanh())
    ours = nn.from_torch(theirs)
    compiled = rb.jit(ours)
    plain = compiled(X)

    def silence(module, args, output):
        output[:, 0] = 0

    handles = [
        handle
        for model in (ours, theirs)
        for handle in (
            model[0].register_forward_hook(silence),
            model[1].register_forward_pre_hook(lambda m, args: args[0] + 0.5),
            model[1].register_forward_hook(doubled),
        )
    ]
    assert_near(compiled(X), theirs(torch.tensor(X)).detach())
    for handle in handles:
        handle.remove()
    assert_near(compiled(X), plain, 0)


def test_wrong_hooks_are_refused():
    model = nn.Identity()
    with pytest.raises(TypeError, match="must be a function, not int"):
        model.register_forward_hook(3)
    model.register_forward_pre_hook(lambda m, args, kwargs: args, with_kwargs=True)
    with pytest.raises(TypeError, match=r"None or \(args, kwargs\)"):
        model(1)
