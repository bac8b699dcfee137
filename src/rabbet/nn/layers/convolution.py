"""Convolution layers."""

from typing import Any, ClassVar

from rabbet.arrays import Array, asarray, pad
from rabbet.base.arguments import as_int, as_ints
from rabbet.base.errors import ShapeError
from rabbet.base.sizes import product
from rabbet.nn import derived, init
from rabbet.nn.functional.convolution import convolve, convolve_transposed, sliding, spread
from rabbet.nn.functional.images import check_rank, per_axis
from rabbet.nn.functional.operands import check_option
from rabbet.nn.functional.padding import NUMPY_MODES
from rabbet.nn.lazy import plan_of, size_of
from rabbet.nn.module import Module
from rabbet.nn.parameter import Parameter

_PADDING = {"zeros": "constant", **NUMPY_MODES}


class _Filters(Module):
    """The weight, the bias and the window of a convolution or a transposed one."""

    _rank: ClassVar[int]
    _transposed: ClassVar[bool] = False

    def __init__(
        self,
        in_channels: int | None,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        check_option(
            name, "padding_mode", padding_mode, *(["zeros"] if self._transposed else _PADDING)
        )
        self.kernel_size = per_axis(name, "kernel_size", kernel_size, self._rank)
        window = sliding(name, self.kernel_size, stride, padding, dilation)
        self.stride, self.dilation, self.padding_mode = window.stride, window.dilation, padding_mode
        self.padding = padding if isinstance(padding, str) else window.before
        self.groups = as_int(groups, f"{name}: groups", 1)
        self.out_channels = self._channels("out_channels", out_channels)
        self.weight = Parameter.lazy(self._weight_shape(None), dtype, device)
        self.bias = Parameter.lazy((self.out_channels,), dtype, device) if bias else None
        if in_channels is not None:
            self._materialize(in_channels)

    @property
    def in_channels(self) -> int | None:
        """None until the first input or `load_state_dict` gives it."""
        weight = derived.outline(self, "weight")
        if self._transposed:
            return size_of(weight, 0)
        each = size_of(weight, 1)
        return each and each * self.groups

    def _channels(self, argument: str, given: Any) -> int:
        name = type(self).__name__
        count = as_int(given, f"{name}: {argument}", 0)
        if count % self.groups:
            raise ShapeError(
                f"{name}: {argument} {count} does not divide into {self.groups} groups"
            )
        return count

    def _weight_shape(self, inputs: int | None) -> tuple[Any, ...]:
        if self._transposed:
            return (inputs, self.out_channels // self.groups, *self.kernel_size)
        return (self.out_channels, inputs and inputs // self.groups, *self.kernel_size)

    def _materialize(self, in_channels: Any) -> None:
        shape = self._weight_shape(self._channels("in_channels", in_channels))
        fill = init.fan_in_uniform(product(shape[1:]))
        self.weight.materialize(shape, fill)
        if self.bias is not None:
            self.bias.materialize((self.out_channels,), fill)

    def reset_parameters(self) -> None:
        """Draw new weights, uniform within ±1 / sqrt(the elements of `weight[0]`)."""
        if self.in_channels is not None:
            for parameter in self.parameters():
                init.fan_in_uniform(product(self.weight.shape[1:]))(parameter)

    def _prepared(self, input: Any) -> list[Any]:
        """The input, the weight and the bias."""
        weight, bias = self.weight, self.bias
        if plan_of(weight) or plan_of(bias):
            shape = asarray(input).shape
            check_rank(type(self).__name__, shape, self._rank)
            self._materialize(self.in_channels or shape[-self._rank - 1])
        return self._as_computed(input, weight, bias)

    def extra_repr(self) -> str:
        shown = [f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}"]
        zeros, ones = (0,) * self._rank, (1,) * self._rank
        defaults = {
            "stride": None,
            "padding": zeros,
            "dilation": ones,
            "output_padding": zeros,
            "groups": 1,
            "padding_mode": "zeros",
        }
        for name, default in defaults.items():
            if getattr(self, name, default) != default:
                shown.append(f"{name}={getattr(self, name)!r}")
        return ", ".join(shown + ["bias=False"] * (self.bias is None))


class _Conv(_Filters):
    def forward(self, input: Any) -> Array:
        x, weight, bias = self._prepared(input)
        name, padding = type(self).__name__, self.padding
        if self.padding_mode != "zeros":
            check_rank(name, x.shape, self._rank)
            window = sliding(name, self.kernel_size, self.stride, padding, self.dilation)
            widths = [(0, 0)] * (x.ndim - self._rank) + list(zip(window.before, window.after))
            x, padding = pad(x, widths, mode=_PADDING[self.padding_mode]), "valid"
        settings = self.stride, padding, self.dilation, self.groups
        return convolve(self._rank, x, weight, bias, *settings)


class _ConvTranspose(_Filters):
    _transposed = True

    def __init__(
        self,
        in_channels: int | None,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Any = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        name = type(self).__name__
        window = kernel_size, stride, per_axis(name, "padding", padding, self._rank, 0), dilation
        super().__init__(
            in_channels, out_channels, *window, groups, bias, padding_mode, device, dtype
        )
        self.output_padding = per_axis(name, "output_padding", output_padding, self._rank, 0)

    def _padding_for(self, shape: tuple[Any, ...], output_size: Any) -> tuple[int, ...]:
        name, rank = type(self).__name__, self._rank
        check_rank(name, shape, rank)
        wanted = per_axis(name, "output_size", as_ints(output_size, "output_size")[-rank:], rank)
        window = sliding(name, self.kernel_size, self.stride, self.padding, self.dilation)
        smallest = spread(shape[-rank:], window)
        extra = tuple(size - n for size, n in zip(wanted, smallest))
        if not all(0 <= n < step for n, step in zip(extra, self.stride)):
            raise ShapeError(
                f"{name}: for an input of shape {shape}, output_size must be {smallest} or exceed "
                f"that by less than the stride {self.stride}, not {wanted}."
            )
        return extra

    def forward(self, input: Any, output_size: Any = None) -> Array:
        x, weight, bias = self._prepared(input)
        extra = (
            self.output_padding if output_size is None else self._padding_for(x.shape, output_size)
        )
        settings = self.stride, self.padding, extra, self.groups, self.dilation
        return convolve_transposed(self._rank, x, weight, bias, *settings)


class Conv1d(_Conv):
    """`conv1d` with learnt weights. `in_channels=None` takes the first input's."""

    _rank = 1


class Conv2d(_Conv):
    """`conv2d` with learnt weights. `in_channels=None` takes the first input's."""

    _rank = 2


class Conv3d(_Conv):
    """`conv3d` with learnt weights. `in_channels=None` takes the first input's."""

    _rank = 3


class ConvTranspose1d(_ConvTranspose):
    """`conv_transpose1d` with learnt weights. `in_channels=None` takes the first input's."""

    _rank = 1


class ConvTranspose2d(_ConvTranspose):
    """`conv_transpose2d` with learnt weights. `in_channels=None` takes the first input's."""

    _rank = 2


class ConvTranspose3d(_ConvTranspose):
    """`conv_transpose3d` with learnt weights. `in_channels=None` takes the first input's."""

    _rank = 3
