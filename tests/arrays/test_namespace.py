"""Each function against NumPy: values and dtypes, gradients, batching and named sizes."""

import warnings
from functools import partial

import numpy as np
import pytest
from support.array_cases import ARITHMETIC, FACTORISING, MOVING, evaluate
from support.modes import MODES, assert_matches, compiled, eager, sample

import rabbet as rb
from rabbet.base import dtypes
from rabbet.testing import check_grad

GROUPS = {"moving": (MOVING, 0), "arithmetic": (ARITHMETIC, 32), "factorising": (FACTORISING, 999)}
EVERYTHING = MOVING + ARITHMETIC + FACTORISING
NUMPY_DTYPES = sorted(dtype.name for dtype in dtypes.ALL - {dtypes.bfloat16})


def operands(dtype, seed=0):
    return sample((3, 4), dtype, seed), sample((4, 4), dtype, seed + 1)


def numpy_answers(expressions, x, y):
    """Of the expressions that NumPy takes for this dtype."""
    answers = {}
    for expression in expressions:
        if x.dtype == bool and "'odd'" in expression:
            continue  # It subtracts, which bools do not.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)
            warnings.simplefilter("error", np.exceptions.ComplexWarning)
            try:
                answers[expression] = evaluate(expression, np, x, y)
            except (TypeError, np.linalg.LinAlgError, np.exceptions.ComplexWarning):
                assert x.dtype != np.float64
    return answers


def runs():
    for dtype in NUMPY_DTYPES:
        for mode in MODES:
            quick = mode is eager or (mode is compiled and dtype in ("float32", "int8"))
            yield pytest.param(mode, dtype, marks=() if quick else pytest.mark.full)


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize(("mode", "dtype"), list(runs()))
def test_functions_give_numpys_values_and_dtypes(group, mode, dtype):
    (expressions, ulps), (x, y) = GROUPS[group], operands(dtype)
    expected = numpy_answers(expressions, x, y)
    actual = mode(lambda x, y: {e: evaluate(e, rb, x, y) for e in expected}, x, y)
    for expression, answer in expected.items():
        assert_matches(actual[expression], answer, expression, ulps)


@pytest.mark.parametrize("expression", EVERYTHING)
def test_bfloat16_gives_the_dtypes_that_float16_does(expression):
    def dtypes_for(dtype):
        results = eager(partial(evaluate, expression, rb), *operands(dtype))
        return ["half" if x.dtype == dtype else x.dtype.name for x in results]

    assert dtypes_for(rb.bfloat16) == dtypes_for(rb.float16)


def inexact_results(expression, x, y):
    return [z for z in evaluate(expression, rb, x, y) if z.dtype in dtypes.INEXACT]


@pytest.mark.parametrize("order", [1, pytest.param(2, marks=pytest.mark.full)])
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("expression", EVERYTHING)
def test_gradients_match_finite_differences(expression, dtype, order):
    def loss(x, y):
        total = rb.sum(x * x) + rb.sum(y * y)
        for place, z in enumerate(inexact_results(expression, x, y)):
            total = total + rb.sum(z * sample(z.shape, z.dtype, place))
        return rb.real(total)

    check_grad(loss, *map(rb.asarray, operands(dtype)), order=order)


@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0)], ids=str)
@pytest.mark.parametrize("expression", EVERYTHING)
def test_vmap_gives_what_a_loop_gives(expression, axes):
    function = partial(evaluate, expression, rb)
    rows = [
        [operands("float64", 2 * row * (axis == 0))[place] for place, axis in enumerate(axes)]
        for row in range(2)
    ]
    mapped = [
        np.stack(column) if axis == 0 else column[0] for column, axis in zip(zip(*rows), axes)
    ]
    expected = [np.stack(results) for results in zip(*[eager(function, *row) for row in rows])]
    assert_matches(eager(rb.vmap(function, axes), *mapped), expected, expression, 999)


@pytest.mark.parametrize("expression", EVERYTHING)
def test_eval_shape_gives_the_types_of_the_results(expression):
    function, arrays = partial(evaluate, expression, rb), operands("float32")
    specs = rb.eval_shape(function, *[rb.Spec(x.shape, x.dtype) for x in arrays])
    assert [(s.shape, s.dtype) for s in specs] == [
        (x.shape, x.dtype) for x in eager(function, *arrays)
    ]


def test_the_namespace_describes_itself():
    x, info = rb.ones(2), rb.__array_namespace_info__()
    assert x.__array_namespace__() is x.__array_namespace__(api_version="2025.12") is rb
    assert rb.__array_api_version__ == "2025.12"
    assert info.default_device() == x.device == "cpu" == info.devices()[0]
    assert info.default_dtypes()["real floating"] == x.dtype
    assert list(info.dtypes(kind="real floating")) == ["float32", "float64"]
    with pytest.raises(ValueError, match="1999"):
        x.__array_namespace__(api_version="1999.12")


