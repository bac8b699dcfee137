"""What each elementwise primitive does to registers, on every device.

A half type's value is held in a float32 register, already rounded to the half type.
"""

from collections.abc import Callable, Sequence
from typing import Any

from rabbet.base import dtypes
from rabbet.base.dtypes import DType
from rabbet.kernels.ir import Reg


def stored_as(dtype: DType) -> DType:
    """The register dtype that loads and stores of `dtype` use."""
    return dtypes.uint16 if dtype in dtypes.HALF else dtype


def after_load(x: Reg, dtype: DType) -> Reg:
    if dtype == dtypes.float16:
        return x.builder.op("from_half", x, dtype=dtypes.float32)
    if dtype == dtypes.bfloat16:
        return (x.convert(dtypes.uint32) << 16).bitcast(dtypes.float32)
    return x


def before_store(x: Reg, dtype: DType) -> Reg:
    """The bits of `x` rounded to `dtype`."""
    if dtype == dtypes.float16:
        return x.builder.op("to_half", x, dtype=dtypes.uint16)
    if dtype == dtypes.bfloat16:
        bits = x.bitcast(dtypes.uint32)
        rounded = bits + 0x7FFF + ((bits >> 16) & 1)
        return (x.builder.select(x.ne(x), bits | 0x400000, rounded) >> 16).convert(dtypes.uint16)
    return x


def rounded(x: Reg, dtype: DType) -> Reg:
    return after_load(before_store(x, dtype), dtype)


_RULES: dict[str, Callable[..., Reg]] = {
    "add": lambda a, b: a + b,
    "multiply": lambda a, b: a * b,
}


def has_kernel(name: str, operands: Sequence[DType], result: DType) -> bool:
    """Whether `apply` takes this case. A program calls the reference for any other."""
    return name in _RULES and dtypes.COMPLEX.isdisjoint([*operands, result])


def apply(name: str, regs: Sequence[Reg], operands: Sequence[DType], result: DType) -> Reg:
    """The primitive `name` on registers, some of which may have one lane and others many."""
    rule: Any = _RULES[name]
    return rounded(rule(*regs), result)
