"""Whether anything else can see an object, told from its reference count. No other module counts.

What `sys.getrefcount` adds of its own differs between versions of Python, so every baseline is
measured here, on the running interpreter. Where counts cannot be trusted, as on a free-threaded
build, nothing is ever found to be alone, and callers copy.

An answer holds only for as long as no other thread can reach the object: see `arrays/claims.py`.
"""

import dis
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import TypeVar

Thing = TypeVar("Thing")

# Not `sysconfig`, which would slow `import rabbet`. Windows has no `abiflags` before 3.14.
FREE_THREADED = "t" in getattr(sys, "abiflags", "") or "free-threading" in sys.version
_NEVER = -1  # a baseline that no count equals
_PROBES = 16  # enough runs for the interpreter to specialise a probe's bytecode
# These keep one more reference on the stack while they call `__setitem__`.
_STORES = {dis.opmap[name] for name in ("STORE_SUBSCR", "STORE_SLICE") if name in dis.opmap}

references: Callable[[object], int] = getattr(sys, "getrefcount", lambda thing: 0)


def _baseline(count: Callable[[SimpleNamespace], int]) -> int:
    """The count of `holder.thing` alone, if it is steady and a second holder adds one."""
    found = set()
    for _ in range(_PROBES):
        holder = SimpleNamespace(thing=object())
        alone = count(holder)
        holder.again = holder.thing
        found.add(alone if count(holder) == alone + 1 else _NEVER)
    return found.pop() if len(found) == 1 else _NEVER


def _by_attribute(holder: SimpleNamespace) -> int:
    return references(holder.thing)


def _by_name(holder: SimpleNamespace) -> int:
    thing = holder.thing
    return references(thing)


_BY_ATTRIBUTE, _BY_NAME = _baseline(_by_attribute), _baseline(_by_name)
# Without the GIL, another thread may be half-way through taking a reference.
COUNTS_TRUSTED = not FREE_THREADED and _NEVER not in (_BY_ATTRIBUTE, _BY_NAME)


def holds_alone(holder: object, attribute: str) -> bool:
    """Whether this attribute is the only reference to what it holds."""
    return COUNTS_TRUSTED and references(getattr(holder, attribute)) == _BY_ATTRIBUTE


def seems_alone(holder: object, attribute: str) -> bool:
    """`holds_alone`, for a question on which no memory depends: in doubt, True."""
    return _BY_ATTRIBUTE == _NEVER or references(getattr(holder, attribute)) == _BY_ATTRIBUTE


def only_in(box: tuple[object]) -> bool:
    """Whether a tuple has the only reference to its one item."""
    return COUNTS_TRUSTED and references(box[0]) == _BY_ATTRIBUTE


def first_unseen(things: list[Thing], fits: Callable[[Thing], bool]) -> Thing | None:
    """An item that fits, and that only the list refers to. No two threads get the same one."""
    for thing in things if COUNTS_TRUSTED else ():
        if references(thing) == _BY_NAME and fits(thing):
            return thing
    return None


def shared_test(expression: str, names: int = 0) -> str:
    """Source for whether more than one place, and `names` local variables, hold something.

    `expression` is an attribute or an item: whether a bare name adds to a count depends on the
    code around it. The source needs `references` in its scope.
    """
    return f"references({expression}) != {_BY_ATTRIBUTE + names}" if COUNTS_TRUSTED else "True"


def _in_callee(thing: object) -> int:
    return references(thing)


def _in_checker(thing: object) -> int:
    return _in_callee(thing)


def _in_writer(thing: object) -> int:
    return _in_checker(thing)


def _in_user(holder: SimpleNamespace) -> int:
    return _in_writer(holder.thing)


_PASSED_DOWN = _baseline(_in_user)
# From Python 3.14 a local variable is passed on without a new reference, so no count shows it.
_BORROWS = _in_writer(object()) == _in_callee(object())


def is_temporary(thing: object) -> bool:
    """Whether the user keeps no reference to an argument of the function that they called.

    That function calls a checker, which calls this, each with its only name for the argument.
    """
    others = references(thing) - _PASSED_DOWN + 1
    if _PASSED_DOWN == _NEVER or others > 1 or (user := sys._getframe(2).f_back) is None:
        return False
    others -= user.f_code.co_code[user.f_lasti] in _STORES
    return others <= 0 and not (_BORROWS and id(thing) in map(id, user.f_locals.values()))
