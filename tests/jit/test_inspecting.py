"""`explain`, `profile`, debug mode, and the passes' switches."""

import inspect
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.modes import sample

import rabbet as rb
import rabbet.nn.functional as F
from rabbet import nn, optim
from rabbet.base.settings import PASSES
from rabbet.primitives import elementwise

X, W = sample((32, 48), np.float32), sample((48, 16), np.float32)


def layer(x, w):
    return rb.tanh(x @ w + (rb.ones((), dtype=x.dtype) + 2))


LINE = f"test_inspecting.py:{inspect.getsourcelines(layer)[1] + 1}"


def test_explain_shows_both_graphs_the_kernels_and_the_memory_from_specs_alone():
    text = rb.explain(layer, rb.Spec(("n", 48), rb.float32), W)
    inputs, before, after, kernels, memory = re.split(r"== .* ==\n", text)[1:]
    assert "float32[n, 48]  x" in inputs
    assert (before.count("= add("), after.count("= add(")) == (2, 1)
    _, kernel = kernels.strip().splitlines()
    assert all(part in kernel for part in ("matmul", "tanh", LINE))
    assert "bytes" in memory


def test_a_drawing_has_every_node_and_keeps_users_text_inside_its_quotes():
    def f(table):
        (x,) = table.values()
        return rb.scan(lambda total, row: (total + rb.exp(row), None), x[0], x)[0]

    dot = rb.explain(f, {'"]; injected [label="\\': X}, format="dot")
    bare = re.sub(r'"(\\.|[^"\\])*"', "", dot)
    assert "injected" in dot and "injected" not in bare and '"' not in bare
    assert bare.count("{") == bare.count("}") and 'label="exp' in dot
    declared = set(re.findall(r"(n\d+) \[shape", bare))
    assert {end for edge in re.findall(r"(n\d+) -> (n\d+)", bare) for end in edge} <= declared


def test_profile_counts_each_kernels_work_and_names_its_line():
    (row,) = table = rb.profile(layer, X, W)
    assert (row.runs, row.place) == (1, "cpu") and row.source.endswith(LINE)
    assert row.flops == pytest.approx(2 * 32 * 48 * 16, rel=0.1)
    assert row.gflops == row.flops / table.seconds / 1e9
    assert "GFLOP/s" in repr(table) and row.name in repr(table)


def test_profile_counts_the_runs_of_a_loops_kernels_and_marks_host_calls():
    def f(x):
        x = rb.scan(lambda x, _: (rb.tanh(x @ x), None), x, None, length=7)[0]
        return rb.linalg.inv(x + 20 * rb.eye(16, dtype=x.dtype))

    rows = rb.profile(f, W[:16])
    assert [row.runs for row in rows if row.name.startswith("matmul")] == [7]
    assert [row.runs for row in rows if row.place == "host"] == [1]


@pytest.mark.parametrize("look", [rb.explain, rb.profile])
def test_looking_changes_nothing(look, capsys):
    state, x = rb.zeros(600), rb.ones(600)

    @rb.jit(donate_argnums=0)
    def f(x):
        rb.debug.print("ran")
        state[...] = state + x
        return x + 1

    assert look(f, x)
    assert not state.any() and (x == 1).all()
    assert not capsys.readouterr().out and f.cache_info().misses == 0


def test_methods_and_compiled_functions_can_be_explained_and_misuse_is_named():
    class Model(nn.Module):
        @rb.jit
        def forward(self, x):
            return rb.cos(x)

    assert "cos" in rb.explain(Model().forward, X)
    assert "[n]" in rb.explain(rb.jit(rb.sin).compile(rb.Spec(("n",), rb.float32)))
    with pytest.raises(rb.DTypeError, match="not Specs"):
        rb.profile(rb.sin, rb.Spec((2,), rb.float32))
    with pytest.raises(ValueError, match="'text' or 'dot'"):
        rb.explain(rb.sin, X, format="png")


def train(wrap):
    """Three steps of a model with embeddings, a loop, normalisation, dropout and an optimizer."""
    rb.random.seed(0)
    parts = nn.Embedding(9, 24), nn.Linear(24, 24), nn.LayerNorm(24), nn.Linear(24, 5)
    embed, cell, norm, head = model = nn.ModuleList(parts)
    sgd, words = optim.SGD(model, lr=0.1, momentum=0.9), np.arange(4 * 300).reshape(4, 300) % 9

    def loss(_):
        xs = embed(words)
        h = rb.scan(lambda h, x: (rb.tanh(cell(h + x)), None), xs[0] * 0, xs)[0]
        return F.cross_entropy(head(F.dropout(norm(h))), words[0] % 5)

    step = wrap(lambda: sgd.step(rb.grad(loss)(model)))
    step(), step(), step()
    return model.state_dict()


SETTINGS = [{"disabled_passes": names} for names in (*PASSES, PASSES, ())]
SETTINGS += [{"debug": True}, {"backend": "interpreter"}, {"nan_guard": True}]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_results_do_not_depend_on_how_they_are_compiled(settings):
    with rb.config.override(**settings):
        trained = train(rb.jit)
    for name, expected in train(lambda f: f).items():
        assert_allclose(trained[name], expected, 1e-4, 1e-5, err_msg=name)


def test_a_pass_that_is_switched_off_does_not_run():
    with rb.config.override(disabled_passes="fuse"):
        assert len(rb.profile(layer, X, W)) == 3
    with rb.config.override(disabled_passes="simplify"):
        assert rb.explain(layer, X, W).count("= add(") == 4


def test_debug_mode_names_the_first_kernel_that_differs_from_the_reference(monkeypatch):
    def f(x, w):
        return rb.tanh(layer(x @ x.T @ x, w) @ w.T)

    monkeypatch.setattr(elementwise.tanh, "reference", np.sin)
    with rb.config.override(debug=True), pytest.raises(rb.KernelError, match=f"tanh.*{LINE}"):
        rb.jit(f)(X / 8, W)
