"""Changing the state of optimizers and schedules: all of it, or none."""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar, copy_context
from itertools import groupby
from typing import Any, NamedTuple, ParamSpec, TypeVar

from rabbet.arrays import Array, asarray, where
from rabbet.arrays.claims import locked
from rabbet.arrays.core import wrap
from rabbet.arrays.devices import CPU
from rabbet.arrays.handle import peek, read, write, write_all
from rabbet.arrays.moments import written_together
from rabbet.base import upward
from rabbet.base.dtypes import DType, float32, float64
from rabbet.graph.builder import level, thread
from rabbet.graph.values import Value
from rabbet.primitives.indexing import gather, scatter
from rabbet.primitives.shapes import identity


class NewRows(NamedTuple):
    """New values for some rows of an array. Equal indices must have equal values."""

    indices: Array
    values: Array


Writes = list[tuple[Array, Array | NewRows]]
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Inside `all_or_none`, each array that has been written with the value that it had.
_undo_log: ContextVar[list[tuple[Array, Value | NewRows]] | None] = ContextVar(
    "undo_log", default=None
)


def only_if(flag: Array, writes: Sequence[tuple[Array, Array | NewRows]]) -> Writes:
    """The writes, made to change nothing if the flag is false."""

    def chosen(array: Array, new: Array | NewRows) -> Array | NewRows:
        if isinstance(new, NewRows):
            return new._replace(values=where(flag, new.values, rows_at(array, new.indices)))
        return where(flag, new, array)

    return [(array, chosen(array, new)) for array, new in writes]


def rows_at(array: Array, indices: Array) -> Array:
    """`array[indices]`, for indices that have been checked."""
    return wrap(gather(read(array), read(indices), axes=(0,)))


def commit(writes: Sequence[tuple[Array, Array | NewRows]]) -> None:
    """Give each array its new value. All are read before any is written."""
    rows = [(array, new) for array, new in writes if isinstance(new, NewRows)]
    pairs = [(array, identity(read(new))) for array, new in writes if not isinstance(new, NewRows)]
    if rows and thread.unwatched is not None:
        _commit_in_place(pairs, rows)
    else:
        _replace(pairs + [(array, _with_rows(array, new)) for array, new in rows])


def _with_rows(array: Array, new: NewRows) -> Value:
    return scatter(read(array), read(new.values), read(new.indices), axes=(0,), mode="set")


def _replace(pairs: list[tuple[Array, Value]]) -> None:
    if thread.trace is None and (log := _undo_log.get()) is not None:
        log += [(array, peek(array)) for array, _ in pairs]
    write_all(pairs)


def _undo(log: list[tuple[Array, Value | NewRows]]) -> None:
    for in_place, run in groupby(reversed(log), lambda entry: isinstance(entry[1], NewRows)):
        entries: list[Any] = list(run)
        if in_place:
            for array, old in entries:
                array[old.indices] = old.values
        else:
            write_all(entries)


def all_or_none(step: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For a step of several commits: if it raises eagerly, as on Ctrl-C, they are undone."""

    @functools.wraps(step)
    def undoable(*args: Any, **kwargs: Any) -> Result:
        if thread.trace is not None or _undo_log.get() is not None:
            return step(*args, **kwargs)
        log: list[tuple[Array, Value | NewRows]] = []
        context = copy_context()  # so that no interrupt can leave the log switched on
        context.run(_undo_log.set, log)
        try:
            return context.run(step, *args, **kwargs)
        except BaseException:
            _undo(log)
            raise

    return undoable


@locked
@all_or_none
def _commit_in_place(pairs: list[tuple[Array, Value]], rows: list[tuple[Array, NewRows]]) -> None:
    """A new value would be a copy of the whole table. The lock keeps snapshots out meanwhile."""
    log = _undo_log.get()
    assert log is not None
    written_together([array for array, _ in (*pairs, *rows)])
    for array, new in rows:
        log.append((array, new._replace(values=rows_at(array, new.indices))))
        array[new.indices] = new.values
    _replace(pairs)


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
