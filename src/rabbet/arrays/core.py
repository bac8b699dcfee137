"""The array type. Its methods hand their work to the modules that define the functions."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np

from rabbet.arrays import interchange
from rabbet.arrays import operations as op
from rabbet.arrays.claims import exclusively, overwrite
from rabbet.arrays.convert import as_value, concrete, host_data, is_operand, kind_of, operand
from rabbet.arrays.devices import device_of, placed
from rabbet.arrays.fast_path import REFUSALS, blame, fast
from rabbet.arrays.handle import Absent, Handle, peek, read
from rabbet.arrays.lost_gradients import check_conversion
from rabbet.arrays.lost_writes import check_held, check_target
from rabbet.arrays.moments import data_to_pickle, value_to_copy
from rabbet.base import dtypes
from rabbet.base.arguments import as_axis
from rabbet.base.dtypes import OF_PYTHON, DType
from rabbet.base.errors import DTypeError, ShapeError
from rabbet.base.habits import explain_absences, is_left_out
from rabbet.base.sizes import product
from rabbet.base.versions import note_loan
from rabbet.graph.builder import thread
from rabbet.graph.values import Const, Value
from rabbet.primitives import recipes, shapes

_new = object.__new__
_ORDERED = dtypes.REAL | dtypes.BOOL
_SAFE_IN_PLACE = (op.add, op.subtract, op.multiply, op.divide)  # these cannot fail half-way
Operator = Callable[["Array", Any], "Array"]


def wrap(value: Value) -> "Array":
    """A new array that holds a value, which no other array may hold."""
    array = _new(Array)
    trace = thread.trace
    array._value = value if trace is None or type(value) is not Const else trace.lift(value)
    return array


def held(data: np.ndarray) -> "Array":
    """`wrap(Const(data))` outside any trace, without the calls."""
    value = _new(Const)
    value.data, value.weak, value.checked = data, False, None
    array = _new(Array)
    array._value = value
    return array


def wrap_from(source: Value, result: Value) -> "Array":
    """A new array for a function's result, which may be the function's operand itself."""
    return wrap(shapes.identity(result) if result is source else result)


def _operate(operation: op.Operation, *operands: Any) -> Any:
    """An operator's result, which is weak if all its operands are, as with Python's numbers."""
    if not all(map(is_operand, operands)):
        return NotImplemented
    items = list(map(operand, operands))
    result = operation.apply(items)
    weak = all(kind_of(item)[1] for item in items)
    return wrap(shapes.identity(result, weak=True) if weak else result)


def _operator(operation: op.Operation, swapped: bool = False) -> Operator:
    def forward(x1: "Array", x2: Any, /) -> "Array":
        return _operate(operation, x1, x2)

    def reflected(x2: "Array", x1: Any, /) -> "Array":
        return _operate(operation, x1, x2)

    return fast(any_size=True, operands=operation.operands)(reflected if swapped else forward)


def _operators(operation: op.Operation) -> tuple[Operator, Operator, Operator]:
    forward, name, ufunc = _operator(operation), operation.name, operation.ufunc

    def long_way(x: "Array", other: Any, /) -> "Array":
        return exclusively([x], lambda: assignment.store(x, forward(x, other), name))

    def in_place(self: "Array", other: Any, /) -> "Array":
        right = other if type(other) in OF_PYTHON else host_data(other)
        try:
            if right is not None and overwrite(self, assignment.combined_in_place, ufunc, right):
                return self
        except REFUSALS as error:
            blame(error, long_way, self, other)
        return long_way(self, other)

    return (
        forward,
        _operator(operation, swapped=True),
        in_place if operation in _SAFE_IN_PLACE else long_way,
    )


def _unary(operation: op.Operation) -> Callable[["Array"], "Array"]:
    @fast(any_size=True)
    def function(x: "Array", /) -> "Array":
        return _operate(operation, x)

    return function


def _no_out(out: Any) -> None:
    """Methods take `out` only because NumPy's functions, such as `np.sum(x)`, pass it on."""
    if out is not None:
        raise DTypeError("Rabbet has no out=. Assign the result, or use rb.copyto.")


def _sort_in_place(x: "Array", axis: Any) -> None:
    exclusively([x], lambda: assignment.set_item(x, ..., sorting.sort(x, axis)))


