"""cuDNN's descriptors, which free themselves and need no GPU."""

import math
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from rabbet.backends.cuda.cudnn.library import call, create
from rabbet.backends.cuda.cudnn.prototypes import ENUMS, member
from rabbet.backends.cuda.scalars import scalar_dtype
from rabbet.base import dtypes, native
from rabbet.base.arguments import as_int, as_ints
from rabbet.base.dtypes import DType
from rabbet.base.errors import DTypeError, ShapeError
from rabbet.base.sizes import dense_strides

_DATA_TYPES = {
    dtypes.float16: "HALF",
    dtypes.bfloat16: "BFLOAT16",
    dtypes.float32: "FLOAT",
    dtypes.float64: "DOUBLE",
    dtypes.int8: "INT8",
    dtypes.uint8: "UINT8",
    dtypes.int32: "INT32",
}
_POOLING_MODES = {
    "max": member("PoolingMode", "MAX_DETERMINISTIC"),
    "average": member("PoolingMode", "AVERAGE_COUNT_INCLUDE_PADDING"),
    "average_exclude_padding": member("PoolingMode", "AVERAGE_COUNT_EXCLUDE_PADDING"),
}
_PROPAGATE = member("NanPropagation", "PROPAGATE_NAN")
_FEWEST_AXES, _MOST_AXES = 4, 8


def chosen(options: str | Mapping[str, int], word: Any, name: str) -> int:
    """The value of a word in any case, among options or an enumeration's members."""
    members = ENUMS[options][1] if isinstance(options, str) else options
    words = {key.lower(): value for key, value in members.items()}
    if not isinstance(word, str) or word.lower() not in words:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, words))}, not {word!r}")
    return words[word.lower()]


def _data_type(dtype: DType) -> int:
    if dtype not in _DATA_TYPES:
        raise DTypeError(f"cuDNN takes {', '.join(map(str, _DATA_TYPES))}, and not {dtype}")
    return member("DataType", _DATA_TYPES[dtype])


def _ints(values: tuple[Any, ...], name: str) -> np.ndarray:
    return native.c_array(values, native.INT, name)


