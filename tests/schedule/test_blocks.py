"""A scan in blocks of rows gives what the Python loop gives, and is split only where it may be."""

import numpy as np
import pytest
from support.comparing import assert_same
from support.graphs import graph_of
from support.loop_models import MODELS
from support.loops import draw, python_scan, scalar_of

import rabbet as rb
from rabbet.base.sizes import substitute
from rabbet.schedule import blocks


@pytest.fixture(autouse=True)
def split_even_small_scans(monkeypatch):
    monkeypatch.setattr(blocks, "_LEAST_WORK", 0)
    with rb.config.override(threads=2, cache_size=0):
        yield


def is_split(function, *arrays):
    return "= blocks" in rb.explain(function, *arrays)


@pytest.mark.parametrize("name", MODELS)
def test_values_and_gradients_are_those_of_the_python_loop(name):
    model, shapes = MODELS[name]
    arrays = draw(0, *shapes)

    def with_gradients(scan):
        return rb.value_and_grad(lambda arrays: scalar_of(model(scan, *arrays)))

    assert_same(rb.jit(with_gradients(rb.scan))(arrays), with_gradients(python_scan)(arrays))


def picks(h):
    return rb.argmax(h, axis=1)


BODIES = {
    "product": (True, lambda h, w: h @ w),
    "own_columns": (True, lambda h, w: h.at[rb.arange(h.shape[0]), picks(h)].set(0.5)),
    "own_picks": (True, lambda h, w: h * h[rb.arange(h.shape[0]), picks(h)][:, None]),
    "table": (True, lambda h, w: w[picks(h)] + h @ w),
    "row_numbers": (True, lambda h, w: h @ w + rb.arange(h.shape[0])[:, None] / 9),
    "folded_rows": (True, lambda h, w: (h.reshape(-1, 2) @ w[:2, :2]).reshape(h.shape) @ w),
    "batch_mean": (False, lambda h, w: h @ w - h.mean(axis=0)),
    "next_row": (False, lambda h, w: rb.roll(h @ w, 1, axis=0)),
    "reversed_rows": (False, lambda h, w: (h @ w)[::-1]),
    "other_rows": (False, lambda h, w: (h @ w)[picks(h)]),
    "shared_rows": (False, lambda h, w: (h @ w).at[picks(h)].add(h)),
    "pairs": (False, lambda h, w: (h @ h.T) @ h),
}


def looped(scan, body):
    def run(h, w):
        return scan(lambda c, _: ((rb.tanh(body(c[0], w)), c[1] + 1), c[0]), (h, w[0]), None, 4)

    return run


@pytest.mark.parametrize("rows", [6, 7])
@pytest.mark.parametrize("name", BODIES)
def test_rows_are_split_only_where_they_are_independent(name, rows):
    independent, body = BODIES[name]
    arrays = draw(1, (rows, 4), (4, 4))
    assert is_split(looped(rb.scan, body), *arrays) == independent
    assert_same(rb.jit(looped(rb.scan, body))(*arrays), looped(python_scan, body)(*arrays))


def test_a_named_batch_is_split_at_any_size():
    run = looped(rb.scan, BODIES["own_columns"][1])
    specs = rb.Spec(("n", 4), rb.float64), rb.Spec((4, 4), rb.float64)
    compiled = rb.jit(run).compile(*specs)
    assert is_split(run, *specs)
    for rows in (0, 1, 2, 9):
        arrays = draw(2, (rows, 4), (4, 4))
        assert_same(compiled(*arrays), run(*arrays))


def test_an_index_out_of_range_in_any_block_raises():
    def run(h, table, ids):
        return rb.scan(lambda h, i: (rb.tanh(h + table[i + picks(h) * 0]), None), h, ids)[0]

    h, table = draw(3, (6, 4), (5, 4))
    ids = np.zeros((3, 6), np.int64)
    ids[2, 5] = 77
    assert is_split(run, h, table, ids)
    with pytest.raises(IndexError, match="77"):
        rb.jit(run)(h, table, ids)


def test_a_named_batch_gets_blocks_of_several_rows_however_small_it_is():
    def run(scan):
        return lambda h, w: scan(lambda h, _: (rb.tanh(h * w), None), h, None, 3)[0]

    specs = rb.Spec(("n", 4096), rb.float64), rb.Spec((4096,), rb.float64)
    (scan,) = (node for node in graph_of(run(rb.scan), *specs).nodes if any(node.graphs()))
    size = blocks._best_rows(scan).block_size(threads=2, cache=1 << 19)
    assert [substitute(size, {"n": n}) for n in (0, 6, 32, 10_000)] == [1, 3, 8, 8]
    compiled = rb.jit(run(rb.scan)).compile(*specs)
    for rows in (0, 1, 7, 35):
        arrays = draw(rows, (rows, 4096), (4096,))
        assert_same(compiled(*arrays), run(python_scan)(*arrays))
