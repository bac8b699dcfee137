"""cuDNN's operations on Rabbet arrays.

The last array of a call is its output, and is written in place:
output = alpha * result + beta * output. An array's axes are in the order that `layout` names.
"""

from typing import Any

from rabbet.arrays.convert import dtype_of
from rabbet.arrays.core import Array
from rabbet.backends.cuda.cudnn import calls
from rabbet.backends.cuda.cudnn.descriptors import (
    ActivationDescriptor,
    ConvolutionDescriptor,
    FilterDescriptor,
    PoolingDescriptor,
    TensorDescriptor,
    chosen,
)
from rabbet.backends.cuda.scalars import scaling_factor
from rabbet.backends.gpu.discovery import runtime_for
from rabbet.backends.gpu.operands import buffer_of, check_operand, refuse_transforms, unshare
from rabbet.base import native
from rabbet.base.errors import DeviceError, DTypeError, ShapeError

_LIMIT = calls.WORKSPACE_LIMIT


class _Call:
    """The checked arrays of one call, by name. The last is the output."""

    def __init__(self, name: str, layout: str, **arrays: Any) -> None:
        refuse_transforms(f"cudnn.{name}")
        self.name, self.arrays = f"cudnn.{name}", arrays
        *_, (last, self.output) = arrays.items()
        device = self.output.device if isinstance(self.output, Array) else "cuda"
        if not device.startswith("cuda"):
            raise DeviceError(f"{self.name}: {last} must be on cuda, and is on {device}")
        for label, x in reversed(arrays.items()):
            check_operand(x, device, f"{self.name}: {label}", label == last)
            if dtype_of(x) != self.output.dtype:
                raise DTypeError(
                    f"{self.name}: {label} is {dtype_of(x)} and {last} is {self.output.dtype}"
                )
        self.runtime, self.empty = runtime_for(device), not self.output.size
        self.layouts = dict.fromkeys(arrays, layout)

    def shape(self, label: str) -> tuple[int, ...]:
        """An array's shape with its channels second."""
        shape = tuple(self.arrays[label].shape)
        if chosen("TensorFormat", self.layouts[label], "layout") and len(shape) > 2:
            return (shape[0], shape[-1], *shape[1:-1])
        return shape

    def descriptor(self, label: str) -> Any:
        kind = FilterDescriptor if label.endswith("w") else TensorDescriptor
        return kind(self.shape(label), dtype_of(self.arrays[label]), self.layouts[label])

    def expect(self, shape: tuple[int, ...], *labels: str) -> None:
        for label in labels:
            if self.shape(label) != shape:
                raise ShapeError(
                    f"{self.name}: {label} must have shape {shape} as (N, C, ...), and has "
                    f"{self.shape(label)}"
                )

    def addresses(self) -> list[int]:
        """The inputs are held first, so an output that is also an input gets other memory."""
        *inputs, _ = self.arrays.values()
        self._held = [buffer_of(x, self.runtime) for x in inputs]
        unshare(self.output)
        return [b.block.handle for b in (*self._held, buffer_of(self.output, self.runtime))]

    def run(self, function: str, alpha: Any, beta: Any, *before: Any) -> None:
        if not self.empty:
            descriptors = [self.descriptor(label) for label in self.arrays]
            *inputs, output = zip(descriptors, self.addresses())
            calls.run_scaled(self.runtime, function, inputs, output, alpha, beta, before)

    def run_alike(self, function: str, alpha: Any, beta: Any, *before: Any) -> None:
        self.expect(self.shape(next(iter(self.arrays))), *self.arrays)
        self.run(function, alpha, beta, *before)

    def convolve(self, name: str, settings: Any, alpha: Any, beta: Any, limit: Any) -> None:
        _require(settings, ConvolutionDescriptor, self.name)
        limit = native.c_integer(limit, native.SIZE, "workspace_limit")
        if self.empty:
            return
        dtype = self.output.dtype
        if settings.dtype != dtype:
            sizes = settings.padding, settings.stride, settings.dilation, settings.groups
            settings = ConvolutionDescriptor(*sizes, dtype, settings.mode)
        described = {label[-1]: self.descriptor(label) for label in self.arrays}
        result = settings.output_shape(described["x"], described["w"])
        self.expect(result, *[label for label in self.arrays if label.endswith("y")])
        chosen = calls.Convolution(self.runtime, name, settings, list(described.values()), limit)
        workspace = self.runtime.allocate(chosen.algorithm.workspace)
        chosen(self.addresses(), workspace.handle, alpha, beta)


