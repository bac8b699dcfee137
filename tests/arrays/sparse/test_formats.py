"""Sparse arrays against SciPy's."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from support.edges import DTYPES
from support.sparse import FORMATS, assert_same, dense, ours, scipys, whole

import rabbet as rb
from rabbet import sparse
from rabbet.base import dtypes

every_format = pytest.mark.parametrize("form", FORMATS)
OPERATIONS = [
    lambda a, x, y, rows: a @ x,
    lambda a, x, y, rows: y @ a,
    lambda a, x, y, rows: a @ x[:, 0],
    lambda a, x, y, rows: a.T @ y[0],
    lambda a, x, y, rows: a.T,
    lambda a, x, y, rows: a.sum(0),
    lambda a, x, y, rows: a.sum(-1),
    lambda a, x, y, rows: a.sum(),
    lambda a, x, y, rows: a * 3,
    lambda a, x, y, rows: a * x[:, 0],
    lambda a, x, y, rows: a.multiply(y[0][:, None]),
    lambda a, x, y, rows: a + a.tocoo(),
    lambda a, x, y, rows: a + x[:, 0],
    lambda a, x, y, rows: a.tocsr()[rows],
    lambda a, x, y, rows: a.tocsr()[rows] @ x,
    lambda a, x, y, rows: a.tocsr()[rows].T @ y.T[rows],
    lambda a, x, y, rows: a.tocsr()[1:][::-2].sum(1),
    lambda a, x, y, rows: a.tocsc()[:, 1:],
    lambda a, x, y, rows: a.tocoo().tocsc(),
]


def check_operations(form, dtype, shape, count, transform=lambda f: f, chosen=OPERATIONS):
    """SciPy has no half types, and float32 holds these results exactly."""
    wide = dtypes.accumulator(np.dtype(dtype))
    a = scipys(form, shape, count, wide)
    x, y = whole((shape[1], 3), wide), whole((2, shape[0]), wide)
    rows = np.array([2, -1, 0, 2, 1] if shape[0] > 2 else [], int)
    given = ours(a).astype(dtype), rb.asarray(x, dtype), rb.asarray(y, dtype), rb.asarray(rows)
    results = transform(lambda *given: [f(*given) for f in chosen])(*given)
    for f, result in zip(chosen, results):
        if wide != dtype:
            assert result.dtype == dtype
            result = result.astype(wide)
        assert_same(result, f(a.copy(), x, y, rows))


@pytest.mark.full
@pytest.mark.parametrize("transform", [lambda f: f, rb.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("dtype", [d for d in DTYPES if d != rb.bool], ids=str)
@every_format
def test_every_dtype_agrees_with_scipy(form, dtype, transform):
    for shape, count in [((7, 5), 12), ((7, 5), 0), ((0, 5), 0), ((7, 0), 0), ((2, 2), 4)]:
        check_operations(form, dtype, shape, count, transform)


@every_format
@pytest.mark.parametrize(("shape", "count"), [((7, 5), 12), ((7, 5), 0), ((0, 5), 0)])
def test_operations_agree_with_scipy_with_duplicates_empty_rows_and_no_values(form, shape, count):
    with rb.config.override(backend="interpreter"):
        check_operations(form, rb.float64, shape, count)


def test_a_program_gives_what_scipy_does_for_indices_that_it_is_passed():
    check_operations("coo", rb.float32, (7, 5), 12, rb.jit)


@every_format
def test_bools_are_joined_by_or(form):
    a, x = scipys(form, dtype=bool), whole((5, 3), bool)
    with rb.config.override(backend="interpreter"):
        assert_same(ours(a) @ x, a @ x)
        assert_same(ours(a) + ours(a), a + a)
        assert_same(ours(a) @ x.astype("float32"), a @ x.astype("float32"))
        a.sum_duplicates()
        assert_same(ours(a).sum(0), a.sum(0))


@every_format
def test_dtypes_promote_as_scipys_do(form):
    a, x = scipys(form, dtype="int8"), whole((5, 2), "float32")
    small = scipys(form, dtype="uint8", seed=3)
    with rb.config.override(backend="interpreter"):
        assert_same(ours(a) @ x, a @ x)
        assert_same(ours(a) - ours(small), a - small)
        assert_same(ours(a) - small, a - small)
        assert_same(x[:, 0] - ours(a), x[:, 0] - a)
        assert_same(-ours(a) / 4, -a.astype(float) / 4)
        assert_same(sum([ours(a), ours(a)]), a + a)
        np.testing.assert_allclose(ours(a).mean(1), a.mean(1), strict=True)


@pytest.mark.parametrize("target", FORMATS)
@every_format
def test_conversions_store_what_scipys_store(form, target):
    a = scipys(form)
    for source in (a, a.toarray(), a.todok(), scipy.sparse.csr_matrix(a), a.shape):
        made = getattr(sparse, f"{target}_array")(source).to_scipy()
        wanted = getattr(scipy.sparse, f"{target}_array")(source)
        assert (made.format, made.nnz) == (target, wanted.nnz)
        assert_same(made.toarray(), wanted.toarray())
    made, wanted = ours(a), a.copy()
    made.sum_duplicates(), wanted.sum_duplicates()
    for part in ("data", "row", "col") if form == "coo" else ("data", "indices", "indptr"):
        np.testing.assert_array_equal(getattr(made, part), getattr(wanted, part), strict=True)


def test_a_long_float32_line_is_summed_without_drift():
    count = 200_000
    a = sparse.coo_array((np.full(count, 0.1, "float32"), np.zeros((2, count), int)))
    with rb.config.override(backend="interpreter"):
        assert_same(a.sum(0), np.float32([count * float(np.float32(0.1))]))


def test_the_shape_is_found_from_the_indices():
    assert sparse.coo_array(([1, 2], ([0, 3], [5, 1]))).shape == (4, 6)
    assert sparse.csc_array(([1, 2], [4, 1], [0, 0, 2])).shape == (5, 2)
    assert sparse.csr_array(([], ([], [])), shape=(2, 3)).nnz == 0


@every_format
def test_an_identity_matrix_has_ones_on_its_diagonal(form):
    for shape in [(3, 3), (2, 4), (4, 2)]:
        assert_same(sparse.eye_array(*shape, format=form).toarray(), np.eye(*shape))


@every_format
def test_a_sampled_product_is_the_dense_one_at_the_stored_places(form):
    s, a, b = scipys(form), whole((7, 3)), whole((3, 5))
    with rb.config.override(backend="interpreter"):
        result = sparse.sampled_matmul(ours(s), a, b)
    assert (result.format, result.nnz) == (form, s.nnz)
    assert_same(result, s * (a @ b))


def test_stacks_of_matrices_multiply_on_either_side():
    a, x, y = scipys("csr"), whole((2, 3, 5, 4)), whole((2, 3, 7))
    with rb.config.override(backend="interpreter"):
        assert_same(ours(a) @ x, a.toarray() @ x)
        assert_same(y @ ours(a), y @ a.toarray())


@every_format
def test_rows_and_columns_are_selected_by_slices_masks_and_integers(form):
    a = scipys(form)
    for key in [np.s_[2:5], np.s_[::-1, 1:3], np.arange(7) % 2 == 0, np.s_[:, [3, 3, 0]], [], ...]:
        assert_same(ours(a)[key].toarray(), a.toarray()[key])


@pytest.mark.parametrize(
    ("parts", "error", "words"),
    [
        (([1], ([2], [0])), IndexError, "row index 2 is out of range"),
        (([1], ([0], [-1])), IndexError, "column index -1 is out of range"),
        (([1], ([0], [2**32])), IndexError, "column index 4294967296"),
        (([1], np.uint64([2**63]), [0, 1, 1]), IndexError, "index 9223372036854775808"),
        (([1], [3], [0, 1, 1]), IndexError, "column index 3 is out of range"),
        (([1], [0], [0, 2, 1]), ValueError, "never decrease"),
        (([1], [0], [1, 1, 1]), ValueError, "begin with 0"),
        (([1], [0], [0, 1, 2]), ValueError, "end with the number of values"),
        (([1], [0], [0, 1]), ValueError, r"indptr of shape \(3,\)"),
        (([1, 2], [0], [0, 1, 1]), ValueError, "2 values in data, but 1 in indices"),
        (([1], ([0.0], [0])), TypeError, "row must be integers"),
        (([[1]], ([0], [0])), ValueError, "one axis"),
        (([1], [0], [0], [0]), TypeError, "csr_array takes"),
        (np.ones(3), ValueError, "two axes"),
        (np.ones((3, 3)), ValueError, "shape is"),
    ],
)
def test_bad_parts_are_refused_when_the_array_is_made(parts, error, words):
    with pytest.raises(error, match=words):
        sparse.csr_array(parts, shape=(2, 3))


@pytest.mark.parametrize(
    ("use", "error", "words"),
    [
        (lambda a: a @ np.ones(7), ValueError, r"\(7, 5\) and \(7,\) do not fit"),
        (lambda a: a @ a.T, TypeError, "two sparse"),
        (lambda a: a * np.ones(7), ValueError, "does not broadcast"),
        (lambda a: a + 1, TypeError, "would fill it"),
        (lambda a: a + a.T, ValueError, "cannot be added"),
        (lambda a: a == 0, TypeError, "not compared"),
        (lambda a: a[[7]], IndexError, "row index 7"),
        (lambda a: a[0], IndexError, "keeps two axes"),
        (lambda a: a[[0], [1]], IndexError, "For both"),
        (lambda a: a.with_data([1.0]), ValueError, "stores 12 values"),
        (rb.exp, TypeError, "toarray"),
    ],
)
def test_misuse_is_named(use, error, words):
    with pytest.raises(error, match=words):
        use(ours(scipys("csr")))


def test_indices_that_are_changed_later_are_checked_again():
    a = ours(scipys("csr"))
    with pytest.raises(IndexError, match="out of range"):
        rb.tree.map(lambda x: x * 2, a).toarray()
    other = a * 1
    a.indices[0] = 5
    with pytest.raises(IndexError, match="column index 5"):
        a @ np.ones(5)
    assert_same(other, scipys("csr"))


def test_a_write_to_data_changes_that_array_and_no_other():
    source, values = scipys("csr"), rb.ones(12)
    a = ours(source)
    others = a.T.T, a.copy(), a.tocsr(), a.tocoo(), a[:], copy.copy(a), copy.deepcopy(a)
    ones = a.with_data(values)
    a.data *= 2
    values[0] = 7
    assert_same(a, source * 2)
    assert ones.data.tolist() == [1] * 12
    for other in others:
        assert_same(other, source)


@every_format
def test_it_is_pickled(form):
    a = scipys(form)
    again = pickle.loads(pickle.dumps(ours(a)))
    assert (again.format, again.nnz) == (form, a.nnz)
    assert_same(again, a)


def test_memory_follows_the_stored_values():
    side = 10**6  # The dense matrix would take 8 TB.
    row, col = np.random.default_rng(0).integers(0, side, (2, 1000))
    tracemalloc.start()
    with rb.config.override(backend="interpreter"):
        a = sparse.coo_array((np.ones(1000), (row, col)), (side, side)).tocsr()
        total = ((a + a.T)[row[:1]] @ np.ones(side)).sum()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == (row == row[0]).sum() + (col == row[0]).sum() and peak < 100 * side
    vast = sparse.coo_array(([1, 2], ([2**40, 2**40], [3, 3])), (2**41, 2**41))
    assert (vast.T * 2).sum() == 6 and dense(vast.T.col).tolist() == [2**40] * 2


@pytest.mark.parametrize("form", ["csr", "coo"])
def test_a_sum_takes_no_memory_for_the_axis_that_it_removes(form):
    wide = sparse.coo_array(([1.0, 2.0, 4.0], ([0, 2, 2], [5, 2**40, 7])), (3, 2**41))
    a = getattr(wide, f"to{form}")()
    assert a.sum(axis=1).tolist() == a.T.sum(axis=0).tolist() == [1, 0, 6]
