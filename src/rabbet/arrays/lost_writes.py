"""Refusing writes that NumPy would pass on through a view, and that here would reach nothing."""

from typing import Any

from rabbet.arrays.convert import host_data
from rabbet.base.errors import StateError
from rabbet.base.memory import owns_memory
from rabbet.base.ownership import is_temporary, seems_alone
from rabbet.graph.builder import thread, warn
from rabbet.graph.values import Const


def _stands_alone(x: Any) -> bool:
    """Whether it has host memory of its own, so that NumPy would pass no write on either."""
    if host_data(x) is None or not seems_alone(x, "_value"):
        return False
    value = x._value
    if type(value) is not Const or not seems_alone(value, "data"):
        return False
    return owns_memory(value.data) and value.data.flags.writeable


def check_target(x: Any) -> bool:
    """Before a write: refuse a slice, and say whether `x` has yet to pass `check_held`."""
    is_slice = getattr(x, "_is_slice", None)
    if is_slice:
        raise StateError(
            "this array is a slice, which is a snapshot, so assigning to it would not change the "
            "array that it came from. Index once, as in `W[0, 1] = 5` for `W[0][1] = 5`, or take "
            "a .copy() of the slice to change that."
        )
    if is_slice is None and _stands_alone(x):
        is_slice = x._is_slice = False
    return is_slice is None


def check_held(x: Any) -> None:
    """After a write, so that its own errors come first: refuse an array that nothing holds.

    The function that the user called must call this itself, with its only name for the array.
    """
    if is_temporary(x):
        raise StateError(
            "this write would be lost, since nothing keeps the array that it goes to. `W.T`, "
            "`W.reshape(-1)` and the like are arrays of their own, not views. Write to the "
            "original, as in `W[:, 0] = 5` for `W.T[0] = 5`, or give the new array a name."
        )
    x._is_slice = False


def check_aliases(x: object) -> None:
    """Before a write: warn if, in Python, it would reach other names at some calls only."""
    noted = thread.trace and thread.trace.maybe_aliased.get(id(x))
    if noted and noted[0]() is x:
        warn(
            f"{noted[1]}, so this array has other names at some calls only, and a write in place "
            "does not reach them. Write `a = a + b` for `a += b`."
        )
