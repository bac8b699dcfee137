"""New tensors, copies and random draws. A draw has PyTorch's distribution, and our bits."""

from rabbet import arrays as rb
from rabbet.arrays import Array, random
from rabbet.base import dtypes
from rabbet.interop.pytorch.operators.table import Like, Scalar, Sizes, Table, cast, refuse_unless
from rabbet.nn import functional as F

table = Table()


def _filled(value: Array | Scalar, like: Like) -> Array:
    return rb.broadcast_to(cast(value, like.dtype), like.shape)


@table("zeros zeros_like new_zeros zero empty empty_like new_empty")
@table("empty_strided new_empty_strided")
def _zeros(_: object, like: Like, size: Sizes = None, stride: Sizes = None) -> Array:
    return _filled(0, like)


@table("ones ones_like new_ones")
def _ones(_: object, like: Like, size: Sizes = None) -> Array:
    return _filled(1, like)


@table("full full_like new_full")
def _full(_: object, fill_value: Scalar, like: Like, size: Sizes = None) -> Array:
    return _filled(fill_value, like)


@table("fill")
def _fill(_: Array, value: Array | Scalar, like: Like) -> Array:
    return _filled(value, like)


@table("copy")
def _copy(_: Array, src: Array | Scalar, like: Like) -> Array:
    return _filled(src, like)


@table("scalar_tensor")
def _scalar_tensor(s: Scalar, like: Like) -> Array:
    return _filled(s, like)


@table("clone contiguous to _to_copy type_as lift_fresh lift_fresh_copy alias detach")
@table("resolve_conj resolve_neg positive")
def _same(x: Array, other: Array | None = None, copy: bool = False) -> Array:
    return x


@table("arange.default")
def _count(end: Scalar, like: Like) -> Array:
    return rb.arange(like.shape[0])


@table("arange.start arange.start_step")
def _arange(start: Scalar, end: Scalar, like: Like, step: Scalar = 1) -> Array:
    dtype = dtypes.float64 if like.dtype in dtypes.FLOAT else dtypes.int64
    return cast(rb.arange(like.shape[0]), dtype) * cast(step, dtype) + cast(start, dtype)


@table("eye")
def _eye(n: int, like: Like, m: int | None = None) -> Array:
    return rb.arange(like.shape[0])[:, None] == rb.arange(like.shape[1])


def _unit(like: Like) -> Array:
    refuse_unless(like.dtype not in dtypes.HALF, "half types, in which a draw could round to 1")
    return random.random(like.shape, like.dtype)


@table("rand rand_like")
def _rand(_: object, like: Like) -> Array:
    return _unit(like)


@table("randn randn_like")
def _randn(_: object, like: Like) -> Array:
    return random.standard_normal(like.shape, dtypes.accumulator(like.dtype))


@table("normal_functional")
def _normal(_: Array, like: Like, mean: float = 0.0, std: float = 1.0) -> Array:
    return _randn(_, like) * std + mean


@table("uniform")
def _uniform(_: Array, like: Like, from_: float = 0.0, to: float = 1.0) -> Array:
    return _unit(like) * (to - from_) + from_


@table("randint.default")
def _below(high: int, size: Sizes, like: Like) -> Array:
    return random.integers(high, size=like.shape)


@table("randint.low")
def _between(low: int, high: int, size: Sizes, like: Like) -> Array:
    return random.integers(low, high, like.shape)


@table("bernoulli")
def _bernoulli(x: Array, like: Like, p: Array | float | None = None) -> Array:
    return random.random(like.shape, dtypes.float32) < (x if p is None else p)


@table("dropout")
def _dropout(x: Array, p: float, train: bool) -> Array:
    return F.dropout(x, p, train) if train and p else x


@table("randperm")
def _randperm(n: Scalar) -> Array:
    return random.permutation(n)
