"""Attention with several heads, between learnt projections."""

import math
from typing import Any

from rabbet import array as xp
from rabbet.array import Array
from rabbet.base.arguments import as_int
from rabbet.base.errors import DTypeError, ShapeError
from rabbet.nn import functional as F
from rabbet.nn import init
from rabbet.nn.functional.attention import attend
from rabbet.nn.functional.operands import check_fraction
from rabbet.nn.layers.linear import Linear
from rabbet.nn.module import Module
from rabbet.nn.parameter import Parameter


class MultiheadAttention(Module):
    """Inputs are (length, batch, features), with `batch_first` (batch, length, features), or
    (length, features). It gives the output, and the weights or None.

    Here, as in PyTorch, a bool mask is true where a key is *hidden*.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.embed_dim = width = as_int(embed_dim, "embed_dim", 1)
        self.num_heads = as_int(num_heads, "num_heads", 1)
        self.head_dim, rest = divmod(width, self.num_heads)
        if rest:
            raise ShapeError(f"embed_dim {width} must be a multiple of num_heads {self.num_heads}")
        check_fraction("MultiheadAttention", "dropout", dropout)
        self.kdim = width if kdim is None else as_int(kdim, "kdim", 1)
        self.vdim = width if vdim is None else as_int(vdim, "vdim", 1)
        self.dropout, self.add_zero_attn, self.batch_first = dropout, add_zero_attn, batch_first

        def made(wanted: bool, fill: Any, *shape: int) -> Any:
            if not wanted:
                return None
            parameter = Parameter.lazy(shape, dtype, device)
            parameter.materialize(shape, fill)
            return parameter

        packed = self.kdim == self.vdim == width
        self.in_proj_weight = made(packed, init.xavier_uniform_, 3 * width, width)
        self.q_proj_weight = made(not packed, init.xavier_uniform_, width, width)
        self.k_proj_weight = made(not packed, init.xavier_uniform_, width, self.kdim)
        self.v_proj_weight = made(not packed, init.xavier_uniform_, width, self.vdim)
        self.in_proj_bias = made(bias, None, 3 * width)
        self.bias_k = made(add_bias_kv, init.xavier_normal_, 1, 1, width)
        self.bias_v = made(add_bias_kv, init.xavier_normal_, 1, 1, width)
        self.out_proj = Linear(width, width, bias, device, dtype)
        if self.out_proj.bias is not None:
            init.zeros_(self.out_proj.bias)

    def forward(
        self,
        query: Any,
        key: Any,
        value: Any,
        key_padding_mask: Any = None,
        need_weights: bool = True,
        attn_mask: Any = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Array, Array | None]:
        """`key_padding_mask` is (batch, S), and `attn_mask` (L, S) or (batch * heads, L, S).

        `is_causal` needs no mask beside it.
        """
        self._check(*map(xp.asarray, (query, key, value)))
        q, k, v = map(self._split, self._project(query, key, value))
        batch, lengths = q.shape[:-3], (q.shape[-2], k.shape[-2])
        masks = self._masks(key_padding_mask, attn_mask, batch, lengths)
        k, v = self._extended(k, self.bias_k), self._extended(v, self.bias_v)
        added = (self.bias_k is not None) + bool(self.add_zero_attn)
        if added and is_causal:  # every query sees the added keys
            masks.append(causal_mask(*lengths, device=q.device))
        mask = sum(masks[1:], masks[0]) if masks else None
        if added and mask is not None:
            mask = xp.pad(mask, [(0, 0)] * (mask.ndim - 1) + [(0, added)])
        dropout = self.dropout if self.training else 0.0
        seen, weights = attend(q, k, v, mask, dropout, is_causal and not added)
        seen = xp.moveaxis(seen, -2, self._length_axis(seen.ndim - 1))
        out = self.out_proj(seen.reshape(*seen.shape[:-2], self.embed_dim))
        if not need_weights:
            return out, None
        return out, weights().mean(axis=-3) if average_attn_weights else weights()

    def _length_axis(self, rank: int) -> int:
        return int(rank == 3 and bool(self.batch_first))

    def _check(self, query: Array, key: Array, value: Array) -> None:
        widths, axis = (self.embed_dim, self.kdim, self.vdim), self._length_axis(query.ndim)
        shapes = query.shape, key.shape, value.shape
        batches = {(*shape[:axis], *shape[axis + 1 : -1]) for shape in shapes}
        fits = query.ndim in (2, 3) and query.ndim == key.ndim and len(batches) == 1
        if not fits or key.shape[:-1] != value.shape[:-1] or tuple(s[-1] for s in shapes) != widths:
            form = "(batch, {}, {})" if self.batch_first else "({}, batch, {})"
            wanted = ", ".join(map(form.format, "LSS", widths))
            raise ShapeError(
                f"MultiheadAttention: query, key and value have the shapes {shapes}, but with "
                f"batch_first={self.batch_first} they must be {wanted}, or all lack the batch."
            )

    def _project(self, *inputs: Any) -> list[Array]:
        """Inputs that are one array go through one product."""
        width, packed = self.embed_dim, self.in_proj_weight is not None
        starts = [n for n in range(3) if not (n and packed and inputs[n] is inputs[n - 1])]
        separate = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        parts = []
        for start, stop in zip(starts, [*starts[1:], 3]):
            rows = slice(start * width, stop * width)
            weight = self.in_proj_weight[rows] if packed else separate[start]
            bias = None if self.in_proj_bias is None else self.in_proj_bias[rows]
            joined = F.linear(*self._as_computed(inputs[start], weight, bias))
            parts += [joined[..., n * width : (n + 1) * width] for n in range(stop - start)]
        return parts

    def _split(self, x: Array) -> Array:
        """As (batch, heads, length, features)."""
        by_head = x.reshape(*x.shape[:-1], self.num_heads, self.head_dim)
        return xp.moveaxis(by_head, self._length_axis(x.ndim), -2)

    def _extended(self, x: Array, learnt: Array | None) -> Array:
        shape = (*x.shape[:-2], 1, self.head_dim)
        rows = [] if learnt is None else [learnt.reshape(self.num_heads, 1, -1).astype(x.dtype)]
        if self.add_zero_attn:
            rows.append(xp.zeros((), dtype=x.dtype, device=x.device))
        return (
            xp.concat([x, *[xp.broadcast_to(row, shape) for row in rows]], axis=-2) if rows else x
        )

    def _masks(self, padding: Any, pairs: Any, batch: Any, lengths: Any) -> list[Array]:
        masks = []
        if padding is not None:
            mask = _additive("key_padding_mask", padding, (*batch, lengths[1]))
            masks.append(mask[..., None, None, :])
        if pairs is not None:
            each = (math.prod(batch) * self.num_heads, *lengths)
            mask = _additive("attn_mask", pairs, lengths, each)
            masks.append(mask if mask.ndim == 2 else mask.reshape(*batch, self.num_heads, *lengths))
        return masks

    def extra_repr(self) -> str:
        sizes = f"embed_dim={self.embed_dim}, num_heads={self.num_heads}"
        return f"{sizes}, dropout={self.dropout}, batch_first={self.batch_first}"


def _additive(name: str, given: Any, *shapes: Any) -> Array:
    mask = xp.asarray(given)
    if mask.shape not in shapes:
        raise ShapeError(
            f"MultiheadAttention: {name} has shape {mask.shape}, but these inputs need "
            f"{' or '.join(map(str, shapes))}."
        )
    if mask.dtype == xp.bool:
        return xp.where(mask, -math.inf, xp.zeros((), dtype=xp.float32, device=mask.device))
    if not xp.isdtype(mask.dtype, "real floating"):
        raise DTypeError(
            f"MultiheadAttention: {name} is {mask.dtype}, but must be bool (true where a key is "
            "hidden) or floating (added to the scores)."
        )
    return mask


def causal_mask(queries: Any, keys: Any, device: Any = None, dtype: Any = None) -> Array:
    """-inf above the diagonal, and zeros."""
    dtype = xp.float32 if dtype is None else dtype
    return xp.triu(xp.full((queries, keys), -math.inf, dtype=dtype, device=device), k=1)
