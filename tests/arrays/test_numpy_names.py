"""NumPy's names beyond the standard's. `test_namespace.py` has the same checks for the standard."""

import pickle
import re
import warnings
from functools import partial

import numpy as np
import pytest
from support.array_cases import evaluate
from support.devices import on, require
from support.exporting import assert_exports
from support.modes import assert_matches, compiled, eager, folded, sample

import rabbet as rb
from rabbet.base import dtypes
from rabbet.testing import check_grad

full = pytest.mark.full
# On a (3, 4) x and a (4, 4) y, in which the number of x's rows may be a named size.
ANY_ROWS = [
    "xp.array(x, ndmin=3), xp.array([x[0], y[0]], 'complex128'), xp.copy(x), xp.ravel(x)",
    "xp.concatenate([x, y]), xp.concatenate((x, x), 1, dtype='complex128'), xp.append(x, y[0])",
    "xp.transpose(x), xp.transpose(x[None], (1, 0, 2)), xp.swapaxes(x, 0, 1), xp.append(x, y, 0)",
    "xp.flipud(x), xp.fliplr(x), *[xp.rot90(x, k) for k in range(-1, 3)], xp.rot90(x, 1, (1, 0))",
    "xp.cumsum(x), xp.cumsum(x, 1), xp.cumprod(x, 0), xp.amax(x, 0), xp.amin(x)",
    "xp.dot(x, y), xp.dot(x[0], y[0]), xp.dot(x, 2), xp.dot(x, xp.stack([y, y])), xp.vdot(x, x)",
    "xp.outer(x, y[0]), xp.inner(x, y), xp.inner(x[0, 0], y), xp.kron(x, y), xp.kron(y[0], x)",
    "xp.diag(x), xp.diag(x, 1), xp.diag(x[:, 0]), xp.diag(x[0], 2), xp.diag(x[:, 1], -1)",
    "xp.diagonal(x, -1), xp.trace(x, 1), xp.identity(x.shape[0], x.dtype), xp.tri(3, 4, 1) * y[0]",
    "*xp.split(x, 2, 1), *xp.split(x, [1, -1, 9], axis=-1), *xp.array_split(x, 2)",
    "*xp.hsplit(x, [3]), *xp.hsplit(x[0], 2), *xp.vsplit(xp.concat([x, x]), 2)",
    "xp.hstack([x, x]), xp.hstack([x[0], 1]), xp.vstack([x, y[0]]), xp.dstack([x, x])",
    "xp.column_stack([x[:, 0], x]), *xp.atleast_1d(x[0, 0], x), *xp.atleast_2d(x[0, 0], x[0])",
    "*xp.atleast_3d(x[0, 0], x[0], x), xp.delete(x, 1, 1), xp.delete(y, slice(0, 9, 2))",
    "xp.delete(x, [True, False, False, True], 1), xp.delete(y, [], 0), xp.delete(y, [0, -1], 0)",
    "y[xp.triu_indices(4, 1)], y[xp.tril_indices(3, m=4)], *xp.unravel_index(x.argmax(), x.shape)",
    "xp.absolute(x), xp.power(x, 2), xp.around(x), xp.conjugate(x * 1), xp.arctan(x), xp.rint(x)",
    "xp.mod(x, 3), xp.arctan2(x, y[0]), xp.deg2rad(x), xp.degrees(x), xp.isposinf(x)",
    "xp.left_shift(x, 1), xp.right_shift(x, 1), xp.invert(x)",
    "xp.exp2(x), xp.sinc(x), xp.angle(x), xp.angle(x, deg=True), xp.nan_to_num(x)",
    "xp.fmax(x, y[0]), xp.fmin(x, 1), xp.select([x > 1, x > 0], [x, y[0]], 1)",
    "xp.isclose(x, y[0], 0.5), xp.isclose(x, 1, atol=0.7), xp.allclose(x, x), xp.allclose(x, y[0])",
    "xp.array_equal(x, x), xp.array_equal(x, y), xp.array_equal(x, x[::-1]), xp.array_equal(x, 1)",
    "xp.ptp(x, 0), xp.std(x, ddof=1), xp.var(x, 1, ddof=2), xp.average(x, 1, keepdims=True)",
    "*xp.average(x, 1, abs(y[0]) + 1, True), *xp.average(x, returned=True)",
    "xp.average(x, weights=abs(x) + 1), xp.average(x, (1, 0), abs(x.T) + 1, keepdims=True)",
    "xp.median(x), xp.median(x, 0), xp.median(x[None], (2, 0), keepdims=True), xp.nanmedian(x, 1)",
    "xp.quantile(x, 0.3), xp.quantile(x, [[0, 0.6, 1]], 0), xp.percentile(x, 7, 1, keepdims=True)",
    "*[xp.quantile(x, [0, 0.5], 1, method=m) for m in ('lower', 'higher', 'nearest', 'midpoint')]",
    "xp.nansum(x, 0), xp.nanmean(x, 1), xp.nanvar(x, ddof=1), xp.nanstd(x, 1), xp.nanmax(x, 0)",
    "xp.cov(x), xp.cov(x, rowvar=False, bias=True), xp.cov(x[0], y[0], ddof=0), xp.cov(x[0])",
    "xp.corrcoef(y + xp.eye(4)), xp.corrcoef(y[0] + xp.arange(4), xp.arange(4))",
    "xp.bincount(xp.argmax(x, 1), minlength=4), xp.bincount(xp.argmin(x, 1), x[:, 0], 5)",
    "*xp.histogram(x, 7), *xp.histogram(x, [-1, 0, 0.5, 3], weights=x), xp.digitize(x, [0, 1, 2])",
    "*xp.histogram(x, 4, (-2, 3), density=True), xp.digitize(x, [2, 1, 1, -1], right=True)",
    "xp.interp(x, xp.arange(-1, 3), y[0]), xp.interp(x, [-1, 0.5], y[0, :2], -7, 7)",
    "xp.interp(x, [2.5, -1, 0.25, 4.75], y[0], period=3), xp.polyval(y[0], x)",
    "xp.trapezoid(x, y[0]), xp.trapezoid(x, x[::-1], axis=0), xp.trapezoid(x, dx=2)",
    "xp.trapezoid(x), xp.logspace(0, 2, 4), xp.logspace(1, 3, 2, False, 2, x.dtype)",
    "*[xp.convolve(x[:, 0], y[0, :n], m) for n in (2, 4) for m in ('full', 'same', 'valid')]",
    "*[xp.correlate(x[:n, 0], y[0], m) for n in (2, 3) for m in ('full', 'same', 'valid')]",
    "xp.correlate(x.ravel(), y[0], 'same'), xp.linalg.norm(x[None]), xp.linalg.norm(x, 1, 1)",
    "xp.dot(x, ROW), xp.outer(ROW, x), xp.vstack([x, ROW]), xp.isclose(x, ROW), xp.cov(x, ROW)",
    "xp.convolve(x[0], ROW), xp.polyval(ROW, x), xp.average(x, 1, ROW), xp.trapezoid(x, ROW)",
    "xp.select([x > 0], [ROW], ROW), xp.fmax(x, ROW), xp.array_equal(x[0], ROW), xp.kron(ROW, x)",
    "xp.linalg.norm(x, 'fro'), xp.linalg.norm(x[None], xp.inf, (2, 1), True), xp.linalg.norm(x, 1)",
]
ANY_ROWS = [case.replace("ROW", "[1, 2, 4, 8]") for case in ANY_ROWS]
FACTORISING = [
    "*xp.linalg.lstsq(x.T + xp.eye(4, 3), y[0]), *xp.linalg.lstsq(x + xp.eye(3, 4), y[:3])",
    "xp.linalg.norm(x, 2), xp.linalg.cond(x + xp.eye(3, 4)), xp.linalg.cond(y + 3 * xp.eye(4), 1)",
]
EVERYTHING = ANY_ROWS + FACTORISING
OF_FLOATS = [case for case in EVERYTHING if "shift" not in case]


