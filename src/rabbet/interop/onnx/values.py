"""What flows along a graph's edges.

Array       a tensor
ndarray     a tensor that is known without running anything: a constant, or a fixed shape
Symbolic    a small tensor with named sizes among its elements
list        a sequence, of Arrays
None        an input that is left out, or an empty optional
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.arrays.convert import as_value
from rabbet.arrays.core import wrap
from rabbet.arrays.named import shown
from rabbet.base import dtypes
from rabbet.base.dtypes import DType
from rabbet.base.errors import DTypeError, TraceError
from rabbet.base.sizes import Size
from rabbet.graph.builder import thread
from rabbet.graph.interpreter import fold
from rabbet.graph.values import Const


@dataclass(frozen=True, slots=True)
class Symbolic:
    items: np.ndarray  # of objects: ints and Sizes
    dtype: DType
    divisor: int = 1  # of every item, in a float that is on its way to Floor, Ceil or Cast

    @property
    def shape(self) -> tuple[int, ...]:
        return self.items.shape


def of_sizes(sizes: Any, dtype: DType = dtypes.int64) -> np.ndarray | Symbolic:
    """A tensor from ints and named sizes: one, a sequence, or an array of objects."""
    items = np.array(sizes, object)
    items.flat[:] = [getattr(size, "_rabbet_size", size) for size in items.flat]
    if any(isinstance(size, Size) for size in items.flat):
        return Symbolic(items, dtype)
    return items.astype(np.int64).astype(dtype)


def as_array(value: Any) -> Array:
    if isinstance(value, Array):
        return value
    if isinstance(value, np.ndarray):
        return wrap(Const(value))
    if isinstance(value, Symbolic):
        whole = rb.reshape(rb.asarray(list(map(shown, value.items.flat)), value.dtype), value.shape)
        return whole if value.divisor == 1 else whole / value.divisor
    raise DTypeError(
        f"a tensor is needed, not {'an empty optional' if value is None else 'a sequence'}"
    )


def materialized(value: Any) -> Any:
    """With Arrays for tensors."""
    return value if value is None or isinstance(value, list) else as_array(value)


def folded(value: Any) -> np.ndarray | None:
    """A tensor's data, unless it takes a run of the program."""
    if isinstance(value, Symbolic):
        return None
    return value if isinstance(value, np.ndarray) else fold(as_value(as_array(value)))


def known(value: Any, name: str) -> np.ndarray:
    if (data := folded(value)) is None:
        raise unknown(f"the value of its input {name}")
    return data


def numbers(value: Any, name: str) -> list[Any]:
    """The elements as Python's numbers and named sizes."""
    if isinstance(value, Symbolic) and value.divisor == 1:
        return list(map(shown, value.items.flat))
    return known(value, name).ravel().tolist()


def unknown(what: str) -> TraceError:
    kind = thread.trace.kind if thread.trace else "a trace"
    return TraceError(
        f"the result's shape depends on {what}, which inside {kind} is not known until the program "
        "runs. Call the model eagerly or, if it comes of named sizes, give fixed ones."
    )
