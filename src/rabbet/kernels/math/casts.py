"""Conversions between registers that saturate, and that round only once."""

from rabbet.base import dtypes
from rabbet.base.dtypes import DType, float32, float64
from rabbet.kernels.ir import Reg
from rabbet.kernels.math.floats import bits_of, fabs, select


def saturated(x: Reg, dtype: DType) -> Reg:
    """A float as an integer: truncated, held to the limits, and 0 for NaN."""
    signed = dtype in dtypes.SIGNED
    stop = 1 << 8 * dtype.itemsize - signed
    least = -stop if signed else 0
    inside = select((x > least) & (x < stop), x, 0)
    result = inside.convert(dtypes.int32 if dtype.itemsize < 4 else dtype).convert(dtype)
    result = select(x >= stop, stop - 1, result)
    return select(x <= least, least, result) if signed else result


def rounded_to_odd(x: Reg) -> Reg:
    """A float32 that rounds to the same half-precision number as x does.

    An inexact result is truncated and given a last bit of 1, so it is never taken for a tie.
    """
    if x.dtype == float32 or x.dtype.itemsize < 4:
        return x.convert(float32)
    if x.dtype in (dtypes.int64, dtypes.uint64):
        long = fabs(x.convert(float64)) >= 2.0**53
        x = select(long, (x | (x & 0x7FF) + 0x7FF) & ~0x7FF, x)
    wide = x.convert(float64)
    narrow = wide.convert(float32)
    bits, back = bits_of(narrow), narrow.convert(float64)
    bits = select(fabs(back) > fabs(wide), bits - 1, bits)
    return select(back.ne(wide), bits | 1, bits).bitcast(float32)
