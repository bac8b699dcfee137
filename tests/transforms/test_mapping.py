import numpy as np
import pytest
from support.comparing import assert_close, assert_same
from support.graphs import graph_of
from support.loops import draw
from support.transforms import Counting, both_modes

import rabbet as rb
from rabbet import nn


@both_modes
def test_axes_may_be_trees_negative_or_none(mode):
    a, b, c = (np.asarray(x) for x in draw(0, (2, 5), (5, 2), (2,)))

    def f(tree, scale, name, *, shift):
        assert name == "row"
        return {"sum": tree["a"] + tree["b"][0] * scale + shift, "scale": scale}, 1.5

    mapped = rb.vmap(f, [{"a": -1, "b": 0}, None, None], ({"sum": 1, "scale": None}, 0))
    found, constant = mode(mapped)({"b": [b], "a": a}, c, "row", shift=b)
    assert_close(found["sum"], a + (b * c + b).T)
    assert_close(found["scale"], c)
    assert_close(constant, [1.5] * 5)


@both_modes
def test_maps_nest_and_close_over_each_others_rows(mode):
    x, y = draw(0, (4, 3), (2, 3))
    table = mode(lambda x, y: rb.vmap(lambda a: rb.vmap(lambda b: a @ b)(y))(x))(x, y)
    assert_close(table, np.asarray(x) @ np.asarray(y).T)


@both_modes
def test_no_rows_give_an_empty_result(mode):
    assert mode(rb.vmap(lambda x: x[1:] * x.max()))(rb.ones((0, 3))).shape == (0, 2)


@both_modes
def test_per_example_gradients_match_a_loop_and_sum_to_the_whole(mode):
    model, (xs,) = nn.Linear(3, 2, dtype=rb.float64), draw(0, (4, 3))

    def loss(model, x):
        return rb.tanh(model(x)).sum()

    rows = mode(rb.vmap(rb.grad(loss), in_axes=(None, 0)))(model, xs)
    assert_same(rows, rb.tree.map(lambda *g: rb.stack(g), *[rb.grad(loss)(model, x) for x in xs]))
    whole = mode(rb.grad(lambda m: rb.vmap(lambda x: loss(m, x))(xs).sum()))(model)
    assert_same(whole, rb.tree.map(lambda g: g.sum(0), rows))


@both_modes
def test_a_module_of_stacked_parameters_is_an_ensemble(mode):
    models, x = [nn.Linear(3, 2) for _ in range(4)], rb.ones(3)
    ensemble = rb.tree.map(lambda *leaves: rb.stack(leaves), *models)
    found = mode(rb.vmap(lambda m: m(x)))(ensemble)
    assert_close(found, np.stack([m(x) for m in models]), 1e-5)
    grads = mode(rb.grad(lambda e: rb.vmap(lambda m: m(x))(e).sum()))(ensemble)
    assert_close(grads["weight"], np.ones((4, 2, 3)))


@both_modes
def test_each_row_and_each_call_draws_afresh(mode):
    rng = rb.random.default_rng(0)
    inner = rb.vmap(lambda: rb.stack([rng.random(2), rng.random(2)]), axis_size=3)
    draws = mode(rb.vmap(inner, axis_size=4))
    assert len(np.unique([draws(), draws()])) == 2 * 4 * 3 * 2 * 2


def test_rows_draw_the_same_eagerly_and_compiled():
    dropout, found = rb.vmap(nn.Dropout(0.5)), []
    for function in (dropout, rb.jit(dropout)):
        rb.random.seed(3)
        found.append(np.asarray(function(rb.ones((4, 64)))))
    assert len(np.unique(found[0], axis=0)) == 4
    np.testing.assert_array_equal(*found)


@both_modes
def test_other_writes_are_refused_and_change_nothing(mode):
    model, rng, xs = Counting(), rb.random.default_rng(0), rb.ones((2, 3))
    state = rng.state
    with pytest.raises(rb.TraceError, match="all rows share"):
        mode(rb.vmap(lambda x: model(x * rng.random())))(xs)
    assert (float(model.calls), rng.state) == (0, state)
    with pytest.raises(rb.TraceError, match="Module that is mapped"):
        mode(rb.vmap(lambda m: m(1.0)))(rb.tree.map(lambda x: rb.stack([x, x]), model))
    with pytest.raises(rb.StateError, match=r"\.copy\(\)"):
        mode(rb.vmap(lambda x: x.fill(0)))(xs)


@both_modes
def test_a_row_may_write_to_arrays_that_it_made(mode):
    def one_hot(index):
        row = rb.zeros(3)
        row[index] = 1
        return row

    assert_close(mode(rb.vmap(one_hot))(np.array([2, -3])), np.eye(3)[[2, 0]])
    with pytest.raises(IndexError):
        mode(rb.vmap(one_hot))(np.array([2, 3]))


def test_python_can_branch_eagerly_only_on_what_the_rows_share():
    xs, flag = rb.ones(3), rb.asarray(True)
    assert_close(rb.vmap(lambda x: 2 * x if flag else x)(xs), [2, 2, 2])
    with pytest.raises(rb.TraceError, match="inside vmap"):
        rb.vmap(lambda x: x if x > 0 else -x)(xs)
    with pytest.raises(rb.TraceError, match="random draw"):
        rb.vmap(lambda x: x if rb.random.random() > 0.5 else -x)(xs)


def test_a_named_number_of_rows_works():
    compiled = rb.jit(rb.vmap(rb.grad(lambda x: x @ x))).compile(rb.Spec(("n", 2), rb.float64))
    for rows in (1, 3):
        assert_close(compiled(np.ones((rows, 2))), np.full((rows, 2), 2))


@pytest.mark.parametrize("product", [lambda w, x: w @ x, lambda w, x: x @ w])
def test_a_shared_matrix_is_not_repeated_for_each_row(product):
    loss = rb.grad(lambda w, xs: rb.tanh(rb.vmap(product, (None, 0))(w, xs)).sum())
    graph = graph_of(loss, rb.Spec((6, 6)), rb.Spec((50, 6)))
    assert max(var.type.size for node in graph.nodes for var in node.outputs) == 50 * 6


@pytest.mark.parametrize(
    ("options", "args", "message"),
    [
        ({}, (np.ones(2), [np.ones(3)]), r"(?=.*2 for argument 0).*3 for argument 1\[0\]"),
        ({}, (np.ones(2), 1.0), "argument 1 is a scalar"),
        ({"in_axes": (0,)}, (np.ones(2), np.ones(2)), "1 entries"),
        ({"in_axes": None}, (np.ones(2),), "no argument is mapped"),
        ({"in_axes": 1}, (np.ones(2),), "argument 0, the axis 1 is out of range"),
        ({"in_axes": ({"b": 0},)}, ({"a": np.ones(2)},), "in_axes for argument 0"),
        ({"out_axes": None}, (np.ones(2),), "differs between rows"),
        ({"axis_size": 3}, (np.ones(2),), "3 for axis_size"),
    ],
)
def test_misuse_names_its_cause(options, args, message):
    with pytest.raises(ValueError, match=message):
        rb.vmap(lambda *rows: rows, **options)(*args)
