"""The hoist pass keeps every result, and leaves in loops only what has to be there."""

import numpy as np
import pytest
from support.comparing import assert_same
from support.graphs import graph_of, named, products, trained
from support.loop_models import MODELS
from support.loops import draw

import rabbet as rb
import rabbet.nn.functional as F
from rabbet.graph.interpreter import interpret
from rabbet.graph.verifier import verify
from rabbet.passes.pipeline import PIPELINE, optimize

f32 = np.dtype("float32")


def hoist(graph):
    """The passes for loops alone."""
    for each in PIPELINE:
        if each.needs_control and each.name != "simplify":
            graph = each.run(graph)
    return graph


def hoisted(function, *shapes):
    graph = hoist(graph_of(function, *shapes))
    verify(graph, "hoist")
    return graph


def bodies(graph):
    return [node.params["body"] for node in named(graph, "scan")]


def largest_value(graph):
    views = ("broadcast", "reshape", "transpose", "identity")
    nodes = [node for node in graph.nodes if node.primitive.name not in views]
    return max(var.type.size for node in nodes for var in node.outputs)


@pytest.mark.parametrize("order", [0, 1, 2])
@pytest.mark.parametrize("name", MODELS)
def test_hoisting_changes_no_result(name, order):
    model, shapes = MODELS[name]

    def function(*args):
        return model(rb.scan, *args)

    for _ in range(order):
        function = trained(function)
    graph = graph_of(function, *shapes, dtype=np.dtype("float64"))
    arrays = [np.asarray(x) for x in draw(3, *shapes)]
    verify(after := hoist(graph), "hoist")
    assert_same(interpret(after, arrays), interpret(graph, arrays), 1e-8)
    assert_same(interpret(hoist(after), arrays), interpret(graph, arrays), 1e-8)


def cell(xs, h, w, bias, out):
    def step(h, x):
        h = rb.tanh(rb.concat([x, h], axis=-1) @ w.T + bias)
        return h, h @ out

    return rb.scan(step, h, xs)[1]


CELL = (20, 8, 48), (8, 64), (64, 112), (64,), (64, 40)


def test_only_the_recurrent_product_stays_in_the_loop():
    graph = hoisted(cell, *CELL)
    (body,) = bodies(graph)
    assert products(body) == [(8, 64, 64)]
    assert products(graph) == [(160, 48, 64), (160, 64, 40)]
    assert not named(body, "transpose") and not named(body, "concat")


def test_a_gradient_is_two_loops_and_one_product_for_each_weight():
    graph = hoisted(trained(cell), *CELL)
    forward, backward = bodies(graph)
    assert products(forward) == products(backward) == [(8, 64, 64)]
    assert {(112, 160, 64), (64, 160, 40), (160, 64, 48)} <= set(products(graph))
    assert not named(backward, "reduce_sum") and not named(backward, "tanh")


@pytest.mark.parametrize("name", ["elman", "attention", "history", "running_loss"])
def test_no_body_with_a_batch_reduces_over_it(name):
    model, shapes = MODELS[name]
    graph = hoisted(trained(lambda *args: model(rb.scan, *args)), *shapes)
    for body in bodies(graph):
        assert not any(0 in node.params["axes"] for node in named(body, "reduce_sum"))
        assert all(shape[0] % 3 == 0 for shape in products(body))


def test_a_vector_cell_splits_its_product_too():
    def function(xs, h, w):
        return rb.scan(lambda h, x: (rb.tanh(w @ rb.concat([h, x])), None), h, xs)[0]

    graph = hoisted(function, (9, 32), (24,), (24, 56))
    assert products(bodies(graph)[0]) == [(1, 24, 24)]
    arrays = [np.asarray(x) for x in draw(0, (9, 32), (24,), (24, 56), dtype=f32)]
    assert_same(interpret(graph, arrays), [function(*arrays)], 1e-4)


def test_large_cheap_values_are_recomputed_and_not_saved():
    def function(h, keys, score):
        def step(h, _):
            weights = F.softmax(rb.tanh(keys + h[:, None]) @ score, axis=-1)
            return (weights[:, None] @ keys)[:, 0], None

        return rb.scan(step, h, length=30)[0]

    graph = hoisted(trained(function), (10, 64), (10, 50, 64), (64,))
    assert largest_value(graph) < 2 * 10 * 50 * 64


