"""Attention and rotary embeddings. Heads are (batch, heads, length, features) within."""

import functools
from typing import Any, Literal

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.arrays.convert import as_value
from rabbet.base import dtypes
from rabbet.base.arguments import as_int
from rabbet.base.dtypes import DType
from rabbet.base.errors import ShapeError
from rabbet.interop.arithmetic import cast, widened
from rabbet.interop.onnx.operators.table import Buffer, Table
from rabbet.nn import functional as F

table = Table()


def _heads(x: Array, count: int | None, attribute: str) -> Array:
    if x.ndim == 4:
        return x
    if x.ndim != 3 or not count:
        raise ShapeError(f"an input of shape {x.shape} needs four axes, or three and {attribute}")
    return x.reshape(*x.shape[:2], as_int(count, attribute, 1), x.shape[2] // count).swapaxes(1, 2)


def _joined(y: Array, like: Array) -> Array:
    if like.ndim == 4:
        return y
    return y.swapaxes(1, 2).reshape(y.shape[0], y.shape[2], y.shape[1] * y.shape[3])


@table("Attention")
def _attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Buffer | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    nonpad_kv_seqlen: Array | None = None,
    *,
    opset: int,
    outputs: int,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: DType = dtypes.float32,
) -> tuple[Array, ...]:
    q = _heads(query, q_num_heads, "q_num_heads")
    k, v = (_heads(x, kv_num_heads, "kv_num_heads") for x in (key, value))
    if (past_key is None) != (past_value is None):
        raise ShapeError("past_key and past_value must be given together")
    offset: Any = None  # the position of the first query among the keys, if it may not be 0
    if past_key is not None and past_value is not None:
        offset, k, v = past_key.shape[2], rb.concat([past_key, k], 2), rb.concat([past_value, v], 2)
    elif nonpad_kv_seqlen is not None:
        offset = nonpad_kv_seqlen.reshape(-1, 1, 1, 1) - q.shape[2]
    fused = outputs < 4 and softcap <= 0 and softmax_precision != dtypes.float64
    causal = bool(is_causal) and fused and offset is None  # which the kernel needs no mask for
    right = -1 if causal else 0 if is_causal else right_window_size
    seen = _seen(q.shape[2], k.shape[2], offset, left_window_size, right, nonpad_kv_seqlen)
    if opset < 24 and attn_mask is not None and as_value(attn_mask).shape[-1:] == (1,):
        attn_mask = rb.repeat(attn_mask, k.shape[2], -1)  # Since then it would be padded.
    mask = _mask(attn_mask, seen, k.shape[2])
    if fused:
        y = F.scaled_dot_product_attention(q, k, v, mask, 0.0, causal, scale, enable_gqa=True)
        return _joined(cast(y, q.dtype), query), k, v
    stages = _scores(q, k, mask, scale, softcap, softmax_precision)
    y = widened(cast(stages[3], q.dtype)) @ widened(_shared(v, q))
    return _joined(cast(y, q.dtype), query), k, v, cast(stages[qk_matmul_output_mode], q.dtype)


def _seen(
    queries: Any, keys: Any, offset: Any, left: int, right: int, lengths: Array | None
) -> list[Array]:
    """The conditions that positions alone put on a query's keys. A reach of -1 has no bound."""
    if min(left, right) < -1:
        raise ShapeError(f"a window's size must be -1 or more, not {min(left, right)}")
    place, own = rb.arange(keys), rb.arange(queries)[:, None] + (0 if offset is None else offset)
    conditions = [] if lengths is None else [place < lengths.reshape(-1, 1, 1, 1)]
    conditions += [own - place <= left] if left >= 0 else []
    return conditions + ([place - own <= right] if right >= 0 else [])


def _mask(given: Array | None, seen: list[Array], keys: Any) -> Array | None:
    """One mask, bool or additive. Keys that a short one does not reach are hidden."""
    if given is None:
        return functools.reduce(rb.logical_and, seen) if seen else None
    if given.dtype in dtypes.INTEGER:
        given = cast(given, dtypes.float32)
    hidden = False if given.dtype == dtypes.bool_ else -rb.inf
    if given.ndim:
        given = rb.pad(given, {-1: (0, keys - given.shape[-1])}, constant_values=hidden)
    return rb.where(functools.reduce(rb.logical_and, seen), given, hidden) if seen else given


def _shared(x: Array, q: Array) -> Array:
    """Keys or values with a head for each of the query's."""
    return rb.repeat(x, q.shape[1] // x.shape[1], 1)


def _scores(
    q: Array, k: Array, mask: Array | None, scale: float | None, softcap: float, precision: DType
) -> list[Array]:
    """The product, then with the cap, the mask and the softmax."""
    product = widened(q) @ widened(_shared(k, q)).mT
    product = product * cast(q.shape[3] ** -0.5 if scale is None else scale, product.dtype)
    capped = rb.tanh(product / softcap) * softcap if softcap > 0 else product
    bias = rb.zeros(1, capped.dtype) if mask is None else mask
    if bias.dtype == dtypes.bool_:
        bias = cast(rb.where(bias, 0, -rb.inf), capped.dtype)
    masked = capped + bias
    blind = rb.all(bias == -rb.inf, -1, keepdims=True)
    logits = cast(rb.where(blind, 0, masked), dtypes.promote_pair(masked.dtype, precision))
    return [product, capped, masked, rb.where(blind, 0, F.softmax(logits))]


@table("RotaryEmbedding")
def _rotary_embedding(
    x: Array,
    cos_cache: Buffer,
    sin_cache: Buffer,
    position_ids: Array | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Array:
    heads = widened(_heads(x, num_heads, "num_heads"))
    width = rotary_embedding_dim or heads.shape[3]
    cos, sin = (
        (cache if position_ids is None else F.embedding(position_ids, cache))[:, None]
        for cache in (cos_cache, sin_cache)
    )
    if 2 * cos.shape[-1] != width:
        raise ShapeError(f"caches of shape {cos_cache.shape} cannot rotate {width} features")
    lead, axis = heads.shape[:3], -1 if interleaved else -2
    pairs = heads[..., :width].reshape(
        *lead, *((width // 2, 2) if interleaved else (2, width // 2))
    )
    a, b = rb.unstack(pairs, axis=axis)
    turned = rb.stack([a * cos - b * sin, a * sin + b * cos], axis).reshape(*lead, width)
    return _joined(cast(rb.concat([turned, heads[..., width:]], -1), x.dtype), x)
