"""Normalisation layers. A number of features or channels may be None, to come from the input.

Under `autocast`, their parameters and statistics stay wide and only the result is narrow.
"""

from collections.abc import Callable
from typing import Any

from rabbet.arrays import Array, asarray, maximum, ones_like, zeros
from rabbet.arrays.shard import shard
from rabbet.base import dtypes
from rabbet.base.arguments import as_int, as_ints
from rabbet.base.errors import ShapeError
from rabbet.nn import functional as F
from rabbet.nn import init, lazy
from rabbet.nn.functional.normalization import batch_norm_across, channel_count
from rabbet.nn.layers.configured import Configured
from rabbet.nn.parameter import Parameter

_FIRST_VALUES = {
    "weight": init.ones_,
    "bias": init.zeros_,
    "running_mean": init.zeros_,
    "running_var": init.ones_,
}


class _Norm(Configured):
    """Parameters and statistics that all have one shape."""

    weight: Parameter | None
    bias: Parameter | None

    def _declare(self, shape: Any, weight: bool, bias: bool, device: Any, dtype: Any) -> None:
        self._shape = shape
        self.weight = Parameter.lazy(shape, dtype, device) if weight else None
        self.bias = Parameter.lazy(shape, dtype, device) if weight and bias else None

    def _shaped(self) -> dict[str, Array]:
        found = {name: vars(self).get(name) for name in _FIRST_VALUES}
        return {name: array for name, array in found.items() if array is not None}

    def _size(self) -> int | None:
        sizes = [self._shape[0], *(lazy.size_of(array, 0) for array in self._shaped().values())]
        return next((size for size in sizes if size is not None), None)

    def _materialize(self, size: Any = None) -> None:
        shape = (self._size() or size, *self._shape[1:])
        if shape[0] is not None:
            for name, array in self._shaped().items():
                lazy.materialize(array, shape, _FIRST_VALUES[name])

    def reset_parameters(self) -> None:
        """Go back to weights of one and biases of zero."""
        for name, array in self._shaped().items():
            _FIRST_VALUES[name](array)

    def _normalized(self, x: Array, function: Callable[[Array], Array]) -> Array:
        """`function` of the input at float32 or wider, in the dtype that the layer computes in."""
        dtype = self.compute_dtype
        if dtype is None:
            dtype = next(iter(self._shaped().values()), x).dtype
            dtype = dtype if dtype in dtypes.INEXACT else lazy.layer_dtype(None)
        if x.dtype not in dtypes.COMPLEX:
            x = x.astype(dtypes.accumulator(dtype), copy=False)
        return function(x).astype(dtype, copy=False)

    def _channels_first(self, input: Any) -> Array:
        x, name = asarray(input), type(self).__name__
        channels = channel_count(name, x.shape)
        if self._size() not in (None, channels):
            raise ShapeError(
                f"{name}: the input has {channels} channels (shape {x.shape}) but the layer has "
                f"{self._size()}. If the channels are last, permute them to axis 1."
            )
        self._materialize(channels)
        return x


def _optional_size(size: Any, name: str) -> int | None:
    return None if size is None else as_int(size, name, 1)


class _Trailing(_Norm):
    def _declare_trailing(self, shape: Any, *rest: Any) -> None:
        self._declare((None,) if shape is None else as_ints(shape, "normalized_shape", 1), *rest)
        self._materialize()

    @property
    def normalized_shape(self) -> tuple[Any, ...]:
        """The sizes of the trailing axes; `(None,)` until the layer knows its size."""
        return (self._size(), *self._shape[1:])

    def _input(self, input: Any) -> tuple[Array, tuple[int, ...]]:
        x = asarray(input)
        self._materialize(*x.shape[-1:])
        return x, x.shape[-1:] if self._size() is None else self.normalized_shape


