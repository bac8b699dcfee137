"""Layers and losses, which `rabbet.nn.functional` has under the same names."""

from collections.abc import Callable
from typing import Any

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.base import dtypes
from rabbet.base.arguments import as_shape
from rabbet.interop.pytorch.operators.table import Like, Sizes, Table, cast, refuse_unless
from rabbet.nn import functional as F
from rabbet.nn.functional.fractional import fractional_maxima
from rabbet.nn.functional.unpooling import unpooled

table = Table()
_REDUCTIONS = ("none", "mean", "sum")
_SAMPLING, _PADDING = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")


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


@table("multi_margin_loss")
def _multi_margin(
    x: Array, target: Array, p: int, margin: float, weight: Any, reduction: int, like: Like
) -> Array:
    losses = F.multi_margin_loss(x, target, p, margin, weight, reduction=_REDUCTIONS[reduction])
    return rb.reshape(losses, like.shape)


@table("multilabel_margin_loss")
def _multilabel_margin(x: Array, target: Array, reduction: int) -> Array:
    return F.multilabel_margin_loss(x, target, reduction=_REDUCTIONS[reduction])


def _fake_losses(arguments: dict[str, Any]) -> Any:
    log_probs = arguments["log_probs"]
    return log_probs.new_empty(() if arguments["reduction"] else log_probs.shape[1:-1])


@table("ctc_loss", fake=_fake_losses)
def _ctc_loss(
    x: Array,
    targets: Array,
    input_lengths: Any,
    target_lengths: Any,
    blank: int,
    reduction: int,
    zero_infinity: bool,
) -> Array:
    options = blank, _REDUCTIONS[reduction], zero_infinity
    return F.ctc_loss(x, targets, input_lengths, target_lengths, *options)


@table("im2col")
def _unfold(x: Array, kernel_size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> Array:
    return F.unfold(x, kernel_size, dilation, padding, stride)


@table("col2im")
def _fold(
    x: Array, output_size: Sizes, kernel_size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes
) -> Array:
    return F.fold(x, output_size, kernel_size, dilation, padding, stride)


@table("grid_sampler grid_sampler_2d grid_sampler_3d")
def _grid_sample(
    x: Array, grid: Array, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Array:
    modes = _SAMPLING[interpolation_mode], _PADDING[padding_mode]
    return F.grid_sample(x, grid, *modes, align_corners)


@table("affine_grid_generator")
def _affine_grid(theta: Array, size: Sizes, align_corners: bool) -> Array:
    return F.affine_grid(theta, size, align_corners)


@table("max_unpool2d max_unpool3d")
def _max_unpool(
    x: Array, indices: Array, output_size: Sizes, stride: Sizes = None, padding: Sizes = None
) -> Array:
    """The window has served only to find `output_size`."""
    return unpooled("max_unpool", x, indices, as_shape(output_size))


@table("fractional_max_pool2d fractional_max_pool3d")
def _fractional_max_pool(
    x: Array, kernel_size: Sizes, output_size: Sizes, random_samples: Array
) -> Any:
    rank = random_samples.shape[-1]
    return fractional_maxima(rank, x, kernel_size, output_size, None, True, random_samples)


@table("rrelu")
def _rrelu(x: Array, lower: float, upper: float, training: bool) -> Array:
    return F.rrelu(x, lower, upper, training)


@table("pdist _pdist_forward")
def _pdist(x: Array, p: float) -> Array:
    return F.pdist(x, p)


@table("hamming_window")
def _hamming_window(
    length: int, like: Like, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46
) -> Array:
    return F.hamming_window(length, periodic, alpha, beta, dtype=like.dtype)
