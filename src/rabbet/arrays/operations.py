"""Elementwise operations with NumPy's choice of dtypes, and those that have operators."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from rabbet.arrays.convert import fits, kind_of, operand, strong, widened
from rabbet.base import dtypes
from rabbet.base.dtypes import DType
from rabbet.base.errors import DTypeError
from rabbet.graph.builder import thread
from rabbet.graph.values import Const, Value
from rabbet.primitives import elementwise as ew
from rabbet.primitives import recipes, shapes
from rabbet.primitives.checks import require
from rabbet.primitives.pointwise import astype, where

_PYTHON_KINDS = (dtypes.bool_, int, float, complex)


@cache
def _loop_dtypes(name: str, ufunc: Any, kinds: tuple[tuple[DType, bool], ...]) -> tuple[DType, ...]:
    """The dtypes that NumPy casts these operands to; bfloat16 behaves as float16 does."""
    halves = {dtype for dtype, _ in kinds} & dtypes.HALF
    stand_in = dtypes.float32 if len(halves) == 2 else dtypes.float16
    if all(weak for _, weak in kinds):
        kinds = ((dtypes.promote(kinds), False),) * len(kinds)
    given = [
        _PYTHON_KINDS[dtypes.kind_rank(dtype)] if weak else stand_in if dtype in halves else dtype
        for dtype, weak in kinds
    ]
    try:
        loop = [dtypes.as_dtype(dtype) for dtype in ufunc.resolve_dtypes((*given, None))[:-1]]
    except TypeError:
        names = " and ".join(str(dtype) for dtype, _ in kinds)
        raise DTypeError(f"{name} is not defined for {names}. Convert with rb.astype.") from None
    half = dtypes.bfloat16 if dtypes.bfloat16 in halves else dtypes.float16
    return tuple(half if dtype == dtypes.float16 else dtype for dtype in loop)


class Operation:
    """`body` of operands that are cast as NumPy's `ufunc` would cast them."""

    operands: tuple[str, ...] = ("x", "x1", "x2")  # where a number's value changes no step

    def __init__(self, name: str, ufunc: Any, body: Callable[..., Value]) -> None:
        self.name, self.ufunc, self.body = name, ufunc, body

    def __call__(self, *operands: Any) -> Value:
        return self.apply([operand(x) for x in operands])

    def apply(self, items: list[Any]) -> Value:
        result = self.body(*self.cast(items))
        return shapes.identity(result) if any(result is item for item in items) else strong(result)

    def cast(self, items: list[Any]) -> list[Value]:
        loop = _loop_dtypes(self.name, self.ufunc, tuple(map(kind_of, items)))
        return list(map(widened, items, loop))


class Comparison(Operation):
    """Integers compare exactly, whatever their dtypes, and with Python's of any size."""

    def apply(self, items: list[Any]) -> Value:
        if any(kind_of(item)[0] not in dtypes.INTEGER for item in items):
            return super().apply(items)
        for place, (item, other) in enumerate((items, items[::-1])):
            # A recipe is given only numbers that fit.
            stands_in = isinstance(item, Value) and item.type.weak and recipes.tracing()
            if (stands_in or type(item) is int) and isinstance(other, Value):
                if stands_in or fits(item, other.dtype):
                    return self.body(*[widened(x, other.dtype) for x in items])
                answer = self._answer(place, item)
                return shapes.identity(shapes.full(other.shape, answer, dtypes.bool_))
        a, b = values = self.cast([strong(x) if isinstance(x, Value) else x for x in items])
        if a.dtype == b.dtype:
            return self.body(a, b)
        place = 0 if a.dtype in dtypes.SIGNED else 1
        unsigned = self.body(astype(a, dtypes.uint64), astype(b, dtypes.uint64))
        return where(values[place] < 0, self._answer(place, -1), unsigned)

    def _answer(self, place: int, number: int) -> bool:
        """The result where operand `place` is beyond the other's range, on `number`'s side."""
        side = 1 if number > 0 else -1
        return bool(self.ufunc(0, side) if place else self.ufunc(side, 0))


class Power(Operation):
    """NumPy computes a few powers by exact operations, and refuses negative ones of integers."""

    operands = ("x1",)

    def apply(self, items: list[Any]) -> Value:
        base, exponent = self.cast(items)
        number = items[1]
        if isinstance(number, Value) and number.shape == () and recipes.tracing():
            recipes.decline()
        if isinstance(number, Const) and number.shape == () and not thread.tapes:
            number = number.data.item() if isinstance(number.data, np.ndarray) else number
        known = type(number) in (bool, int, float)
        if base.dtype in dtypes.SIGNED and not (known and number >= 0):
            message = "pow: an integer has no negative integer power. Convert it to a float."
            shape = shapes.common_shape("pow", base.shape, exponent.shape)
            require(shapes.broadcast_to(exponent >= 0, shape), message=message)
        elif known and number == 2:
            return base * base
        elif known and number == 1:
            return shapes.identity(base)
        elif known and number in (0.5, -1) and base.dtype in dtypes.FLOAT:
            return ew.sqrt(base) if number == 0.5 else 1 / base
        return ew.power(base, exponent)


add = Operation("add", np.add, ew.add)
subtract = Operation("subtract", np.subtract, ew.subtract)
multiply = Operation("multiply", np.multiply, ew.multiply)
divide = Operation("divide", np.divide, ew.divide)
floor_divide = Operation("floor_divide", np.floor_divide, ew.floor_divide)
remainder = Operation("remainder", np.remainder, ew.remainder)
power = Power("pow", np.power, ew.power)
bitwise_and = Operation("bitwise_and", np.bitwise_and, ew.bitwise_and)
bitwise_or = Operation("bitwise_or", np.bitwise_or, ew.bitwise_or)
bitwise_xor = Operation("bitwise_xor", np.bitwise_xor, ew.bitwise_xor)
left_shift = Operation("bitwise_left_shift", np.left_shift, ew.left_shift)
right_shift = Operation("bitwise_right_shift", np.right_shift, ew.right_shift)
equal = Comparison("equal", np.equal, ew.equal)
not_equal = Comparison("not_equal", np.not_equal, ew.not_equal)
less = Comparison("less", np.less, ew.less)
less_equal = Comparison("less_equal", np.less_equal, ew.less_equal)
greater = Comparison("greater", np.greater, lambda a, b: a > b)
greater_equal = Comparison("greater_equal", np.greater_equal, lambda a, b: a >= b)
negative = Operation("negative", np.negative, ew.negative)
positive = Operation("positive", np.positive, lambda x: x)
absolute = Operation("abs", np.abs, ew.abs_)
invert = Operation("bitwise_invert", np.invert, ew.bitwise_invert)
