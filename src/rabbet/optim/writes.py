"""Changing the state of optimizers and schedules: all of it, or none."""

import functools
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import Any, ParamSpec, TypeVar

from rabbet.arrays import Array, asarray, where
from rabbet.arrays.devices import CPU
from rabbet.arrays.handle import peek, read, write, write_all
from rabbet.base import upward
from rabbet.base.dtypes import DType, float32, float64
from rabbet.graph.builder import level, thread
from rabbet.graph.values import Value
from rabbet.primitives.shapes import identity

Writes = list[tuple[Array, Array]]
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Inside `all_or_none`, each array that has been written with the value that it had.
_undo_log: ContextVar[list[tuple[Array, Value]] | None] = ContextVar("undo_log", default=None)


def only_if(flag: Array, writes: Writes) -> Writes:
    """The writes, made to change nothing if the flag is false."""
    return [(array, where(flag, value, array)) for array, value in writes]


def commit(writes: Writes) -> None:
    """Give each array its new value. All are read before any is written."""
    pairs = [(array, identity(read(value))) for array, value in writes]
    if thread.trace is None and (log := _undo_log.get()) is not None:
        log += [(array, peek(array)) for array, _ in writes]
    write_all(pairs)


def all_or_none(step: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For a step of several commits: if it raises eagerly, as on Ctrl-C, they are undone."""

    @functools.wraps(step)
    def undoable(*args: Any, **kwargs: Any) -> Result:
        if thread.trace is not None or _undo_log.get() is not None:
            return step(*args, **kwargs)
        log: list[tuple[Array, Value]] = []
        context = copy_context()  # so that no interrupt can leave the log switched on
        context.run(_undo_log.set, log)
        try:
            return context.run(step, *args, **kwargs)
        except BaseException:
            write_all(log[::-1])
            raise

    return undoable


def widest_float(device: str) -> DType:
    """float64, or float32 on a device that lacks it."""
    return float64 if device == CPU or upward.discovery.runtime_for(device).has_float64 else float32


def follow(array: Array, dtype: DType, device: str) -> None:
    """Move state, in place, to where `Module.to` has taken its parameters."""
    with level(None):
        if array.dtype != dtype or array.device != device:
            # The device that it leaves may lack the new dtype.
            source = array if array.device == device else array.to_device(CPU)
            write(array, read(asarray(source, dtype, device=device)))
