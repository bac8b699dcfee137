"""Normalisation. Statistics are float32 or wider, and the result has the input's dtype."""

from collections.abc import Callable
from typing import Any

from rabbet.arrays.convert import as_value
from rabbet.arrays.core import Array, wrap
from rabbet.arrays.fast_path import fast
from rabbet.arrays.functions.norms import vector_norm
from rabbet.arrays.handle import read, write
from rabbet.base import dtypes
from rabbet.base.arguments import as_axes, as_int, as_shape
from rabbet.base.errors import DTypeError, ShapeError
from rabbet.base.sizes import Dim, product
from rabbet.graph.values import Value
from rabbet.nn.functional.operands import beside, computed, fitting, floating
from rabbet.nn.lazy import finding_shapes
from rabbet.nn.spellings import also_dim
from rabbet.primitives import elementwise as ew
from rabbet.primitives import normalization, shapes
from rabbet.primitives.checks import require
from rabbet.primitives.neural import Axes, counted, mean_over
from rabbet.primitives.pointwise import astype, where, widened
from rabbet.primitives.reductions import reduce_sum

Total = Callable[[Array], Array] | None


def _standardized(x: Value, axes: Axes, eps: float, center: bool = True) -> tuple[Value, ...]:
    return normalization.standardize.bind(x, axes=axes, eps=float(eps), center=center)


def _trailing(name: str, x: Value, shape: Any, weight: Any, bias: Any, eps: float) -> Value:
    shape = as_shape(shape, "normalized_shape")
    if not shape or x.shape[-len(shape) :] != shape:
        raise ShapeError(
            f"{name}: the input's shape {x.shape} must end in normalized_shape {shape}."
        )
    y = _standardized(x, tuple(range(x.ndim - len(shape), x.ndim)), eps, name != "rms_norm")[0]
    if weight is not None:
        y = y * fitting(name, "the weight", weight, shape, y.dtype)
    return y if bias is None else y + fitting(name, "the bias", bias, shape, y.dtype)


