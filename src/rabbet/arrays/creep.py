"""The warning that NumPy's defaults have let float64 into a narrower model."""

import warnings
from weakref import WeakKeyDictionary, WeakSet

from rabbet.base import dtypes
from rabbet.base.dtypes import DType
from rabbet.base.errors import RabbetWarning
from rabbet.graph.builder import Trace, thread, user_line
from rabbet.graph.values import Var

_warned: WeakSet[Trace] = WeakSet()
# Per trace, the ids of values known not to come from a Parameter, so that the walks stay linear.
_cleared: WeakKeyDictionary[Trace, set[int]] = WeakKeyDictionary()


def warn_of_creep(var: Var, dtype: DType) -> None:
    """Warn, once per outermost trace, if promotion widens what a Parameter gave to float64."""
    trace = thread.trace
    if trace is None or dtypes.real_part(dtype) != dtypes.float64 or not _is_narrow(var):
        return
    while trace.parent is not None:
        trace = trace.parent
    if trace in _warned or not _comes_from_parameter(var, _cleared.setdefault(trace, set())):
        return
    _warned.add(trace)
    file, line, _ = user_line() or ("<unknown>", 0, False)
    warnings.warn_explicit(
        f"{file}:{line} widens a {var.dtype} value that comes from Parameters to {dtype}, which "
        f"slows all that follows. Give the other operand dtype=rb.{var.dtype}, or widen on "
        "purpose with astype.",
        RabbetWarning,
        file,
        line,
    )


def _is_narrow(var: Var) -> bool:
    return var.dtype in dtypes.INEXACT and dtypes.real_part(var.dtype) != dtypes.float64


def _comes_from_parameter(start: Var, cleared: set[int]) -> bool:
    pending = [start]
    while pending:
        var = pending.pop()
        if id(var) in cleared or not _is_narrow(var):
            continue
        cleared.add(id(var))
        if var.node is not None:
            pending += var.node.inputs
        elif var.trace is not None and var in var.trace.outside:
            captures = var.trace.captures.values()
            if any(input is var and hasattr(thing, "requires_grad") for thing, input in captures):
                return True
            if isinstance(outside := var.trace.outside[var], Var):
                pending.append(outside)
    return False
