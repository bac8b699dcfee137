"""Parameters, and giving them values."""

from collections.abc import Callable
from typing import Any, Self

from rabbet.arrays import asarray, copyto
from rabbet.arrays.convert import is_array
from rabbet.arrays.core import Array
from rabbet.arrays.handle import read, write
from rabbet.arrays.sparse.formats import SparseArray
from rabbet.arrays.stateful import note_change
from rabbet.base import dtypes, trees
from rabbet.base.errors import DTypeError, ShapeError, TraceError
from rabbet.graph.builder import thread
from rabbet.nn import lazy


class Parameter(Array):
    """An array that a Module learns. It is known by its identity, so two layers can share one.

    It holds a copy of `data`. Python numbers and lists become the layers' default dtype.
    """

    __slots__ = ("_requires_grad",)
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, data: Any, requires_grad: bool = True, *, dtype: Any = None) -> None:
        plain = isinstance(data, int | float | list | tuple) and not is_array(data)
        super().__init__(data, lazy.layer_dtype(dtype) if plain else dtype)
        self._requires_grad = self._allowed(requires_grad)

    @classmethod
    def lazy(cls, shape: Any, dtype: Any = None, device: Any = None) -> Self:
        """A Parameter with no value until `materialize`. A size in `shape` may be None."""
        self: Self = lazy.planned(cls, shape, dtype, device)
        self._requires_grad = self._allowed(True)
        return self

    def materialize(self, shape: Any, initializer: Callable[[Array], Any] | None = None) -> None:
        """If it has no value yet, make zeros of `shape` and let `initializer` fill them in place.

        A lazy layer calls this in `forward`, with the sizes of its input.
        """
        lazy.materialize(self, shape, initializer)

    @property
    def is_lazy(self) -> bool:
        """Whether it still has no value."""
        return lazy.plan_of(self) is not None

    @property
    def requires_grad(self) -> bool:
        """Whether it is differentiated, updated and decayed. Set it to False to freeze it."""
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if self._allowed(wanted) == self._requires_grad:
            return
        if thread.trace is not None and getattr(self._value, "trace", None) is None:
            raise TraceError(
                f"requires_grad is changed inside {thread.trace.kind}, whose Python code runs only "
                "while it is traced. Change it outside, or use rb.stop_gradient."
            )
        self._requires_grad = bool(wanted)
        note_change()

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Set `requires_grad`, and return the Parameter."""
        self.requires_grad = requires_grad
        return self

    def _allowed(self, requires_grad: bool) -> bool:
        dtype = (lazy.plan_of(self) or self).dtype
        if requires_grad and dtype not in dtypes.INEXACT:
            raise DTypeError(
                f"a Parameter of dtype {dtype} has no gradient. Give it a floating dtype, or "
                "requires_grad=False, or make it a buffer."
            )
        return bool(requires_grad)

    def __repr__(self) -> str:
        plan = lazy.plan_of(self)
        return f"Parameter.lazy({plan.shape}, {plan.dtype})" if plan else super().__repr__()


def converted(label: str, source: Any, target: Array) -> Array:
    """`source` as a value for `target`, which may be lazy: in its dtype and on its device."""
    plan = lazy.plan_of(target)
    like, value = plan or target, asarray(source)
    if not (plan.fits(value.shape) if plan else value.shape == target.shape):
        raise ShapeError(f"{label} has shape {like.shape}, but was given shape {value.shape}")
    if value.dtype in dtypes.COMPLEX and like.dtype not in dtypes.COMPLEX:
        raise DTypeError(f"{label} is {like.dtype}, and cannot hold {value.dtype} values")
    return asarray(value, like.dtype, device=like.device, copy=True)


def converted_parts(
    label: str, source: Any, target: Array | SparseArray
) -> dict[str, tuple[Array, Array]]:
    """`converted` for each dense array in `target`, beside that array.

    A sparse array takes any matrix of its shape, with however many stored values.
    """
    if not isinstance(target, SparseArray):
        return {label: (target, converted(label, source, target))}
    value = type(target)(source, dtype=target.dtype).to_device(target.device)
    if value.shape != target.shape:
        raise ShapeError(f"{label} has shape {target.shape}, but was given shape {value.shape}")
    parts, structure = trees.flatten(target._settled("load_state_dict"))
    return dict(zip(structure.paths(label), zip(parts, trees.leaves(value.copy()))))


def store(target: Array, value: Array) -> None:
    """Put what `converted` gave into its target."""
    if lazy.plan_of(target):
        lazy.materialize(target, value.shape, lambda fresh: copyto(fresh, value), pending=False)
    else:
        write(target, read(value))