@pytest.mark.parametrize("every_row", [False, True])
def test_a_history_is_never_stacked_or_passed_over_whole(every_row):
    steps, rows = 200, np.arange(4)

    def function(xs, w):
        def step(states, inputs):
            x, t = inputs
            h = rb.tanh(states[t // 2, rows] @ w + x)
            return states.at[(t + 1, rows[::-1]) if every_row else t + 1].set(h), h

        return rb.scan(step, rb.zeros((steps + 1, 4, 8), dtype=f32), (xs, rb.arange(steps)))[1]

    graph = hoisted(trained(function), (steps, 4, 8), (8, 8))
    assert largest_value(graph) <= (steps + 1) * 4 * 8
    for node in (node for body in bodies(graph) for node in body.nodes):
        if any(var.type.size > 100 for var in node.outputs):
            assert node.primitive.name in ("scatter", "identity")


def test_wide_outputs_stay_in_the_loop_that_reduces_them():
    def function(xs, h, w, out):
        def step(h, x):
            h = rb.tanh(h @ w + x)
            return h, rb.max(h @ out, axis=-1)

        return rb.scan(step, h, xs)[1]

    graph = hoisted(function, (1000, 16, 32), (16, 32), (32, 32), (32, 5000))
    assert largest_value(graph) <= 1000 * 16 * 32


def test_a_checkpointed_body_saves_only_its_carry():
    def function(xs, h, up, down):
        step = rb.checkpoint(lambda h, x: (rb.tanh((h + x) @ up) @ down, None))
        return rb.scan(step, h, xs)[0]

    graph = hoisted(trained(function), (100, 8, 16), (8, 16), (16, 512), (512, 16))
    assert largest_value(graph) == 100 * 8 * 16


def test_dead_carries_and_outputs_go():
    def function(xs, h):
        def step(carry, x):
            return (carry[0] * x, rb.exp(carry[1])), rb.sin(carry[0])

        a = rb.scan(step, (h, h), xs)[0][0]
        b = rb.while_loop(lambda c: c[0].sum() < 9, lambda c: (c[0] + 1, rb.exp(c[1])), (h, h))[0]
        return a, b, rb.cond(h[0] > 0, lambda: (h, rb.exp(h)), lambda: (-h, rb.sin(h)))[0]

    names = {node.primitive.name for node in hoisted(function, (5, 3), (3,)).walk()}
    assert {"scan", "while", "cond"} <= names and not names & {"exp", "sin"}


def test_invariant_work_leaves_a_while_loop():
    def function(h, w):
        return rb.while_loop(lambda h: h.sum() < rb.sum(w), lambda h: h + rb.exp(w), h)

    graph = hoisted(function, (3,), (3,))
    assert named(graph, "exp") and named(graph, "reduce_sum")
    arrays = [np.zeros(3, f32), np.array([1, 2, 30], f32)]
    assert_same(interpret(graph, arrays), [np.exp(arrays[1])], 1e-6)


def test_a_loop_of_no_steps_raises_nothing_that_its_body_would():
    def function(x, at):
        at = at.astype(rb.int64)
        stopped = rb.while_loop(lambda c: c > 5, lambda c: c - x[at], x[0])
        return stopped, rb.scan(lambda c, _: (c + x[at], None), x[0], length=0)[0]

    results = interpret(hoisted(function, (3,), ()), [np.ones(3, f32), np.array(7, f32)])
    assert results == [1, 1]


def test_a_check_that_moves_still_raises():
    def function(x, ats):
        return rb.scan(lambda c, at: (c, x[at]), x, ats.astype(rb.int64))[0]

    with pytest.raises(IndexError, match="index 7"):
        interpret(hoisted(function, (3,), (2,)), [np.ones(3, f32), np.array([0, 7], f32)])


def test_a_narrow_memory_is_held_transposed_in_both_loops_and_between_them():
    model, shapes = MODELS["memory"]
    graph = optimize(graph_of(trained(lambda *args: model(rb.scan, *args)), *shapes))
    loops = named(graph, "scan")
    held = {var.shape[-2:] for node in loops for var in node.inputs + node.outputs}
    assert (5, 48) in held and (48, 5) not in held
    assert {*loops[1].inputs} & {var for var in loops[0].outputs if var.shape[-2:] == (5, 48)}


@pytest.mark.parametrize("mixes_rows", [False, True])
def test_a_large_memory_is_saved_for_one_block_of_rows_at_a_time(mixes_rows):
    def function(keys, memory, out):
        def step(memory, key):
            focus = F.softmax(memory @ key[..., None], axis=1)
            return memory * (1 - focus * key[:, None]), (focus * memory).sum(axis=1)

        logits = rb.scan(step, memory, keys)[1] @ out
        return logits - logits.mean(axis=1, keepdims=True) if mixes_rows else logits

    shapes = (20, 35, 16), (35, 128, 16), (16, 6)
    graph = optimize(graph_of(trained(function), *shapes))
    assert (largest_value(graph) == 20 * 35 * 128 * 16) == mixes_rows
    arrays = [np.asarray(x) for x in draw(0, *shapes, dtype=f32)]
    with rb.config.override(threads=2):
        found = rb.jit(trained(function))(*arrays)
    assert_same(found, interpret(graph_of(trained(function), *shapes), arrays), 1e-4)


def test_merged_scans_keep_constants_of_different_types_apart():
    def function(w):
        def step(carry, t):
            mask, h = carry
            mask = mask.at[:, t].set(1)
            h = rb.tanh(h * w + rb.where(mask != 0, h, 0.1)) * (t != 0) + np.float32(0.1)
            return (mask, h), None

        start = rb.zeros((2, 5), dtype=rb.int8), rb.ones((2, 5))
        return rb.scan(step, start, rb.arange(4))[0][1]

    (w,) = draw(0, (5,))
    assert_same(rb.jit(trained(function))(w), trained(function)(w))


def test_the_product_with_a_steps_input_leaves_a_loop_over_a_named_batch():
    def run(xs, h, wx, wh):
        return rb.scan(lambda h, x: (rb.tanh(x @ wx + h @ wh), None), h, xs)[0]

    specs = rb.Spec((20, "n", 64), f32), rb.Spec(("n", 256), f32), (64, 256), (256, 256)
    (body,) = bodies(hoisted(run, *specs))
    assert len(named(body, "matmul")) == 1
