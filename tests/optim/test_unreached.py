"""Parameters that the loss does not reach, against PyTorch, where their gradient is None."""

from collections import OrderedDict, namedtuple
from dataclasses import make_dataclass

import numpy as np
import pytest
import torch
from support.ranks import on_ranks

import rabbet as rb
from rabbet import distributed, nn, optim

START = {"a": [1.0, -2.0], "b": [0.5, 3.0], "flat": [2.0, 1.0]}
TURNS = ["a", "b", "a", "a", "a", "a", "b", "b"]
SETTINGS = {
    "AdamW": {"lr": 0.1, "weight_decay": 0.3},
    "SGD": {"lr": 0.1, "momentum": 0.9, "dampening": 0.2, "weight_decay": 0.3},
    "RMSprop": {"lr": 0.1, "momentum": 0.5, "weight_decay": 0.3},
    "Adagrad": {"lr": 0.1, "lr_decay": 0.5, "weight_decay": 0.3},
    "Adadelta": {"weight_decay": 0.3},
}
MODES = pytest.mark.parametrize("mode", [lambda f: f, rb.jit], ids=["eager", "jit"])


def loss(p, turn):
    """It reaches "flat" along with "a", though with a gradient of zero."""
    return (p["a"] ** 2 + 0 * p["flat"]).sum() if turn == "a" else (p["b"] ** 2).sum()


def in_pytorch(name="AdamW", max_norm=None, every=1):
    p = {key: torch.tensor(values, requires_grad=True) for key, values in START.items()}
    optimizer = getattr(torch.optim, name)(p.values(), **SETTINGS[name])
    for number, turn in enumerate(TURNS, 1):
        (loss(p, turn) / every).backward()
        if number % every == 0:
            if max_norm:
                torch.nn.utils.clip_grad_norm_(p.values(), max_norm)
            optimizer.step()
            optimizer.zero_grad()
    return [each.tolist() for each in p.values()]


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        for name, values in START.items():
            setattr(self, name, nn.Parameter(values))

    def __getitem__(self, name):
        return getattr(self, name)


def check(model, step, expected):
    for turn in TURNS:
        step(turn)
    np.testing.assert_allclose([model[key].tolist() for key in START], expected, 2e-5)


@MODES
@pytest.mark.parametrize("name", SETTINGS)
def test_they_get_no_decay_momentum_or_step(mode, name):
    model = Heads()
    optimizer = getattr(optim, name)(model, **SETTINGS[name])
    check(model, mode(lambda t: optimizer.step(rb.grad(loss)(model, t))), in_pytorch(name))
    assert [each["step"] for each in optimizer.state_dict()["state"].values()] == [5, 3, 5]


def by_cond(model, turn):
    return rb.cond(rb.asarray(turn == "a"), lambda: loss(model, "a"), lambda: loss(model, "b"))


def in_scan(model, turn):
    def body(carry, _):
        return (loss(model, turn), carry[0], loss(model, "a") + loss(model, "b")), None

    return rb.scan(body, (0.0, 0.0, 0.0), length=2)[0][1]


def with_both(model):
    return {"a": loss(model, "a"), "b": loss(model, "b")}


def added_to(zeros, model, turn):
    return rb.tree.map(rb.add, rb.tree.map(rb.zeros_like, zeros), rb.grad(loss)(model, turn))


def carried(model, turn):
    zeros = {name: rb.zeros_like(p) for name, p in model.named_parameters()}
    return rb.scan(lambda total, _: (added_to(total, model, turn), None), zeros, length=2)[0]


Named, Record = namedtuple("Named", "flat b a"), make_dataclass("Record", ["model"])
GRADIENTS = {
    "jitted apart": rb.jit(rb.grad(loss)),
    "of a jitted call": rb.grad(lambda m, t: rb.jit(with_both)(m)[t]),
    "of a checkpoint": rb.grad(lambda m, t: rb.checkpoint(with_both)(m)[t]),
    "of a cond": rb.grad(by_cond),
    "chosen by a cond": lambda m, t: rb.cond(
        rb.asarray(t == "b"), lambda: rb.grad(loss)(m, "b"), lambda: rb.grad(loss)(m, "a")
    ),
    "of a dict, jitted": lambda m, t: rb.jit(rb.grad(loss))(dict(m.named_parameters()), t),
    "of a scan": rb.grad(in_scan),
    "stopped": rb.grad(lambda m, t: loss(m, t) + rb.stop_gradient(m.a + m.b + m.flat).sum()),
    "by vjp": lambda m, t: rb.vjp(lambda m: loss(m, t), m)[1](1.0)[0],
    "mapped": lambda m, t: rb.tree.map(lambda g: g * 2 / 2, rb.grad(loss)(m, t)),
    "of a dict": lambda m, t: rb.grad(loss)(dict(m.named_parameters()), t),
    "added to plain zeros": lambda m, t: added_to(m.state_dict(), m, t),
    "summed in a carry": carried,
    "of a named tuple": lambda m, t: rb.grad(lambda _: loss(m, t))(Named(m.flat, m.b, m.a)),
    "of an OrderedDict": lambda m, t: rb.grad(loss)(OrderedDict(m.named_parameters()), t),
    "of a dataclass": lambda m, t: rb.grad(lambda r: loss(r.model, t))(Record(m)),
    "of a list": lambda m, t: rb.grad(lambda _: loss(m, t))([m.flat, m.b, m.a]),
    "of arguments": lambda m, t: rb.grad(lambda *_: loss(m, t), (0, 1, 2))(m.b, m.a, m.flat),
}