@pytest.mark.parametrize("dtype", [*NUMPY_DTYPES, "bfloat16"])
def test_shapes_that_depend_on_data_work_eagerly(dtype):
    data = sample((4, 5), "int8").astype(dtype)
    x, wide = rb.asarray(data), data.astype("float32" if dtype == "bfloat16" else dtype)
    values, *indices = np.unique_all(wide)
    assert_matches(tuple(rb.unique_all(x)), (values.astype(dtype), *indices))
    assert_matches(rb.unique_counts(x).counts, indices[2])
    assert_matches(rb.unique_inverse(x).inverse_indices, indices[1])
    assert_matches((rb.nonzero(x), x[x > 0]), (np.nonzero(wide), data[wide > 0]))


@pytest.mark.parametrize(
    "function", [rb.nonzero, rb.unique_values, rb.unique_all, lambda x: x[x > 0]]
)
def test_shapes_that_depend_on_data_name_a_remedy_under_jit(function):
    with pytest.raises(rb.TraceError, match=r"depends on.*rb\.where"):
        rb.jit(function)(rb.ones(3))


def test_gradients_flow_through_masks_and_unique_values():
    x = rb.asarray([3.0, -1.0, 3.0, 2.0])
    assert rb.grad(lambda x: x[x > 0].sum())(x).tolist() == [1, 0, 1, 1]
    assert rb.grad(lambda x: rb.unique_values(x).sum())(x).tolist() == [1, 1, 0, 1]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_sorting_is_stable_both_ways_with_nan_greatest(dtype):
    x = rb.asarray([0.0, np.nan, -0.0, 1.0, -np.inf, 1.0], dtype)
    assert rb.argsort(x).tolist() == [4, 0, 2, 3, 5, 1]
    assert rb.argsort(x, descending=True).tolist() == [1, 3, 5, 0, 2, 4]
    assert_matches(rb.sort(x, descending=True), np.asarray(x)[[1, 3, 5, 0, 2, 4]])
    assert rb.isin(x, x).tolist() == [True, False, True, True, True, True]


def test_isin_is_exact_for_any_integers():
    large = rb.asarray([2**63 - 1, 2**64 - 1], rb.uint64)
    assert rb.isin(large, rb.asarray([2**63 - 2, -1])).tolist() == [False, False]
    assert rb.isin(large, rb.asarray([2**63 - 1])).tolist() == [True, False]
    assert not rb.isin(300, rb.asarray([44], rb.uint8))


@pytest.mark.parametrize(
    ("expression", "error", "words"),
    [
        ("x + y", ValueError, r"\(3, 4\) and \(4, 4\)"),
        ("y @ x", ValueError, "4 columns.*3 rows"),
        ("x.reshape(5, -1)", ValueError, r"\(3, 4\)"),
        ("x.reshape(-2, 4)", ValueError, "at least -1"),
        ("x.reshape(2.0, 6)", TypeError, "size in shape"),
        ("x.sum(2)", IndexError, "axis 2"),
        ("x.sum(0.0)", TypeError, "axis"),
        ("x[:0].max(0)", ValueError, "no elements"),
        ("x & y[0]", TypeError, "float64 and float64"),
        ("xp.zeros(-1)", ValueError, "shape"),
        ("xp.zeros(2, 'U3')", TypeError, "not a dtype"),
        ("xp.asarray([[1], [1, 2]])", ValueError, "cannot make an array"),
        ("xp.asarray('12')", TypeError, "must hold numbers"),
        ("xp.stack([x, y])", ValueError, "differ"),
        ("xp.pad(x, -1)", ValueError, "pad_width"),
        ("xp.pad(x, 1.5)", TypeError, "pad_width"),
        ("xp.pad(x, (1, 2, 3))", ValueError, "pad_width"),
        ("xp.pad(x, 1, 'edge', constant_values=1)", ValueError, "constant_values"),
        ("xp.pad(x[:0], 1, 'wrap')", ValueError, "axis 0"),
        ("xp.einsum('ij,ik', x, y)", ValueError, "'i' has sizes 3 and 4"),
        ("xp.einsum('ii', x[:1])", ValueError, "'i' has sizes 1 and 4"),
        ("xp.einsum('ijk', x)", ValueError, r"\(3, 4\)"),
        ("xp.einsum('ij->k', x)", ValueError, "operands' labels"),
        ("xp.linalg.inv(x)", ValueError, r"square.*\(3, 4\)"),
        ("xp.linalg.solve(y, x)", ValueError, "4 rows"),
        ("xp.linalg.inv(y * 0)", np.linalg.LinAlgError, "Singular"),
        ("xp.linalg.cholesky(-y @ y.T)", np.linalg.LinAlgError, "positive definite"),
        ("xp.fft.fft(x, n=0)", ValueError, "length n"),
        ("xp.fft.rfft(x + 1j)", TypeError, "complex128"),
        ("xp.astype(x * 0, xp.int8) ** -1", ValueError, "negative"),
    ],
)
@pytest.mark.parametrize("mode", [eager, compiled])
def test_bad_input_raises_numpys_kind_of_error_with_the_cause(mode, expression, error, words):
    with pytest.raises(error, match=words):
        mode(partial(evaluate, expression, rb), *operands("float64"))
