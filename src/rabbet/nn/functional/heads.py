"""Attention with several heads, between projections."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rabbet import arrays as xp
from rabbet.arrays import Array
from rabbet.base.arguments import as_int
from rabbet.base.errors import DTypeError, ShapeError
from rabbet.nn.functional.attention import attend
from rabbet.nn.functional.dense import linear


def multi_head_attention_forward(
    query: Any,
    key: Any,
    value: Any,
    embed_dim_to_check: Any,
    num_heads: Any,
    in_proj_weight: Any,
    in_proj_bias: Any,
    bias_k: Any,
    bias_v: Any,
    add_zero_attn: bool,
    dropout_p: Any,
    out_proj_weight: Any,
    out_proj_bias: Any,
    training: bool = True,
    key_padding_mask: Any = None,
    need_weights: bool = True,
    attn_mask: Any = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Any = None,
    k_proj_weight: Any = None,
    v_proj_weight: Any = None,
    static_k: Any = None,
    static_v: Any = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Array, Array | None]:
    """What `nn.MultiheadAttention` computes, for inputs of shape (length, batch, features).

    `static_k` and `static_v`, of shape (batch * heads, S, features of a head), stand in for the
    projected keys and values.
    """
    name, inputs = "multi_head_attention_forward", (query, key, value)
    width = as_int(embed_dim_to_check, f"{name}: embed_dim_to_check", 1)
    heads = Heads(name, as_int(num_heads, f"{name}: num_heads", 1), False)
    if width % heads.number:
        raise ShapeError(f"{name}: {width} features do not divide among {heads.number} heads")
    if (bias_k is None) != (bias_v is None):
        raise ShapeError(f"{name}: give both bias_k and bias_v, or neither")
    weight: Any
    if use_separate_proj_weight:
        given = zip("qkv", (q_proj_weight, k_proj_weight, v_proj_weight))
        weight = tuple(_matrix(name, f"{role}_proj_weight", each, width) for role, each in given)
        widths = width, weight[1].shape[1], weight[2].shape[1]
    else:
        weight, widths = _matrix(name, "in_proj_weight", in_proj_weight, 3 * width), (width,) * 3
    check_inputs(name, inputs, widths, False)
    q, k, v = map(heads.split, project(inputs, weight, in_proj_bias, linear))
    seen, weights = heads.attend(
        [q, heads.replaced(k, static_k), heads.replaced(v, static_v)],
        (bias_k, bias_v, add_zero_attn),
        (key_padding_mask, attn_mask, is_causal),
        dropout_p if training else 0.0,
    )
    out = linear(seen, out_proj_weight, out_proj_bias)
    return out, weights(average_attn_weights) if need_weights else None


def _matrix(name: str, role: str, given: Any, rows: int) -> Array:
    shape = None if given is None else xp.asarray(given).shape
    if shape is None or len(shape) != 2 or shape[0] != rows:
        raise ShapeError(f"{name}: {role} must have shape ({rows}, features), not {shape}")
    return xp.asarray(given)


def check_inputs(name: str, inputs: Sequence[Any], widths: Any, batch_first: bool) -> None:
    """The query, key and value must have these numbers of features, and one batch."""
    query, key, value = shapes = tuple(xp.asarray(x).shape for x in inputs)
    axis = _length_axis(len(query), batch_first)
    batches = {(*shape[:axis], *shape[axis + 1 : -1]) for shape in shapes}
    fits = len(query) in (2, 3) and len(query) == len(key) and len(batches) == 1
    if not fits or key[:-1] != value[:-1] or tuple(shape[-1] for shape in shapes) != widths:
        form = "(batch, {}, {})" if batch_first else "({}, batch, {})"
        wanted = ", ".join(map(form.format, "LSS", widths))
        raise ShapeError(
            f"{name}: query, key and value have the shapes {shapes}, but with "
            f"batch_first={batch_first} they must be {wanted}, or all lack the batch."
        )


def project(
    inputs: Sequence[Any], weight: Any, bias: Any, apply: Callable[..., Array]
) -> list[Array]:
    """By one weight for all three inputs, or by a tuple of weights, with `apply(x, weight, bias)`.

    Inputs that are one array go through one product.
    """
    packed = not isinstance(weight, tuple)
    width = weight.shape[0] // 3 if packed else weight[0].shape[0]
    starts = [n for n in range(3) if not (n and packed and inputs[n] is inputs[n - 1])]
    parts = []
    for start, stop in zip(starts, [*starts[1:], 3]):
        rows = slice(start * width, stop * width)
        own = weight[rows] if packed else weight[start]
        joined = apply(inputs[start], own, None if bias is None else bias[rows])
        parts += [joined[..., n * width : (n + 1) * width] for n in range(stop - start)]
    return parts


class Heads(NamedTuple):
    """The work between the projections, on arrays of shape (batch, heads, length, features)."""

    name: str
    number: int
    batch_first: bool

    def split(self, x: Array) -> Array:
        by_head = x.reshape(*x.shape[:-1], self.number, x.shape[-1] // self.number)
        return xp.moveaxis(by_head, _length_axis(x.ndim, self.batch_first), -2)

    def replaced(self, x: Array, static: Any) -> Array:
        if static is None:
            return x
        given, rows = xp.asarray(static), math.prod(x.shape[:-2])
        if given.ndim != 3 or given.shape[::2] != (rows, x.shape[-1]):
            raise ShapeError(
                f"{self.name}: static keys and values must have shape ({rows}, S, {x.shape[-1]}), "
                f"not {given.shape}"
            )
        return given.reshape(*x.shape[:-2], *given.shape[1:])

    def attend(
        self, operands: Sequence[Array], extra: Any, masking: Any, dropout: Any
    ) -> tuple[Array, Callable[[bool], Array]]:
        """The heads' results side by side, and a function that gives the weights, averaged or not.

        extra: a learnt key, a learnt value, and whether to add a key and a value of zeros.
        masking: the mask of padding, that of pairs, and whether attention is causal.
        """
        (q, k, v), (bias_k, bias_v, zeros), (padding, pairs, causal) = operands, extra, masking
        batch, lengths = q.shape[:-3], (q.shape[-2], k.shape[-2])
        masks = self._masks(padding, pairs, batch, lengths)
        k, v = self._extended(k, bias_k, zeros), self._extended(v, bias_v, zeros)
        added = (bias_k is not None) + bool(zeros)
        if added and causal:  # every query sees the added keys
            masks.append(causal_mask(*lengths, device=q.device))
        mask = sum(masks[1:], masks[0]) if masks else None
        if added and mask is not None:
            mask = xp.pad(mask, [(0, 0)] * (mask.ndim - 1) + [(0, added)])
        seen, weights = attend(q, k, v, mask, dropout, causal and not added)
        seen = xp.moveaxis(seen, -2, _length_axis(seen.ndim - 1, self.batch_first))
        joined = seen.reshape(*seen.shape[:-2], self.number * seen.shape[-1])
        return joined, lambda average: weights().mean(axis=-3) if average else weights()

    def _extended(self, x: Array, learnt: Any, zeros: bool) -> Array:
        rows = [] if learnt is None else [xp.reshape(learnt, (self.number, 1, -1)).astype(x.dtype)]
        if zeros:
            rows.append(xp.zeros((), dtype=x.dtype, device=x.device))
        rows = [xp.broadcast_to(row, (*x.shape[:-2], 1, x.shape[-1])) for row in rows]
        return xp.concat([x, *rows], axis=-2) if rows else x

    def _masks(self, padding: Any, pairs: Any, batch: Any, lengths: Any) -> list[Array]:
        masks = []
        if padding is not None:
            mask = _additive(f"{self.name}: key_padding_mask", padding, (*batch, lengths[1]))
            masks.append(mask[..., None, None, :])
        if pairs is not None:
            each = (math.prod(batch) * self.number, *lengths)
            mask = _additive(f"{self.name}: attn_mask", pairs, lengths, each)
            masks.append(mask if mask.ndim == 2 else mask.reshape(*batch, self.number, *lengths))
        return masks


def _length_axis(rank: int, batch_first: bool) -> int:
    return int(rank == 3 and bool(batch_first))


def _additive(name: str, given: Any, *shapes: Any) -> Array:
    mask = xp.asarray(given)
    if mask.shape not in shapes:
        wanted = " or ".join(map(str, shapes))
        raise ShapeError(f"{name} has shape {mask.shape}, but these inputs need {wanted}.")
    if mask.dtype == xp.bool:
        return xp.where(mask, -math.inf, xp.zeros((), dtype=xp.float32, device=mask.device))
    if not xp.isdtype(mask.dtype, "real floating"):
        raise DTypeError(
            f"{name} is {mask.dtype}, but must be bool (true where a key is hidden) or floating "
            "(added to the scores)."
        )
    return mask


def causal_mask(queries: Any, keys: Any, device: Any = None, dtype: Any = None) -> Array:
    """-inf above the diagonal, and zeros."""
    dtype = xp.float32 if dtype is None else dtype
    return xp.triu(xp.full((queries, keys), -math.inf, dtype=dtype, device=device), k=1)
