"""The rules for numbers: faults that array libraries have had, and others of the same kinds."""

import itertools
import operator
import warnings

import numpy as np
import pytest
from support.modes import MODES, assert_matches, compiled, eager, sample
from support.number_rows import ROWS, b, f32, f64, i32, i64, u8

import rabbet as rb
from rabbet import nn
from rabbet.base import dtypes

inf, nan = np.inf, np.nan
pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("row", ROWS)
def test_one_program_gives_one_answer(mode, row):
    function, *operands, expected = ROWS[row]
    assert_matches(mode(function, *operands), expected)


@pytest.mark.parametrize("mode", MODES)
def test_an_index_out_of_range_raises(mode):
    with pytest.raises(IndexError):
        mode(operator.getitem, f32(1, 2, 3), i32(5))


def test_byte_order_does_not_fool_a_function_that_is_already_compiled():
    function = rb.jit(lambda x: x + 1)
    function(i32(0, 0))
    assert_matches(function(np.array([1, 258], ">i4")), i32(2, 259))


@pytest.mark.parametrize("transform", [lambda f: f, rb.jit])
def test_a_read_only_source_is_unchanged(transform):
    def increment(a):
        t = rb.asarray(a)
        t += 1
        return t

    source = f32(1, 2)
    source.flags.writeable = False
    assert_matches(transform(increment)(source), f32(2, 3))
    assert source.tolist() == [1, 2]


@pytest.mark.parametrize("transform", [lambda f, **_: f, rb.jit])
def test_equal_static_values_of_different_types_stay_apart(transform):
    function = transform(lambda x, k: x + k[0], static_argnums=1)
    results = [function(rb.asarray([True]), k) for k in [(1,), (1.0,), (True,)]]
    assert_matches(results, [i64(2), f64(2), b(True)])


@pytest.mark.parametrize(
    ("operation", "ufunc"),
    [
        (operator.add, np.add),
        (operator.truediv, np.divide),
        (operator.floordiv, np.floor_divide),
        (operator.pow, np.pow),
        (operator.lt, np.less),
    ],
)
def test_promotion_is_numpys_eagerly_and_traced(operation, ufunc):
    arrays = [np.ones(2, dtype) for dtype in dtypes.ALL - {rb.bfloat16}]
    for x, y in itertools.product(arrays, [*arrays, True, 2, 2.0, 2j, np.int16(2), np.float32(2)]):
        for order in (1, -1):
            try:
                expected = ufunc(*(x, y)[::order])
            except TypeError:
                with pytest.raises(TypeError):
                    operation(*(rb.asarray(x), y)[::order])
                continue
            other = rb.asarray(y) if isinstance(y, np.ndarray) else y
            assert_matches(operation(*(rb.asarray(x), other)[::order]), expected, ulps=4)
            traced = rb.eval_shape(lambda x, y=y, o=order: operation(*(x, y)[::o]), x)
            assert traced.dtype == expected.dtype, (x.dtype, y, order)


UFUNCS = [
    name
    for name in rb.__all__
    if isinstance(getattr(np, name, None), np.ufunc) and not getattr(np, name).signature
]


@pytest.mark.parametrize("name", UFUNCS)
def test_elementwise_functions_take_every_dtype_that_numpy_does(name):
    ufunc, function = getattr(np, name), getattr(rb, name)
    for dtype in dtypes.ALL - {rb.bfloat16}:
        operands = [sample(9, dtype), abs(sample(9, dtype, 1)).astype(dtype)][: ufunc.nin]
        operands[0][operands[0] == 0] = 1
        try:
            with np.errstate(all="ignore"):
                expected = ufunc(*operands)
        except TypeError:
            with pytest.raises(TypeError, match=dtype.name):
                function(*operands)
            continue
        assert_matches(function(*operands), expected, dtype.name, ulps=8)
        assert_matches(eager(function, *operands), expected, dtype.name, ulps=8)


@pytest.mark.parametrize("mode", [eager, compiled])
@pytest.mark.parametrize(
    "function", [lambda x: x + 300, lambda x: x.at[0].set(-1), lambda x: rb.full(2, 256, x.dtype)]
)
def test_a_python_integer_that_does_not_fit_raises(mode, function):
    with pytest.raises(OverflowError, match="uint8"):
        mode(function, u8(1))


@pytest.mark.parametrize("transform", [lambda f: f, rb.jit])
def test_a_python_complex_number_is_never_stored_as_its_real_part(transform):
    with pytest.raises(TypeError, match="complex number"):
        transform(lambda x, number: x.at[0].set(number))(rb.ones(2), 1j)


def thirds(x):
    return rb.zeros((rb.astype(rb.ceil(rb.asarray(x.shape[0] / 3)), rb.int64), 2))


def test_folded_ceil_keeps_its_integer_dtype():
    assert rb.eval_shape(thirds, rb.Spec((10,), rb.float32)).shape == (4, 2)
    assert rb.jit(thirds)(rb.ones(10)).shape == thirds(rb.ones(10)).shape == (4, 2)


@pytest.mark.parametrize("mode", [eager, compiled])
@pytest.mark.parametrize("rows", [8_778_628_325_632, 2**62])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, rows: rb.zeros((rows, 2)),
        lambda x, rows: rb.broadcast_to(x, (rows, 2)) + 1,
        lambda x, rows: rb.tile(x, (rows, 1)) * 2,
    ],
)
def test_an_impossible_allocation_raises_with_the_shape_and_the_bytes(mode, rows, function):
    with pytest.raises(MemoryError, match=f"{16 * rows:,} bytes.*{rows}, (1, )?2"):
        mode(lambda x: function(x, rows), f64(1, 2))


@pytest.mark.parametrize("transform", [lambda f: f, rb.grad])
def test_float64_that_creeps_into_a_model_warns_once_with_the_line(transform):
    def loss(layer):
        h = rb.tanh(layer(rb.ones((1, 2), rb.float32)))
        return (h + rb.zeros(2)).sum() + (h * rb.ones(2)).sum()

    with pytest.warns(rb.RabbetWarning, match="float32 .* float64") as caught:
        rb.jit(transform(loss))(nn.Linear(2, 2))
    assert [(w.filename, w.lineno) for w in caught] == [
        (__file__, loss.__code__.co_firstlineno + 2)
    ]


def test_widening_on_purpose_or_away_from_parameters_is_silent():
    layer = nn.Linear(2, 2)
    function = rb.jit(lambda x: (layer(x).astype(rb.float64) + rb.zeros(2), x + rb.zeros(2)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(rb.ones((1, 2), rb.float32))
    assert not caught


@pytest.mark.parametrize("mode", [lambda f: f, rb.jit], ids=["eager", "jit"])
def test_the_float16_after_one_zero_toward_the_other_is_the_other(mode):
    zeros = rb.asarray([0.0, -0.0], rb.float16)
    assert rb.signbit(mode(rb.nextafter)(zeros, -zeros)).tolist() == [True, False]
