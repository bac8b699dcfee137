import copy

import numpy as np
import pytest
import torch
from support.modes import sample
from support.pytorch import assert_like_tensor, assert_same_state, copy_state
from support.transforms import both_modes

import rabbet as rb
import rabbet.nn.functional as F
from rabbet import nn, optim

OPTIMIZERS = [
    "SGD(p, 0.1)",
    "SGD(p, 0.1, momentum=0.9, dampening=0.2, weight_decay=0.1)",
    "SGD(p, 0.1, momentum=0.8, nesterov=True, maximize=True)",
    "Adam(p)",
    "Adam(p, 0.1, (0.5, 0.6), 0.01, 0.1, amsgrad=True)",
    "AdamW(p, 0.1)",
    "RMSprop(p)",
    "RMSprop(p, 0.02, 0.8, 0.01, 0.1, momentum=0.5, centered=True)",
    "Adagrad(p)",
    "Adagrad(p, 0.1, 0.05, 0.1, 0.3)",
    "Adadelta(p)",
    "Adadelta(p, 0.5, 0.7, 0.01, 0.1)",
    "NAdam(p, 0.1, (0.5, 0.6), 0.01, 0.1, 0.3)",
    "RAdam(p, 0.1, (0.5, 0.9), 0.01, 0.1, True, maximize=True)",
    *(
        pytest.param(code, marks=pytest.mark.full)
        for code in (
            "NAdam(p)",
            "NAdam(p, 0.1, weight_decay=0.5, decoupled_weight_decay=True)",
            "NAdam(p, maximize=True)",
            "RAdam(p)",
            "RAdam(p, 0.1, weight_decay=0.1)",
        )
    ),
    "Adam([{'params': p[:1], 'lr': 0.1, 'weight_decay': 0.2}, {'params': p[1:]}], 0.03)",
]
GRADS = [[sample(shape, np.float32, n) for shape in ((3, 5), 3)] for n in range(20)]


def pair(code):
    theirs = torch.nn.Linear(5, 3)
    ours = copy_state(nn.Linear(5, 3), theirs)
    return [
        (model, eval(code, vars(library) | {"p": list(model.parameters())}))
        for model, library in ((ours, optim), (theirs, torch.optim))
    ]


def pytorch_steps(model, optimizer, gradients):
    for grads in gradients:
        for parameter, grad in zip(model.parameters(), grads):
            parameter.grad = None if grad is None else torch.tensor(grad)
        optimizer.step()


def values(model):
    return [parameter.tolist() for parameter in model.parameters()]


@both_modes
@pytest.mark.parametrize("code", OPTIMIZERS)
def test_twenty_steps_give_pytorchs_weights_and_state(mode, code):
    (model, ours), (reference, theirs) = pair(code)
    step = mode(lambda grads: ours.step(grads))
    for grads in GRADS:
        step(grads)
    pytorch_steps(reference, theirs, GRADS)
    assert_same_state(model, reference)
    for index, state in theirs.state_dict()["state"].items():
        for name in state.keys() - {"step"}:
            assert_like_tensor(ours.state_dict()["state"][index][name], state[name], name)


@pytest.mark.parametrize("code", OPTIMIZERS)
def test_a_run_goes_on_from_pytorchs_state_and_then_from_a_file(code, tmp_path):
    (model, ours), (reference, theirs) = pair(code)
    pytorch_steps(reference, theirs, GRADS[:3])
    copy_state(model, reference)
    ours.load_state_dict(theirs.state_dict())
    ours.step(GRADS[3])
    rb.save(tmp_path / "state", {"model": model, "optimizer": ours})
    (model, ours), saved = pair(code)[0], rb.load(tmp_path / "state")
    model.load_state_dict(saved["model"])
    ours.load_state_dict(saved["optimizer"])
    ours.step(GRADS[4])
    pytorch_steps(reference, theirs, GRADS[3:5])
    assert_same_state(model, reference)


@both_modes
def test_ten_adam_steps_of_a_module_give_pytorchs_losses(mode):
    reference, model = (
        library.Sequential(library.Linear(9, 33), library.ReLU(), library.Linear(33, 5))
        for library in (torch.nn, nn)
    )
    ours = optim.Adam(copy_state(model, reference), 0.01)
    theirs = torch.optim.Adam(reference.parameters(), 0.01)

    @mode
    def step(x, y):
        loss, grads = rb.value_and_grad(lambda m: F.cross_entropy(m(x), y))(model)
        ours.step(grads)
        return loss

    for n in range(10):
        x, y = sample((17, 9), np.float32, n), sample(17, np.uint8, n)
        expected = torch.nn.functional.cross_entropy(reference(torch.tensor(x)), torch.tensor(y))
        theirs.zero_grad()
        expected.backward()
        theirs.step()
        assert_like_tensor(step(x, y), expected)