def operands(dtype, seed=0, rows=3):
    return sample((rows, 4), dtype, seed), sample((4, 4), dtype, seed + 1)


def numpys(expression, x, y):
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        warnings.simplefilter("error", np.exceptions.ComplexWarning)
        return evaluate(expression, np, x, y)


def runs():
    for dtype in sorted(dtype.name for dtype in dtypes.ALL - {dtypes.bfloat16}):
        for mode in eager, compiled, folded:
            quick = mode is eager and dtype in ("float32", "int32")
            yield pytest.param(mode, dtype, marks=() if quick else full)


@pytest.mark.parametrize("expression", EVERYTHING)
@pytest.mark.parametrize(("mode", "dtype"), list(runs()))
def test_functions_give_numpys_values_and_dtypes(mode, dtype, expression):
    x, y = operands(dtype)
    try:
        expected = numpys(expression, x, y)
    except (TypeError, np.exceptions.ComplexWarning):
        assert dtype != "float64" or expression not in OF_FLOATS
        return
    assert_matches(mode(partial(evaluate, expression, rb), x, y), expected, expression, 64)


@full
@pytest.mark.parametrize("expression", [case for case in ANY_ROWS if case in OF_FLOATS])
def test_one_program_serves_any_number_of_rows(expression):
    specs = rb.Spec(("n", 4), "float64"), rb.Spec((4, 4), "float64")
    program = rb.jit(partial(evaluate, expression, rb)).compile(*specs)
    for rows in 3, 6:  # With 4, NumPy takes the transposed weights of `average` as they lie.
        x, y = operands("float64", rows=rows)
        assert_matches(program(x, y), numpys(expression, x, y), expression, 64)


