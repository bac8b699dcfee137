import numpy as np
import pytest
from support.edges import DTYPES, edge_values
from support.modes import assert_matches, compiled, eager, sample

import rabbet as rb
from rabbet.backends.cpu.target import host_targets
from rabbet.base import dtypes
from rabbet.jit import executor
from rabbet.primitives.sorting import arg_top_k


def by_pythons_sort(x, k, mode):
    """Which is stable in either direction."""

    def order(row):
        keys = [(n != n, n if n == n else 0) for n in row.tolist()]
        return sorted(range(len(row)), key=keys.__getitem__, reverse=mode == "largest")[:k]

    indices = np.array([order(row) for row in x], np.int64).reshape(len(x), k)
    return np.take_along_axis(x, indices, -1), indices


def hard_rows(dtype, length):
    """Edge values with many ties, distinct ones, and the orders that are best and worst."""
    rng = np.random.default_rng(length)
    spread = (rng.normal(size=length) * 40).astype(int if dtype in dtypes.INTEGER else float)
    rising, edges = np.sort(spread).astype(dtype), rng.choice(edge_values(dtype), (2, length))
    return np.stack([*edges, spread.astype(dtype), rising, rising[::-1], edges[0, [0] * length]])


def cases():
    for target in host_targets():
        for dtype in set(DTYPES) - dtypes.COMPLEX:
            quick = dtype in ("float32", "uint64") and target == host_targets()[0]
            marks = () if quick else pytest.mark.full
            yield pytest.param(target, dtype, marks=marks, id=f"{target}-{dtype}")


@pytest.mark.parametrize("mode", ["largest", "smallest"])
@pytest.mark.parametrize(("target", "dtype"), sorted(cases(), key=lambda case: case.id))
def test_the_kernel_gives_the_start_of_a_stable_sort_at_every_size(target, dtype, mode):
    with rb.config.override(target=target, threads=3, guard_pages=True):
        function = rb.jit(lambda x, places: rb.top_k(x, places.shape[0], mode=mode))
        program = function.compile(rb.Spec(("m", "n"), dtype), rb.Spec(("k",), bool))
        for length, k in (1, 0), (1, 1), (2, 1), (9, 9), (18, 2), (37, 4), (300, 7), (300, 200):
            x = hard_rows(dtype, length)
            assert_matches(tuple(program(x, np.ones(k, bool))), by_pythons_sort(x, k, mode))


@pytest.mark.parametrize("mode", ["largest", "smallest"])
@pytest.mark.parametrize("dtype", sorted(set(DTYPES) - dtypes.COMPLEX, key=str), ids=str)
def test_the_reference_gives_the_start_of_a_stable_sort(dtype, mode):
    x = hard_rows(dtype, 200)
    for k in 0, 1, 30, 200:
        assert_matches(tuple(rb.top_k(x, k, mode=mode)), by_pythons_sort(x, k, mode))


@pytest.mark.parametrize("given", [rb.asarray, np.asarray])
def test_large_eager_calls_share_one_program_whatever_k_is(given, monkeypatch):
    x = sample((3, 2000), "float32")
    rb.top_k(rb.asarray(x), 2)
    monkeypatch.setattr(executor, "compiled", None)
    monkeypatch.setattr(arg_top_k, "reference", None)
    for k in 5, 40:
        assert_matches(tuple(rb.top_k(given(x), k)), by_pythons_sort(x, k, "largest"))


@pytest.mark.parametrize("run", [eager, compiled])
def test_any_axis_has_its_values_gradient_and_batches(run):
    x = sample((5, 40, 3), "float64")
    best = np.argsort(-x, 1)[:, :2]
    chosen = np.zeros_like(x)
    np.put_along_axis(chosen, best, [[[2], [3]]], 1)

    def work(x):
        slope = rb.grad(lambda x: (rb.top_k(x, 2, axis=1).values * [[2], [3]]).sum())(x)
        mapped = rb.vmap(lambda rows: rb.top_k(rows, 2, axis=0).indices)(x)
        return slope, mapped, rb.top_k(x, 4, axis=None).values, rb.top_k(x[:0], 3).indices

    expected = chosen, best, np.sort(x, None)[:-5:-1], np.zeros((0, 40, 3), int)
    assert_matches(run(work, x), expected)


def test_repeated_small_calls_keep_their_answer():
    for seed in range(12):
        x = sample((3, 9), "int8", seed)
        values, indices = rb.top_k(rb.asarray(x.T), 2, axis=0)
        assert_matches((values.T, indices.T), by_pythons_sort(x, 2, "largest"))


def test_a_k_that_the_axis_cannot_give_is_refused():
    with pytest.raises(rb.ShapeError, match=r"k is 4.*\(2, 3\)"):
        rb.top_k(np.ones((2, 3)), 4)
    with pytest.raises(rb.ShapeError, match="k must be at least 0"):
        rb.top_k(np.ones(3), -1)
    with pytest.raises(ValueError, match="mode must be"):
        rb.top_k(np.ones(3), 1, mode="min")
    program = rb.jit(lambda x: rb.top_k(x, 4)).compile(rb.Spec(("n",), "float32"))
    assert program(np.arange(5, dtype="float32")).indices.tolist() == [4, 3, 2, 1]
    for length in 0, 3:
        with pytest.raises(rb.ShapeError, match="k is 4"):
            program(np.ones(length, "float32"))
