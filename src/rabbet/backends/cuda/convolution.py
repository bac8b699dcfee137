"""A program's convolutions through cuDNN, where it is installed and takes them."""

from collections.abc import Sequence
from typing import Any

from rabbet.backends.cuda.cudnn import calls
from rabbet.backends.cuda.cudnn.descriptors import (
    ConvolutionDescriptor,
    FilterDescriptor,
    TensorDescriptor,
)
from rabbet.backends.gpu.epilogue import finish_from, plain_result
from rabbet.backends.gpu.kernel import Job, LibraryCall
from rabbet.backends.gpu.windows import channels_last, copy_weights
from rabbet.base import dtypes
from rabbet.base.errors import DeviceError, RangeError
from rabbet.primitives.windows import Window
from rabbet.schedule.buffers import Storage, StridedView
from rabbet.schedule.steps import Call, Product

# cuDNN's name for each primitive, and what its operands and result are, in cuDNN's order.
PASSES = {
    "conv": ("Forward", "xwy"),
    "conv_input": ("BackwardData", "wyx"),
    "conv_weight": ("BackwardFilter", "xyw"),
}
_ALIGNMENT = 16  # bytes, which cuDNN asks of every tensor


def offload(runtime: Any, job: Job, call: Call | Product) -> bool:
    name, roles = PASSES[call.node.primitive.name]
    operands = call.operands[::-1] if name == "BackwardData" else call.operands
    result = call.results[0] if isinstance(call, Call) else plain_result(job, call)
    direct = result if result and result.dense else None
    # Scratch is only taken once cuDNN has agreed, so until then a view of the type stands for it.
    made = call.node.outputs[0].type
    views = dict(zip(roles, [*operands, direct or Storage(made, "temporary").whole()]))
    x, w, y = (views[role] for role in "xwy")
    window, groups = call.node.params["window"], call.node.params["groups"]
    if not _suits(x, w, y, window) or not job.library_may_write(views[roles[-1]]):
        return False
    try:
        chosen = _choose(runtime, name, roles, views, window, groups)
    except (DeviceError, RangeError) as error:
        runtime.fall_back("cuDNN", "runs such convolutions in its own kernels", error)
        return False
    if direct is None:
        views["y"] = job.scratch(made.dtype, *made.shape)
    # cuDNN's quick kernels for channels-last images want channels-last weights.
    stored = channels_last(w)
    views["w"] = transposed = job.scratch(w.dtype, *stored.shape)
    workspace = job.scratch(dtypes.uint8, chosen.algorithm.workspace)

    def run(spans: Sequence[Any], _: Any) -> None:
        *tensors, room = map(runtime.address, spans)
        chosen(tensors, room)

    if name != "BackwardFilter":
        copy_weights(job, transposed, stored)
    job.parts.append(LibraryCall("cuDNN", [*map(views.__getitem__, roles), workspace], run))
    if name == "BackwardFilter":
        copy_weights(job, stored, transposed)
    if isinstance(call, Product) and direct is None:
        finish_from(job, call, views["y"])
    return True


def _suits(x: StridedView, w: StridedView, y: StridedView, window: Window) -> bool:
    """cuDNN plans for known sizes, and pads both ends of an axis alike.

    PyTorch gives it no float64 images with their channels last, as ours are, so neither do we.
    """
    if x.dtype == dtypes.float64:
        return False
    known = all(isinstance(size, int) and size > 0 for size in x.shape + w.shape + y.shape)
    aligned = all(p.offset * p.dtype.itemsize % _ALIGNMENT == 0 for p in (x, y))
    even = window._replace(after=window.before).result(x.shape[1:-1]) == y.shape[1:-1]
    return known and aligned and even and len(window.size) <= 3 and min(window.before) >= 0


def _choose(
    runtime: Any, name: str, roles: str, views: dict[str, StridedView], window: Window, groups: int
) -> calls.Convolution:
    ones = (1,) * (len(window.size) == 1)  # it has no convolution over one axis
    dtype, descriptors = views["x"].dtype, list[Any]()
    for role in roles:
        first, *rest = views[role].shape
        channels, space = (rest[0], rest[1:]) if role == "w" else (rest[-1], rest[:-1])
        kind = FilterDescriptor if role == "w" else TensorDescriptor
        descriptors.append(kind((first, channels, *ones, *space), dtype, "NHWC"))
    padding = (0,) * len(ones) + window.before
    settings = ConvolutionDescriptor(
        padding, ones + window.stride, ones + window.dilation, groups, dtype
    )
    return calls.Convolution(runtime, name, settings, descriptors)
