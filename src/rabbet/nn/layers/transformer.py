"""The transformer's blocks, and stacks of them. Masks are those of `MultiheadAttention`."""

import copy
from collections.abc import Callable
from typing import Any

from rabbet.arrays import Array, asarray
from rabbet.base.arguments import as_int
from rabbet.nn import functional as F
from rabbet.nn import init
from rabbet.nn.functional.heads import causal_mask
from rabbet.nn.functional.operands import check_option
from rabbet.nn.layers.attention import MultiheadAttention
from rabbet.nn.layers.containers import ModuleList
from rabbet.nn.layers.dropout import Dropout
from rabbet.nn.layers.linear import Linear
from rabbet.nn.layers.normalization import LayerNorm
from rabbet.nn.module import Module

Activation = str | Callable[[Array], Array]


class _Block(Module):
    """Attention layers and then a feed-forward one, each on a numbered residual branch."""

    _attentions: tuple[str, ...]

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Activation = F.relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        if not callable(activation):
            check_option(type(self).__name__, "activation", activation, "relu", "gelu")
        common = {"bias": bias, "device": device, "dtype": dtype}
        for name in self._attentions:
            layer = MultiheadAttention(d_model, nhead, dropout, batch_first=batch_first, **common)
            setattr(self, name, layer)
        self.linear1 = Linear(d_model, dim_feedforward, **common)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, **common)
        for branch in range(1, len(self._attentions) + 2):
            setattr(self, f"norm{branch}", LayerNorm(d_model, layer_norm_eps, **common))
            setattr(self, f"dropout{branch}", Dropout(dropout))
        self.norm_first = norm_first
        self.activation = activation if callable(activation) else getattr(F, activation)

    def _branch(self, number: int, x: Array, body: Callable[[Array], Array]) -> Array:
        norm, dropout = getattr(self, f"norm{number}"), getattr(self, f"dropout{number}")
        return x + dropout(body(norm(x))) if self.norm_first else norm(x + dropout(body(x)))

    def _attended(
        self, number: int, x: Array, memory: Any, mask: Any, padding: Any, causal: bool
    ) -> Array:
        def body(query: Array) -> Array:
            source = query if memory is None else memory
            layer = getattr(self, self._attentions[number - 1])
            return layer(query, source, source, padding, False, mask, is_causal=causal)[0]

        return self._branch(number, x, body)

    def _feed_forward(self, x: Array) -> Array:
        return self.linear2(self.dropout(self.activation(self.linear1(x))))


class TransformerEncoderLayer(_Block):
    """Self-attention and a feed-forward network, each normalised after, or else `norm_first`."""

    _attentions = ("self_attn",)

    def forward(
        self,
        src: Any,
        src_mask: Any = None,
        src_key_padding_mask: Any = None,
        is_causal: bool = False,
    ) -> Array:
        x = self._attended(1, asarray(src), None, src_mask, src_key_padding_mask, is_causal)
        return self._branch(2, x, self._feed_forward)


class TransformerDecoderLayer(_Block):
    """Self-attention, attention to an encoder's `memory`, and a feed-forward network."""

    _attentions = ("self_attn", "multihead_attn")

    def forward(
        self,
        tgt: Any,
        memory: Any,
        tgt_mask: Any = None,
        memory_mask: Any = None,
        tgt_key_padding_mask: Any = None,
        memory_key_padding_mask: Any = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Array:
        x = self._attended(1, asarray(tgt), None, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        x = self._attended(2, x, memory, memory_mask, memory_key_padding_mask, memory_is_causal)
        return self._branch(3, x, self._feed_forward)


class _Stack(Module):
    def __init__(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        super().__init__()
        self.num_layers = as_int(num_layers, "num_layers", 0)
        self.layers = ModuleList([copy.deepcopy(layer) for _ in range(self.num_layers)])
        self.norm = norm

    def _through(self, x: Any, *arguments: Any) -> Array:
        for layer in self.layers:
            x = layer(x, *arguments)
        return asarray(x) if self.norm is None else self.norm(x)


class TransformerEncoder(_Stack):
    """Copies of a layer, which start with the same weights, and then `norm`.

    `enable_nested_tensor` and `mask_check` have no effect.
    """

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        super().__init__(encoder_layer, num_layers, norm)

    def forward(
        self,
        src: Any,
        mask: Any = None,
        src_key_padding_mask: Any = None,
        is_causal: bool | None = None,
    ) -> Array:
        return self._through(src, mask, src_key_padding_mask, bool(is_causal))


class TransformerDecoder(_Stack):
    """Copies of a layer, which start with the same weights, and then `norm`."""

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(
        self,
        tgt: Any,
        memory: Any,
        tgt_mask: Any = None,
        memory_mask: Any = None,
        tgt_key_padding_mask: Any = None,
        memory_key_padding_mask: Any = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Array:
        masks = tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask
        return self._through(tgt, memory, *masks, bool(tgt_is_causal), memory_is_causal)


class Transformer(Module):
    """An encoder and a decoder. Every matrix in them is drawn afresh by `init.xavier_uniform_`."""

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Activation = F.relu,
        custom_encoder: Module | None = None,
        custom_decoder: Module | None = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.d_model, self.nhead, self.batch_first = d_model, nhead, batch_first

        def half(custom: Module | None, stack: Any, block: Any, count: int) -> Any:
            if custom is not None:
                return custom
            options = dropout, activation, layer_norm_eps, batch_first, norm_first, bias
            layer = block(d_model, nhead, dim_feedforward, *options, device, dtype)
            return stack(
                layer, count, LayerNorm(d_model, layer_norm_eps, True, bias, device, dtype)
            )

        self.encoder = half(
            custom_encoder, TransformerEncoder, TransformerEncoderLayer, num_encoder_layers
        )
        self.decoder = half(
            custom_decoder, TransformerDecoder, TransformerDecoderLayer, num_decoder_layers
        )
        for parameter in self.parameters():
            if parameter.ndim > 1:
                init.xavier_uniform_(parameter)

    def forward(
        self,
        src: Any,
        tgt: Any,
        src_mask: Any = None,
        tgt_mask: Any = None,
        memory_mask: Any = None,
        src_key_padding_mask: Any = None,
        tgt_key_padding_mask: Any = None,
        memory_key_padding_mask: Any = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Array:
        memory = self.encoder(src, src_mask, src_key_padding_mask, src_is_causal)
        masks = tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask
        return self.decoder(tgt, memory, *masks, tgt_is_causal, memory_is_causal)

    @staticmethod
    def generate_square_subsequent_mask(sz: int, device: Any = None, dtype: Any = None) -> Array:
        """The additive mask that does what `is_causal` does."""
        return causal_mask(sz, sz, device, dtype)