@pytest.mark.parametrize(
    "expression", [pytest.param(e, marks=full if n % 3 else ()) for n, e in enumerate(OF_FLOATS)]
)
def test_gradients_match_finite_differences(expression):
    def loss(x, y):
        results = [x, y, *[z for z in evaluate(expression, rb, x, y) if z.dtype.kind in "fc"]]
        return sum((z * sample(z.shape, z.dtype, n)).sum().real for n, z in enumerate(results))

    check_grad(loss, *map(rb.asarray, operands("float64")))


@full
@pytest.mark.parametrize("expression", OF_FLOATS)
def test_vmap_gives_what_a_loop_gives(expression):
    rows = [operands("float64", seed) for seed in (0, 2)]
    expected = [np.stack(each) for each in zip(*[numpys(expression, *row) for row in rows])]
    mapped = rb.vmap(partial(evaluate, expression, rb))
    assert_matches(eager(mapped, *map(np.stack, zip(*rows))), expected, expression, 64)


@full
@pytest.mark.parametrize(
    "expression", [e for e in ANY_ROWS if e in OF_FLOATS and "complex" not in e]
)
def test_functions_export_to_onnx(expression, tmp_path):
    specs = rb.Spec((3, 4), "float32"), rb.Spec((4, 4), "float32")
    assert_exports(tmp_path, partial(evaluate, expression, rb), *specs, sizes=[{}], back=False)


@full
@pytest.mark.parametrize("expression", OF_FLOATS)
def test_functions_work_on_a_device(expression):
    x, y = operands("float64")
    making = r"(xp\.(?:eye|arange|tri|tri[lu]_indices)\([^)]*)\)"
    placed = re.sub(making, r"\1, device='opencl')", expression)
    found = evaluate(placed, rb, *on(require("opencl"), x, y))
    assert_matches(found, numpys(expression, x, y), expression, 64)


@pytest.mark.parametrize("mode", [eager, pytest.param(compiled, marks=full)])
@pytest.mark.parametrize(
    "expression",
    [
        "xp.median(x, 1), xp.nanmedian(x, 1), xp.median(x[:, :0], 1), xp.quantile(x, [0, 0.4], 1)",
        "xp.nanquantile(x, [0.2, 0.5], 1), xp.nanpercentile(x, 99, 1, method='lower')",
        "xp.nansum(x, 1), xp.nanmean(x, 1), xp.nanmax(x, 1), xp.nanmin(x, 1)",
        "xp.nanstd(y, 1, ddof=2), xp.nanvar(y, 0)",
        "xp.fmax(x, x.T), xp.fmin(x, x.T), xp.isposinf(x), xp.isneginf(x), xp.sinc(x)",
        "xp.nan_to_num(x), xp.nan_to_num(x, nan=1, posinf=2, neginf=3), xp.nan_to_num(y * 1j)",
        "xp.isclose(x, x.T), xp.isclose(x, x, equal_nan=True), xp.array_equal(x, x, True)",
        "xp.interp(x, [0, 1, 1, 2], x[3]), xp.interp(xp.arange(7) / 2, xp.arange(4), x[2])",
        "xp.histogram(x, [0, 1, 2])[0], *xp.histogram(x[3, :1], 2), xp.digitize(x, [0, 2])",
        "xp.convolve(x[3], x[2]), xp.convolve(x[3], x[0], 'same'), *xp.histogram(x[:0])",
    ],
)
def test_nans_and_infinities_mean_what_they_do_in_numpy(expression, mode):
    nan, inf = np.nan, np.inf
    x = np.array([[2, nan, 0, 5], [nan] * 4, [inf, inf, 1, -inf], [0.5, 1, 2, 2]])
    y = np.where(np.isinf(x), nan, x)
    assert_matches(mode(partial(evaluate, expression, rb), x, y), numpys(expression, x, y), ulps=8)


@pytest.mark.parametrize(
    "expression",
    [
        "xp.unique(x), *xp.unique(x, True, True, True), *xp.unique(x, return_counts=True, axis=0)",
        "xp.unique(y), xp.unique(y, equal_nan=False), xp.argwhere(x), xp.argwhere(x[0, 0])",
        "xp.flatnonzero(x), xp.bincount(x[0]), xp.bincount(x[0], None, 2), xp.bincount(x[0, :0])",
    ],
)
def test_shapes_that_depend_on_data_work_eagerly(expression):
    x, y = np.array([[3, 0, 3], [1, 0, 2], [3, 0, 3]]), np.array([np.nan, 1, np.nan])
    assert_matches(eager(partial(evaluate, expression, rb), x, y), numpys(expression, x, y))