def _require(descriptor: Any, kind: type, name: str) -> None:
    if not isinstance(descriptor, kind):
        raise DTypeError(f"{name} takes a {kind.__name__} first, not a {type(descriptor).__name__}")


def set_tensor(y: Array, value: Any) -> None:
    """Give every element of `y` one value."""
    call = _Call("set_tensor", "NCHW", y=y)
    # This alone among cuDNN's scalars has the tensor's own type.
    element = native.c_value(value, y.dtype, "value")
    if not call.empty:
        calls.run(call.runtime, "SetTensor", call.descriptor("y"), *call.addresses(), element)


def scale_tensor(y: Array, alpha: Any) -> None:
    """y = alpha * y."""
    call = _Call("scale_tensor", "NCHW", y=y)
    factor = scaling_factor(alpha, y.dtype, "alpha")
    if not call.empty:
        calls.run(call.runtime, "ScaleTensor", call.descriptor("y"), *call.addresses(), factor)


def add_tensor(x: Any, y: Array, *, alpha: Any = 1, beta: Any = 1, layout: str = "NCHW") -> None:
    """y = alpha * x + beta * y. `x` has as many axes as `y`, each of the same size or of 1."""
    call = _Call("add_tensor", layout, x=x, y=y)
    if x.ndim != y.ndim or any(a not in (1, b) for a, b in zip(x.shape, y.shape)):
        raise ShapeError(f"cudnn.add_tensor: cannot add shape {x.shape} to shape {y.shape}")
    call.run("AddTensor", alpha, beta)


def transform_tensor(
    x: Any,
    y: Array,
    *,
    alpha: Any = 1,
    beta: Any = 0,
    x_layout: str = "NCHW",
    y_layout: str = "NCHW",
) -> None:
    """y = alpha * x + beta * y, from one layout to another."""
    call = _Call("transform_tensor", y_layout, x=x, y=y)
    call.layouts["x"] = x_layout
    call.run_alike("TransformTensor", alpha, beta)


def convolution_forward(
    convolution: ConvolutionDescriptor,
    x: Any,
    w: Any,
    y: Array,
    *,
    alpha: Any = 1,
    beta: Any = 0,
    layout: str = "NCHW",
    workspace_limit: int = _LIMIT,
) -> None:
    """`x` convolved with the weights `w`, by an algorithm within `workspace_limit` bytes."""
    call = _Call("convolution_forward", layout, x=x, w=w, y=y)
    call.convolve("Forward", convolution, alpha, beta, workspace_limit)


def convolution_backward_data(
    convolution: ConvolutionDescriptor,
    w: Any,
    dy: Any,
    dx: Array,
    *,
    alpha: Any = 1,
    beta: Any = 0,
    layout: str = "NCHW",
    workspace_limit: int = _LIMIT,
) -> None:
    """The gradient of a convolution's input, from that of its output."""
    call = _Call("convolution_backward_data", layout, w=w, dy=dy, dx=dx)
    call.convolve("BackwardData", convolution, alpha, beta, workspace_limit)


def convolution_backward_filter(
    convolution: ConvolutionDescriptor,
    x: Any,
    dy: Any,
    dw: Array,
    *,
    alpha: Any = 1,
    beta: Any = 0,
    layout: str = "NCHW",
    workspace_limit: int = _LIMIT,
) -> None:
    """The gradient of a convolution's weights, from that of its output."""
    call = _Call("convolution_backward_filter", layout, x=x, dy=dy, dw=dw)
    call.convolve("BackwardFilter", convolution, alpha, beta, workspace_limit)


