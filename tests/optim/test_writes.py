"""Steps that are interrupted, and steps on a device without float64."""

import copy
import itertools
import sys

import numpy as np
import pytest
from support.runs import blobs, small_model, weights

import rabbet as rb
from rabbet import nn, optim, train
from rabbet.optim import lr_scheduler as schedules


def interrupted(step, line):
    """Whether `step` got as far as its nth line in the optimizers, where it is interrupted."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace if frame.f_globals["__name__"].startswith("rabbet.optim") else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        step()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


@pytest.mark.parametrize("which", ["optimizer", "scaler", "accumulator", "schedule"])
def test_an_eager_step_that_is_interrupted_anywhere_changes_all_or_nothing(which):
    parameters, grads = [nn.Parameter(1.0), nn.Parameter(2.0)], [np.float32(1)] * 2
    sgd = optim.SGD([{"params": p} for p in parameters], momentum=0.5)
    scaler, schedule = optim.GradScaler(2), schedules.OneCycleLR(sgd, 1.0, 10)
    gather = optim.Accumulator(sgd, 2, scaler=scaler)
    gather.step(grads)
    parts = sgd, scaler, gather, schedule
    start = copy.deepcopy([part.state_dict() for part in parts])
    step = {
        "optimizer": lambda: sgd.step(grads),
        "scaler": lambda: scaler.step(sgd, grads),
        "accumulator": lambda: gather.step(grads),
        "schedule": schedule.step,
    }[which]

    def state():
        return repr([parameters, *[part.state_dict() for part in parts]])

    seen = {state()}
    for line in itertools.count(0, 3):
        stopped = interrupted(step, line)
        seen.add(state())
        if not stopped:
            break
        for part, saved in zip(parts, start):
            part.load_state_dict(saved)
        parameters[0][...], parameters[1][...] = 1, 2
    assert line > 30 and len(seen) == 2


@pytest.fixture
def narrow(opencl, monkeypatch):
    """A device that refuses every program with float64 in it."""
    from rabbet.backends.opencl.runtime import OpenCL

    monkeypatch.setattr(OpenCL, "has_float64", False)
    with pytest.raises(TypeError, match="no float64"):
        rb.ones(17, device=opencl) * 3.25
    return opencl


def learnt(device, name, mode):
    model = nn.Linear(2, 1, bias=False)
    model.weight = np.float32([[1, -2]])
    optimizer, scaler = getattr(optim, name)(model, 0.1, weight_decay=0.1), optim.GradScaler()
    gather = optim.Accumulator(optimizer, 2, 1.0, scaler)
    schedule = schedules.ExponentialLR(optimizer, 0.9)
    model.to(device)

    @mode
    def step():
        gather.step(rb.grad(lambda m: scaler.scale((m.weight**2).sum()))(model), 3)
        schedule.step()

    for _ in range(5):
        step()
    gather.flush()
    return model.weight.tolist()


@pytest.mark.parametrize(
    "mode", [pytest.param(lambda f: f, marks=pytest.mark.full), rb.jit], ids=["eager", "jit"]
)
@pytest.mark.parametrize(
    "name",
    ["AdamW"]
    + [pytest.param(n, marks=pytest.mark.full) for n in ("SGD", "RMSprop", "Adagrad", "Adadelta")],
)
def test_optimizers_need_no_float64(narrow, name, mode):
    # RMSprop's 1 - alpha is off by 1e-6 of itself in float32, and the weights move by up to 2.
    np.testing.assert_allclose(learnt(narrow, name, mode), learnt("cpu", name, mode), 0, 2e-6)


def test_compiled_schedules_need_no_float64(narrow):
    makers = [
        lambda o: schedules.StepLR(o, 2),
        lambda o: schedules.MultiStepLR(o, [1, 3]),
        lambda o: schedules.CosineAnnealingLR(o, 7),
        lambda o: schedules.CosineAnnealingWarmRestarts(o, 2, 2),
        lambda o: schedules.WarmupCosineLR(o, 2, 9),
        lambda o: schedules.OneCycleLR(o, 1.0, 9),
        lambda o: schedules.LambdaLR(o, lambda t: 0.9**t),
        lambda o: schedules.SequentialLR(o, [schedules.ConstantLR(o), schedules.LinearLR(o)], [2]),
        lambda o: schedules.ChainedScheduler([schedules.WarmupLR(o, 3), schedules.PolynomialLR(o)]),
    ]

    def rates(device):
        every = [make(optim.Adam(nn.Linear(1, 1).to(device), 0.1)) for make in makers]
        step = rb.jit(lambda: [each.step() for each in every])
        return [step() and [each.get_last_lr() for each in every] for _ in range(4)]

    np.testing.assert_allclose(rates(narrow), rates("cpu"), 1e-5)


def test_settings_are_not_rounded_by_a_visit_to_such_a_device(narrow):
    model = nn.Linear(1, 1)
    adam = optim.Adam(model, 0.1)
    expected = adam.state_dict()["param_groups"]
    for device in (narrow, "cpu"):
        rb.jit(lambda m: adam.step(rb.grad(lambda m: m.weight.sum())(m)))(model.to(device))
        assert adam.state_dict()["param_groups"] == expected


def test_the_trainer_needs_no_float64(narrow):
    def fitted(device):
        model = small_model().to(device)
        adam = optim.Adam(model, 0.01)
        schedule = schedules.LambdaLR(adam, lambda t: rb.where(t < 1, 1.0, 0.5))
        train.Trainer(model, adam, schedule=schedule, progress=False).fit(blobs(), epochs=3)
        return weights(model)["0.weight"]

    np.testing.assert_allclose(fitted(narrow), fitted("cpu"), atol=1e-5)