@pytest.mark.parametrize("mode", [eager, pytest.param(compiled, marks=full)])
@pytest.mark.parametrize(
    ("expression", "error", "words"),
    [
        ("xp.split(x, 2)", ValueError, "array_split"),
        ("xp.array_split(x, 0)", ValueError, "number of sections"),
        ("xp.diag(x[None])", ValueError, r"\(1, 3, 4\)"),
        ("xp.quantile(x, 1 + abs(y))", ValueError, "from 0 to 1"),
        ("xp.percentile(x, 5, method='hazen')", ValueError, "one of linear"),
        ("xp.quantile(x[:0], 0.5)", ValueError, "no elements"),
        ("xp.average(x, 0, y[0])", ValueError, r"weights of shape \(4,\)"),
        ("xp.average(x, weights=0 * x)", ValueError, "sum to zero"),
        ("xp.bincount(x[0], minlength=3)", TypeError, "integers"),
        ("xp.bincount(x.argmax(0) - 9, minlength=3)", ValueError, "negative"),
        ("xp.histogram(x / 0)", ValueError, "finite"),
        ("xp.histogram(x, 'auto')", TypeError, "bins must be an integer"),
        ("xp.interp(x, -xp.sort(y[0]), y[0])", ValueError, "must not fall"),
        ("xp.interp(x, y[0], x[:, 0])", ValueError, "one length"),
        ("xp.digitize(x, [0, 2, 1])", ValueError, "only rise or only fall"),
        ("xp.unravel_index(x.argmax() + 12, x.shape)", ValueError, "out of range"),
        ("xp.select([x], [x])", TypeError, "must be bool"),
        ("xp.convolve(x, y)", ValueError, "two vectors"),
        ("xp.linalg.norm(x[None], 1)", ValueError, "one axis or two"),
        ("xp.std(x, correction=1, ddof=1)", ValueError, "only one"),
    ],
)
def test_bad_input_is_refused_with_the_cause(mode, expression, error, words):
    with pytest.raises(error, match=words):
        mode(partial(evaluate, expression, rb), *operands("float64"))


def test_singular_matrices_have_numpys_least_squares_and_condition():
    expression = "*xp.linalg.lstsq(x, y, -1), xp.linalg.cond(x), xp.linalg.cond(0 * x, -2)"
    x, y = np.diag([2.0, 0]), np.array([1.0, 2])
    assert_matches(eager(partial(evaluate, expression, rb), x, y), numpys(expression, x, y))


def test_gradients_near_zero():
    x = np.array([0, 1e-5, 1e-3], np.float32)
    slopes = rb.grad(lambda x: rb.sinc(x).sum())(x)
    np.testing.assert_allclose(slopes, -(np.pi**2) * x / 3, rtol=1e-5)
    assert rb.grad(lambda x: rb.angle(x * 1j))(0.0) == 0


def test_a_compiled_bincount_needs_its_length_and_loses_no_number():
    with pytest.raises(rb.TraceError, match="minlength"):
        rb.jit(rb.bincount)(np.array([0, 2]))
    count = rb.jit(lambda x: rb.bincount(x, minlength=3))
    assert count(np.array([0, 2, 2])).tolist() == [1, 0, 2]
    with pytest.raises(ValueError, match="not below minlength"):
        count(np.array([0, 2, 3]))


def test_array_copies_and_a_write_to_a_split_part_is_not_lost():
    x = rb.zeros(4)
    rb.array(x)[0], (first, _) = 1, rb.split(x, 2)
    assert not x.any() and rb.array(x, copy=None) is x
    assert (rb.shape([[1, 2]]), rb.ndim(1), rb.size(x), rb.size([[1, 2]], 0)) == ((1, 2), 0, 4, 1)
    with pytest.raises(rb.StateError, match="slice"):
        first[0] = 1


def test_the_function_array_leaves_pickles_that_name_the_former_module_working():
    assert pickle.loads(b"crabbet.array.core\nArray\n.") is rb.Array
    assert pickle.loads(b"crabbet.array\nzeros\n.") is rb.zeros
    assert pickle.loads(b"crabbet.array.interchange\nfrom_dlpack\n.") is rb.from_dlpack
    assert pickle.loads(pickle.dumps(rb.array)) is rb.array and rb.array([1]).tolist() == [1]
