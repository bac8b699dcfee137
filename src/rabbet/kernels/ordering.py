"""The order of sorting, as a comparison of signed integers."""

from rabbet.base import dtypes
from rabbet.kernels.ir import Reg
from rabbet.kernels.math import floats


def ordinal(x: Reg, descending: bool = False) -> Reg:
    """An int32 or int64 that rises as x does, or with `descending` falls.

    As where NumPy sorts, the zeros are equal, and so are the NaNs, which are greatest.
    """
    if x.dtype.itemsize < 4:
        key = x.convert(dtypes.int32)
    else:
        signed, sign_bit = dtypes.signed_like(x.dtype), 1 << 8 * x.dtype.itemsize - 1
        if x.dtype in dtypes.FLOAT:
            size, select = floats.fabs(x).bitcast(signed), x.builder.select
            key = select(x.ne(x), sign_bit - 1, select(x < 0, -size, size))
        else:
            key = (x ^ sign_bit if x.dtype in dtypes.UNSIGNED else x).bitcast(signed)
    return ~key if descending else key
