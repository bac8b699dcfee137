import numpy as np
import pytest
import torch

import rabbet as rb
from rabbet import nn, optim
from rabbet.optim import lr_scheduler

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of")
SCHEDULES = [
    "StepLR(o, 3, 0.5)",
    "MultiStepLR(o, [2, 7, 7])",
    "ExponentialLR(o, 0.9)",
    "ConstantLR(o)",
    "LinearLR(o, 0.1, 0.8, 7)",
    "PolynomialLR(o, 9, 2)",
    "CosineAnnealingLR(o, 8, 0.01)",
    "CosineAnnealingWarmRestarts(o, 3, 2, 0.01)",
    "CosineAnnealingWarmRestarts(o, 6)",
    "LambdaLR(o, [lambda t: 1 / (t + 1), lambda t: 0.5 + t])",
    "OneCycleLR(o, [1, 2], 21)",
    "OneCycleLR(o, 1, 21, anneal_strategy='linear', three_phase=True)",
    "SequentialLR(o, [LinearLR(o, 0.1), CosineAnnealingLR(o, 15)], [5])",
    "ChainedScheduler([ConstantLR(o), ExponentialLR(o, 0.9)])",
]


def made(code, ours=True):
    weight, bias = (nn if ours else torch.nn).Linear(1, 1).parameters()
    library = optim if ours else torch.optim
    sgd = library.SGD([{"params": [weight]}, {"params": [bias], "lr": 0.5}], 0.1, 0.9)
    return sgd, eval(code, vars(library.lr_scheduler) | {"o": sgd})


def settings(optimizer, step, count=20):
    seen = []
    for _ in range(count):
        seen.append([(group["lr"], group["momentum"]) for group in optimizer.param_groups])
        step()
    return np.array(seen)


@pytest.mark.parametrize("code", SCHEDULES)
def test_twenty_steps_are_pytorchs_inside_and_outside_one_compiled_program(code):
    theirs, schedule = made(code, ours=False)
    expected = settings(theirs, schedule.step)
    sgd, schedule = made(code)
    update = rb.jit(lambda: sgd.step([rb.ones((1, 1)), rb.ones(1)]))
    outside = settings(sgd, lambda: (update(), schedule.step()))
    np.testing.assert_allclose(outside, expected, 1e-9, 1e-15)
    other, schedule = made(code)
    step = rb.jit(lambda: schedule.step())
    np.testing.assert_allclose(settings(other, step), expected, 1e-9, 1e-15)
    assert update.cache_info().misses == step.cache_info().misses == 1


@pytest.mark.parametrize("code", SCHEDULES)
def test_a_schedule_goes_on_from_a_file_with_the_same_bits(code, tmp_path):
    sgd, schedule = made(code)
    settings(sgd, schedule.step, 8)
    rb.save(tmp_path / "state", schedule)
    other, resumed = made(code)
    resumed.load_state_dict(rb.load(tmp_path / "state"))
    assert np.array_equal(settings(other, resumed.step, 5), settings(sgd, schedule.step, 5))


@pytest.mark.parametrize(
    ("code", "shares"),
    [
        ("WarmupLR(o, 4)", [0.25, 0.5, 0.75, 1, 1]),
        ("WarmupCosineLR(o, 2, 5)", [0.5, 1, 1, 0.75, 0.25, 0, 0]),
    ],
)
def test_warm_up_rises_in_a_line_and_never_wastes_the_first_step(code, shares):
    sgd, schedule = made(code)
    rates = settings(sgd, schedule.step, len(shares))[:, 1, 0]
    np.testing.assert_allclose(rates / 0.5, shares, atol=1e-12)


@pytest.mark.parametrize("more", ["", "mode='max', cooldown=2, min_lr=0.02, threshold_mode='abs'"])
def test_reducing_on_a_plateau_is_pytorchs(more):
    def rates(ours):
        sgd, schedule = made(f"ReduceLROnPlateau(o, factor=0.5, patience=1, {more})", ours)
        metrics = iter(np.random.default_rng(0).random(20))
        return settings(sgd, lambda: schedule.step(next(metrics)))

    assert np.array_equal(rates(True), rates(False))


def test_a_schedule_needs_an_optimizer():
    with pytest.raises(rb.SettingError, match="takes an optimizer, not Linear"):
        lr_scheduler.StepLR(nn.Linear(1, 1), 2)
