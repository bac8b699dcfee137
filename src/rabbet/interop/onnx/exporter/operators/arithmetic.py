"""The elementwise operations that have one right answer: arithmetic, tests, bits and casts."""

import functools
import math

import numpy as np

from rabbet.base import dtypes
from rabbet.base.dtypes import BOOL, INTEGER, UNSIGNED, DType
from rabbet.graph.values import Value
from rabbet.interop.onnx.exporter.operators.table import (
    ANY,
    FLOATS,
    FLOATS_OR_HALF,
    INTEGERS,
    USUAL,
    WIDE,
    pointwise,
    translates,
    unbroadcast,
)
from rabbet.passes.simplify.rules import repeated_number
from rabbet.primitives import elementwise as ew
from rabbet.primitives.control import loop_over
from rabbet.primitives.pointwise import astype, bitcast, cast, chain, where, widened
from rabbet.primitives.shapes import full_like

translates(ew.abs_, ew.relu, runs=UNSIGNED | BOOL)(lambda x: x)
translates(ew.sign, runs=UNSIGNED)(lambda x: astype(ew.not_equal(x, 0), x.dtype))
translates(ew.relu, runs=INTEGERS)(lambda x: ew.maximum(x, 0))


@translates(ew.divide, runs=FLOATS)
def _reciprocal_of_one_number(a: Value, b: Value) -> Value | None:
    """ONNX Runtime fuses `(x - 0) * (1 / b)`, as in Standardize, to a graph that it cannot load."""
    if repeated_number(a) == 1 and all(size == 1 for size in unbroadcast(b).shape):
        return pointwise("Reciprocal", b)
    return None


for _primitive, _name, _runs in [
    (ew.add, "Add", USUAL),
    (ew.subtract, "Sub", USUAL),
    (ew.multiply, "Mul", USUAL),
    (ew.divide, "Div", FLOATS_OR_HALF),
    (ew.negative, "Neg", USUAL),
    (ew.abs_, "Abs", USUAL),
    (ew.maximum, "Max", USUAL),
    (ew.minimum, "Min", USUAL),
    (ew.relu, "Relu", FLOATS_OR_HALF),
    (ew.sign, "Sign", INTEGERS),
    (ew.floor, "Floor", FLOATS),
    (ew.ceil, "Ceil", FLOATS),
    (ew.round_, "Round", FLOATS),
    (ew.sqrt, "Sqrt", FLOATS_OR_HALF),
    (where, "Where", USUAL),
    (ew.bitwise_and, "And", BOOL),
    (ew.bitwise_or, "Or", BOOL),
    (ew.bitwise_xor, "Xor", BOOL),
    (ew.bitwise_invert, "Not", BOOL),
    (ew.bitwise_and, "BitwiseAnd", INTEGER),
    (ew.bitwise_or, "BitwiseOr", INTEGER),
    (ew.bitwise_xor, "BitwiseXor", INTEGER),
    (ew.bitwise_invert, "BitwiseNot", INTEGER),
]:
    translates(_primitive, runs=_runs)(functools.partial(pointwise, _name))

for _primitive, _name, _runs in [
    (ew.equal, "Equal", WIDE | BOOL),
    (ew.less, "Less", WIDE),
    (ew.less_equal, "LessOrEqual", WIDE),
    (ew.isnan, "IsNaN", FLOATS),
    (ew.isinf, "IsInf", FLOATS),
]:
    translates(_primitive, runs=_runs)(functools.partial(pointwise, _name, dtype=dtypes.bool_))

translates(ew.not_equal, runs=ANY)(lambda a, b: ~ew.equal(a, b))
translates(ew.isfinite)(lambda x: ew.abs_(x) < math.inf)
translates(ew.trunc)(lambda x: where(x < 0, ew.ceil(x), ew.floor(x)))
translates(ew.sign, runs=FLOATS)(lambda x: where(ew.isnan(x), x, pointwise("Sign", x)))
translates(ew.signbit)(lambda x: (x < 0) | (1 / x < 0))
translates(ew.copysign)(lambda a, b: ew.abs_(a) * (1 - 2 * astype(ew.signbit(b), a.dtype)))
translates(chain)(lambda g, slope: where(ew.equal(g, 0), g, g * slope))


def _converted(x: Value, dtype: DType) -> Value:
    return pointwise("Cast", x, dtype=dtype, to=dtype)


