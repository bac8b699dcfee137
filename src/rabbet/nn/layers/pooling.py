"""Layers that pool or resize images."""

from typing import Any, ClassVar

from rabbet.arrays import Array
from rabbet.nn.functional import interpolate, pooling
from rabbet.nn.functional.fractional import fractional_maxima
from rabbet.nn.functional.unpooling import unpool_maxima
from rabbet.nn.layers.configured import Configured


class _Pool(Configured):
    _rank: ClassVar[int]


class _MaxPool(_Pool):
    def __init__(
        self,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.dilation = padding, dilation
        self.return_indices, self.ceil_mode = return_indices, ceil_mode

    def forward(self, input: Any) -> Any:
        window = self.kernel_size, self.stride, self.padding, self.dilation
        return pooling.pool_maxima(self._rank, input, *window, self.ceil_mode, self.return_indices)


class _AvgPool(_Pool):
    def __init__(
        self,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: Any = None,
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.ceil_mode = padding, ceil_mode
        self.count_include_pad, self.divisor_override = count_include_pad, divisor_override

    def forward(self, input: Any) -> Array:
        window = self.kernel_size, self.stride, self.padding, self.ceil_mode
        return pooling.pool_means(
            self._rank, input, *window, self.count_include_pad, self.divisor_override
        )


class _AdaptiveAvgPool(_Pool):
    def __init__(self, output_size: Any) -> None:
        super().__init__()
        self.output_size = output_size

    def forward(self, input: Any) -> Array:
        return pooling.adaptive_means(self._rank, input, self.output_size)


class _AdaptiveMaxPool(_Pool):
    def __init__(self, output_size: Any, return_indices: bool = False) -> None:
        super().__init__()
        self.output_size, self.return_indices = output_size, return_indices

    def forward(self, input: Any) -> Any:
        return pooling.adaptive_maxima(self._rank, input, self.output_size, self.return_indices)


class _MaxUnpool(_Pool):
    def __init__(self, kernel_size: Any, stride: Any = None, padding: Any = 0) -> None:
        super().__init__()
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding = padding

    def forward(self, input: Any, indices: Any, output_size: Any = None) -> Array:
        window = self.kernel_size, self.stride, self.padding
        return unpool_maxima(self._rank, input, indices, *window, output_size)


class _FractionalMaxPool(_Pool):
    _random_samples: Array | None

    def __init__(
        self,
        kernel_size: Any,
        output_size: Any = None,
        output_ratio: Any = None,
        return_indices: bool = False,
        _random_samples: Any = None,
    ) -> None:
        super().__init__()
        self.kernel_size, self.return_indices = kernel_size, return_indices
        self.output_size, self.output_ratio = output_size, output_ratio
        self.register_buffer("_random_samples", _random_samples)

    def forward(self, input: Any) -> Any:
        sizes = self.kernel_size, self.output_size, self.output_ratio
        options = self.return_indices, self._random_samples
        return fractional_maxima(self._rank, input, *sizes, *options)


class MaxPool1d(_MaxPool):
    """`max_pool1d` as a layer."""

    _rank = 1


class MaxPool2d(_MaxPool):
    """`max_pool2d` as a layer."""

    _rank = 2


class MaxPool3d(_MaxPool):
    """`max_pool3d` as a layer."""

    _rank = 3


class AvgPool1d(_AvgPool):
    """`avg_pool1d` as a layer."""

    _rank = 1


class AvgPool2d(_AvgPool):
    """`avg_pool2d` as a layer."""

    _rank = 2


class AvgPool3d(_AvgPool):
    """`avg_pool3d` as a layer."""

    _rank = 3


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """`adaptive_avg_pool1d` as a layer."""

    _rank = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """`adaptive_avg_pool2d` as a layer."""

    _rank = 2


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    """`adaptive_avg_pool3d` as a layer."""

    _rank = 3


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    """`adaptive_max_pool1d` as a layer."""

    _rank = 1


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    """`adaptive_max_pool2d` as a layer."""

    _rank = 2


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    """`adaptive_max_pool3d` as a layer."""

    _rank = 3


class MaxUnpool1d(_MaxUnpool):
    """`max_unpool1d` as a layer."""

    _rank = 1


class MaxUnpool2d(_MaxUnpool):
    """`max_unpool2d` as a layer."""

    _rank = 2


class MaxUnpool3d(_MaxUnpool):
    """`max_unpool3d` as a layer."""

    _rank = 3


class FractionalMaxPool2d(_FractionalMaxPool):
    """`fractional_max_pool2d` as a layer."""

    _rank = 2


class FractionalMaxPool3d(_FractionalMaxPool):
    """`fractional_max_pool3d` as a layer."""

    _rank = 3


class Upsample(Configured):
    """`interpolate` as a layer."""

    def __init__(
        self,
        size: Any = None,
        scale_factor: Any = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        super().__init__()
        self.size, self.scale_factor, self.mode = size, scale_factor, mode
        self.align_corners, self.recompute_scale_factor = align_corners, recompute_scale_factor

    def forward(self, input: Any) -> Array:
        options = self.mode, self.align_corners, self.recompute_scale_factor
        return interpolate(input, self.size, self.scale_factor, *options)


class UpsamplingNearest2d(Upsample):
    """`Upsample` with the mode "nearest"."""

    def __init__(self, size: Any = None, scale_factor: Any = None) -> None:
        super().__init__(size, scale_factor)


class UpsamplingBilinear2d(Upsample):
    """`Upsample` with the mode "bilinear" and aligned corners."""

    def __init__(self, size: Any = None, scale_factor: Any = None) -> None:
        super().__init__(size, scale_factor, "bilinear", True)