def _per_axis(name: str, value: Any, rank: int, least: int) -> tuple[int, ...]:
    values = as_ints(value, name, least)
    if len(values) not in (1, rank):
        raise ShapeError(f"{name} must be one number or {rank}, not {values}")
    return values * (rank // len(values))


def _rank(*settings: Any) -> int:
    return max(2, *[len(as_ints(setting, "a size")) for setting in settings])


class Descriptor:
    """It is freed when nothing refers to it, by `close`, or at the end of a `with` block."""

    def __init__(self) -> None:
        kind = next(c for c in type(self).__mro__ if Descriptor in c.__bases__).__name__
        self._handle = create(f"Create{kind}")
        self._free = weakref.finalize(self, call, f"Destroy{kind}", self._handle)

    @property
    def handle(self) -> int:
        """The C pointer."""
        if not self._free.alive:
            raise ValueError(f"this {type(self).__name__} is closed")
        return self._handle

    def close(self) -> None:
        """Free it now."""
        self._free()

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError(f"a {type(self).__name__} cannot be copied or pickled")

    def __repr__(self) -> str:
        shown = [f"{key}={value}" for key, value in vars(self).items() if key[0] != "_"]
        return f"{type(self).__name__}({', '.join(shown)})"


class TensorDescriptor(Descriptor):
    """A tensor of `shape` (N, C, ...), stored in the order of `layout`, or with `strides`.

    `layout` is "NCHW" or, for channels last, "NHWC". Strides count elements.
    """

    def __init__(
        self, shape: Any, dtype: Any = dtypes.float32, layout: str = "NCHW", strides: Any = None
    ) -> None:
        self.shape, self.dtype = as_ints(shape, "each size in shape", 1), dtypes.as_dtype(dtype)
        if len(self.shape) > _MOST_AXES:
            raise ShapeError(f"cuDNN takes at most {_MOST_AXES} axes, not shape {self.shape}")
        steps: Any = dense_strides(self.shape)
        if chosen("TensorFormat", layout, "layout") and len(self.shape) > 2:
            batch, *space, channel = dense_strides((self.shape[0], *self.shape[2:], self.shape[1]))
            steps = (batch, channel, *space)
        self.strides = steps if strides is None else as_ints(strides, "each stride", 1)
        if len(self.strides) != len(self.shape):
            raise ShapeError(f"strides {self.strides} do not fit shape {self.shape}")
        ones = (1,) * (_FEWEST_AXES - len(self.shape))
        sizes, steps = _ints(self.shape + ones, "shape"), _ints(self.strides + ones, "strides")
        native.c_integer(math.prod(self.shape), native.INT, "a cuDNN tensor's count of elements")
        super().__init__()
        call("SetTensorNdDescriptor", self, _data_type(self.dtype), len(sizes), sizes, steps)

    @property
    def nbytes(self) -> int:
        """The memory that the tensor spans, as cuDNN counts it."""
        size = np.zeros((), native.SIZE)
        call("GetTensorSizeInBytes", self, size)
        return int(size)


class FilterDescriptor(Descriptor):
    """Weights of `shape` (out channels, in channels per group, ...), stored as `layout` says."""

    def __init__(self, shape: Any, dtype: Any = dtypes.float32, layout: str = "NCHW") -> None:
        self.shape, self.dtype = as_ints(shape, "each size in shape", 1), dtypes.as_dtype(dtype)
        order, sizes = chosen("TensorFormat", layout, "layout"), _ints(self.shape, "shape")
        super().__init__()
        call("SetFilterNdDescriptor", self, _data_type(self.dtype), order, len(sizes), sizes)


class ConvolutionDescriptor(Descriptor):
    """A convolution of `dtype` tensors, over two axes unless a setting has three numbers.

    `mode` is "cross_correlation", as in every neural network, or "convolution". float32 is
    computed in float32, never in TF32.
    """

    def __init__(
        self,
        padding: Any = 0,
        stride: Any = 1,
        dilation: Any = 1,
        groups: Any = 1,
        dtype: Any = dtypes.float32,
        mode: str = "cross_correlation",
    ) -> None:
        rank = _rank(padding, stride, dilation)
        self.padding = _per_axis("padding", padding, rank, 0)
        self.stride = _per_axis("stride", stride, rank, 1)
        self.dilation = _per_axis("dilation", dilation, rank, 1)
        self.groups, self.dtype = as_int(groups, "groups", 1), dtypes.as_dtype(dtype)
        self.mode, flipping = mode, chosen("ConvolutionMode", mode, "mode")
        if self.dtype not in dtypes.FLOAT:
            raise DTypeError(f"a convolution takes floats, not {self.dtype}")
        sizes = [_ints(getattr(self, name), name) for name in ("padding", "stride", "dilation")]
        super().__init__()
        compute = _data_type(scalar_dtype(self.dtype))
        call("SetConvolutionNdDescriptor", self, rank, *sizes, flipping, compute)
        call("SetConvolutionGroupCount", self, self.groups)
        name = "TENSOR_OP_MATH" if self.dtype in dtypes.HALF else "FMA_MATH"
        call("SetConvolutionMathType", self, member("MathType", name))

    def output_shape(self, x: TensorDescriptor, w: FilterDescriptor) -> tuple[int, ...]:
        """The shape (N, C, ...) of the result."""
        shape = np.zeros(len(self.stride) + 2, native.INT)
        if not len(x.shape) == len(w.shape) == len(shape) or x.shape[1] != w.shape[1] * self.groups:
            raise ShapeError(f"an input {x.shape} and weights {w.shape} do not fit {self}")
        call("GetConvolutionNdForwardOutputDim", self, x, w, len(shape), shape)
        return tuple(shape.tolist())


class PoolingDescriptor(Descriptor):
    """`mode` is "max", "average" or "average_exclude_padding". `stride` defaults to `window`."""

    def __init__(self, mode: str, window: Any, padding: Any = 0, stride: Any = None) -> None:
        stride = window if stride is None else stride
        self.mode, kind = mode, chosen(_POOLING_MODES, mode, "mode")
        rank = _rank(window, padding, stride)
        self.window = _per_axis("window", window, rank, 1)
        self.padding = _per_axis("padding", padding, rank, 0)
        self.stride = _per_axis("stride", stride, rank, 1)
        sizes = [_ints(getattr(self, name), name) for name in ("window", "padding", "stride")]
        super().__init__()
        call("SetPoolingNdDescriptor", self, kind, _PROPAGATE, rank, *sizes)

    def output_shape(self, x: TensorDescriptor) -> tuple[int, ...]:
        """The shape (N, C, ...) of the result."""
        shape = np.zeros(len(self.window) + 2, native.INT)
        if len(x.shape) != len(shape):
            raise ShapeError(f"an input of shape {x.shape} does not fit {self}")
        call("GetPoolingNdForwardOutputDim", self, x, len(shape), shape)
        return tuple(shape.tolist())


class ActivationDescriptor(Descriptor):
    """`mode` is "relu", "sigmoid", "tanh", "clipped_relu" (at `coef`) or "elu" (times `coef`)."""

    def __init__(self, mode: str, coef: float = 1.0) -> None:
        self.mode, self.coef, kind = mode, coef, chosen("ActivationMode", mode, "mode")
        super().__init__()
        call("SetActivationDescriptor", self, kind, _PROPAGATE, coef)
