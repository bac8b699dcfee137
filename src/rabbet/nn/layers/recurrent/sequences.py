"""Recurrent layers over whole sequences: stacked, in both directions, and of unequal lengths."""

from typing import Any

from rabbet.arrays import Array, arange, asarray, concat, stack, where
from rabbet.arrays.convert import as_value
from rabbet.arrays.core import wrap
from rabbet.base.arguments import as_int
from rabbet.base.errors import ShapeError
from rabbet.nn import functional as F
from rabbet.nn.functional.dense import integer_ids
from rabbet.nn.functional.operands import check_fraction
from rabbet.nn.layers.recurrent.base import Elman, Gated, LongShort, Recurrent, State
from rabbet.primitives.indexing import check_index
from rabbet.transforms import scan


class _Stacked(Recurrent):
    def __init__(
        self,
        input_size: int | None,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(hidden_size, bias, proj_size)
        if self.proj_size and not isinstance(self, LongShort):
            raise ShapeError(f"{type(self).__name__} has no proj_size: only LSTM has")
        check_fraction(type(self).__name__, "dropout", dropout)
        self.num_layers, self.dropout = as_int(num_layers, "num_layers", 1), dropout
        self.batch_first, self.bidirectional = bool(batch_first), bool(bidirectional)
        for layer in range(self.num_layers):
            endings = self._endings(layer)
            inputs = len(endings) * self._widths[0] if layer else input_size
            for ending in endings:
                self._add_weights(ending, inputs, device, dtype)

    def _endings(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]

    def forward(self, input: Any, hx: Any = None, *, lengths: Any = None) -> tuple[Array, Any]:
        """The last layer's output at each step, and every layer's final state.

        input: (steps, batch, features), or (batch, steps, features) with `batch_first`, or
            (steps, features). The output is laid out alike, with the directions side by side.
        hx: the first state, (layers * directions, batch, width), or zeros if None.
        lengths: each sequence's number of steps. What follows them is padding, which changes no
            result or gradient, and where the output is zero.
        """
        x = asarray(input)
        if x.ndim not in (2, 3):
            axes = "batch, steps" if self.batch_first else "steps, batch"
            raise ShapeError(
                f"{type(self).__name__}: the input must have shape ({axes}, features) or (steps, "
                f"features), not {x.shape}. Pass token ids through an Embedding first."
            )
        swapped = self.batch_first and x.ndim == 3
        x = self._operands(x.transpose(1, 0, 2) if swapped else x, "_l0")[0]
        start = self._start(hx, (self.num_layers * (1 + self.bidirectional), *x.shape[1:-1]), x)
        valid = None if lengths is None else self._valid(lengths, x)
        if valid is not None:
            x = where(valid, x, 0)  # a NaN in the padding would reach the weights' gradients
        finals: list[State] = []
        for layer in range(self.num_layers):
            if layer and self.dropout and self.training:
                # Drawn batch first, so that a shard of the batch gets the masks of its own rows.
                x = F.dropout(x.swapaxes(0, -2), self.dropout).swapaxes(0, -2)
            outputs = []
            for ending in self._endings(layer):
                final, output = self._run(x, tuple(s[len(finals)] for s in start), valid, ending)
                finals.append(final)
                outputs.append(output)
            x = concat(outputs, axis=-1) if self.bidirectional else outputs[0]
        state = tuple(stack(parts) for parts in zip(*finals))
        return x.transpose(1, 0, 2) if swapped else x, state if len(state) > 1 else state[0]

    def _valid(self, lengths: Any, x: Array) -> Array:
        """Which steps are not padding, shaped to broadcast against the input."""
        name, shape = type(self).__name__, as_value(x).shape
        steps, batch = shape[0], shape[1:-1]
        counts = integer_ids(name, "lengths", lengths)
        if counts.shape != batch:
            raise ShapeError(f"{name}: lengths has shape {counts.shape}, but the batch is {batch}")
        message = f"{name}: a length of {{index}} is not from 0 to the input's number of steps"
        checked = wrap(check_index(counts, size=steps + 1, wrap=False, message=message))
        places = arange(x.shape[0], device=x.device).reshape(x.shape[0], *[1] * (x.ndim - 1))
        return places < checked[..., None]

    def _run(self, x: Array, start: State, valid: Array | None, ending: str) -> tuple[State, Array]:
        x, *weights = self._operands(x, ending)

        def step(old: State, inputs: tuple[Array, Array | None]) -> tuple[State, Array]:
            row, real = inputs
            new = self._step(row, old, weights)
            # Padding leaves the state alone, so the reverse direction starts at the last real step.
            if real is not None:
                new = tuple(where(real, a, b) for a, b in zip(new, old))
            return new, new[0]

        final, output = scan(step, start, (x, valid), reverse=ending.endswith("reverse"))
        return final, output if valid is None else where(valid, output, 0)


class RNN(Elman, _Stacked):
    """`output, h = rnn(x)`: layers of `RNNCell` over a sequence."""

    def __init__(
        self,
        input_size: int | None,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        options = (num_layers, bias, batch_first, dropout, bidirectional)
        super().__init__(input_size, hidden_size, *options, device=device, dtype=dtype)
        self._set_nonlinearity(nonlinearity)


class GRU(Gated, _Stacked):
    """`output, h = gru(x)`: layers of `GRUCell` over a sequence."""


class LSTM(LongShort, _Stacked):
    """`output, (h, c) = lstm(x)`: layers of `LSTMCell` over a sequence.

    With `proj_size`, each step projects h to that width.

        output, (h, c) = nn.LSTM(8, 32, num_layers=2, bidirectional=True)(x, lengths=[5, 3])
    """
