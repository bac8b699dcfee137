"""Refusing writes that NumPy would pass on through a view, and that here would reach nothing."""

import dis
import sys
from typing import Any

from rabbet.array.convert import host_data
from rabbet.base.errors import StateError

# From Python 3.14 a local variable is passed on without a new reference.
_BORROWS = sys.version_info >= (3, 14)
# The writer's parameter, and before 3.14 also `check_held`'s and `getrefcount`'s.
_OWN_REFERENCES = 1 if _BORROWS else 3
# These keep one more reference on the stack while they call `__setitem__`.
_STORES = {dis.opmap[name] for name in ("STORE_SUBSCR", "STORE_SLICE") if name in dis.opmap}


def stands_alone(x: Any) -> bool:
    """Whether the data is on the host, and no trace, tape, other array or export can see it."""
    if host_data(x) is None or sys.getrefcount(x._value) > 2:
        return False
    return x._value.holds_data_alone()


def check_target(x: Any) -> bool:
    """Before a write: refuse a slice, and say whether `x` has yet to pass `check_held`."""
    is_slice = getattr(x, "_is_slice", None)
    if is_slice:
        raise StateError(
            "this array is a slice, which is a snapshot, so assigning to it would not change the "
            "array that it came from. Index once, as in `W[0, 1] = 5` for `W[0][1] = 5`, or take "
            "a .copy() of the slice to change that."
        )
    if is_slice is None and stands_alone(x):
        is_slice = x._is_slice = False
    return is_slice is None


def check_held(x: Any) -> None:
    """After a write, so that its own errors come first: refuse an array that nothing holds.

    The function that the user called must call this itself, with its only name for the array.
    """
    others = sys.getrefcount(x) - _OWN_REFERENCES
    if others <= 1 and (user := sys._getframe(1).f_back) is not None:
        others -= user.f_code.co_code[user.f_lasti] in _STORES
        if others <= 0 and not (_BORROWS and id(x) in map(id, user.f_locals.values())):
            raise StateError(
                "this write would be lost, since nothing keeps the array that it goes to. `W.T`, "
                "`W.reshape(-1)` and the like are arrays of their own, not views. Write to the "
                "original, as in `W[:, 0] = 5` for `W.T[0] = 5`, or give the new array a name."
            )
    x._is_slice = False
