"""One step of each recurrent network, for use in a loop of one's own."""

from typing import Any

from rabbet.arrays import asarray
from rabbet.base.errors import ShapeError
from rabbet.nn.layers.recurrent.base import Elman, Gated, LongShort, Recurrent


class _Cell(Recurrent):
    def __init__(
        self,
        input_size: int | None,
        hidden_size: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(hidden_size, bias)
        self._add_weights("", input_size, device, dtype)

    def forward(self, input: Any, hx: Any = None) -> Any:
        """The next state, from an input of shape (batch, features) or (features,)."""
        x = asarray(input)
        if x.ndim not in (1, 2):
            raise ShapeError(
                f"{type(self).__name__}: the input must have shape (batch, features) or "
                f"(features,), not {x.shape}. A cell takes one step: put it in rb.scan."
            )
        x, *weights = self._operands(x, "")
        state = self._step(x, self._start(hx, x.shape[:-1], x), weights)
        return state if len(state) > 1 else state[0]


class RNNCell(Elman, _Cell):
    """`h = cell(x, h)` is tanh, or relu, of `x @ weight_ih.T + h @ weight_hh.T` and the biases."""

    def __init__(
        self,
        input_size: int | None,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, device, dtype)
        self._set_nonlinearity(nonlinearity)


class GRUCell(Gated, _Cell):
    """`h = cell(x, h)` for a gated recurrent unit. The weights' rows are reset, update, new."""


class LSTMCell(LongShort, _Cell):
    """`h, c = cell(x, (h, c))`. The weights' rows are the input, forget, cell and output gates."""
