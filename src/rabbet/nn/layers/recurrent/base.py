"""What cells and whole-sequence layers share: their weights, their states and one step."""

from typing import Any, ClassVar

from rabbet.arrays import Array, asarray, tanh, zeros
from rabbet.base.arguments import as_int
from rabbet.base.errors import ShapeError
from rabbet.nn import derived, init
from rabbet.nn import functional as F
from rabbet.nn.functional.operands import check_option
from rabbet.nn.layers.configured import Configured
from rabbet.nn.lazy import size_of
from rabbet.nn.parameter import Parameter

State = tuple[Array, ...]  # (h,), or an LSTM's (h, c)
_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")


class Recurrent(Configured):
    """One or more sets of weights, told apart by the endings of their names."""

    _gates: ClassVar[int]
    _state_names: ClassVar[tuple[str, ...]] = ("h",)

    def __init__(self, hidden_size: int, bias: bool, proj_size: int = 0) -> None:
        super().__init__()
        self.hidden_size, self.bias = as_int(hidden_size, "hidden_size", 1), bool(bias)
        self.proj_size = as_int(proj_size, "proj_size", 0)
        if self.proj_size >= self.hidden_size:
            raise ShapeError(f"proj_size must be below hidden_size, {hidden_size}, not {proj_size}")

    @property
    def _widths(self) -> tuple[int, ...]:
        """Of the state's parts."""
        return (self.proj_size or self.hidden_size, self.hidden_size)[: len(self._state_names)]

    @property
    def input_size(self) -> int | None:
        """None until the first input or `load_state_dict` gives it."""
        name = "weight_ih_l0" if hasattr(self, "num_layers") else "weight_ih"
        return size_of(derived.outline(self, name), 1)

    def _add_weights(self, ending: str, inputs: int | None, device: Any, dtype: Any) -> None:
        rows, width = self._gates * self.hidden_size, self._widths[0]
        inputs = None if inputs is None else as_int(inputs, "input_size", 0)
        bias = (rows,) if self.bias else None
        projection = (width, self.hidden_size) if self.proj_size else None
        for name, shape in zip(_WEIGHTS, [(rows, inputs), (rows, width), bias, bias, projection]):
            weight = None if shape is None else Parameter.lazy(shape, dtype, device)
            if weight is not None and shape is not None and None not in shape:
                weight.materialize(shape, init.fan_in_uniform(self.hidden_size))
            if name != "weight_hr" or weight is not None:
                setattr(self, name + ending, weight)

    def reset_parameters(self) -> None:
        """Draw new weights, uniform within ±1 / sqrt(hidden_size)."""
        for parameter in self.parameters():
            init.fan_in_uniform(self.hidden_size)(parameter)

    def _operands(self, x: Array, ending: str) -> list[Any]:
        """An input and one set of weights, in the dtype that the layer computes in."""
        weights: list[Any] = [getattr(self, name + ending, None) for name in _WEIGHTS]
        if getattr(weights[0], "is_lazy", False):
            shape = (self._gates * self.hidden_size, x.shape[-1])
            weights[0].materialize(shape, init.fan_in_uniform(self.hidden_size))
        if x.shape[-1] != weights[0].shape[1]:
            raise ShapeError(
                f"{type(self).__name__}: the input has {x.shape[-1]} features but the layer's "
                f"input_size is {weights[0].shape[1]}. Features go along the last axis."
            )
        return self._as_computed(x, *weights)

    def _start(self, hx: Any, leading: tuple[Any, ...], like: Array) -> State:
        """The state that the caller gave, or zeros."""
        shapes = [(*leading, width) for width in self._widths]
        if hx is None:
            return tuple(zeros(shape, like.dtype, device=like.device) for shape in shapes)
        name, several = type(self).__name__, len(shapes) > 1
        if several and not (isinstance(hx, tuple | list) and len(hx) == len(shapes)):
            raise ShapeError(f"{name}: hx must be a pair (h, c) of arrays with shapes {shapes}")
        state = tuple(map(asarray, hx if several else [hx]))
        for part, array, shape in zip(self._state_names, state, shapes):
            if array.shape != shape:
                raise ShapeError(
                    f"{name}: the state {part} has shape {array.shape}, but this input needs "
                    f"{shape}."
                )
        return tuple(self._as_computed(array, like)[0] for array in state)

    def _step(self, x: Array, state: State, weights: list[Any]) -> State:
        w_ih, w_hh, b_ih, b_hh, projection = weights
        h, *rest = self._next(F.linear(x, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), state)
        return (h if projection is None else F.linear(h, projection), *rest)

    def _next(self, from_input: Array, from_state: Array, state: State) -> State:
        raise NotImplementedError

    def _parts(self, gates: Array) -> list[Array]:
        width = self.hidden_size
        return [gates[..., n * width : (n + 1) * width] for n in range(self._gates)]


class Elman(Recurrent):
    """The step of RNN and RNNCell."""

    _gates = 1

    def _set_nonlinearity(self, nonlinearity: str) -> None:
        check_option(type(self).__name__, "nonlinearity", nonlinearity, "tanh", "relu")
        self.nonlinearity = nonlinearity

    def _next(self, from_input: Array, from_state: Array, state: State) -> State:
        total = from_input + from_state
        return (F.relu(total) if self.nonlinearity == "relu" else tanh(total),)


class Gated(Recurrent):
    """The step of GRU and GRUCell."""

    _gates = 3

    def _next(self, from_input: Array, from_state: Array, state: State) -> State:
        (xr, xz, xn), (hr, hz, hn) = self._parts(from_input), self._parts(from_state)
        fresh = tanh(xn + F.sigmoid(xr + hr) * hn)
        return (fresh + F.sigmoid(xz + hz) * (state[0] - fresh),)


class LongShort(Recurrent):
    """The step of LSTM and LSTMCell."""

    _gates, _state_names = 4, ("h", "c")

    def _next(self, from_input: Array, from_state: Array, state: State) -> State:
        i, f, g, o = self._parts(from_input + from_state)
        c = F.sigmoid(f) * state[1] + F.sigmoid(i) * tanh(g)
        return F.sigmoid(o) * tanh(c), c
