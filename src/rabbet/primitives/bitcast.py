"""The same bits as another dtype of the same width. Programs call the reference."""

from rabbet.base import dtypes
from rabbet.base.dtypes import DType
from rabbet.base.errors import DTypeError
from rabbet.graph.nodes import Primitive
from rabbet.graph.values import Type


def _infer(x: Type, dtype: DType) -> Type:
    # A bool whose byte is neither 0 nor 1 would mean different things to different kernels.
    if x.dtype.itemsize != dtype.itemsize or dtype == dtypes.bool_:
        raise DTypeError(f"bitcast needs a number of {x.dtype}'s width to cast to, not {dtype}")
    return Type(dtype, x.shape)


bitcast: Primitive = Primitive(
    "bitcast",
    _infer,
    lambda x, dtype: x.copy().view(dtype),
    lambda step, g: [None],
    lambda size, inputs, batched, dtype: bitcast(*inputs, dtype=dtype),
)
