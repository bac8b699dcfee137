"""`If`, `Loop` and `Scan`.

Eagerly they are Python's, so shapes may change from step to step. Under a trace they are Rabbet's
`cond`, `scan` and `while_loop`, or else are unrolled.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.base.errors import ShapeError, TraceError
from rabbet.graph.builder import thread
from rabbet.interop.onnx.operators.table import Body, Table, refuse_unless
from rabbet.interop.onnx.values import (
    Symbolic,
    as_array,
    folded,
    known,
    materialized,
    numbers,
    unknown,
)
from rabbet.transforms import cond, scan, while_loop
from rabbet.transforms.carries import MismatchError

table = Table()
_MOST_UNROLLED = 1024  # steps; chosen, so that tracing ends in seconds
_TRUE = np.array(True)


def _truth(flag: Any) -> bool | None:
    """None if it takes a run of the program."""
    data = folded(flag)
    if data is not None and data.size != 1:
        raise ShapeError(f"a condition must have one element, not shape {data.shape}")
    return None if data is None else bool(data.item())


def _scalar(x: Any) -> Array:
    return rb.reshape(as_array(x), ())


def _arrays(values: Sequence[Any]) -> list[Any]:
    return list(map(materialized, values))


@table("If")
def _if(flag: Any, *, then_branch: Body, else_branch: Body) -> tuple[Any, ...]:
    if (truth := _truth(flag)) is not None:
        return tuple(then_branch() if truth else else_branch())
    branches = (lambda: _arrays(then_branch())), (lambda: _arrays(else_branch()))
    return tuple(cond(_scalar(flag), *branches))


class _MayStop(Exception):
    """A loop's body does not just pass its condition on."""


@table("Loop")
def _loop(limit: Any, flag: Any, *carries: Any, body: Body, outputs: int) -> tuple[Any, ...]:
    refuse_unless(limit is not None or flag is not None, "a loop with no end")
    count = None
    if limit is not None and (isinstance(limit, Symbolic) or folded(limit) is not None):
        (count,) = numbers(limit, "M")
    if thread.trace is None:
        return _stepped(count, flag, carries, body, outputs)
    try:
        if count is not None and (flag is None or _truth(flag)):
            try:
                return _counted(count, flag is not None, carries, body)
            except _MayStop:
                pass
        if outputs > len(carries):
            raise unknown("the number of its steps")
        return _until(limit, flag, carries, body)
    except (TraceError, MismatchError):
        # The body needs its step's number, say, or a shape or sequence grows.
        if type(count) is not int or count > _MOST_UNROLLED:
            raise
    return _stepped(count, flag, carries, body, outputs)


def _stepped(
    count: int | None, flag: Any, carries: Sequence[Any], body: Body, outputs: int
) -> tuple[Any, ...]:
    rows, going = [], _TRUE if flag is None else flag
    for step in itertools.count() if count is None else range(count):
        if flag is not None and not known(going, "cond").item():
            break
        going, *results = body(np.array(step, np.int64), going, *carries)
        carries, row = results[: len(carries)], results[len(carries) :]
        rows.append(list(map(as_array, row)))
    if rows:
        return *carries, *map(rb.stack, zip(*rows))
    return *carries, *(_nothing_scanned(carries, body) if outputs > len(carries) else ())


def _nothing_scanned(carries: Sequence[Any], body: Body) -> list[Array]:
    """Only a trace of the body tells the shapes of what no step gave."""

    def step(_: None, number: Array) -> tuple[None, list[Array]]:
        return None, list(map(as_array, body(number, _TRUE, *carries)[1 + len(carries) :]))

    return scan(step, None, rb.arange(0))[1]


def _counted(count: Any, heeded: bool, carries: Sequence[Any], body: Body) -> tuple[Any, ...]:
    def step(state: list[Any], number: Array) -> tuple[list[Any], list[Any]]:
        going, *results = body(number, _TRUE, *state)
        if heeded and not _truth(going):
            raise _MayStop
        return _arrays(results[: len(state)]), _arrays(results[len(state) :])

    if type(count) is int and count >= 2**62:  # how exporters say that there is no limit
        raise _MayStop
    last, stacks = scan(step, _arrays(carries), rb.arange(count))
    return *last, *stacks


def _until(limit: Any, flag: Any, carries: Sequence[Any], body: Body) -> tuple[Any, ...]:
    def goes_on(state: Any) -> Array:
        number, going, _ = state
        return going if limit is None else going & (number < _scalar(limit))

    def step(state: Any) -> Any:
        number, before, old = state
        going, *new = body(number, before, *old)
        return number + 1, before if flag is None else _scalar(going), _arrays(new)

    start = rb.asarray(0), _scalar(_TRUE if flag is None else flag), _arrays(carries)
    return tuple(while_loop(goes_on, step, start)[2])


def _over_rows(
    function: Callable[..., list[Any]], states: Sequence[Array], inputs: Sequence[Array]
) -> tuple[list[Any], list[Array]]:
    """A function of the states and a row of each input, which gives new states and then rows."""

    def step(old: Sequence[Array], row: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        results = list(map(as_array, function(*old, *row)))
        return results[: len(old)], results[len(old) :]

    if thread.trace is not None or not inputs[0].shape[0]:
        return scan(step, list(states), list(inputs))
    if len({x.shape[0] for x in inputs}) > 1:
        raise ShapeError(f"its inputs differ in length: {[x.shape[0] for x in inputs]}")
    rows = []
    for row in zip(*map(rb.unstack, inputs)):
        states, results = step(states, row)
        rows.append(results)
    return list(states), list(map(rb.stack, zip(*rows)))


def _each(settings: list[int] | None, arrays: Sequence[Array]) -> list[int]:
    if settings is not None and len(settings) != len(arrays):
        raise ShapeError(f"the attribute {settings} must have an item for each of {len(arrays)}")
    return settings or [0] * len(arrays)


def _turned(arrays: Sequence[Array], directions: list[int] | None) -> list[Array]:
    return [rb.flip(x, 0) if back else x for x, back in zip(arrays, _each(directions, arrays))]


@table("Scan", since=9)
def _scan(
    *inputs: Array,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: list[int] | None = None,
    scan_input_directions: list[int] | None = None,
    scan_output_axes: list[int] | None = None,
    scan_output_directions: list[int] | None = None,
) -> tuple[Array, ...]:
    if not 0 < num_scan_inputs <= len(inputs):
        raise ShapeError(f"it cannot scan {num_scan_inputs} of {len(inputs)} inputs")
    states, xs = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]
    rows = [rb.moveaxis(x, axis, 0) for x, axis in zip(xs, _each(scan_input_axes, xs))]
    last, ys = _over_rows(body, states, _turned(rows, scan_input_directions))
    pairs = zip(_turned(ys, scan_output_directions), _each(scan_output_axes, ys))
    return *last, *(rb.moveaxis(y, 0, axis) for y, axis in pairs)


@table("Scan", since=8)
def _scan_of_batches(
    lengths: Any, *inputs: Array, body: Body, num_scan_inputs: int, directions: Any = None
) -> tuple[Array, ...]:
    refuse_unless(lengths is None, "Scan of opset 8 with sequence_lens")

    def one(*row: Array) -> list[Array]:
        settings = {"num_scan_inputs": num_scan_inputs, "scan_input_directions": directions}
        return list(_scan(*row, body=body, **settings))

    return tuple(_over_rows(one, [], inputs)[1])