@translates(cast, runs=ANY)
def _cast(x: Value, dtype: DType) -> Value | None:
    if dtype not in ANY:
        return None
    if x.dtype not in dtypes.FLOAT or dtype not in INTEGER:
        return _converted(x, dtype)
    # ONNX leaves the result open where ours saturates. The bounds are powers of two, and so exact.
    x, limits = widened(x), np.iinfo(dtype)
    high, low = x >= float(limits.max + 1), x <= float(limits.min)
    inside = _converted(where(high | low | ew.isnan(x), 0, x), dtype)
    return where(high, limits.max, where(low, limits.min, inside))


@translates(bitcast, runs=INTEGER)
def _bitcast(x: Value, dtype: DType) -> Value | None:
    return astype(x, dtype) if dtype in INTEGER else None


def _safe_divisor(b: Value) -> Value:
    """1 in place of 0 and of -1, for which the processor may trap."""
    trapping = ew.equal(b, 0) if b.dtype in UNSIGNED else ew.equal(b, 0) | ew.equal(b, -1)
    return where(trapping, 1, b)


@translates(ew.remainder, runs=INTEGERS | {dtypes.uint64})
def _integer_remainder(a: Value, b: Value) -> Value:
    return pointwise("Mod", a, _safe_divisor(b))


@translates(ew.floor_divide, runs=INTEGERS | {dtypes.uint64})
def _integer_quotient(a: Value, b: Value) -> Value:
    quotient = pointwise("Div", a, _safe_divisor(b))
    if a.dtype not in UNSIGNED:  # Div rounds toward zero.
        rounded_up = ew.not_equal(ew.remainder(a, b), 0) & ((a < 0) ^ (b < 0))
        quotient = where(ew.equal(b, -1), -a, quotient - astype(rounded_up, a.dtype))
    return where(ew.equal(b, 0), 0, quotient)


def _truncated_remainder(a: Value, b: Value) -> tuple[Value, Value]:
    """C's `fmod`, and where its sign is not the divisor's."""
    rest = pointwise("Mod", a, b, fmod=1)
    return rest, ew.not_equal(rest, 0) & ((rest < 0) ^ (b < 0))


@translates(ew.remainder, runs=FLOATS)
def _float_remainder(a: Value, b: Value) -> Value:
    rest, opposed = _truncated_remainder(a, b)
    return where(opposed, rest + b, rest)


@translates(ew.floor_divide, runs=FLOATS)
def _float_quotient(a: Value, b: Value) -> Value:
    """Not floor(a / b), which is one too many where the division rounds up to a whole number."""
    rest, opposed = _truncated_remainder(a, b)
    near = (a - rest) / b - astype(opposed, a.dtype)
    below = ew.floor(near)
    return where(ew.equal(b, 0), a / b, below + astype(near - below > 0.5, a.dtype))


def _shifted(x: Value, count: Value, direction: str) -> Value:
    """ONNX shifts only unsigned integers, and only by less than their width."""
    bits, count = astype(x, dtypes.uint64), astype(count, dtypes.uint64)
    moved = pointwise("BitShift", bits, count & 63, direction=direction)
    return where(ew.equal(count & 63, count), astype(moved, x.dtype), 0)


@translates(ew.left_shift, runs=INTEGER)
def _left_shift(x: Value, count: Value) -> Value:
    return _shifted(x, count, "LEFT")


@translates(ew.right_shift, runs=INTEGER)
def _right_shift(x: Value, count: Value) -> Value:
    if x.dtype in UNSIGNED:
        return _shifted(x, count, "RIGHT")
    signs = -astype(x < 0, x.dtype)
    return _shifted(x ^ signs, count, "RIGHT") ^ signs


@translates(ew.power, runs=INTEGERS)
def _integer_power(base: Value, exponent: Value) -> Value:
    """By repeated squaring, since runtimes take Pow through floats, which do not wrap."""
    result, known = full_like(base, 1), repeated_number(exponent)
    if known is not None and known >= 0:
        for bit in f"{known:b}":
            result = result * result * base if bit == "1" else result * result
        return result

    def step(_: list[Value], carry: list[Value], __: list[Value]) -> list[Value]:
        total, square, bits = carry
        total = where(ew.equal(bits & 1, 1), total * square, total)
        return [total, square * square, ew.right_shift(bits, 1)]

    return loop_over(step, [], [result, base, exponent], [], 8 * base.dtype.itemsize)[0][0]
