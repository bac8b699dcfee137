"""Debug mode: whether a kernel wrote what the references give for the values that it read."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from ml_dtypes import finfo

from rabbet.backends.describing import info_of
from rabbet.base import dtypes
from rabbet.base.errors import KernelError
from rabbet.base.sizes import substitute
from rabbet.graph.builder import run_reference
from rabbet.graph.interpreter import specialize_params
from rabbet.graph.values import Type, Var
from rabbet.primitives import shapes
from rabbet.schedule.steps import Step


def _expected(var: Var, known: dict[Var, np.ndarray], sizes: Mapping[str, int]) -> np.ndarray:
    pending: list[Any] = [var]
    while pending:
        node = pending[-1].node
        if pending[-1] in known:
            pending.pop()
        elif missing := [x for x in node.inputs if x not in known]:
            pending += missing
        else:
            types = [Type(x.dtype, substitute(x.shape, sizes)) for x in node.outputs]
            operands, params = (
                [known[x] for x in node.inputs],
                specialize_params(node.params, sizes),
            )
            known.update(zip(node.outputs, run_reference(node.primitive, operands, params, types)))
    return known[var]


def _differences(found: np.ndarray, expected: np.ndarray, scale: float) -> np.ndarray:
    if found.dtype not in dtypes.FLOAT:
        return found != expected
    a, b = (dtypes.convert(x, dtypes.float64) for x in (found, expected))
    # Half the digits: a kernel may reorder its sums, and later operations may magnify that.
    eps = float(finfo(found.dtype).eps)  # type: ignore[no-untyped-call]
    bound = eps**0.5 * max(scale, _largest(b))
    return ~((a == b) | (np.isnan(a) & np.isnan(b)) | (np.abs(a - b) <= bound))


def _largest(x: np.ndarray) -> float:
    if x.dtype not in dtypes.FLOAT:
        return 0
    wide = np.abs(dtypes.convert(x, dtypes.float64))
    return float(np.max(wide, initial=0, where=np.isfinite(wide)))


def compare_step(
    step: Step,
    number: int,
    reads: Mapping[Var, np.ndarray],
    written: Sequence[np.ndarray],
    sizes: Mapping[str, int],
) -> None:
    known = dict(reads)
    for var, data in reads.items():
        if var.node is not None and var.node.primitive is shapes.copy:
            known.setdefault(var.node.inputs[0], data)
    with np.errstate(all="ignore"):
        # What a sum of large terms cancels down to is only as exact as those terms.
        scale = max(map(_largest, reads.values()), default=0) / 64
        for (var, _), found in zip(step.writes, written):
            expected = _expected(var, known, sizes).reshape(found.shape)
            wrong = _differences(found, expected, scale)
            if wrong.any():
                where, info = tuple(np.argwhere(wrong)[0].tolist()), info_of(step, number, "", 0)
                raise KernelError(
                    f"kernel {info.name} ({info.summary}) differs from the reference in "
                    f"{wrong.sum()} of {wrong.size} elements: at {where} it gives {found[where]} "
                    f"for {expected[where]}.{f' It comes from {info.source}.' * bool(info.source)}"
                )