@fast()
def layer_norm(
    input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Array:
    """Give the trailing axes, which have `normalized_shape`, mean 0 and variance 1."""
    name = "layer_norm"
    return computed(name, input, lambda x: _trailing(name, x, normalized_shape, weight, bias, eps))


@fast()
def rms_norm(
    input: Any, normalized_shape: Any, weight: Any = None, eps: float | None = None
) -> Array:
    """Divide by the root mean square of the trailing axes. `eps` defaults to machine epsilon."""

    def compute(x: Value) -> Value:
        default = 2.0**-52 if x.dtype == dtypes.float64 else 2.0**-23
        chosen = default if eps is None else eps
        return _trailing("rms_norm", x, normalized_shape, weight, None, chosen)

    return computed("rms_norm", input, compute)


def channel_count(name: str, shape: tuple[Any, ...]) -> Dim:
    if len(shape) < 2:
        raise ShapeError(f"{name}: the input must have shape (N, C, ...), not {shape}")
    return shape[1]


def _per_channel(name: str, role: str, values: Any, x: Value) -> Value:
    column = fitting(name, role, values, x.shape[1:2], x.dtype)
    return shapes.reshaped(column, column.shape + (1,) * (x.ndim - 2))


def _affine(name: str, y: Value, weight: Any, bias: Any) -> Value:
    if weight is not None:
        y = y * _per_channel(name, "the weight", weight, y)
    return y if bias is None else y + _per_channel(name, "the bias", bias, y)


def _by_running(name: str, x: Value, mean: Any, variance: Any, eps: float) -> Value:
    if mean is None or variance is None:
        raise ShapeError(f"{name}: outside training it needs running_mean and running_var")
    scale = 1 / ew.sqrt(_per_channel(name, "running_var", variance, x) + eps)
    return (x - _per_channel(name, "running_mean", mean, x)) * scale


def _track(
    name: str, running: tuple[Any, Any], seen: tuple[Value, Value], momentum: Any, size: Dim
) -> None:
    """Move the running mean and variance towards those of a batch of `size` elements: both of
    them, or neither.
    """
    updates = []
    for role, handle, value in zip(("running_mean", "running_var"), running, seen):
        if handle is None:
            continue
        if not isinstance(handle, Array):
            raise DTypeError(f"{name} updates {role} in place, so it must be a Rabbet array")
        old, share = fitting(name, role, handle, value.shape, value.dtype), beside(value, momentum)
        new = shapes.stop_gradient(old * (1 - share) + value * share)
        if not isinstance(size, int):
            new = where(counted(size, dtypes.int64) > 0, new, old)
        updates.append((handle, astype(new, read(handle).dtype)))
    for handle, new in updates:
        write(handle, new)


def _by_batch(
    name: str, x: Value, axes: Axes, weight: Any, bias: Any, eps: float
) -> tuple[Value, Value, Value]:
    """The result, and the input's mean and unbiased variance."""
    size = product(x.shape[axis] for axis in axes)
    if (size == 1 or not isinstance(size, int)) and not finding_shapes():
        message = (
            f"{name}: an input of shape {x.shape} has one value for each channel, and so no "
            "variance. Train on larger batches, or call eval() first."
        )
        if size == 1:
            raise ShapeError(message)
        require(ew.not_equal(counted(size, dtypes.int64), 1), message=message, of_sizes=True)
    kept = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    affine = [
        shapes.full(kept, neutral, x.dtype)
        if given is None
        else shapes.broadcast_to(fitting(name, role, given, x.shape[1:2], x.dtype), kept)
        for role, given, neutral in (("the weight", weight, 1), ("the bias", bias, 0))
    ]
    y, mean, variance = normalization.batch_norm.bind(x, *affine, axes=axes, eps=float(eps))
    count = counted(size, x.dtype)
    return y, mean, variance * (count / ew.maximum(count - 1, 1))


def _by_all_ranks(total: Callable[[Array], Array], x: Value, eps: float) -> tuple[Value, ...]:
    """`_by_batch` over every rank's rows, of which this rank may have any number."""
    axes = (0, *range(2, x.ndim))
    rows = shapes.reshaped(counted(product(x.shape[axis] for axis in axes), x.dtype), (1,))
    sums = read(total(wrap(shapes.concat(rows, reduce_sum(x, axes=axes), axis=0))))
    count = shapes.slice_axis(sums, 0, 0, 1)
    mean = shapes.slice_axis(sums, 0, 1, x.shape[1]) / count
    centred = x - shapes.unreduced(mean, axes, x.shape)
    squares = read(total(wrap(reduce_sum(centred * centred, axes=axes))))
    y = centred * shapes.unreduced(1 / ew.sqrt(squares / count + eps), axes, x.shape)
    return y, mean, squares / ew.maximum(count - 1, 1)


def batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: float = 1e-5,
) -> Array:
    """Normalise each channel (axis 1) by the running statistics or, in training, by the batch's.

    Training also moves the running statistics, in place, `momentum` of the way to the batch's.
    """
    return batch_norm_across(
        None, input, running_mean, running_var, weight, bias, training, momentum, eps
    )


@fast()
def batch_norm_across(total: Total, input: Any, *arguments: Any) -> Array:
    """`batch_norm`, with the statistics of all ranks if `total` sums an array over them."""
    running_mean, running_var, weight, bias, training, momentum, eps = arguments
    name, given = "batch_norm", floating("batch_norm", input)
    x = widened(given)
    if x.shape == (0,):  # PyTorch's empty tensor, which has no channels to check
        return wrap(shapes.identity(given))
    channel_count(name, x.shape)
    if not training:
        y = _affine(name, _by_running(name, x, running_mean, running_var, eps), weight, bias)
        y = normalization.running_norm(y)
    elif total is None:
        y, mean, variance = _by_batch(name, x, (0, *range(2, x.ndim)), weight, bias, eps)
    else:
        y, mean, variance = _by_all_ranks(total, x, eps)
        y = _affine(name, y, weight, bias)
    size = x.type.size if total is None else 1  # other ranks have rows where this one has none
    if training and size != 0:
        _track(name, (running_mean, running_var), (mean, variance), momentum, size)
    return wrap(astype(y, given.dtype))


