"""Checks for users' tests."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from rabbet.arrays.bindings import buffer_handle
from rabbet.arrays.convert import as_value, concrete
from rabbet.arrays.devices import alongside
from rabbet.arrays.functions.datatypes import finfo
from rabbet.arrays.handle import Handle, read, write
from rabbet.arrays.stateful import MISSING, rebind, stored
from rabbet.arrays.tracing import trace_call
from rabbet.base import dtypes
from rabbet.base.arguments import as_int
from rabbet.base.dtypes import INEXACT, DType
from rabbet.base.errors import DTypeError, TraceError
from rabbet.graph.builder import Binding, thread
from rabbet.graph.nodes import Graph
from rabbet.graph.values import Const, Value
from rabbet.primitives.pointwise import astype
from rabbet.transforms.autodiff.gradients import Forward
from rabbet.transforms.leaves import (
    Primals,
    check_callable,
    flatten,
    is_module,
    is_numeric,
    result_values,
)

__all__ = ["check_grad"]

_NAME = "check_grad"
_DIRECTIONS = 3


def check_grad(
    fun: Callable[..., Any],
    *args: Any,
    order: int = 1,
    eps: float | None = None,
    rtol: float | None = None,
    atol: float = 0.0,
    seed: int = 0,
) -> None:
    """Raise AssertionError unless `fun`'s gradients at `args` agree with central differences.

    Every floating-point array and trainable parameter in `args` is moved along random directions,
    in float64 if `fun` can take that. The arguments may also come as one tuple, as in JAX. `order`
    2 checks the gradient's gradient too, and so on. `eps`, the step, is relative to an argument's
    mean magnitude, and `rtol` to its gradient's norm; both default to what the narrowest dtype in
    the computation allows. Each evaluation gets the same random draws, and no state changes.

    >>> rb.testing.check_grad(lambda x, y: rb.tanh(x @ y), x, y, order=2)
    """
    check_callable(_NAME, fun)
    if thread.trace is not None:
        raise TraceError(f"check_grad needs values, so call it outside {thread.trace.kind}")
    args = _unpacked(fun, args)
    chosen = [at for at, tree in enumerate(args) if any(map(_varies, flatten(tree)[0]))]
    for degree in range(1, as_int(order, "order", 1) + 1):
        primals = Primals(_NAME, args, chosen, allow_int=True)
        if not primals.handles:
            raise DTypeError("check_grad: no argument holds a floating-point array or a parameter")
        with _restoring(_State(), *primals.handles.values()):
            _widen(fun, primals, chosen)
            _compare(fun, primals, chosen, degree, eps, rtol, atol, seed)
        fun = _gradient_of(fun, chosen, seed + degree)


def _varies(leaf: Any) -> bool:
    return is_module(leaf) or (is_numeric(leaf) and as_value(leaf).dtype in INEXACT)


def _unpacked(fun: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Any, ...]:
    if len(args) != 1 or type(args[0]) is not tuple:
        return args
    try:
        inspect.signature(fun).bind(*args[0])
    except (TypeError, ValueError):
        return args
    return args[0]


class _State(NamedTuple):
    """The arrays, generators and attributes that a call changes."""

    handles: Sequence[Handle] = ()
    bindings: Sequence[Binding] = ()


@contextmanager
def _restoring(state: _State, *others: Handle) -> Iterator[None]:
    values = [(handle, read(handle)) for handle in (*others, *state.handles)]
    held = [(owner, name, stored(owner).get(name, MISSING)) for owner, name, _ in state.bindings]
    try:
        yield
    finally:
        for handle, value in values:
            write(handle, value)
        for owner, name, value in held:
            if value is not stored(owner).get(name, MISSING):
                rebind(owner, name, value)


def _written(fun: Callable[..., Any], args: Sequence[Any]) -> _State:
    try:
        traced = trace_call(_NAME, lambda: result_values(_NAME, fun(*args))[0], [])
    except TraceError:
        return _State()
    buffers = [handle for handle in map(buffer_handle, traced.bindings) if handle is not None]
    return _State([*traced.written, *buffers], traced.bindings)


def _widen(fun: Callable[..., Any], primals: Primals, chosen: Sequence[int]) -> None:
    """Make the arguments float64 or complex128, unless the function then fails."""
    narrow = [(handle, primals.values[at]) for at, handle in primals.handles.items()]
    for handle, value in narrow:
        write(handle, astype(value, dtypes.promote_pair(value.dtype, dtypes.float64)))
    if all(read(handle) is value for handle, value in narrow):
        return
    try:
        with _restoring(_written(fun, primals.args)):
            _backward(fun, primals.args, chosen, 0)
    except (TypeError, ValueError):
        for handle, value in narrow:
            write(handle, value)


def _random(rng: "np.random.Generator", like: Value) -> np.ndarray:
    real, imaginary = rng.standard_normal((2, *map(int, like.shape)))
    return np.asarray(real + 1j * imaginary if like.dtype in dtypes.COMPLEX else real)


def _as_like(data: np.ndarray, like: Value) -> Value:
    value = Const(dtypes.convert(np.asarray(data), like.dtype), like.type.weak)
    return alongside(value, like)


def _wide(value: Value) -> np.ndarray:
    return dtypes.convert(concrete(value), dtypes.promote_pair(value.dtype, dtypes.float64))


def _backward(
    fun: Callable[..., Any], args: Sequence[Any], chosen: Sequence[int], seed: int
) -> tuple[Forward, list[Value | None], tuple[Any, ...]]:
    """The forward pass, random weights for its results, and the gradients of the weighted sum."""
    primals, rng = Primals(_NAME, args, chosen, allow_int=True), np.random.default_rng(seed)
    forward = Forward(_NAME, fun, primals, has_aux=False)
    weights = [
        _as_like(_random(rng, y), y) if y.dtype in INEXACT else None for y in forward.outputs
    ]
    cotangents = forward.tape.backward(forward.outputs, weights, keep=True)
    return forward, weights, primals.gradients(cotangents)


def _gradient_of(fun: Callable[..., Any], chosen: Sequence[int], seed: int) -> Callable[..., Any]:
    return lambda *args: _backward(fun, args, chosen, seed)[2]


def _precision(forward: Forward) -> float:
    """The spacing of the narrowest numbers between the arguments and the results."""
    found: set[DType] = {value.dtype for value in forward.tape.sources if value}
    for _, step, _ in forward.tape.entries:
        found.update(value.dtype for value in step.outputs)
        for param in step.params.values():
            for graph in param if type(param) is tuple else (param,):
                if isinstance(graph, Graph):
                    found.update(var.dtype for node in graph.walk() for var in node.outputs)
    return max(finfo(dtype).eps for dtype in found & INEXACT)


def _compare(
    fun: Callable[..., Any],
    primals: Primals,
    chosen: Sequence[int],
    degree: int,
    eps: float | None,
    rtol: float | None,
    atol: float,
    seed: int,
) -> None:
    state, rng = _written(fun, primals.args), np.random.default_rng([seed, degree])
    with _restoring(state):
        forward, weights, tree = _backward(fun, primals.args, chosen, seed)
    gradients, precision = flatten(tree)[0], _precision(forward)
    eps = precision ** (1 / 3) / 4 if eps is None else eps
    rtol = max(1e-5, precision ** (1 / 3)) if rtol is None else rtol

    def results_at(handle: Handle, value: Value) -> list[np.ndarray]:
        with _restoring(state, handle):
            write(handle, value)
            outputs = result_values(_NAME, fun(*primals.args))[0]
        return [_wide(y) * _wide(w) for y, w in zip(outputs, weights) if w is not None]

    def slopes(handle: Handle, gradient: np.ndarray, move: np.ndarray, step: float) -> np.ndarray:
        """The slope that the gradient claims, the one measured, and the latter's rounding error."""
        value = read(handle)
        ends = [_as_like(_wide(value) + sign * step * move, value) for sign in (1, -1)]
        pairs = list(zip(*(results_at(handle, end) for end in ends)))
        claimed = (gradient * np.nan_to_num(_wide(ends[0]) - _wide(ends[1]))).sum().real
        measured = sum(np.where(a == b, 0, a - b).sum().real for a, b in pairs)
        noise = sum(np.linalg.norm(a[np.isfinite(a)]) for a, _ in pairs) * 8 * precision
        return np.array([claimed, measured, noise]) / (2 * step)

    for at, handle in primals.handles.items():
        data, gradient = _wide(read(handle)), _wide(read(gradients[at]))
        sizes = np.abs(data[np.isfinite(data)])
        step = eps * ((float(sizes.mean()) if sizes.size else 0) or 1)
        for _ in range(_DIRECTIONS):
            move = _random(rng, read(handle))
            with np.errstate(all="ignore"):
                claimed, measured, noise = slopes(handle, gradient, move, step)
                allowed = atol + rtol * np.linalg.norm(gradient) + noise
                if abs(claimed - measured) > allowed:
                    # Where the gradient vanishes, the error of the step is all that is measured.
                    wider = slopes(handle, gradient, move, 2 * step)[1]
                    allowed += abs(wider - measured) / 2
            if not abs(claimed - measured) <= allowed < np.inf:
                raise AssertionError(
                    f"check_grad: the gradient of order {degree} for {primals.labels()[at]} gives "
                    f"the slope {claimed:.8g} along a random direction, but finite differences "
                    f"give {measured:.8g} (step {step:.2g}, tolerance {allowed:.2g})"
                )
