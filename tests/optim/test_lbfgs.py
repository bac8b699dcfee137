import numpy as np
import pytest
import torch
from support.pytorch import assert_like_tensor

import rabbet as rb
from rabbet import nn, optim

full = pytest.mark.full
WOLFE = {"line_search_fn": "strong_wolfe", "max_iter": 6, "history_size": 3}
FIXED = {"lr": 0.1, "max_iter": 4, "history_size": 5}


def eager(function):
    return function


def rosenbrock(xs):
    return sum((100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum() for x in xs)


class Both:
    """The same problem in Rabbet and in PyTorch."""

    def __init__(self, mode, options, seed=0):
        rng = np.random.default_rng(seed)
        start = [rng.normal(size=3), rng.normal(size=(2, 2))]
        self.ours = [nn.Parameter(x) for x in start]
        self.theirs = [torch.tensor(x, requires_grad=True) for x in start]
        self.lbfgs = lbfgs = optim.LBFGS(ours := self.ours, **options)
        self.reference = torch.optim.LBFGS(self.theirs, **options)
        self.step = mode(lambda: lbfgs.step(lambda: rb.value_and_grad(rosenbrock)(ours)))

    def closure(self):
        self.reference.zero_grad()
        (loss := rosenbrock(self.theirs)).backward()
        return loss

    def assert_same_step(self):
        assert_like_tensor(self.step(), self.reference.step(self.closure), tolerance=1e-6)
        for ours, theirs in zip(self.ours, self.theirs):
            assert_like_tensor(ours, theirs, tolerance=1e-6)
        found, expected = (x.state_dict()["state"][0] for x in (self.lbfgs, self.reference))
        assert (found["n_iter"], found["func_evals"]) == (
            expected["n_iter"],
            expected["func_evals"],
        )


@pytest.mark.parametrize(
    ("mode", "options"),
    [(eager, WOLFE), (eager, FIXED), (rb.jit, WOLFE), pytest.param(rb.jit, FIXED, marks=full)],
)
def test_steps_give_pytorchs_weights_after_as_many_evaluations(mode, options):
    both = Both(mode, options)
    for _ in range(3):
        both.assert_same_step()


@full
@pytest.mark.parametrize("seed", range(60))
def test_searches_that_grow_shrink_or_run_out_are_pytorchs(seed):
    options = {"lr": [1e-3, 0.05, 1, 7, 300][seed % 5], "max_eval": [1, 2, 4, 30][seed % 4]}
    both = Both(rb.jit if seed % 7 == 0 else eager, WOLFE | options, seed)
    for _ in range(2):
        both.assert_same_step()


def test_a_run_goes_on_from_pytorchs_state_and_then_from_a_file(tmp_path):
    both = Both(eager, WOLFE)
    both.reference.step(both.closure)
    for ours, theirs in zip(both.ours, both.theirs):
        ours[...] = theirs.detach().numpy()
    both.lbfgs.load_state_dict(both.reference.state_dict())
    both.assert_same_step()
    rb.save(tmp_path / "state", both.lbfgs)
    both.lbfgs.load_state_dict(optim.LBFGS(both.ours).state_dict())
    both.lbfgs.load_state_dict(rb.load(tmp_path / "state"))
    both.assert_same_step()


def test_a_search_backs_away_from_nan_and_a_frozen_parameter_stays():
    x, frozen = nn.Parameter([0.5]), nn.Parameter([0.1], requires_grad=False)
    lbfgs = optim.LBFGS([x, frozen], lr=5, line_search_fn="strong_wolfe")
    loss = rb.value_and_grad(lambda p: (p[0] - p[1] * rb.log(p[0])).sum())
    lbfgs.step(lambda: loss([x, frozen]))
    assert (x.item(), frozen.item()) == pytest.approx((0.1, 0.1), rel=1e-3)


def test_a_step_whose_closure_raises_changes_nothing():
    both, calls = Both(eager, WOLFE), iter(range(3))
    before = [x.tolist() for x in both.ours]
    with pytest.raises(StopIteration):
        both.lbfgs.step(lambda: (next(calls), rb.value_and_grad(rosenbrock)(both.ours))[1])
    assert [x.tolist() for x in both.ours] == before
    both.assert_same_step()


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda m: optim.LBFGS(m).step({"weight": m.weight}), "takes a closure"),
        (lambda m: optim.LBFGS(m).step(lambda: m.bias.sum()), r"must return \(loss, gradients\)"),
        (lambda m: optim.LBFGS([{"params": m.weight}, {"params": m.bias}]), "one group"),
        (lambda m: optim.LBFGS(m, line_search_fn="armijo"), "strong_wolfe"),
        (lambda m: optim.LBFGS(m, history_size=0), "history_size"),
        (lambda m: optim.LBFGS([{"params": m, "max_iter": 0}]), "max_iter"),
        (lambda m: (setattr(o := optim.LBFGS(m), "max_eval", 2.5), o.step(list)), "max_eval"),
    ],
)
def test_a_wrong_use_is_named(use, message):
    with pytest.raises(rb.RabbetError, match=message):
        use(nn.Linear(2, 2))
