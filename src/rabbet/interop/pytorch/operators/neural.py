"""Layers and losses, which `rabbet.nn.functional` has under the same names."""

from collections.abc import Callable
from typing import Any

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.base import dtypes
from rabbet.interop.pytorch.operators.table import Like, Sizes, Table, cast, refuse_unless
from rabbet.nn import functional as F

table = Table()
_REDUCTIONS = ("none", "mean", "sum")


def _each(sizes: Any) -> Any:
    """ATen may give one size in a list for all axes, or an empty list for the default."""
    return sizes if isinstance(sizes, str) else sizes[0] if len(sizes) == 1 else sizes or None


def _convolution(function: Callable[..., Array], transposed: bool) -> Callable[..., Array]:
    def convolve(
        x: Array,
        weight: Array,
        bias: Array | None,
        stride: Sizes,
        padding: Any,
        dilation: Sizes,
        groups: int,
        output_padding: Sizes = None,
    ) -> Array:
        refuse_unless(x.dtype in dtypes.FLOAT, "integers")
        more = {"output_padding": _each(output_padding)} if transposed else {}
        sizes = {"stride": _each(stride), "padding": _each(padding), "dilation": _each(dilation)}
        return function(x, weight, bias, groups=groups, **sizes, **more)

    return convolve


def _max_pool(function: Callable[..., Any], indices: bool) -> Callable[..., Any]:
    def pool(
        x: Array,
        kernel_size: Sizes,
        stride: Sizes,
        padding: Sizes,
        dilation: Sizes,
        ceil_mode: bool,
    ) -> Any:
        sizes = map(_each, (kernel_size, stride, padding, dilation))
        return function(x, *sizes, ceil_mode=ceil_mode, return_indices=indices)

    return pool


def _avg_pool(function: Callable[..., Array]) -> Callable[..., Array]:
    def pool(
        x: Array,
        kernel_size: Sizes,
        stride: Sizes,
        padding: Sizes,
        ceil_mode: bool,
        count_include_pad: bool,
        divisor_override: int | None = None,
    ) -> Array:
        refuse_unless(x.dtype in dtypes.FLOAT, "integers")
        more = [] if divisor_override is None else [divisor_override]
        sizes = map(_each, (kernel_size, stride, padding))
        return function(x, *sizes, ceil_mode, count_include_pad, *more)

    return pool


def _adaptive(function: Callable[..., Any], *options: bool) -> Callable[..., Any]:
    return lambda x, output_size: function(x, _each(output_size), *options)


def _upsample(mode: str) -> Callable[..., Array]:
    def resize(
        x: Array, output_size: Sizes, scale_factors: Any, align_corners: bool | None = None
    ) -> Array:
        refuse_unless(x.dtype in dtypes.FLOAT, "integers")
        return F.interpolate(x, output_size, scale_factors, mode, align_corners)

    return resize


for _n, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    _f = vars(F)
    table(f"conv{_n}d")(_convolution(_f[f"conv{_n}d"], False))
    table(f"conv_transpose{_n}d")(_convolution(_f[f"conv_transpose{_n}d"], True))
    table(f"max_pool{_n}d")(_max_pool(_f[f"max_pool{_n}d"], False))
    table(f"max_pool{_n}d_with_indices")(_max_pool(_f[f"max_pool{_n}d"], True))
    table(f"avg_pool{_n}d")(_avg_pool(_f[f"avg_pool{_n}d"]))
    table(f"adaptive_avg_pool{_n}d")(_adaptive(_f[f"adaptive_avg_pool{_n}d"]))
    table(f"adaptive_max_pool{_n}d")(_adaptive(_f[f"adaptive_max_pool{_n}d"], True))
    table(f"upsample_nearest{_n}d.vec")(_upsample("nearest"))
    table(f"upsample_{_linear}{_n}d.vec")(_upsample(_linear))


@table("softmax _softmax")
def _softmax(x: Array, dim: int, like: Like) -> Array:
    return rb.reshape(F.softmax(cast(x if x.ndim else x[None], like.dtype), dim), like.shape)


@table("log_softmax _log_softmax")
def _log_softmax(x: Array, dim: int, like: Like) -> Array:
    return rb.reshape(F.log_softmax(cast(x if x.ndim else x[None], like.dtype), dim), like.shape)


@table("layer_norm")
def _layer_norm(x: Array, normalized_shape: Sizes, weight: Any, bias: Any, eps: float) -> Array:
    return F.layer_norm(x, normalized_shape, weight, bias, eps)


@table("rms_norm")
def _rms_norm(x: Array, normalized_shape: Sizes, weight: Any, eps: float | None) -> Array:
    return F.rms_norm(x, normalized_shape, weight, eps)


@table("group_norm")
def _group_norm(x: Array, num_groups: int, weight: Any, bias: Any, eps: float) -> Array:
    return F.group_norm(x, num_groups, weight, bias, eps)


@table("batch_norm")
def _batch_norm(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: Array | None,
    running_var: Array | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Array:
    return F.batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps)


@table("instance_norm")
def _instance_norm(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: Array | None,
    running_var: Array | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
) -> Array:
    return F.instance_norm(
        x, running_mean, running_var, weight, bias, use_input_stats, momentum, eps
    )


@table("scaled_dot_product_attention")
def _attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Array:
    return F.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
    )


@table("cross_entropy_loss")
def _cross_entropy(
    x: Array, target: Array, weight: Any, reduction: int, ignore_index: int, label_smoothing: float
) -> Array:
    options: Any = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
    return F.cross_entropy(x, target, weight, reduction=_REDUCTIONS[reduction], **options)


@table("nll_loss_nd nll_loss nll_loss2d")
def _nll_loss(x: Array, target: Array, weight: Any, reduction: int, ignore_index: int) -> Array:
    chosen = _REDUCTIONS[reduction]
    return F.nll_loss(x, target, weight, ignore_index=ignore_index, reduction=chosen)


@table("binary_cross_entropy")
def _binary(x: Array, target: Array, weight: Array | None, reduction: int) -> Array:
    return F.binary_cross_entropy(x, target, weight, reduction=_REDUCTIONS[reduction])


@table("binary_cross_entropy_with_logits")
def _with_logits(x: Array, target: Array, weight: Any, pos_weight: Any, reduction: int) -> Array:
    return F.binary_cross_entropy_with_logits(
        x, target, weight, reduction=_REDUCTIONS[reduction], pos_weight=pos_weight
    )