def test_a_frozen_parameter_is_not_decayed_and_counts_its_steps_from_when_it_thaws():
    (model, ours), (reference, theirs) = pair("AdamW(p, 0.1, weight_decay=0.5)")
    step = rb.jit(lambda grads: ours.step(grads))
    for n, grads in enumerate(GRADS[:6]):
        model.bias.requires_grad = n >= 3
        step(grads)
        pytorch_steps(reference, theirs, [[grads[0], grads[1] if n >= 3 else None]])
    assert_same_state(model, reference)


@both_modes
def test_a_step_whose_condition_is_false_changes_nothing(mode):
    model, adam = pair("Adam(p)")[0]
    before = values(model)
    mode(lambda where: adam.step([g * np.nan for g in GRADS[0]], where=where))(rb.asarray(False))
    assert values(model) == before
    assert not any(map(rb.any, rb.tree.leaves(adam.state_dict()["state"])))


@both_modes
def test_moments_never_become_subnormal(mode):
    model, adam = pair("Adam(p, betas=(0.01, 0.01))")[0]
    step = mode(lambda grads: adam.step(grads))
    for n in range(24):
        step([grad * (n == 0) for grad in GRADS[0]])
        for moment in map(np.abs, map(np.asarray, adam.state[model.weight].values())):
            assert not ((moment > 0) & (moment < np.finfo(np.float32).smallest_normal)).any()


def test_gradients_of_another_model_are_refused_even_with_the_same_names():
    model = nn.Linear(5, 3)
    sgd, before = optim.SGD(model), values(model)
    grads = rb.grad(lambda m: m(rb.ones(5)).sum())(copy.deepcopy(model))
    for wrong in (rb.tree.map(rb.negative, grads), {"weight": GRADS[0][0]}, GRADS[0][::-1]):
        with pytest.raises(ValueError, match="gradient"):
            sgd.step(wrong)
    assert values(model) == before


def test_one_optimizer_serves_two_modules():
    models = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
    first, second = (model.weight.item() for model in models)
    optim.SGD(models, 1).step(rb.grad(lambda ms: ms[1](ms[0](rb.ones(1))).sum())(models))
    assert [m.weight.item() for m in models] == pytest.approx([first - second, second - first])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda m: optim.Adam(m, lr=-1), "lr must be"),
        (lambda m: optim.Adam(m, lr="0.1"), "lr must be a number"),
        (lambda m: optim.Adam(m, betas=(0.9, 1)), "betas"),
        (lambda m: optim.SGD(m, nesterov=True), "Nesterov"),
        (lambda m: optim.SGD([]), "no parameters"),
        (lambda m: optim.SGD([rb.ones(2)]), "nn.Parameter"),
        (lambda m: optim.SGD([{"params": m}, {"params": m.bias}]), "two groups"),
        (lambda m: optim.SGD(nn.Linear(None, 2)), "model.init"),
        (lambda m: optim.Adam(m).load_state_dict(optim.SGD(m).state_dict()), "cannot load"),
    ],
)
def test_a_wrong_argument_is_named(make, message):
    with pytest.raises(rb.RabbetError, match=message):
        make(nn.Linear(2, 2))


@both_modes
@pytest.mark.parametrize(("limit", "order"), [(1.0, 2), (100.0, 2), (1.0, 1), (0.5, np.inf)])
def test_clipping_is_pytorchs(mode, limit, order):
    leaves = [torch.zeros(grad.shape) for grad in GRADS[0]]
    for leaf, grad in zip(leaves, GRADS[0]):
        leaf.grad = torch.tensor(grad)
    grads, norm = mode(lambda g, limit: optim.clip_grad_norm(g, limit, order))(GRADS[0], limit)
    assert_like_tensor(norm, torch.nn.utils.clip_grad_norm_(leaves, limit, order))
    torch.nn.utils.clip_grad_value_(leaves, 0.1)
    for grad, leaf in zip(mode(optim.clip_grad_value)(grads, 0.1), leaves):
        assert_like_tensor(grad, leaf.grad)


@both_modes
def test_accumulating_uneven_batches_is_one_step_on_all_their_rows(mode):
    (model, adam), (reference, theirs) = pair("Adam(p, 0.1)")
    gather = optim.Accumulator(adam, 2)
    step = mode(lambda grads, rows: gather.step(grads, rows))
    taken = [bool(step(GRADS[n], rows)) for n, rows in enumerate([3.0, 1.0, 2.0])]
    resumed = optim.Accumulator(adam, 2)
    resumed.load_state_dict(gather.state_dict())
    assert [*taken, bool(resumed.flush()), bool(resumed.flush())] == [0, 1, 0, 1, 0]
    pytorch_steps(reference, theirs, [[(3 * a + b) / 4 for a, b in zip(*GRADS[:2])], GRADS[2]])
    assert_same_state(model, reference)