def convolution_backward_bias(
    dy: Any, db: Array, *, alpha: Any = 1, beta: Any = 0, layout: str = "NCHW"
) -> None:
    """The sums of `dy` by channel. Every axis of `db` but that of the channels has size 1."""
    call = _Call("convolution_backward_bias", layout, dy=dy, db=db)
    call.expect(tuple(n if axis == 1 else 1 for axis, n in enumerate(call.shape("dy"))), "db")
    call.run("ConvolutionBackwardBias", alpha, beta)


def pooling_forward(
    pooling: PoolingDescriptor,
    x: Any,
    y: Array,
    *,
    alpha: Any = 1,
    beta: Any = 0,
    layout: str = "NCHW",
) -> None:
    """The maximum or average of each window of `x`."""
    call = _Call("pooling_forward", layout, x=x, y=y)
    _require(pooling, PoolingDescriptor, call.name)
    if not call.empty:
        call.expect(pooling.output_shape(call.descriptor("x")), "y")
    call.run("PoolingForward", alpha, beta, pooling)


def pooling_backward(
    pooling: PoolingDescriptor,
    y: Any,
    dy: Any,
    x: Any,
    dx: Array,
    *,
    alpha: Any = 1,
    beta: Any = 0,
    layout: str = "NCHW",
) -> None:
    """The gradient of `x`, from the forward pass's result `y` and its gradient."""
    call = _Call("pooling_backward", layout, y=y, dy=dy, x=x, dx=dx)
    _require(pooling, PoolingDescriptor, call.name)
    call.expect(call.shape("x"), "dx")
    if not call.empty:
        call.expect(pooling.output_shape(call.descriptor("x")), "y", "dy")
    call.run("PoolingBackward", alpha, beta, pooling)


def activation_forward(
    activation: ActivationDescriptor, x: Any, y: Array, *, alpha: Any = 1, beta: Any = 0
) -> None:
    """The activation of each element of `x`."""
    call = _Call("activation_forward", "NCHW", x=x, y=y)
    _require(activation, ActivationDescriptor, call.name)
    call.run_alike("ActivationForward", alpha, beta, activation)


def activation_backward(
    activation: ActivationDescriptor,
    y: Any,
    dy: Any,
    x: Any,
    dx: Array,
    *,
    alpha: Any = 1,
    beta: Any = 0,
) -> None:
    """The gradient of `x`, from the forward pass's result `y` and its gradient."""
    call = _Call("activation_backward", "NCHW", y=y, dy=dy, x=x, dx=dx)
    _require(activation, ActivationDescriptor, call.name)
    call.run_alike("ActivationBackward", alpha, beta, activation)


def _softmax(algorithm: str, mode: str) -> tuple[int, int]:
    return chosen("SoftmaxAlgorithm", algorithm, "algorithm"), chosen("SoftmaxMode", mode, "mode")


def softmax_forward(
    x: Any,
    y: Array,
    *,
    algorithm: str = "accurate",
    mode: str = "channel",
    alpha: Any = 1,
    beta: Any = 0,
    layout: str = "NCHW",
) -> None:
    """Softmax over each "channel" column or whole "instance": "accurate", "fast" or "log"."""
    call = _Call("softmax_forward", layout, x=x, y=y)
    call.run_alike("SoftmaxForward", alpha, beta, *_softmax(algorithm, mode))


def softmax_backward(
    y: Any,
    dy: Any,
    dx: Array,
    *,
    algorithm: str = "accurate",
    mode: str = "channel",
    alpha: Any = 1,
    beta: Any = 0,
    layout: str = "NCHW",
) -> None:
    """The gradient of softmax's input, from its result `y` and the gradient of that."""
    call = _Call("softmax_backward", layout, y=y, dy=dy, dx=dx)
    call.run_alike("SoftmaxBackward", alpha, beta, *_softmax(algorithm, mode))
