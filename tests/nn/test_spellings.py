import inspect

import numpy as np
import pytest
import torch
from support import public
from support.comparing import assert_near

import rabbet as rb
import rabbet.nn.functional as F
from rabbet import nn
from rabbet.nn.spellings import PYTORCHS

X = np.random.default_rng(0).normal(size=(2, 4, 6))


def test_whatever_takes_an_axis_takes_pytorchs_name_for_it():
    taking = {
        name: set(inspect.signature(thing).parameters)
        for module_name, module in public.modules().items()
        if module_name.startswith("rabbet.nn")
        for name, thing, _ in public.entries(module_name, module)
        if public.signature(thing)
    }
    lacking = [
        (name, theirs)
        for name, parameters in taking.items()
        for ours, theirs in PYTORCHS.items()
        if (ours in parameters) != (theirs in parameters)
    ]
    assert "dim" in taking["softmax"] and not lacking


@pytest.mark.parametrize(
    "call",
    [
        lambda nn, x: nn.functional.softmax(x, dim=0),
        lambda nn, x: nn.functional.glu(x, dim=1),
        lambda nn, x: nn.functional.normalize(x, dim=2),
        lambda nn, x: nn.LogSoftmax(dim=1)(x),
        lambda nn, x: nn.Flatten(start_dim=0, end_dim=1)(x),
        lambda nn, x: nn.Unflatten(dim=2, unflattened_size=(2, 3))(x),
    ],
)
def test_dim_means_what_it_does_in_pytorch(call):
    for _ in range(10):  # until the fast path has taken over
        assert_near(call(nn, rb.asarray(X)), call(torch.nn, torch.tensor(X)))


def test_jit_takes_dim_as_a_static_argument():
    assert_near(rb.jit(F.softmax, static_argnames="dim")(X, dim=1), F.softmax(X, 1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.softmax(X, axis=1, dim=1), "softmax was given both axis and dim"),
        (lambda: F.normalize(X, 2, 1, dim=0), "normalize was given both axis and dim"),
        (lambda: nn.Softmax(0, dim=1), "Softmax was given both axis and dim"),
        (lambda: nn.Flatten(1, start_dim=1), "Flatten was given both start_axis and start_dim"),
    ],
)
def test_both_spellings_are_an_error(call, message):
    with pytest.raises(TypeError, match=message):
        call()
