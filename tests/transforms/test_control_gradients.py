"""Gradients of loops and branches, against the same code stepped by Python."""

from functools import partial

import pytest
from support.comparing import assert_same
from support.loop_models import MODELS, cases
from support.loops import draw, python_scan, scalar_of

import rabbet as rb


def gradient(function, scan):
    return rb.grad(lambda args: scalar_of(function(scan, *args)))


@pytest.mark.parametrize("name", MODELS)
def test_scan_has_the_values_and_gradients_of_the_python_loop(name):
    function, shapes = MODELS[name]
    args = draw(0, *shapes)
    assert_same(function(rb.scan, *args), function(python_scan, *args))
    assert_same(gradient(function, rb.scan)(args), gradient(function, python_scan)(args))


@pytest.mark.parametrize("name", cases("elman", "history", "branching", "checkpointed"))
def test_scan_differentiates_twice(name):
    function, shapes = MODELS[name]
    args = draw(1, *shapes)

    def second(scan):
        return rb.grad(lambda args: scalar_of(gradient(function, scan)(args)))

    assert_same(second(rb.scan)(args), second(python_scan)(args), 1e-7)


@pytest.mark.parametrize("name", cases("attention", "history", "nested", "branching"))
def test_grad_and_vmap_go_around_scan_in_either_order(name):
    function, shapes = MODELS[name]
    firsts, *rest = draw(2, (2, *shapes[0]), *shapes[1:])

    def loss(scan, first, rest):
        return scalar_of(function(scan, first, *rest))

    each = [rb.grad(partial(loss, python_scan), (0, 1))(row.copy(), rest) for row in firsts]
    expected = rb.tree.map(lambda *rows: rb.stack(rows), *each)
    assert_same(rb.vmap(rb.grad(partial(loss, rb.scan), (0, 1)), (0, None))(firsts, rest), expected)
    mapped = rb.vmap(partial(loss, rb.scan), (0, None))
    assert_same(
        rb.grad(lambda *args: mapped(*args).sum(), (0, 1))(firsts, rest),
        (expected[0], [rows.sum(axis=0) for rows in expected[1]]),
    )
