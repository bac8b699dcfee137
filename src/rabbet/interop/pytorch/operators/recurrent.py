"""Recurrent layers, which stay loops."""

from collections.abc import Callable
from typing import Any

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.interop.pytorch.operators.table import Table, cast
from rabbet.nn import functional as F
from rabbet.transforms import scan

table = Table()
State = list[Array]  # the hidden state, and for an LSTM the cell's
Cell = Callable[[Array, Array, State], State]  # from the input's and the hidden state's terms


def _parts(x: Array, count: int) -> tuple[Array, ...]:
    return rb.unstack(rb.reshape(x, (x.shape[0], count, x.shape[1] // count)), axis=1)


def _lstm(from_input: Array, from_hidden: Array, state: State) -> State:
    admit, forget, candidate, emit = _parts(from_input + from_hidden, 4)
    cell = F.sigmoid(forget) * state[1] + F.sigmoid(admit) * rb.tanh(candidate)
    return [F.sigmoid(emit) * rb.tanh(cell), cell]


def _gru(from_input: Array, from_hidden: Array, state: State) -> State:
    x, h = _parts(from_input, 3), _parts(from_hidden, 3)
    candidate = rb.tanh(x[2] + F.sigmoid(x[0] + h[0]) * h[2])
    return [candidate + F.sigmoid(x[1] + h[1]) * (state[0] - candidate)]


def _direction(
    cell: Cell, xs: Array, state: State, weights: list[Array], has_biases: bool, reverse: bool
) -> tuple[State, Array]:
    biases: Any = weights[2:4] if has_biases else (None, None)
    projections = weights[4 if has_biases else 2 :]

    def step(state: State, from_input: Array) -> tuple[State, Array]:
        hidden, *rest = cell(from_input, F.linear(state[0], weights[1], biases[1]), state)
        hidden = F.linear(hidden, *projections) if projections else hidden
        return [hidden, *rest], hidden

    return scan(step, state, F.linear(xs, weights[0], biases[0]), reverse=reverse)


def _layers(cell: Cell) -> Callable[..., list[Array]]:
    def run(
        x: Array,
        hx: Array | list[Array],
        params: list[Array],
        has_biases: bool,
        num_layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> list[Array]:
        starts, directions = hx if isinstance(hx, list) else [hx], 1 + bidirectional
        count, lasts = len(params) // (num_layers * directions), list[State]()
        x = cast(x.swapaxes(0, 1) if batch_first else x, params[0].dtype)
        for layer in range(num_layers):
            x, outputs = F.dropout(x, dropout, train and layer > 0), []
            for reverse in (False, True)[:directions]:
                at = len(lasts)
                state = [cast(start[at], x.dtype) for start in starts]
                weights = params[at * count : (at + 1) * count]
                last, ys = _direction(cell, x, state, weights, has_biases, reverse)
                lasts.append(last)
                outputs.append(ys)
            x = rb.concat(outputs, axis=-1)
        return [x.swapaxes(0, 1) if batch_first else x, *map(rb.stack, zip(*lasts))]

    return run


table("lstm.input")(_layers(_lstm))
table("gru.input")(_layers(_gru))
table("rnn_tanh.input")(_layers(lambda x, h, _: [rb.tanh(x + h)]))
table("rnn_relu.input")(_layers(lambda x, h, _: [F.relu(x + h)]))
