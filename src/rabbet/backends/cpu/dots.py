"""The instructions that add a dot product of two or four narrow elements to each lane of sums."""

from typing import NamedTuple

from rabbet.base import dtypes
from rabbet.base.dtypes import DType, bfloat16, int8, int16, uint8
from rabbet.kernels.builder import Builder
from rabbet.kernels.ir import Reg

BYTES = frozenset({int8, uint8})


def terms_of(dtype: DType) -> int:
    """The elements that share a lane."""
    return max(1, 4 // dtype.itemsize)


class Dot(NamedTuple):
    """An instruction, and the elements that it takes of a product's first and second operand."""

    instruction: str
    feature: str  # LLVM's name for it, or none if all of a target's processors have it
    a: DType
    b: DType

    @property
    def sums(self) -> DType:
        return dtypes.float32 if self.a == bfloat16 else dtypes.int32

    def add(self, k: Builder, sums: Reg, a: Reg, b: Reg) -> Reg:
        """`a` and `b` have the sums' dtype, and each lane holds the bits of its elements."""
        a, b = (b, a) if (self.a, self.b) == (int8, uint8) else (a, b)  # the unsigned goes first
        return k.dot(self.instruction, sums, a, b)


def _vnni(feature: str) -> tuple[Dot, ...]:
    return Dot("vpdpbusd", feature, uint8, int8), Dot("vpdpbusd", feature, int8, uint8)


# x86's older instruction for bytes saturates, so without VNNI they are widened for this one.
PAIRS = Dot("vpmaddwd", "", int16, int16)
# By feature: the target that it extends, and its instructions.
DOTS = {
    "avx512vnni": ("avx512", _vnni("avx512vnni")),
    "avx512bf16": ("avx512", (Dot("vdpbf16ps", "avx512bf16", bfloat16, bfloat16),)),
    "avxvnni": ("avx2", _vnni("avxvnni")),
    "dotprod": ("neon", (Dot("sdot", "dotprod", int8, int8), Dot("udot", "dotprod", uint8, uint8))),
    "bf16": ("neon", (Dot("bfdot", "bf16", bfloat16, bfloat16),)),
}
