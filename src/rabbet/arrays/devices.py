"""Where arrays live: every `device=`, `x.device` and `to_device` comes through here."""

from typing import Any

import numpy as np

from rabbet.base import upward
from rabbet.base.errors import DeviceError
from rabbet.graph.builder import Trace, leaked, stays_put, thread
from rabbet.graph.nodes import Application, Primitive
from rabbet.graph.values import Buffer, Const, Type, Value
from rabbet.primitives import recipes, shapes

CPU = "cpu"
# From this size on, one repeated number is spread on the device instead of being sent whole.
_WORTH_FILLING = 1 << 16


def devices() -> tuple[str, ...]:
    """The names of the devices that arrays can live on, the CPU first."""
    return (CPU, *upward.discovery.device_names())


def as_device(device: Any) -> str:
    """The full name of a device that a user gave; None is the CPU."""
    if not isinstance(device, str | None):
        raise DeviceError(f"a device is a name such as 'cpu', 'cuda' or 'opencl', not {device!r}")
    return CPU if device is None or device == CPU else upward.discovery.runtime_for(device).name


def device_of(value: Value) -> str:
    """A traced value is where its program runs, and so is a lone number on the host."""
    if isinstance(value, Const) and not isinstance(value.data, np.ndarray):
        return value.data.device
    follows = not isinstance(value, Const) or value.data.size == 1
    return thread.trace.device if thread.trace and follows else CPU


def placed(value: Value, device: Any) -> Value:
    """The value on a device, or where it is for None. It may be the value itself."""
    if device is None:
        return value
    target = as_device(device)
    if thread.trace is not None:
        _run_on(thread.trace, target)
        return value
    if not isinstance(value, Const):
        raise leaked(value)
    source = device_of(value)
    if source == target:
        return value
    data = value.data if source == CPU else value.data.to_host()
    moved = Const(data if target == CPU else _sent(data, target), value.weak)
    for tape in thread.tapes:
        tape.record(transfer, (value,), {"source": source}, (moved,))
    return moved


def alongside(value: Value, other: Value) -> Value:
    """The value on the device of another. In a trace all are on one already."""
    eager = thread.trace is None and isinstance(other, Const)
    return placed(value, device_of(other)) if eager else value


def following(value: Value, *others: Value) -> Value:
    """A value that follows the others, as NumPy's arrays and numbers do, taken to their device.

    That is for code which is about to wrap it, since an Array stays where it is.
    """
    for other in others if isinstance(value, Const) and not stays_put(value) else ():
        if device_of(other) != CPU:
            return alongside(value, other)
    return value


def created(value: Value, device: Any) -> Value:
    """A new array's value, which may be a mere broadcast: eagerly it gets memory of its own."""
    moved = placed(value, device)
    eager = thread.trace is None or recipes.tracing()
    return shapes.copy(value) if moved is value and eager else moved


def _sent(data: np.ndarray, device: str) -> Buffer:
    upload = upward.discovery.runtime_for(device).upload
    if data.size < _WORTH_FILLING or any(data.strides):
        return upload(data)
    filled: Any = shapes.broadcast(Const(upload(np.asarray(data.flat[0]))), shape=data.shape)
    return filled.data


def _run_on(trace: Trace | None, device: str) -> None:
    """A program runs on one device, which is the CPU until something names another."""
    while trace is not None:
        if trace.device not in (CPU, device):
            raise DeviceError(
                f"this {trace.kind} runs on {trace.device}, so no array in it can be on {device}. "
                "Move arrays before or after the call."
            )
        trace.device, trace = device, trace.parent


def _transfer_gradient(step: Application, g: Value) -> list[Value]:
    return [g if thread.trace is not None else placed(g, step.params["source"])]


# What a tape records of a move. Inside a program, where all is on one device, it changes nothing.
transfer = Primitive(
    "transfer",
    lambda x, source: Type(x.dtype, x.shape, x.weak),
    lambda x, source: x,
    _transfer_gradient,
    batch="leading_axis",
)
