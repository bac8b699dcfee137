"""The ranks are started once, and each test judges a part of what they computed."""

import numpy as np
import pytest
from support.graphs import operations
from support.modes import assert_matches, sample
from support.ranks import on_ranks

import rabbet as rb
from rabbet import distributed
from rabbet.base import dtypes
from rabbet.base.errors import NanError
from rabbet.distributed import collectives

OPS = ("sum", "mean", "min", "max")


def arrays_of(rank):
    found = {name: sample((2, 3), dtype, rank).T for name, dtype in dtypes.BY_NAME.items()}
    found["nan"] = np.float32([np.nan, 1] if rank == 1 else [0, 1])
    found["large half"] = np.float16(60000 if rank < 2 else -60000)
    found |= {"empty": np.zeros((0, 2), np.int8), "none": None}
    return dict(sorted(found.items(), reverse=rank == 1))


def reals(tree):
    return {name: array for name, array in tree.items() if "complex" not in name}


def exchanges(tree):
    found = {op: distributed.all_reduce(reals(tree) if op in OPS[2:] else tree, op) for op in OPS}
    last = distributed.size() - 1
    return found | {"all": distributed.all_gather(tree), "last": distributed.broadcast(tree, last)}


def transformed(x):
    def loss(x):
        own = distributed.rank() + 1
        parts = distributed.all_reduce(x * x), distributed.all_gather(x), distributed.broadcast(x)
        return sum((part * own).sum() for part in parts)

    def step(total, row):
        distributed.all_reduce(row)  # unused, yet the other ranks count on it
        return total + distributed.all_reduce(row * total, "mean"), None

    rows = rb.vmap(lambda row: (distributed.all_gather(row), distributed.all_reduce(row)))(x)
    return rb.grad(loss)(x), rows, rb.scan(step, rb.ones(2), x)[0]


def messages():
    tree, collectives.BUCKET_BYTES = [rb.ones(n, rb.float32) for n in (2, 3, 1, 9, 1)], 24
    total = distributed.all_reduce(tree)
    specs = [rb.Spec(part.shape, part.dtype) for part in tree]
    count = operations(lambda *tree: distributed.all_reduce(tree), *specs).count("all_reduce")
    collectives.BUCKET_BYTES = 32 << 20
    return total, count


def in_memory(x):
    """Operands that MPI cannot take as they lie, and results that replace their operands."""
    x[...] = distributed.all_reduce(x)
    carried = rb.scan(lambda x, _: (distributed.broadcast(distributed.all_reduce(x)), None), x, x)[
        0
    ]
    parts = [x[::2, 0], x[1:], x[:0], rb.broadcast_to(x[0, 0], (5,))]
    return carried, [(distributed.all_reduce(part), distributed.all_gather(part)) for part in parts]


def guarded():
    step, found = rb.jit(lambda x: rb.sqrt(distributed.all_reduce(x) - 5 * distributed.rank())), []
    with rb.config.override(nan_guard=True):
        for x in (1.0, 16.0):
            try:
                found.append(step(x).item())
            except NanError as error:
                found.append(str(error)[:15])
    return found


def work():
    rank = distributed.rank()
    tree, x = rb.tree.map(rb.asarray, arrays_of(rank)), rb.asarray(sample((4, 2), float, rank))
    named = rb.jit(distributed.all_gather).compile(rb.Spec(("n", 2), rb.float64))
    return {
        "place": (rank, distributed.size(), distributed.local_rank()),
        "exchanges": [exchanges(tree), rb.jit(exchanges)(tree)],
        "transformed": [transformed(x), rb.jit(transformed)(x)],
        "named": [named(x), named(x[:1])],
        "messages": messages(),
        "guarded": guarded(),
        "forward": rb.jvp(lambda x: distributed.broadcast(x * x), (x,), (x,))[1],
        "in memory": [in_memory(x.copy()), rb.jit(in_memory)(x.copy())],
    }


@pytest.fixture(scope="module", params=[1, 3, pytest.param(2, marks=pytest.mark.full)])
def results(request):
    return [work()] if request.param == 1 else on_ranks(request.param, work)


def test_each_rank_knows_its_place(results):
    size = len(results)
    assert [result["place"] for result in results] == [(n, size, n) for n in range(size)]


def test_every_dtype_is_reduced_gathered_and_broadcast_as_by_numpy(results):
    stacked = rb.tree.map(lambda *parts: np.stack(parts), *map(arrays_of, range(len(results))))

    def reduced(op, x):
        result = getattr(np, op)(x.astype(np.float32) if x.dtype in dtypes.HALF else x, axis=0)
        widens = (op, x.dtype.kind) in [("sum", "b"), *[("mean", kind) for kind in "biu"]]
        with np.errstate(over="ignore"):
            return result if widens else result.astype(x.dtype)

    for result in results:
        for found in result["exchanges"]:
            rb.tree.map(assert_matches, found["all"], stacked)
            rb.tree.map(assert_matches, found["last"], arrays_of(len(results) - 1))
            for op in OPS:
                for name in found[op].keys() - {"none"}:
                    assert_matches(found[op][name], reduced(op, stacked[name]), name, ulps=2)


def test_collectives_work_under_grad_vmap_and_scan(results):
    size = len(results)
    xs, weight = np.stack([sample((4, 2), float, n) for n in range(size)]), sum(range(size + 1))
    for rank, result in enumerate(results):
        gradient = weight * (2 * xs[rank] + 1 + (rank == 0))
        expected = gradient, (xs.swapaxes(0, 1), xs.sum(0)), (1 + xs.mean(0)).prod(0)
        assert_matches(result["transformed"], [expected] * 2, ulps=16)
        assert_matches(result["named"], [xs, xs[:, :1]])


def test_a_broadcast_carries_the_roots_tangent(results):
    for result in results:
        assert_matches(result["forward"], 2 * sample((4, 2), float, 0) ** 2, ulps=2)


def test_the_nan_guard_on_some_ranks_keeps_all_in_step(results):
    size = len(results)
    for rank, result in enumerate(results):
        first = "sqrt made a NaN" if rank else size**0.5
        assert result["guarded"] == [first, (16 * size - 5 * rank) ** 0.5]


def test_views_and_updated_arrays_travel_as_copies_would(results):
    size = len(results)
    x = sum(sample((4, 2), float, n) for n in range(size))
    parts = [x[::2, 0], x[1:], x[:0], np.full(5, x[0, 0])]
    expected = x * size**4, [(part * size, np.stack([part] * size)) for part in parts]
    for result in results:
        assert_matches(result["in memory"], [expected] * 2, ulps=16)


def test_arrays_travel_in_buckets_and_a_large_one_alone(results):
    total, count = results[0]["messages"]
    assert [part.tolist() for part in total] == [[len(results)] * n for n in (2, 3, 1, 9, 1)]
    assert count == (3 if len(results) > 1 else 0)


def test_wrong_arguments_are_named():
    with pytest.raises(ValueError, match="op must be one of"):
        distributed.all_reduce(1.0, "avg")
    with pytest.raises(ValueError, match="root is 1, but the last rank is 0"):
        distributed.broadcast(1.0, 1)
