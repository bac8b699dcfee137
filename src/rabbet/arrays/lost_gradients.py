"""The warning that a function of Python numbers, such as `math.exp`, has cut a gradient.

`float(x)` and `math.exp(x)` reach `__float__` alike. Only the caller's bytecode tells them apart.
"""

import cmath
import dis
import functools
import inspect
import math
import sys
from collections.abc import Iterator
from itertools import takewhile
from types import BuiltinFunctionType, CodeType, FrameType
from typing import Any

from rabbet.arrays.handle import Handle, peek
from rabbet.graph.builder import thread, warn

# Conversions that are meant, and functions whose results have no gradient to lose.
_HARMLESS = (
    *(float, complex, math.floor, math.ceil),
    *(math.isnan, math.isinf, math.isfinite, math.isclose),
    *(cmath.isnan, cmath.isinf, cmath.isfinite, cmath.isclose),
)
_VARIABLES = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FAST", "LOAD_DEREF")


def check_conversion(x: Handle) -> None:
    """For `__float__` and `__complex__` to call under a tape."""
    tracked = any(peek(x) in getattr(tape, "tracked", ()) for tape in thread.tapes)
    if tracked and not _is_harmless(sys._getframe(2)):
        warn(
            "no gradient flows through a function that takes an array as a Python number. Use "
            "Rabbet's functions on it, as in rb.exp(x) for math.exp(x), or say that this is meant "
            "with float(x)."
        )


def _is_harmless(frame: FrameType) -> bool:
    """The first function of numbers that the call names decides, as in `list(map(float, xs))`."""
    names = _names_in_call(frame.f_code, frame.f_lasti)
    if names is None:
        return True  # as for `"%f" % x`
    for thing in _looked_up(names, frame):
        if any(thing is each for each in _HARMLESS):
            return True
        if type(thing) is BuiltinFunctionType and thing.__module__ in ("math", "cmath"):
            break
    return False


@functools.lru_cache(256)
def _names_in_call(code: CodeType, offset: int) -> list[list[str]] | None:
    """The dotted names in the call that is running at `offset`, or None if it is no call."""
    *before, call = takewhile(lambda each: each.offset <= offset, dis.get_instructions(code))
    if "CALL" not in call.opname:
        return None
    last = max((n for n, each in enumerate(before) if _is_outside(each, call)), default=0)
    outside, *inside = before[last:]
    # From Python 3.13 on, one instruction may load two variables, and has the first one's place.
    names = [[outside.argval[1]]] if "FAST_LOAD_FAST" in outside.opname else []
    for each in inside:
        if each.opname.startswith(_VARIABLES):
            loaded = each.argval if type(each.argval) is tuple else [each.argval]
            names += [[name] for name in loaded]
        elif each.opname in ("LOAD_ATTR", "LOAD_METHOD") and names:
            names[-1].append(each.argval)
    return names


def _is_outside(instruction: dis.Instruction, call: dis.Instruction) -> bool:
    """Whether an instruction's source text lies outside the call's."""
    own: Any = instruction.positions
    whole: Any = call.positions
    if own.lineno is None or whole.lineno is None:
        return False
    start, first = (own.lineno, own.col_offset or 0), (whole.lineno, whole.col_offset or 0)
    return not first <= start <= (whole.end_lineno, whole.end_col_offset or math.inf)


def _looked_up(names: list[list[str]], frame: FrameType) -> Iterator[Any]:
    """What each name stands for, found without running any of the user's code."""
    scopes = frame.f_locals, frame.f_globals, frame.f_builtins
    for variable, *attributes in names:
        thing = next((scope[variable] for scope in scopes if variable in scope), None)
        for attribute in attributes:
            thing = inspect.getattr_static(thing, attribute, None)
        yield thing