@fast()
def instance_norm(
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: Any = 0.1,
    eps: float = 1e-5,
) -> Array:
    """Normalise each channel of each row of an (N, C, ...) input by its own statistics."""
    if not use_input_stats:
        return batch_norm(input, running_mean, running_var, weight, bias, eps=eps)

    def compute(x: Value) -> Value:
        name = "instance_norm"
        channel_count(name, x.shape)
        y, mean, variance = _by_batch(name, x, tuple(range(2, x.ndim)), weight, bias, eps)
        if 0 not in x.shape:
            seen = mean_over(mean, (0,)), mean_over(variance, (0,))
            _track(name, (running_mean, running_var), seen, momentum, x.type.size)
        return y

    return computed("instance_norm", input, compute)


@fast()
def group_norm(
    input: Any, num_groups: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Array:
    """Normalise each of `num_groups` groups of channels of each row of an (N, C, ...) input."""

    def compute(x: Value) -> Value:
        groups, channels = as_int(num_groups, "num_groups", 1), channel_count("group_norm", x.shape)
        if channels // groups * groups != channels:
            raise ShapeError(
                f"group_norm: the input's {channels} channels (shape {x.shape}) do not divide into "
                f"{groups} groups."
            )
        split = shapes.reshaped(x, (x.shape[0], groups, channels // groups, *x.shape[2:]))
        y = _standardized(split, tuple(range(2, split.ndim)), eps)[0]
        return _affine("group_norm", shapes.reshaped(y, x.shape), weight, bias)

    return computed("group_norm", input, compute)


@fast()
def local_response_norm(
    input: Any, size: Any, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Array:
    """x / (k + alpha m) ** beta, where m is the mean square of `size` neighbouring channels."""

    def compute(x: Value) -> Value:
        window, channels = as_int(size, "size", 1), channel_count("local_response_norm", x.shape)
        before, after = (
            shapes.full(shapes.resized(x.shape, 1, width), 0, x.dtype)
            for width in (window // 2, (window - 1) // 2)
        )
        squares = shapes.concat(before, x * x, after, axis=1)
        first, *rest = (shapes.slice_axis(squares, 1, start, channels) for start in range(window))
        return x * ew.power(sum(rest, first) * (alpha / window) + k, -beta)

    return computed("local_response_norm", input, compute)


def _vector_axes(axis: Any, rank: int) -> Axes:
    """As in PyTorch, an array with no axes counts as a vector of one element."""
    return tuple(sorted(as_axes(axis, max(rank, 1))))[:rank]


def _length(x: Value, p: float, axes: Axes, eps: float) -> Value:
    """The p-norm over `axes`, at least `eps`, repeated to x's shape."""
    if p == 2 and axes:
        norm = ew.sqrt(reduce_sum(x * x, axes=axes))
    else:
        norm = as_value(vector_norm(wrap(x), axis=axes, ord=p))
    return shapes.unreduced(where(norm < eps, eps, norm), axes, x.shape)


@also_dim
@fast()
def normalize(input: Any, p: float = 2.0, axis: Any = 1, eps: float = 1e-12) -> Array:
    """Divide by the p-norm along `axis`, or by `eps` where that is larger."""
    return computed(
        "normalize", input, lambda x: x / _length(x, p, _vector_axes(axis, x.ndim), eps)
    )


@also_dim
@fast()
def cosine_similarity(x1: Any, x2: Any, axis: Any = 1, eps: float = 1e-8) -> Array:
    """The cosine of the angle between two inputs' vectors along `axis`."""

    def compute(first: Value) -> Value:
        pair = first, beside(first, x2)
        shape = shapes.common_shape("cosine_similarity", first.shape, as_value(x2).shape)
        axes = _vector_axes(axis, len(shape))
        a, b = (shapes.broadcast_to(x, shape) for x in pair)
        return reduce_sum(a / _length(a, 2, axes, eps) * (b / _length(b, 2, axes, eps)), axes=axes)

    return computed("cosine_similarity", x1, compute)
