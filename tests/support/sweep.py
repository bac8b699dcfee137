"""Running cases of primitives eagerly, compiled and folded, on any device.

`support/sweep_cases.py` makes the cases.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from support.edges import identical

import rabbet as rb
from rabbet.arrays.convert import as_value
from rabbet.arrays.core import wrap
from rabbet.graph.interpreter import build, fold
from rabbet.graph.nodes import PRIMITIVES
from rabbet.graph.values import Const


class Case(NamedTuple):
    """`accepts(result)` marks the elements that are right; without it, those equal to `expected`.

    constants: the operands that a program holds as constants, by position.
    function: applies the primitive to values, where its parameters are not enough.
    """

    name: str
    operands: tuple[np.ndarray, ...]
    expected: np.ndarray
    params: dict[str, Any] | None = None
    accepts: Callable[[np.ndarray], np.ndarray] | None = None
    constants: tuple[int, ...] = ()
    function: Callable[..., Any] | None = None

    def apply(self, values):
        return (self.function or PRIMITIVES[self.name])(*values, **self.params or {})

    def fault(self, result):
        """What is wrong with a result, or None."""
        title = f"{self.name}{self.params or ''} of {' '.join(str(x.dtype) for x in self.operands)}"
        title += f" with constants {self.constants}" * bool(self.constants)
        if (result.dtype, result.shape) != (self.expected.dtype, self.expected.shape):
            return f"{title} gave {result.dtype}{result.shape}"
        with np.errstate(all="ignore"):
            right = self.accepts(result) if self.accepts else identical(result, self.expected)
        if right.all():
            return None
        at = tuple(np.argwhere(~right)[0].tolist())
        given = [x[at] if x.ndim else x[()] for x in self.operands if x.shape in ((), right.shape)]
        return (
            f"{title}: {np.sum(~right)} of {right.size} wrong; at {at}, {given} gave "
            f"{result[at]!r} and not {self.expected[at]!r}"
        )


def placed(case, device):
    return [
        None if k in case.constants else rb.asarray(x, device=device)
        for k, x in enumerate(case.operands)
    ]


def applied(case, arrays):
    pairs = zip(case.operands, arrays)
    return wrap(case.apply([Const(data) if x is None else as_value(x) for data, x in pairs]))


def eager(cases, device="cpu"):
    return [
        np.asarray(applied(case, placed(case._replace(constants=()), device))) for case in cases
    ]


def compiled(cases, device="cpu", batch=100):
    """Many cases share a program, since each program has a cost of its own."""
    results = []
    for start in range(0, len(cases), batch):
        some = cases[start : start + batch]
        program = rb.jit(lambda arrays, some=some: list(map(applied, some, arrays)))
        results += map(np.asarray, program([placed(case, device) for case in some]))
    return results


def folded(cases):
    """As a trace does where Python needs a value that constants alone decide."""
    graph = build(lambda: [case.apply([Const(x) for x in case.operands]) for case in cases], [])
    return list(map(fold, graph.outputs))


def assert_right(cases, results):
    assert cases
    faults = [fault for case, x in zip(cases, results, strict=True) if (fault := case.fault(x))]
    assert not faults, f"{len(faults)} of {len(cases)} cases failed:\n" + "\n".join(faults[:30])
