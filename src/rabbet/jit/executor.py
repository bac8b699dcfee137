"""Eager work as cached programs: heavy primitives and functions, and everything on a device."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from rabbet.base.settings import config
from rabbet.base.sizes import Dim, Shape, named
from rabbet.graph.builder import bind, run_reference, stays_put
from rabbet.graph.interpreter import build, replay
from rabbet.graph.nodes import Graph, Primitive
from rabbet.graph.printer import digest
from rabbet.graph.values import Const, Type, Value
from rabbet.jit.operands import dense
from rabbet.jit.placement import call_device, device_of, send
from rabbet.jit.programs import Shared, compiled
from rabbet.jit.taped import jitted_call
from rabbet.primitives.shapes import broadcast_to, inverse_order, permuted

MOST_PROGRAMS = 1024
_LEAST_BOUND, _BETWEEN_BOUNDS = 512, 8  # of sizes that vary: one program for each bound


class _Application(tuple[Any, ...]):
    """(a primitive, its operands, the device, the settings, *its parameters' keys).

    An operand is its type, with the shape and the order of axes in which its data is given.
    """

    params: dict[str, Any]


def _param_key(param: Any) -> Any:
    if type(param) is tuple:
        return tuple(map(_param_key, param))
    if isinstance(param, Graph):
        return digest(param)
    # 1, 1.0 and True are equal, and so are 0.0 and -0.0.
    return repr(param) if isinstance(param, float | complex | bool | np.generic) else param


def _name(sizes: dict[str, int], label: str, size: int) -> Dim:
    """A name, noted in `sizes`, whose bound tells the cost model about how large it is."""
    bound = _LEAST_BOUND
    while bound < size:
        bound *= _BETWEEN_BOUNDS
    sizes[name := f"{label}_to_{bound}"] = size
    return named(name, bound)


def _with_shape(operand: tuple[Type, Shape, tuple[int, ...]], shape: Shape) -> tuple[Any, ...]:
    """The operand with other spellings of its sizes. Its data may have 1 for a size."""
    type, given, order = operand
    axes = zip(order or range(len(shape)), given)
    given = tuple(shape[axis] if size == type.shape[axis] else size for axis, size in axes)
    return type._replace(shape=shape), given, order


@functools.lru_cache(MOST_PROGRAMS)
def _program(application: _Application) -> tuple[Shared, tuple[int, ...]]:
    """The program, and the values of its named sizes."""
    (primitive, operands, device, *_), params = application, application.params
    sizes: dict[str, int] = {}
    if primitive.varying:
        whole = [type.shape for type, _, _ in operands]
        shapes, params = primitive.varying(functools.partial(_name, sizes), *whole, **params)
        operands = list(map(_with_shape, operands, shapes))

    def apply(*inputs: Value) -> Sequence[Value]:
        whole = [
            broadcast_to(permuted(x, inverse_order(order)), type.shape)
            for x, (type, _, order) in zip(inputs, operands)
        ]
        if primitive is jitted_call:
            return replay(params["graph"], whole)
        return bind(primitive, tuple(whole), params)

    graph = build(apply, [type._replace(shape=shape) for type, shape, _ in operands])
    shared = compiled(graph, {}, device, primitive.name)
    return shared, tuple(sizes[name] for name in shared.program.size_names)


@functools.lru_cache(MOST_PROGRAMS)
def _kept(shared: Shared) -> Shared:
    return shared


def program_for(graph: Graph, name: str) -> Shared:
    """The CPU's program for a whole function. It outlives the fast path's record of it."""
    return _kept(compiled(graph, {}, "cpu", name))


def _run(
    primitive: Primitive, params: dict[str, Any], operands: list[Any], device: str, data: list[Any]
) -> list[Any]:
    keys = (*params, *map(_param_key, params.values())) if params else ()
    application = _Application((primitive, tuple(operands), device, config._for_programs, *keys))
    application.params = params
    shared, sizes = _program(application)
    return shared.program.run(tuple(data), sizes)


def _without_repeats(data: Any) -> Any:
    """A broadcast's distinct elements: the program repeats them for less than a copy costs."""
    if not isinstance(data, np.ndarray) or all(data.strides) or not data.size:
        return data
    return data[tuple([slice(None) if stride else slice(1) for stride in data.strides])]


def _memory_order(data: Any) -> tuple[int, ...]:
    """A transposed array's axes as they lie in memory: the program reads it so, with no copy."""
    if not isinstance(data, np.ndarray) or data.flags.c_contiguous:
        return ()
    order = tuple(sorted(range(data.ndim), key=data.strides.__getitem__, reverse=True))
    return order if data.transpose(order).flags.c_contiguous else ()


def execute(primitive: Primitive, inputs: Sequence[Const], params: dict[str, Any]) -> Sequence[Any]:
    """The data of a primitive's results."""
    arrays: list[Any] = []
    operands: list[Any] = []
    for value in inputs:
        data = value.data
        if type(data) is not np.ndarray or not (
            (flags := data.flags).c_contiguous and flags.aligned
        ):
            break
        arrays.append(data)
        operands.append((value.type, data.shape, ()))
    else:
        if config.backend != "interpreter":
            return _run(primitive, params, operands, "cpu", arrays)
    arrays = [_without_repeats(value.data) for value in inputs]
    places = [(device_of(data), not stays_put(value)) for value, data in zip(inputs, arrays)]
    device = call_device(places, primitive.name)
    if device == "cpu" and config.backend == "interpreter":
        whole = [value.data for value in inputs]
        return run_reference(primitive, whole, params, primitive.types(inputs, params))
    orders = [_memory_order(data) for data in arrays]
    arrays = [data.transpose(order) if order else data for data, order in zip(arrays, orders)]
    operands = [(x.type, data.shape, by) for x, data, by in zip(inputs, arrays, orders)]
    arrays = [
        dense(data) if place == device else send(dense(data), device)
        for data, (place, _) in zip(arrays, places)
    ]
    return _run(primitive, params, operands, device, arrays)
