"""Steps that repeat share their kernels, and long programs launch them from tables."""

import numpy as np
import pytest
from support.comparing import assert_near

import rabbet as rb
import rabbet.nn.functional as F
from rabbet import nn, optim
from rabbet.backends.cpu.codegen import emitter
from rabbet.backends.cpu.compiler import Compiler

LAYERS = {
    "dense": (lambda: nn.Sequential(nn.Linear(8, 8), nn.Tanh()), (6, 8)),
    "transformer": (lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0), (6, 2, 8)),
    "conv": (lambda: nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)), (2, 8, 6, 6)),
}


@pytest.fixture(autouse=True)
def _tables_for_short_steps(monkeypatch):
    """So that these models need not be large."""
    monkeypatch.setattr(emitter, "_MOST_IN_CODE", 0)


@pytest.fixture
def emitted(monkeypatch):
    """For each program, its steps, the steps that kernels were generated for, and its lines."""
    programs, text = [], Compiler._text

    def noted(self, made):
        programs.append((len(made.jobs), len(made.generated), text(self, made).count("\n")))
        return text(self, made)

    monkeypatch.setattr(Compiler, "_text", noted)
    with rb.config.override(cache_size=0):
        yield programs


def training_step(kind, depth):
    layer, shape = LAYERS[kind]
    rb.random.seed(0)
    model = nn.Sequential(*[layer() for _ in range(depth)])
    optimizer = optim.AdamW(model.parameters(), eps=1e-3)

    def step(x):
        loss, gradients = rb.value_and_grad(lambda model: rb.sin(model(x) + x).mean())(model)
        optimizer.step(gradients)
        return loss

    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    return step, rb.asarray(x), optimizer


@pytest.mark.parametrize(("kind", "depth"), [("dense", 12), ("transformer", 3), ("conv", 8)])
def test_a_deeper_model_needs_hardly_more_kernels_or_code(kind, depth, emitted):
    for layers in (depth, 3 * depth):
        step, x, _ = training_step(kind, layers)
        rb.jit(step)(x)
    (steps, kernels, lines), (more_steps, more_kernels, more_lines) = emitted[-2:]
    assert more_steps > 2.5 * steps
    assert more_kernels < 1.2 * kernels  # Steps near either end of a model fuse in their own ways.
    assert more_lines < 1.2 * lines


def test_shared_kernels_read_each_parameters_own_count_of_steps():
    def losses(compiled):
        step, x, optimizer = training_step("dense", 14)
        state = optimizer.state_dict()
        for number, entry in state["state"].items():
            entry["step"] = rb.asarray(number * 7)
        optimizer.load_state_dict(state)
        run = rb.jit(step) if compiled else step
        return [run(x) for _ in range(3)], optimizer.param_groups[0]["params"]

    assert_near(losses(True), losses(False))


def test_steps_that_differ_in_a_sign_of_zero_or_in_what_they_share_do_not_share_kernels():
    def function(a, b, w):
        return (
            1 / ((a @ w) * 0.0),
            1 / ((b @ w) * -0.0),
            a[1:] - a[:-1],
            b[:-1] - b[1:],
            w @ w,
            a @ b,
        )

    arrays = np.random.default_rng(0).uniform(1, 2, (3, 8, 8))
    with np.errstate(divide="ignore"):
        for got, expected in zip(rb.jit(function)(*arrays), function(*arrays)):
            np.testing.assert_allclose(got, expected)


@pytest.mark.parametrize("settings", [{"threads": 1}, {"threads": 3}, {"guard_pages": True}])
def test_a_table_serves_named_sizes_and_stops_at_a_failed_check(settings):
    rng = np.random.default_rng(0)
    weight, calls = rb.asarray(rng.normal(size=(64, 64)) / 8), rb.zeros(())

    def function(x, rows):
        for layer in range(emitter._FEWEST_IN_TABLE + 2):
            x = F.tanh(x @ weight) + (weight[rows] if layer == 20 else 0.5)
        calls[...] += 1
        return x

    with rb.config.override(**settings):
        specs = rb.Spec(("n", 64), rb.float64), rb.Spec(("n",), rb.int64)
        compiled = rb.jit(function).compile(*specs)
        for n in (0, 3, 300):
            x, rows = rb.asarray(rng.normal(size=(n, 64))), rb.asarray(rng.integers(64, size=n))
            assert_near(compiled(x, rows), function(x, rows))
        with pytest.raises(IndexError, match="64"):
            compiled(x, rows * 0 + 64)
    assert calls == 6
