"""Arithmetic, comparisons and activations, with PyTorch's promotion and its gradients at kinks."""

import functools
import math
from collections.abc import Callable
from typing import Any

from rabbet import arrays as rb
from rabbet import special
from rabbet.arrays import Array
from rabbet.base import dtypes
from rabbet.base.dtypes import DType
from rabbet.interop.arithmetic import check, erf, fmod, truncated_divide
from rabbet.interop.pytorch.operators.table import Like, Scalar, Table, cast, refuse_unless, wide
from rabbet.interop.pytorch.tensors import promoted_dtype
from rabbet.nn import functional as F

table = Table()


def _operand(x: Array | Scalar, like: Like) -> Array:
    return wide(cast(x, like.dtype) if isinstance(x, Array) and x.ndim else rb.asarray(x), like)


def _unary(function: Callable[[Array], Array]) -> Callable[..., Array]:
    return lambda x, like: function(wide(x, like))


def _binary(function: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    return lambda x, other, like: function(_operand(x, like), _operand(other, like))


def _comparison(function: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    def compare(x: Array | Scalar, other: Array | Scalar) -> Array:
        dtype = promoted_dtype(x, other)
        return function(cast(x, dtype), cast(other, dtype))

    return compare


def _rounding(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: function(x) if x.dtype in dtypes.FLOAT else x


def _sign(x: Array) -> Array:
    return rb.where(rb.isnan(x), 0, rb.sign(x))


_NAMESAKES = "abs acos acosh asin asinh atan atanh cos cosh exp expm1 log log10 log1p log2 "
_NAMESAKES += "reciprocal sin sinh sqrt square tan tanh"
_UNARY: dict[str, Callable[[Array], Array]] = {
    **{name: getattr(rb, name) for name in _NAMESAKES.split()},
    "neg": rb.negative,
    "bitwise_not": rb.bitwise_invert,
    "sign sgn": _sign,
    "floor": _rounding(rb.floor),
    "ceil": _rounding(rb.ceil),
    "trunc": _rounding(rb.trunc),
    "round.default": _rounding(rb.round),
    "rsqrt": lambda x: 1 / rb.sqrt(x),
    "exp2": lambda x: rb.pow(2, x),
    "erf": erf,
    "erfc": special.erfc,
    "erfinv": special.erfinv,
    "special_erfcx": special.erfcx,
    "special_ndtr": special.ndtr,
    "special_log_ndtr": special.log_ndtr,
    "special_ndtri": special.ndtri,
    "special_entr": special.entr,
    "lgamma": special.gammaln,
    "digamma": special.digamma,
    "sigmoid": F.sigmoid,
    "relu": F.relu,
    "relu6": F.relu6,
    "silu": F.silu,
    "mish": F.mish,
    "selu": F.selu,
    "hardswish": F.hardswish,
    "hardsigmoid": F.hardsigmoid,
    "log_sigmoid": F.logsigmoid,
}
_BINARY: dict[str, Callable[[Array, Array], Array]] = {
    "mul": rb.multiply,
    "maximum max.other": rb.maximum,
    "minimum min.other": rb.minimum,
    "atan2": rb.atan2,
    "hypot": rb.hypot,
    "copysign": rb.copysign,
    "logaddexp": rb.logaddexp,
    "igamma": special.gammainc,
    "igammac": special.gammaincc,
    "bitwise_and __and__": rb.bitwise_and,
    "bitwise_or __or__": rb.bitwise_or,
    "bitwise_xor __xor__": rb.bitwise_xor,
}
_COMPARISONS = {
    "eq": rb.equal,
    "ne": rb.not_equal,
    "lt": rb.less,
    "le": rb.less_equal,
    "gt": rb.greater,
    "ge": rb.greater_equal,
}
for _kind, _functions in ((_unary, _UNARY), (_binary, _BINARY), (_comparison, _COMPARISONS)):
    for _names, _function in _functions.items():
        table(_names)(_kind(_function))  # type: ignore[arg-type]

for _name in ("isnan", "isinf", "isfinite", "logical_not"):
    table(_name)(functools.partial(lambda function, x: function(x), getattr(rb, _name)))
for _name in ("logical_and", "logical_or", "logical_xor"):
    table(_name)(functools.partial(lambda f, x, other: f(x, other), getattr(rb, _name)))


def _scaled(x: Array | Scalar, alpha: Scalar, like: Like) -> Array:
    x = _operand(x, like)
    return x if isinstance(alpha, int | float) and alpha == 1 else x * _operand(alpha, like)


@table("add")
def _add(x: Array, other: Array | Scalar, like: Like, alpha: Scalar = 1) -> Array:
    return _operand(x, like) + _scaled(other, alpha, like)


@table("sub")
def _sub(x: Array, other: Array | Scalar, like: Like, alpha: Scalar = 1) -> Array:
    return _operand(x, like) - _scaled(other, alpha, like)


@table("rsub")
def _rsub(x: Array, other: Array | Scalar, like: Like, alpha: Scalar = 1) -> Array:
    return _operand(other, like) - _scaled(x, alpha, like)


def _divisor(other: Array | Scalar, like: Like) -> Array:
    """PyTorch raises for an integer division by zero."""
    divisor = _operand(other, like)
    if like.dtype not in dtypes.FLOAT and not (type(other) is int and other):
        check(divisor != 0, "ZeroDivisionError")
    return divisor


@table("div")
def _div(x: Array, other: Array | Scalar, like: Like, rounding_mode: str | None = None) -> Array:
    x, divisor = _operand(x, like), _divisor(other, like)
    if rounding_mode is None:
        return x / divisor
    if rounding_mode == "floor":
        return x // divisor
    return truncated_divide(x, divisor)


@table("floor_divide")
def _floor_divide(x: Array, other: Array | Scalar, like: Like) -> Array:
    return _div(x, other, like, "floor")


@table("remainder")
def _remainder(x: Array, other: Array | Scalar, like: Like) -> Array:
    return _operand(x, like) % _divisor(other, like)


@table("fmod")
def _fmod(x: Array, other: Array | Scalar, like: Like) -> Array:
    return fmod(_operand(x, like), _divisor(other, like))


def _shift(function: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    def shift(x: Array, other: Array | Scalar, like: Like) -> Array:
        fits = type(other) is int and 0 <= other < 8 * like.dtype.itemsize
        refuse_unless(fits, "a count that may be out of range")
        return function(_operand(x, like), _operand(other, like))

    return shift


table("bitwise_left_shift __lshift__")(_shift(rb.bitwise_left_shift))
table("bitwise_right_shift __rshift__")(_shift(rb.bitwise_right_shift))


@table("pow")
def _pow(x: Array | Scalar, exponent: Array | Scalar, like: Like) -> Array:
    x = _operand(x, like)
    if isinstance(exponent, int | float):
        if exponent in (1, 2, 3):
            return math.prod([x] * (int(exponent) - 1), start=x)
        if exponent in (0.5, -0.5):
            return rb.sqrt(x) if exponent > 0 else 1 / rb.sqrt(x)
    else:
        refuse_unless(like.dtype in dtypes.FLOAT, "integer powers, which may be negative")
    return rb.pow(x, _operand(exponent, like))


@table("clamp clamp_min clamp_max clip")
def _clamp(x: Array, like: Like, min: Any = None, max: Any = None) -> Array:
    """At a bound itself the gradient is x's."""
    x = _operand(x, like)
    for bound, beyond in ((min, rb.less), (max, rb.greater)):
        if bound is not None:
            bound = _operand(bound, like)
            x = rb.where(beyond(x, bound) | rb.isnan(bound), bound, x)
    return x


def _choose(condition: Array, a: Array | Scalar, b: Array | Scalar, dtype: DType) -> Array:
    return rb.where(cast(condition, dtypes.bool_), cast(a, dtype), cast(b, dtype))


@table("where.self where.Scalar where.ScalarSelf where.ScalarOther")
def _where(condition: Array, self: Array | Scalar, other: Array | Scalar, like: Like) -> Array:
    return _choose(condition, self, other, like.dtype)


@table("masked_fill")
def _masked_fill(x: Array, mask: Array, value: Array | Scalar) -> Array:
    return _choose(mask, value, x, x.dtype)


@table("polygamma")
def _polygamma(n: int, self: Array, like: Like) -> Array:
    return special.polygamma(n, wide(self, like))


def _times_logarithm(function: Callable[[Array, Array], Array], pole: int) -> Callable[..., Array]:
    """Where x is 0 and the logarithm is not finite, x has no gradient."""
    return _binary(lambda x, y: function(rb.where((x == 0) & (y <= pole), 0, x), y))


table("xlogy")(_times_logarithm(special.xlogy, 0))
table("special_xlog1py")(_times_logarithm(special.xlog1py, -1))


@table("gelu")
def _gelu(x: Array, approximate: str = "none") -> Array:
    return F.gelu(x, approximate)


@table("hardtanh")
def _hardtanh(x: Array, min_val: float = -1, max_val: float = 1) -> Array:
    refuse_unless(x.dtype in dtypes.FLOAT, "integers")
    return F.hardtanh(x, min_val, max_val)


@table("leaky_relu")
def _leaky_relu(x: Array, negative_slope: float = 0.01) -> Array:
    return F.leaky_relu(x, negative_slope)


@table("elu")
def _elu(x: Array, alpha: float = 1) -> Array:
    return F.elu(x, alpha)


@table("softplus")
def _softplus(x: Array, beta: float = 1, threshold: float = 20) -> Array:
    return F.softplus(x, beta, threshold)


@table("prelu")
def _prelu(x: Array, weight: Array) -> Array:
    return F.prelu(x, weight)


@table("_assert_async")
def _assert(x: Array, assert_msg: str = "an assertion about a tensor failed") -> None:
    check(cast(x, dtypes.bool_), assert_msg)
