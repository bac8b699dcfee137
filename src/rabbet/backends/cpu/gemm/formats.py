"""What a product's panels hold, and what its sums are."""

from typing import NamedTuple

from rabbet.backends.cpu.dots import BYTES, PAIRS, Dot, terms_of
from rabbet.backends.cpu.target import Target
from rabbet.base import dtypes
from rabbet.base.dtypes import DType


def sums_of(dtype: DType) -> DType:
    """Half types and bytes are multiplied as what they widen to."""
    return dtypes.int32 if dtype in BYTES else dtypes.accumulator(dtype)


class Format(NamedTuple):
    a: DType
    b: DType
    sums: DType
    dot: Dot | None = None

    @staticmethod
    def plain(dtype: DType) -> "Format":
        """An element to a lane."""
        return Format(dtype, dtype, dtype)

    @staticmethod
    def of(dot: Dot) -> "Format":
        return Format(dot.a, dot.b, dot.sums, dot)

    @staticmethod
    def best(target: Target, a: DType, b: DType, result: DType) -> "Format":
        """For operands that are stored as `a` and `b`, and stand for their casts to `result`."""
        dot = target.dot(*((a, b) if result in dtypes.INTEGER else (result, result)))
        return Format.of(dot) if dot else Format.plain(dtypes.accumulator(result))

    @property
    def terms(self) -> int:
        """That a step of the micro-kernel takes."""
        return terms_of(self.a)

    def for_tiles(self, target: Target) -> Target:
        """The target, less any register that the arithmetic needs for a product on its way."""
        separate = self.dot == PAIRS and target.registers <= 16
        return target._replace(registers=target.registers - separate)