@pytest.mark.parametrize("mode", ["eager", "jit", "step jitted apart"])
@pytest.mark.parametrize("way", GRADIENTS)
def test_it_holds_however_the_gradient_is_made(mode, way):
    model = Heads()
    adamw = optim.AdamW(model, **SETTINGS["AdamW"])
    apply = rb.jit(adamw.step) if mode == "step jitted apart" else adamw.step

    def step(turn):
        apply(GRADIENTS[way](model, turn))

    check(model, rb.jit(step) if mode == "jit" else step, in_pytorch())


@MODES
@pytest.mark.parametrize("every", [1, 2, 4])
@pytest.mark.parametrize("scaled", [False, True])
def test_it_holds_after_clipping_scaling_and_accumulation(mode, every, scaled):
    model, scaler = Heads(), optim.GradScaler(1024, growth_interval=2, enabled=scaled)
    adamw = optim.AdamW(model, **SETTINGS["AdamW"])
    gather = optim.Accumulator(adamw, every, 0.5, scaler if scaled else None)

    def step(turn):
        grads = rb.grad(lambda m: scaler.scale(loss(m, turn)))(model)
        gather.step(grads) if every > 1 else scaler.step(adamw, grads, 0.5)

    check(model, mode(step), in_pytorch(max_norm=0.5, every=every))


@MODES
def test_what_is_added_to_an_unreached_gradient_is_not_lost(mode):
    model = Heads()
    sgd = optim.SGD(model, 1.0)

    def step():
        grads = rb.tree.map(rb.add, rb.grad(loss)(model, "b"), rb.grad(loss)(model, "a"))
        grads["flat"][0] = 1
        sgd.step(grads)

    mode(step)()
    assert [p.tolist() for p in model.parameters()] == [[-1, 2], [-0.5, -3], [1, 1]]


@MODES
def test_a_sum_that_began_as_another_gradients_zeros_leaves_them_alone(mode):
    model = Heads()
    sgd = optim.SGD(model, 0.25, weight_decay=1)
    mode(lambda: sgd.step(added_to(rb.grad(loss)(model, "a"), model, "b")))()
    assert [p.tolist() for p in model.parameters()] == [START["a"], [0.125, 0.75], START["flat"]]


@MODES
def test_a_norm_that_is_nan_does_not_spread_to_them(mode):
    model = Heads()
    sgd, gradient = optim.SGD(model), rb.grad(lambda m: loss(m, "b") * np.nan)
    mode(lambda: sgd.step(optim.clip_grad_norm(gradient(model), 1)[0]))()
    assert model.a.tolist() == START["a"] and np.isnan(model.b).all()


@pytest.mark.parametrize("stored", [True, False])
def test_an_accumulator_remembers_what_was_reached_through_its_state(stored):
    first, model = Heads(), Heads()
    gather = optim.Accumulator(optim.SGD(first), 3)
    gather.step(rb.grad(loss)(first, "a"))
    state = {key: item for key, item in gather.state_dict().items() if stored or key != "reached"}
    gather = optim.Accumulator(optim.SGD(model, 0.5, weight_decay=1), 3)
    gather.load_state_dict(state)
    rb.jit(gather.flush)()
    assert model.flat.tolist() == [1, 0.5] and (model.b.tolist() == START["b"]) == stored


def on_two_ranks():
    """Each rank takes every other turn, so their mean is an accumulation over two."""
    found = []
    for mode in (lambda f: f, rb.jit):
        model = Heads()
        adamw = distributed.DistributedOptimizer(optim.AdamW(model, **SETTINGS["AdamW"]))
        step = mode(lambda m, optimizer, turn: optimizer.step(rb.grad(loss)(m, turn), 0.5))
        for turn in TURNS[distributed.rank() :: 2]:
            step(model, adamw, turn)
        found.append([p.tolist() for p in model.parameters()])
    model = Heads()
    apply = rb.jit(optim.AdamW(model, **SETTINGS["AdamW"]).step)
    for turn in TURNS[distributed.rank() :: 2]:
        grads = distributed.all_reduce(rb.grad(loss)(model, turn), "mean")
        apply(optim.clip_grad_norm(grads, 0.5)[0])
    return [*found, [p.tolist() for p in model.parameters()]]


@pytest.mark.torch
def test_a_parameter_that_any_rank_reached_is_updated_on_all():
    first, second = on_ranks(2, on_two_ranks)
    assert first == second
    np.testing.assert_allclose(first, [in_pytorch(max_norm=0.5, every=2)] * 3, 2e-5)
