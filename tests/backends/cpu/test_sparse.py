"""The sparse kernels against SciPy, on whole numbers, whose sums are exact in any order."""

import numpy as np
import pytest
import scipy.sparse
from support.edges import DTYPES
from support.sparse import assert_same, ours, scipys, whole

import rabbet as rb
from rabbet import sparse
from rabbet.backends.cpu.target import host_targets
from rabbet.base import dtypes, machine


def products(a, coo, x, y, rows):
    return [a @ x, a.T @ y, coo @ x, a[rows] @ x, a[rows].T @ y[rows]]


def with_sampled(a, coo, x, y, rows):
    sampled = [sparse.sampled_matmul(each, y, x.T).data for each in (a, coo)]
    return products(a, coo, x, y, rows) + sampled


def check(dtype, width, shape=(23, 11), count=90, run=None):
    wide = dtypes.accumulator(np.dtype(dtype))
    a, coo = (scipys(form, shape, count, wide) for form in ("csr", "coo"))
    x, y = (whole((size, width), wide) for size in shape[::-1])
    rows = np.arange(shape[0])[::-1] // 2
    given = [ours(each).astype(dtype) for each in (a, coo)] + [z.astype(dtype) for z in (x, y)]
    sampled = [each.data * (y @ x.T)[each.tocoo().coords] for each in (a, coo)]
    results = (run or rb.jit(with_sampled))(*given, rows)
    for n, (result, wanted) in enumerate(zip(results, products(a, coo, x, y, rows) + sampled)):
        if n < 5 or wide == dtype:  # A half type rounds the sampled product before it is scaled.
            assert_same(result, wanted.astype(dtype))


@pytest.fixture
def always_shared(monkeypatch):
    monkeypatch.setattr(machine, "WORTH_SHARING", 1)
    monkeypatch.setattr(machine, "EACH_THREAD", 1)


@pytest.mark.parametrize(("dtype", "width"), [("float32", 64), ("float16", 1), ("int8", 19)])
def test_threads_share_the_work_and_stay_within_their_arrays(dtype, width, always_shared):
    with rb.config.override(threads=4, guard_pages=True):
        check(dtype, width)


@pytest.mark.full
@pytest.mark.parametrize("target", host_targets())
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_at_widths_on_each_side_of_a_vector(dtype, target, always_shared):
    for width, threads in [(0, 2), (1, 1), (1, 4), (3, 2), (16, 1), (17, 4), (64, 4), (150, 2)]:
        with rb.config.override(target=target, threads=threads, guard_pages=True):
            check(dtype, width)


@pytest.mark.full
@pytest.mark.parametrize("width", [1, 40, 64])
def test_operands_beyond_the_cache(width):
    with rb.config.override(threads=2, guard_pages=True):
        for shape in [(20_000, 30), (30, 20_000)]:
            check("float32", width, shape, 50_000)


def test_one_program_serves_every_number_of_values_and_every_width(always_shared):
    def spec(size, dtype=rb.int32):
        return rb.Spec((size,), dtype)

    a = sparse.csr_array((spec("nnz", rb.float32), spec("nnz"), spec(24)), (23, 11))
    coo = sparse.coo_array((spec("nnz", rb.float32), (spec("nnz"), spec("nnz"))), (23, 11))
    x, y, function = rb.Spec((11, "w")), rb.Spec((23, "w")), rb.jit(with_sampled)
    with rb.config.override(threads=2, guard_pages=True):
        program = function.compile(a, coo, x, y, spec("chosen", rb.int64))
        for count, width in [(90, 150), (0, 3), (1, 1), (30, 0), (200, 16)]:
            check("float32", width, count=count, run=program)
    assert function.cache_info().misses == 1


@pytest.mark.parametrize("form", ["csr", pytest.param("coo", marks=pytest.mark.full)])
def test_a_program_refuses_indices_that_were_spoilt_and_reads_nothing_outside(form):
    @rb.jit
    def run(a, x, y):
        return a @ x, a.T @ y, sparse.sampled_matmul(a, y, x.T).data

    x, y = whole((5, 3)), whole((7, 3))
    with rb.config.override(guard_pages=True):
        for part in ("indices", "indptr") if form == "csr" else ("row", "col"):
            for place, index in [(0, -1), (3, 2**31 - 1), (-1, 13)]:
                a = ours(scipys(form))
                getattr(a, part)[place] = index
                with pytest.raises((IndexError, ValueError), match="sparse array"):
                    run(a, x, y)


@pytest.mark.parametrize("index", ["int32", pytest.param("int64", marks=pytest.mark.full)])
def test_a_product_with_a_vector_checks_the_columns_itself(index, always_shared):
    rng, lengths = np.random.default_rng(0), [0, 700, 1, 0, 17, 16, *[3] * 200, 1100, 0]
    pointers = np.cumsum([0, *lengths]).astype(index)
    parts = (
        whole(pointers[-1:].tolist()),
        rng.integers(9, size=pointers[-1]).astype(index),
        pointers,
    )
    x, state = whole((9,)), rb.zeros(len(lengths))
    wanted = scipy.sparse.csr_array(parts, (len(lengths), 9)) @ x

    @rb.jit
    def step(a):
        state[...] += a @ x

    with rb.config.override(threads=2, guard_pages=True):
        a = sparse.csr_array(parts, (len(lengths), 9))
        step(a)
        for place, column in [(0, 9), (511, -1), (720, np.iinfo(index).min), (-1, 2**31 - 1)]:
            spoilt = a.copy()
            spoilt.indices[place] = column
            with pytest.raises(IndexError, match="column indices are out of range for 9"):
                step(spoilt)
        assert_same(state, wanted)
    kernels = str(rb.explain(lambda a: a @ x, a)).partition("== Kernels")[2]
    assert "checked_matvec" in kernels and "reduce_sum" not in kernels


def test_eager_products_of_other_sizes_need_no_new_program(capsys):
    with rb.config.override(verbosity=1, guard_pages=True):
        for shape, count in [((23, 11), 90), ((9, 30), 17), ((2, 3), 1), ((4, 2), 0)]:
            capsys.readouterr()
            check("float64", 2, shape, count, run=with_sampled)
            assert ("compiled" in capsys.readouterr().err) == (count == 90)


def test_the_products_do_not_run_on_the_host():
    a, coo = (ours(scipys(form)) for form in ("csr", "coo"))
    report = str(rb.explain(with_sampled, a, coo, whole((5, 3)), whole((7, 3)), np.arange(2)))
    assert "sparse_matmul" in report and "sampled_matmul" in report and "host" not in report
