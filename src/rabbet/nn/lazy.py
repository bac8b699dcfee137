"""Parameters and buffers whose sizes are not known yet.

Such an array holds an `Absent` with a `Plan`. It keeps its identity when it gets its value, so
ties made beforehand last.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from rabbet.arrays import asarray, copyto, zeros
from rabbet.arrays.core import Array
from rabbet.arrays.handle import Absent
from rabbet.arrays.stateful import note_change
from rabbet.base.arguments import as_int, as_sequence
from rabbet.base.dtypes import DType, as_dtype
from rabbet.base.errors import ShapeError, StateError
from rabbet.base.settings import config
from rabbet.graph.builder import level, thread

SHAPES_ONLY = "Module.init"  # the kind of trace whose values are never computed
Initializer = Callable[[Array], Any]


@dataclass(frozen=True)
class Deferred:
    """What is known of a missing array. `pending` runs after its layer's own initializer."""

    shape: tuple[int | None, ...]
    dtype: DType
    device: Any
    pending: tuple[Initializer, ...] = ()

    def fits(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == len(self.shape) and all(
            wanted in (None, size) for wanted, size in zip(self.shape, shape)
        )

    def assign(self, array: Array, source: Any) -> None:
        """`copyto` for a missing array. A source that only broadcasts waits for the sizes."""
        value = asarray(source, copy=True)
        if self.fits(value.shape):
            materialize(array, value.shape, functools.partial(copyto, src=value), pending=False)
        else:
            defer(array, functools.partial(copyto, src=value))


def layer_dtype(dtype: Any) -> DType:
    return as_dtype(config.precision if dtype is None else dtype)


def plan_of(array: Any) -> Deferred | None:
    """The plan of a missing array, and None for anything else."""
    return getattr(getattr(array, "_value", None), "plan", None)


def set_plan(array: Array, plan: Deferred) -> None:
    absent = Absent(
        f"this parameter or buffer of shape {plan.shape} has no value yet, since its layer was "
        "given None for a size. Call model.init(input_shape) or load_state_dict first."
    )
    absent.plan = plan
    array._value = absent


def planned(kind: Any, shape: Any, dtype: Any, device: Any) -> Any:
    """A missing array of the class `kind`."""
    array = object.__new__(kind)
    sizes = [None if n is None else as_int(n, "each size in shape", 0) for n in as_sequence(shape)]
    set_plan(array, Deferred(tuple(sizes), layer_dtype(dtype), device))
    return array


def defer(array: Array, initializer: Initializer) -> bool:
    """Keep an initializer for later if the array is missing, and say whether it is."""
    plan = plan_of(array)
    if plan is not None:
        set_plan(array, replace(plan, pending=(*plan.pending, initializer)))
    return plan is not None


def finding_shapes() -> bool:
    """Whether this thread is inside `Module.init`."""
    trace = thread.trace
    while trace is not None and trace.kind != SHAPES_ONLY:
        trace = trace.parent
    return trace is not None


def materialize(
    array: Array | None, shape: Any, initializer: Initializer | None = None, pending: bool = True
) -> None:
    """Give a missing array its shape and first value, and leave anything else alone."""
    plan = plan_of(array)
    if array is None or plan is None:
        return
    sizes = tuple(as_int(n, "a size that a layer takes from its input", 0) for n in shape)
    if not plan.fits(sizes):
        raise ShapeError(f"an array declared with shape {plan.shape} cannot have shape {sizes}")
    if (thread.trace is not None or thread.tapes) and not finding_shapes():
        if None in plan.shape:
            raise StateError(array._value.reason)
        raise StateError(
            f"a parameter or buffer of shape {sizes} has no value yet, and cannot get its first "
            "under jit or another transform. Make the layer beforehand, or call "
            "model.init(input_shape) first."
        )
    with level(None):
        value = zeros(sizes, plan.dtype, device=plan.device)
        for fill in (initializer, *(plan.pending if pending else ())):
            if fill is not None:
                fill(value)
    array._value = value._value
    note_change()


def size_of(array: Array, axis: int) -> int | None:
    """A size of an array that may be missing."""
    return (plan_of(array) or array).shape[axis]


Plan = Deferred  # its name in the pickles of the first release