class LayerNorm(_Trailing):
    """Give the trailing axes mean 0 and variance 1, then a learnt scale and shift."""

    def __init__(
        self,
        normalized_shape: Any,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.eps, self.elementwise_affine = eps, elementwise_affine
        self._declare_trailing(normalized_shape, elementwise_affine, bias, device, dtype)

    def forward(self, input: Any) -> Array:
        x, shape = self._input(input)
        return self._normalized(
            x, lambda x: F.layer_norm(x, shape, self.weight, self.bias, self.eps)
        )


class RMSNorm(_Trailing):
    """Divide by the root mean square of the trailing axes, then apply a learnt scale."""

    def __init__(
        self,
        normalized_shape: Any,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.eps, self.elementwise_affine = eps, elementwise_affine
        self._declare_trailing(normalized_shape, elementwise_affine, False, device, dtype)

    def forward(self, input: Any) -> Array:
        x, shape = self._input(input)
        return self._normalized(x, lambda x: F.rms_norm(x, shape, self.weight, self.eps))


class GroupNorm(_Norm):
    """Normalise each group of channels of each row, then scale and shift each channel."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int | None,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.num_groups, self.eps, self.affine = as_int(num_groups, "num_groups", 1), eps, affine
        channels = _optional_size(num_channels, "num_channels")
        if channels is not None and channels % self.num_groups:
            raise ShapeError(
                f"GroupNorm: {channels} channels do not divide into {num_groups} groups"
            )
        self._declare((channels,), affine, bias, device, dtype)
        self._materialize()

    @property
    def num_channels(self) -> int | None:
        """None until the first input or `load_state_dict` gives it."""
        return self._size()

    def forward(self, input: Any) -> Array:
        return self._normalized(
            self._channels_first(input),
            lambda x: F.group_norm(x, self.num_groups, self.weight, self.bias, self.eps),
        )


class _Tracking(_Norm):
    """A layer that may keep running statistics of each channel."""

    running_mean: Array | None
    running_var: Array | None
    num_batches_tracked: Array | None
    _ranks: tuple[int, ...]
    # Set to a differentiable function that sums arrays over ranks, to share the statistics.
    _sum_over_ranks: Callable[[Any], Any] | None = None

    def __init__(
        self,
        num_features: int | None,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.eps, self.momentum, self.affine = eps, momentum, affine
        self.track_running_stats = tracks = track_running_stats
        shape = (_optional_size(num_features, "num_features"),)
        self._declare(shape, affine, bias, device, dtype)
        for name in ("running_mean", "running_var"):
            self.register_buffer(
                name, lazy.planned(Array, shape, dtype, device) if tracks else None
            )
        count = zeros((), dtypes.int64, device=device) if tracks else None
        self.register_buffer("num_batches_tracked", count)
        self._materialize()

    @property
    def num_features(self) -> int | None:
        """None until the first input or `load_state_dict` gives it."""
        return self._size()

    def reset_running_stats(self) -> None:
        """Forget the batches seen so far."""
        for name, buffer in self.named_buffers():
            _FIRST_VALUES.get(name, init.zeros_)(buffer)

    def reset_parameters(self) -> None:
        """Go back to weights of one and biases of zero, and forget the batches seen so far."""
        super().reset_parameters()
        self.reset_running_stats()

    def _of_rank(self, input: Any, *more: int) -> Array:
        x = asarray(input)
        if x.ndim not in self._ranks + more:
            raise ShapeError(
                f"{type(self).__name__}: the input must have {' or '.join(map(str, self._ranks))} "
                f"axes, as (N, C, ...), not shape {x.shape}"
            )
        return x

    def _arguments(self) -> tuple[Any, ...]:
        """The running statistics, the weight and bias, and whether to use the input's own."""
        tracked = self.track_running_stats or not self.training
        running = (self.running_mean, self.running_var) if tracked else (None, None)
        return *running, self.weight, self.bias, self.training or self.running_mean is None


class _BatchNorm(_Tracking):
    def forward(self, input: Any) -> Array:
        x = self._channels_first(self._of_rank(input))
        count = self.num_batches_tracked if self.training and self.track_running_stats else None
        share: Any = self.momentum
        if share is None:
            share = 0.0 if count is None else 1 / maximum(count + 1, 1)
        total = self._sum_over_ranks if self.training or shard.get() else None
        y = self._normalized(
            x, lambda x: batch_norm_across(total, x, *self._arguments(), share, self.eps)
        )
        if count is not None:
            count += 1
        return y


class BatchNorm1d(_BatchNorm):
    """Normalise each channel of an (N, C) or (N, C, L) input over the batch.

    In training it uses the batch's statistics, and moves running ones `momentum` of the way to
    them; with `momentum=None` those are plain averages. After `eval()` it uses the running ones.
    """

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """BatchNorm1d for an (N, C, H, W) input."""

    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    """BatchNorm1d for an (N, C, D, H, W) input."""

    _ranks = (5,)


class _InstanceNorm(_Tracking):
    def __init__(
        self,
        num_features: int | None,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)

    def forward(self, input: Any) -> Array:
        x = self._of_rank(input, self._ranks[0] - 1)
        if x.ndim not in self._ranks:
            return self.forward(x.reshape((1, *x.shape))).reshape(x.shape)
        mean, variance, weight, bias, own = self._arguments()
        y = self._normalized(
            self._channels_first(x),
            lambda x: F.instance_norm(
                x, mean, variance, weight, bias, own, self.momentum or 0.0, self.eps
            ),
        )
        if self._sum_over_ranks and self.training and mean is not None:
            # Each rank has moved them by its own rows' mean.
            parts = [each.astype(dtypes.accumulator(each.dtype)) for each in (mean, variance)]
            parts.append(ones_like(parts[0]))
            *sums, rows = self._sum_over_ranks([part * x.shape[0] for part in parts])
            mean[...], variance[...] = (total / rows for total in sums)
        return y


class InstanceNorm1d(_InstanceNorm):
    """Normalise each channel of each row of an (N, C, L) input by its own statistics."""

    _ranks = (3,)


class InstanceNorm2d(_InstanceNorm):
    """InstanceNorm1d for an (N, C, H, W) input."""

    _ranks = (4,)


class InstanceNorm3d(_InstanceNorm):
    """InstanceNorm1d for an (N, C, D, H, W) input."""

    _ranks = (5,)


class LocalResponseNorm(Configured):
    """x / (k + alpha m) ** beta, where m is the mean square of `size` neighbouring channels."""

    def __init__(self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> None:
        super().__init__()
        self.size, self.alpha, self.beta, self.k = as_int(size, "size", 1), alpha, beta, k

    def forward(self, input: Any) -> Array:
        return F.local_response_norm(input, self.size, self.alpha, self.beta, self.k)
