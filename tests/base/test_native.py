import struct

import numpy as np
import pytest

import rabbet as rb
from rabbet.base import dtypes, native


@pytest.mark.parametrize("dtype", sorted(dtypes.INTEGER, key=str), ids=str)
def test_an_integer_type_takes_its_whole_range_and_no_more(dtype):
    limits = np.iinfo(dtype)
    for number in (limits.min, limits.max):
        assert native.c_value(number, dtype, "n").tobytes() == dtype.type(number).tobytes()
    for number in (limits.min - 1, limits.max + 1, 10**5000):
        with pytest.raises(OverflowError, match=f"count is .* {dtype}"):
            native.c_value(number, dtype, "count")


@pytest.mark.parametrize("three", [np.int64(3), np.uint8(3), np.array(3), rb.asarray(3)])
def test_numpy_scalars_become_the_declared_type(three):
    assert native.c_value(three, native.INT, "n").tobytes() == struct.pack("i", 3)
    assert native.c_value(three, dtypes.float64, "n").tobytes() == struct.pack("d", 3)


def test_a_numpy_scalar_is_not_wrapped_into_range():
    with pytest.raises(OverflowError, match="n is -1"):
        native.c_value(np.int64(-1), native.UNSIGNED, "n")


@pytest.mark.parametrize("value", [2.0, np.float32(2), "2", None, [2], np.array([2])])
def test_only_integers_become_integers(value):
    with pytest.raises(TypeError, match="n must be an integer"):
        native.c_value(value, native.INT, "n")


@pytest.mark.parametrize("value", ["2", None, 1j, np.ones(2)])
def test_only_real_numbers_become_floats(value):
    with pytest.raises(TypeError, match="alpha must be a number"):
        native.c_value(value, dtypes.float32, "alpha")


def test_a_float_is_rounded_but_never_to_infinity():
    assert native.c_value(0.1, dtypes.float32, "x").tobytes() == struct.pack("f", 0.1)
    assert native.c_value(dtypes.bfloat16.type(1.5), dtypes.float32, "x") == 1.5
    assert native.c_value(-np.inf, dtypes.float16, "x") == -np.inf
    for number, dtype in ((1e39, "float32"), (7e4, "float16"), (10**400, "float64")):
        with pytest.raises(OverflowError, match=f"too large for {dtype}"):
            native.c_value(number, np.dtype(dtype), "x")


def test_an_array_names_the_item_that_does_not_fit():
    assert native.c_array([1, np.int8(2)], native.INT, "shape").tobytes() == struct.pack("2i", 1, 2)
    with pytest.raises(OverflowError, match=r"shape\[1\]"):
        native.c_array([1, 2**31], native.INT, "shape")
