"""Attention with several heads, between learnt projections."""

from typing import Any

from rabbet.arrays import Array
from rabbet.base.arguments import as_int
from rabbet.base.errors import ShapeError
from rabbet.nn import functional as F
from rabbet.nn import init
from rabbet.nn.functional.heads import Heads, check_inputs, project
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
        inputs = query, key, value
        widths = self.embed_dim, self.kdim, self.vdim
        check_inputs("MultiheadAttention", inputs, widths, self.batch_first)
        separate = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        weight = separate if self.in_proj_weight is None else self.in_proj_weight
        heads = Heads("MultiheadAttention", self.num_heads, self.batch_first)
        seen, weights = heads.attend(
            [*map(heads.split, project(inputs, weight, self.in_proj_bias, self._linear))],
            (self.bias_k, self.bias_v, self.add_zero_attn),
            (key_padding_mask, attn_mask, is_causal),
            self.dropout if self.training else 0.0,
        )
        return self.out_proj(seen), weights(average_attn_weights) if need_weights else None

    def _linear(self, input: Any, weight: Array, bias: Array | None) -> Array:
        return F.linear(*self._as_computed(input, weight, bias))

    def extra_repr(self) -> str:
        sizes = f"embed_dim={self.embed_dim}, num_heads={self.num_heads}"
        return f"{sizes}, dropout={self.dropout}, batch_first={self.batch_first}"
