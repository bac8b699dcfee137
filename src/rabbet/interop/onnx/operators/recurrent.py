"""RNN, GRU and LSTM, which stay loops."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.base.errors import ShapeError
from rabbet.interop.arithmetic import cast, check, widened
from rabbet.interop.onnx.operators import activations as activation
from rabbet.interop.onnx.operators.table import Table, refuse_unless
from rabbet.nn import functional as F
from rabbet.transforms import scan

table = Table()
Activation = Callable[[Array], Array]
Direction = Literal["forward", "reverse", "bidirectional"]
State = list[Array]  # the hidden state, and for an LSTM the cell's


def _affine(x: Array, alpha: float = 1.0, beta: float = 0.0) -> Array:
    return x * alpha + beta


def _scaled_tanh(x: Array, alpha: float = 1.0, beta: float = 1.0) -> Array:
    return rb.tanh(x * beta) * alpha


# By its name in lower case: the function, and which of alpha and beta it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Array], tuple[str, ...]]] = {
    "relu": (F.relu, ()),
    "tanh": (rb.tanh, ()),
    "sigmoid": (F.sigmoid, ()),
    "softsign": (F.softsign, ()),
    "softplus": (F.softplus, ()),
    "leakyrelu": (activation.leaky_relu, ("alpha",)),
    "thresholdedrelu": (activation.thresholded_relu, ("alpha",)),
    "elu": (activation.elu, ("alpha",)),
    "hardsigmoid": (activation.hard_sigmoid, ("alpha", "beta")),
    "affine": (_affine, ("alpha", "beta")),
    "scaledtanh": (_scaled_tanh, ("alpha", "beta")),
}


def _activations(
    names: list[str], alphas: list[float] | None, betas: list[float] | None
) -> list[Activation]:
    """Each that takes an alpha or a beta uses up the next, while they last."""
    left, functions = {"alpha": list(alphas or ()), "beta": list(betas or ())}, list[Activation]()
    for name in names:
        refuse_unless(name.lower() in _ACTIVATIONS, f"the activation {name!r}")
        function, takes = _ACTIVATIONS[name.lower()]
        given = {key: left[key].pop(0) for key in takes if left[key]}
        functions.append(functools.partial(function, **given))
    return functions


class _Pass(NamedTuple):
    """What a cell has for one direction."""

    number: int
    weight: Array  # of the hidden state
    bias: Array | None
    activations: list[Activation]
    clip: float | None

    def gate(self, which: int, x: Array) -> Array:
        bounded = x if self.clip is None else rb.clip(x, -self.clip, self.clip)
        return self.activations[which](bounded)

    def project(self, hidden: Array, rows: slice = slice(None)) -> Array:
        return F.linear(hidden, self.weight[rows], None if self.bias is None else self.bias[rows])


Cell = Callable[[_Pass, Array, State], State]  # from the input's terms and the last state


def _parts(x: Array, count: int) -> list[Array]:
    width = x.shape[-1] // count
    return [x[..., n * width : (n + 1) * width] for n in range(count)]


def _scanned(
    step: Callable[[Array, State], State],
    terms: Array,
    state: State,
    lengths: Array | None,
    reverse: bool,
) -> tuple[State, Array]:
    """Beyond its length, a row keeps its state and gives zeros."""

    def advance(old: State, row: tuple[Array, Array | None]) -> tuple[State, Array]:
        new = step(row[0], old)
        if row[1] is None:
            return new, new[0]
        return [rb.where(row[1], a, b) for a, b in zip(new, old)], rb.where(row[1], new[0], 0)

    valid = None
    if lengths is not None:
        message = "sequence_lens must be from 0 to the input's length"
        check((lengths >= 0) & (lengths <= terms.shape[0]), message)
        valid = rb.arange(terms.shape[0])[:, None, None] < lengths[:, None]
    return scan(advance, state, (terms, valid), reverse=reverse)


def _layer(
    cell: Cell,
    gates: int,
    usual: list[str],
    inputs: tuple[Array, Array, Array, Array | None, Array | None],
    starts: list[Array | None],
    settings: tuple[Any, ...],
) -> tuple[Array, ...]:
    x, w, r, biases, lengths = inputs
    names, alphas, betas, clip, direction, hidden_size, layout = settings
    reversals = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    count, width = len(reversals), r.shape[-1] if hidden_size is None else hidden_size
    if x.ndim != 3 or w.shape[:2] != r.shape[:2] or r.shape != (count, gates * width, width):
        raise ShapeError(
            f"X, W and R have shapes {x.shape}, {w.shape} and {r.shape}, which do not fit a "
            f"{direction} layer of {width} hidden features"
        )
    functions = _activations(names or usual * count, alphas, betas)
    if len(functions) < len(usual) * count:
        raise ShapeError(f"a {direction} layer needs {len(usual) * count} activations, not {names}")
    xs, shape = widened(x.swapaxes(0, 1) if layout else x), (count, x.shape[1 - layout], width)
    firsts = [
        rb.zeros(shape, xs.dtype) if h is None else widened(h.swapaxes(0, 1) if layout else h)
        for h in starts
    ]
    results = []
    for n, reverse in enumerate(reversals):
        of_input, of_state = (None, None) if biases is None else _parts(biases[n], 2)
        step = functools.partial(cell, _Pass(n, r[n], of_state, functions[n * len(usual) :], clip))
        terms, state = F.linear(xs, w[n], of_input), [h[n] for h in firsts]
        last, ys = _scanned(step, terms, state, lengths, reverse)
        results.append([ys.swapaxes(0, 1) if layout else ys, *last])
    axes = [1 + layout, layout, layout]
    return tuple(cast(rb.stack(each, axis), x.dtype) for each, axis in zip(zip(*results), axes))


@table("RNN")
def _rnn(
    x: Array,
    w: Array,
    r: Array,
    biases: Array | None = None,
    sequence_lens: Array | None = None,
    initial_h: Array | None = None,
    *,
    activation_alpha: list[float] | None = None,
    activation_beta: list[float] | None = None,
    activations: list[str] | None = None,
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
) -> tuple[Array, ...]:
    def cell(own: _Pass, terms: Array, state: State) -> State:
        return [own.gate(0, terms + own.project(state[0]))]

    settings = activations, activation_alpha, activation_beta, clip, direction, hidden_size, layout
    return _layer(cell, 1, ["Tanh"], (x, w, r, biases, sequence_lens), [initial_h], settings)


@table("GRU")
def _gru(
    x: Array,
    w: Array,
    r: Array,
    biases: Array | None = None,
    sequence_lens: Array | None = None,
    initial_h: Array | None = None,
    *,
    activation_alpha: list[float] | None = None,
    activation_beta: list[float] | None = None,
    activations: list[str] | None = None,
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
    linear_before_reset: int = 0,
) -> tuple[Array, ...]:
    def cell(own: _Pass, terms: Array, state: State) -> State:
        (h,), given, gated = state, _parts(terms, 3), 2 * r.shape[-1]
        if linear_before_reset:
            recalled = _parts(own.project(h), 3)
        else:
            recalled = _parts(own.project(h, slice(gated)), 2)
        update, reset = (own.gate(0, given[n] + recalled[n]) for n in range(2))
        if linear_before_reset:
            candidate = own.gate(1, given[2] + reset * recalled[2])
        else:
            candidate = own.gate(1, given[2] + own.project(reset * h, slice(gated, None)))
        return [candidate + update * (h - candidate)]

    settings = activations, activation_alpha, activation_beta, clip, direction, hidden_size, layout
    inputs = x, w, r, biases, sequence_lens
    return _layer(cell, 3, ["Sigmoid", "Tanh"], inputs, [initial_h], settings)


@table("LSTM")
def _lstm(
    x: Array,
    w: Array,
    r: Array,
    biases: Array | None = None,
    sequence_lens: Array | None = None,
    initial_h: Array | None = None,
    initial_c: Array | None = None,
    peepholes: Array | None = None,
    *,
    activation_alpha: list[float] | None = None,
    activation_beta: list[float] | None = None,
    activations: list[str] | None = None,
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: Literal[0, 1] = 0,
) -> tuple[Array, ...]:
    def cell(own: _Pass, terms: Array, state: State) -> State:
        sums = _parts(terms + own.project(state[0]), 4)  # input, output, forget, candidate

        def gate(n: int, memory: Array) -> Array:
            if peepholes is None:
                return own.gate(0, sums[n])
            return own.gate(0, sums[n] + _parts(peepholes[own.number], 3)[n] * memory)

        admit = gate(0, state[1])
        keep = 1 - admit if input_forget else gate(2, state[1])
        memory = keep * state[1] + admit * own.gate(1, sums[3])
        return [gate(1, memory) * own.activations[2](memory), memory]

    settings = activations, activation_alpha, activation_beta, clip, direction, hidden_size, layout
    inputs = x, w, r, biases, sequence_lens
    return _layer(cell, 4, ["Sigmoid", "Tanh", "Tanh"], inputs, [initial_h, initial_c], settings)
