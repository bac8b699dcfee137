import numpy as np
import pytest

from rabbet import nn, optim
from rabbet.optim import lr_scheduler as s

MAKERS = {
    "step": lambda o, **at: s.StepLR(o, 3, **at),
    "milestones": lambda o, **at: s.MultiStepLR(o, [1, 3], **at),
    "exponential": lambda o, **at: s.ExponentialLR(o, 0.5, **at),
    "constant": lambda o, **at: s.ConstantLR(o, total_iters=3, **at),
    "linear": s.LinearLR,
    "polynomial": s.PolynomialLR,
    "warmup": lambda o, **at: s.WarmupLR(o, 6, **at),
    "cosine": lambda o, **at: s.CosineAnnealingLR(o, 9, 0.1, **at),
    "restarts": lambda o, **at: s.CosineAnnealingWarmRestarts(o, 2, 2, **at),
    "warm cosine": lambda o, **at: s.WarmupCosineLR(o, 2, 9, **at),
    "cycle": lambda o, **at: s.OneCycleLR(o, 2.0, 9, **at),
    "lambda": lambda o, **at: s.LambdaLR(o, lambda t: 1 / (1 + t), **at),
    "in turn": lambda o, **at: s.SequentialLR(
        o, [s.LinearLR(o), s.ChainedScheduler([s.StepLR(o, 1), s.ConstantLR(o)])], [2], **at
    ),
}


def rates(schedule, count):
    return [(schedule.optimizer.lr, schedule.step())[0] for _ in range(count)]


@pytest.mark.parametrize("loaded", [True, False])
@pytest.mark.parametrize("name", MAKERS)
def test_a_schedule_that_starts_at_last_epoch_goes_on_as_an_unbroken_one(name, loaded):
    first, second = (optim.SGD([nn.Parameter(0.0)], 1.0) for _ in range(2))
    unbroken = MAKERS[name](first)
    rates(unbroken, 3)
    if loaded:
        second.load_state_dict(first.state_dict())
    np.testing.assert_allclose(rates(MAKERS[name](second, last_epoch=2), 4), rates(unbroken, 4))