def _one_or_many(items: tuple[Any, ...]) -> Any:
    return items[0] if len(items) == 1 else items


class Array(Handle):
    """An n-dimensional array: a value behind a mutable handle. `rb.asarray` makes one.

    Assignment changes this array and never another; no two arrays are views of each other.
    """

    __slots__ = ("_is_slice",)
    _is_slice: bool  # True on slices, False once no write to it can be lost, and else unset
    # NumPy's operators leave `ndarray + x` to us, and its functions still take x as data.
    __array_priority__ = 1000
    __hash__ = None  # type: ignore[assignment]
    _holding = staticmethod(wrap)  # for the fast path, which lies below this module

    def __init__(self, data: Any, /, dtype: Any = None) -> None:
        self._value = creation.asarray(data, dtype=dtype, copy=True)._value

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        value = self._value
        if type(value) is Const and thread.trace is None:
            return value.data.dtype
        return peek(self).dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        """The size of each axis. Under `jit` a size may be a name."""
        value = self._value
        if type(value) is Const and thread.trace is None:
            return value.data.shape
        return tuple(map(named.shown, peek(self).shape))

    @property
    def ndim(self) -> int:
        """The number of axes."""
        value = self._value
        if type(value) is Const and thread.trace is None:
            return len(value.data.shape)
        return len(peek(self).shape)

    @property
    def size(self) -> Any:
        """The number of elements."""
        return named.shown(product(peek(self).shape))

    @property
    def itemsize(self) -> int:
        """The bytes of one element."""
        return self.dtype.itemsize

    @property
    def nbytes(self) -> Any:
        """The bytes of all the elements."""
        return self.size * self.itemsize

    @property
    def device(self) -> str:
        """The name of the device that holds it."""
        return device_of(peek(self))

    @property
    @fast(any_size=True)
    def T(self) -> "Array":
        """The axes reversed."""
        return self.transpose()

    @property
    @fast(any_size=True)
    def mT(self) -> "Array":
        """The last two axes exchanged."""
        return products.matrix_transpose(self)

    @property
    def real(self) -> "Array":
        """The real part."""
        return elementwise.real(self)

    @property
    def imag(self) -> "Array":
        """The imaginary part."""
        return elementwise.imag(self)

    @property
    def at(self) -> "assignment.At":
        """`x.at[i].set(v)`, `.add`, `.multiply`, `.min` and `.max` give an updated copy."""
        return assignment.At(self)

    __add__, __radd__, __iadd__ = _operators(op.add)
    __sub__, __rsub__, __isub__ = _operators(op.subtract)
    __mul__, __rmul__, __imul__ = _operators(op.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _operators(op.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(op.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(op.remainder)
    __pow__, __rpow__, __ipow__ = _operators(op.power)
    __and__, __rand__, __iand__ = _operators(op.bitwise_and)
    __or__, __ror__, __ior__ = _operators(op.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operators(op.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _operators(op.left_shift)
    __rshift__, __rrshift__, __irshift__ = _operators(op.right_shift)
    __eq__ = _operator(op.equal)  # type: ignore[assignment]
    __ne__ = _operator(op.not_equal)  # type: ignore[assignment]
    __lt__, __le__ = _operator(op.less), _operator(op.less_equal)
    __gt__, __ge__ = _operator(op.greater), _operator(op.greater_equal)
    __neg__, __pos__ = _unary(op.negative), _unary(op.positive)
    __abs__, __invert__ = _unary(op.absolute), _unary(op.invert)

    @fast(any_size=True)
    def __matmul__(self, other: Any, /) -> "Array":
        return products.matmul(self, other) if is_operand(other) else NotImplemented

    def __rmatmul__(self, other: Any, /) -> "Array":
        return products.matmul(other, self) if is_operand(other) else NotImplemented

    def __imatmul__(self, other: Any, /) -> "Array":
        return exclusively([self], lambda: assignment.store(self, self.__matmul__(other), "matmul"))

    def __divmod__(self, other: Any, /) -> tuple["Array", "Array"]:
        return self // other, self % other

    def __rdivmod__(self, other: Any, /) -> tuple["Array", "Array"]:
        return other // self, other % self

    def __getitem__(self, key: Any, /) -> "Array":
        value = self._value
        if type(key) is int and type(value) is Const and thread.unwatched:
            data = value.data
            if type(data) is np.ndarray and data.ndim and 3 < len(data) > abs(key):
                row = held(data[key, ...].copy())  # as `get_item` gives it, for less
                row._is_slice = True
                return row
        return indexing.get_item(self, key)

    def __setitem__(self, key: Any, value: Any, /) -> None:
        first = check_target(self)
        assignment.set_item(self, key, value)
        if first:
            check_held(self)

    def __len__(self) -> int:
        if not self.ndim:
            raise DTypeError("an array with no axes has no length, and cannot be iterated over")
        return self.shape[0].__index__()

    def __iter__(self) -> Iterator["Array"]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, item: Any) -> bool:
        return bool((self == item).any())

    def item(self, *position: Any) -> Any:
        """The only element, or the one at a position, as a Python number."""
        value = self._value
        data = value.data if type(value) is Const else None
        if type(data) is not np.ndarray or thread.trace is not None:
            data = concrete(self)
        if not position and data.size != 1:
            raise ShapeError(f"only one element converts to a number, not shape {data.shape}")
        return data.item(*position)

    def tolist(self) -> Any:
        """The elements as nested lists of Python numbers."""
        return concrete(self).tolist()

    def tobytes(self) -> bytes:
        """The elements' bytes, in row-major order."""
        return concrete(self).tobytes()

    def _number(self, kind: str, accepted: frozenset[DType]) -> Any:
        data = host_data(self)
        value = peek(self) if data is None else data
        if value.shape.count(1) != value.ndim or value.dtype not in accepted:
            raise DTypeError(f"a {peek(self).type} array does not convert to {kind}")
        return self.item() if data is None else data.item()

    def __bool__(self) -> bool:
        data = concrete(self, "Python branches on this array")
        if data.size != 1:
            raise ShapeError(
                f"the truth of an array of shape {data.shape} is ambiguous. Use .any() or .all()."
            )
        return bool(data.item())

    def __index__(self) -> int:
        return self._number("an index", frozenset() if self.ndim else dtypes.INTEGER)

    def __int__(self) -> int:
        return int(self._number("an int", _ORDERED))

    def __float__(self) -> float:
        number = float(self._number("a float", _ORDERED))
        if thread.tapes:
            check_conversion(self)
        return number

    def __complex__(self) -> complex:
        number = complex(self._number("a complex number", dtypes.ALL))
        if thread.tapes:
            check_conversion(self)
        return number

    def __round__(self, ndigits: int | None = None) -> Any:
        return round(self._number("a number", dtypes.REAL), ndigits)

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if not is_left_out(self, name)]

    def __repr__(self) -> str:
        return interchange.text_of(self, type(self).__name__)

    def __str__(self) -> str:
        return interchange.text_of(self, None)

    def __format__(self, spec: str) -> str:
        return format(self._number("a number", dtypes.ALL), spec) if spec else str(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return interchange.to_numpy(self, dtype, copy)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        return interchange.namespace(api_version)

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        return interchange.to_dlpack(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self, /) -> tuple[int, int]:
        return interchange.dlpack_device(self)

    def __getstate__(self) -> tuple[Any, dict[str, Any]]:
        """The data, and the attributes that a subclass adds."""
        data = self._value if type(self._value) is Absent else data_to_pickle(self)
        data = concrete(self) if data is None else data
        note_loan(data)  # Protocol 5 hands out the memory itself.
        return data, self._attributes()

    def __setstate__(self, state: tuple[Any, dict[str, Any]]) -> None:
        data, attributes = state
        self._value = data if type(data) is Absent else as_value(data)
        for name, attribute in attributes.items():
            object.__setattr__(self, name, attribute)

    def _attributes(self) -> dict[str, Any]:
        state: Any = object.__getstate__(self)
        own, slots = state
        found: dict[str, Any] = {**(own or {}), **slots}
        return {name: found[name] for name in found.keys() - {"_value", "_is_slice"}}

    def __copy__(self) -> Self:
        twin = _new(type(self))
        twin._value = self._value if type(self._value) is Absent else self.copy()._value
        for name, attribute in self._attributes().items():
            object.__setattr__(twin, name, attribute)
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        earlier = value_to_copy(self, memo)
        twin = memo[id(self)] = self.__copy__()
        if earlier is not None:
            twin._value = shapes.copy(earlier)
        for name, attribute in self._attributes().items():
            object.__setattr__(twin, name, copy.deepcopy(attribute, memo))
        return twin

    @fast(any_size=True)
    def copy(self) -> "Array":
        """The same elements in an array of their own, which can be assigned to."""
        value = read(self)
        eager = thread.trace is None or recipes.tracing()
        return wrap(shapes.copy(value) if eager else shapes.identity(value))

    def to_device(self, device: Any, /, *, stream: Any = None) -> "Array":
        """The same elements on a device."""
        if stream is not None:
            raise ValueError("to_device takes no stream")
        value = read(self)
        return wrap_from(value, placed(value, device))

    @fast(any_size=True)
    def astype(self, dtype: Any, *, copy: bool = True) -> "Array":
        """`rb.astype` of this array."""
        return datatypes.astype(self, dtype, copy=copy)

    @fast()
    def reshape(self, *shape: Any) -> "Array":
        """`rb.reshape`, with the sizes as one sequence or one by one."""
        return manipulation.reshape(self, _one_or_many(shape))

    def transpose(self, *axes: Any) -> "Array":
        """The axes in the order given, or else reversed."""
        if len(axes) == 2:
            manipulation.check_not_swap(self.ndim, *axes)
        order = _one_or_many(axes) if axes else None
        return manipulation.permute_dims(self, range(self.ndim)[::-1] if order is None else order)

    @fast(any_size=True)
    def swapaxes(self, axis1: Any, axis2: Any) -> "Array":
        """The array with two axes exchanged."""
        order = list(range(self.ndim))
        first, second = as_axis(axis1, self.ndim, "axis1"), as_axis(axis2, self.ndim, "axis2")
        order[first], order[second] = second, first
        return manipulation.permute_dims(self, order)

    @fast(any_size=True)
    def flatten(self) -> "Array":
        """The elements along one axis, in row-major order."""
        return manipulation.reshape(self, -1)

    ravel = flatten

    def squeeze(self, axis: Any = None) -> "Array":
        """`rb.squeeze` of this array."""
        return manipulation.squeeze(self, axis)

    def repeat(self, repeats: Any, axis: Any = None) -> "Array":
        """`rb.repeat` of this array."""
        return manipulation.repeat(self, repeats, axis)

    def take(self, indices: Any, axis: Any = None) -> "Array":
        """`rb.take` of this array."""
        return indexing.take(self, indices, axis)

    def argsort(self, axis: Any = -1) -> "Array":
        """`rb.argsort` of this array."""
        return sorting.argsort(self, axis)

    def sort(self, axis: Any = -1) -> None:
        """Sort this array itself, as NumPy's method does. `rb.sort` gives a new one."""
        first = check_target(self)
        _sort_in_place(self, axis)
        if first:
            check_held(self)

    def searchsorted(self, v: Any, side: str = "left", sorter: Any = None) -> "Array":
        """`rb.searchsorted` of this array."""
        return sorting.searchsorted(self, v, side, sorter)

    def nonzero(self) -> tuple["Array", ...]:
        """`rb.nonzero` of this array."""
        return sorting.nonzero(self)

    def diagonal(self, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> "Array":
        """The diagonals of the matrices that two axes make, along a new last axis."""
        return wrap(products.diagonals(read(self), offset, axis1, axis2))

    def trace(self, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None) -> "Array":
        """The sum of each `diagonal`."""
        return self.diagonal(offset, axis1, axis2).sum(-1, dtype)

    def fill(self, value: Any) -> None:
        """Set every element."""
        first = check_target(self)
        assignment.set_item(self, ..., value)
        if first:
            check_held(self)

    def conj(self) -> "Array":
        """`rb.conj` of this array."""
        return elementwise.conj(self)

    conjugate = conj

    def clip(self, min: Any = None, max: Any = None) -> "Array":
        """`rb.clip` of this array."""
        return elementwise.clip(self, min, max)

    def round(self, decimals: int = 0) -> "Array":
        """`rb.round` of this array."""
        return elementwise.round(self, decimals)

    def dot(self, other: Any) -> "Array":
        """NumPy's `dot`: over this array's last axis and the other's last but one."""
        rank = as_value(other).ndim
        if not rank or not self.ndim:
            return elementwise.multiply(self, other)
        return products.tensordot(self, other, axes=((-1,), (max(rank - 2, 0),)))

    @fast(any_size=True)
    def sum(
        self, axis: Any = None, dtype: Any = None, out: None = None, keepdims: bool = False
    ) -> "Array":
        """`rb.sum` of this array."""
        _no_out(out)
        return reductions.sum(self, axis, dtype=dtype, keepdims=keepdims)

    @fast(any_size=True)
    def prod(
        self, axis: Any = None, dtype: Any = None, out: None = None, keepdims: bool = False
    ) -> "Array":
        """`rb.prod` of this array."""
        _no_out(out)
        return reductions.prod(self, axis, dtype=dtype, keepdims=keepdims)

    @fast(any_size=True)
    def mean(
        self, axis: Any = None, dtype: Any = None, out: None = None, keepdims: bool = False
    ) -> "Array":
        """`rb.mean` of this array."""
        _no_out(out)
        return reductions.mean(self, axis, dtype=dtype, keepdims=keepdims)

    @fast(any_size=True)
    def var(
        self,
        axis: Any = None,
        dtype: Any = None,
        out: None = None,
        ddof: float = 0,
        keepdims: bool = False,
    ) -> "Array":
        """`rb.var`, with `ddof` for its `correction`."""
        _no_out(out)
        x = self if dtype is None else self.astype(dtype)
        return reductions.var(x, axis, correction=ddof, keepdims=keepdims)

    @fast(any_size=True)
    def std(
        self,
        axis: Any = None,
        dtype: Any = None,
        out: None = None,
        ddof: float = 0,
        keepdims: bool = False,
    ) -> "Array":
        """`rb.std`, with `ddof` for its `correction`."""
        _no_out(out)
        x = self if dtype is None else self.astype(dtype)
        return reductions.std(x, axis, correction=ddof, keepdims=keepdims)

    @fast(any_size=True)
    def max(self, axis: Any = None, out: None = None, keepdims: bool = False) -> "Array":
        """`rb.max` of this array."""
        _no_out(out)
        return reductions.max(self, axis, keepdims=keepdims)

    @fast(any_size=True)
    def min(self, axis: Any = None, out: None = None, keepdims: bool = False) -> "Array":
        """`rb.min` of this array."""
        _no_out(out)
        return reductions.min(self, axis, keepdims=keepdims)

    @fast(any_size=True)
    def all(self, axis: Any = None, out: None = None, keepdims: bool = False) -> "Array":
        """`rb.all` of this array."""
        _no_out(out)
        return reductions.all(self, axis, keepdims=keepdims)

    @fast(any_size=True)
    def any(self, axis: Any = None, out: None = None, keepdims: bool = False) -> "Array":
        """`rb.any` of this array."""
        _no_out(out)
        return reductions.any(self, axis, keepdims=keepdims)

    @fast(any_size=True)
    def argmax(self, axis: Any = None, *, keepdims: bool = False) -> "Array":
        """`rb.argmax` of this array."""
        return reductions.argmax(self, axis, keepdims=keepdims)

    @fast(any_size=True)
    def argmin(self, axis: Any = None, *, keepdims: bool = False) -> "Array":
        """`rb.argmin` of this array."""
        return reductions.argmin(self, axis, keepdims=keepdims)

    @fast(any_size=True)
    def cumsum(self, axis: Any = None, dtype: Any = None) -> "Array":
        """`cumulative_sum`, of the flattened array if no axis is given."""
        return reductions.cumulative_sum(self.ravel() if axis is None else self, axis, dtype=dtype)

    def cumprod(self, axis: Any = None, dtype: Any = None) -> "Array":
        """`cumulative_prod`, of the flattened array if no axis is given."""
        return reductions.cumulative_prod(self.ravel() if axis is None else self, axis, dtype=dtype)


explain_absences(Array)

# The ring of imports that remains: Array's methods call these modules' functions, which make Arrays
# and so need the class first. To break it, methods would have to be attached from outside, where no
# reader or type checker finds them. What needs no Array, such as the fast path, stays out of it.
from rabbet.arrays import assignment, indexing, named  # noqa: E402
from rabbet.arrays.functions import (  # noqa: E402
    creation,
    datatypes,
    elementwise,
    manipulation,
    products,
    reductions,
    sorting,
)
