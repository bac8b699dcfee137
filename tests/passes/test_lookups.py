"""Products with looked-up rows are done on the table, with the same results."""

import numpy as np
import pytest
from support.comparing import assert_same
from support.graphs import graph_of, named, products, trained
from support.loops import draw

import rabbet as rb
from rabbet import nn
from rabbet.graph.interpreter import interpret
from rabbet.graph.verifier import verify
from rabbet.passes.pipeline import optimize

ROWS, WIDTH, OUT = 7, 16, 24
IDS = np.random.default_rng(0).integers(1, ROWS, (10, 5))  # row 0 is never looked up
SHAPES = (ROWS, WIDTH), (WIDTH, OUT), (OUT,)


def dense(table, w, bias):
    return rb.tanh(table[IDS] @ w + bias)


def recurrent(table, w, bias):
    return rb.scan(lambda h, x: (rb.tanh(h * h + x @ w + bias), h), rb.ones((5, OUT)), table[IDS])


def shared(table, w, bias):
    rows = table[IDS]
    return rows @ w * rb.arange(5.0)[:, None], rows * table[IDS[::-1]], rows.reshape(-1, 8), bias


def transposed_weight(table, w, bias):
    return nn.functional.linear(table[IDS.flatten()], w.reshape(OUT, WIDTH), bias)


@pytest.mark.parametrize("model", [dense, recurrent, shared, transposed_weight])
def test_results_are_kept_even_with_nan_in_a_row_that_is_not_used(model):
    graph = graph_of(trained(model), *SHAPES, dtype=rb.float64)
    arrays = [np.array(x) for x in draw(0, *SHAPES)]
    arrays[0][0] = np.nan
    verify(after := optimize(graph), "lookups")
    found = interpret(after, arrays)
    assert_same(found, interpret(graph, arrays))
    assert all(np.isfinite(x).all() for x in found)


def test_a_nan_weight_leaves_the_gradient_of_an_unused_row_zero():
    table, w, bias = draw(0, *SHAPES)
    gradient = rb.jit(rb.grad(lambda *args: dense(*args).sum()))(table, w * np.nan, bias)
    assert not gradient[0].any() and rb.isnan(gradient[1:]).all()


@pytest.mark.parametrize("model", [dense, recurrent, transposed_weight])
def test_no_product_is_over_all_the_ids(model):
    graph = optimize(graph_of(trained(model), *SHAPES, dtype=rb.float64))
    assert [sorted(sizes) for sizes in products(graph)] == [[ROWS, WIDTH, OUT]] * 3


def test_a_loop_looks_up_each_steps_rows_itself():
    graph = optimize(graph_of(recurrent, *SHAPES, dtype=rb.float64))
    assert not named(graph, "gather") and named(named(graph, "scan")[0].params["body"], "gather")


def test_a_large_table_is_left_alone():
    graph = optimize(graph_of(dense, (1000, WIDTH), *SHAPES[1:]))
    assert products(graph) == [(IDS.size, WIDTH, OUT)]
