"""The sparse array types, which follow SciPy's.

Selecting rows, and merging values that share a place, give a number of values that depends on the
indices. Where only a running program has those, the result is *pending*: it keeps the pattern that
it came from, which serves for products and sums, and takes its own format once they are known.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, NoReturn, Self, TypeVar

import numpy as np

from rabbet.arrays.convert import as_value, concrete, is_operand, promoted
from rabbet.arrays.core import Array, wrap
from rabbet.arrays.functions.creation import arange
from rabbet.arrays.handle import read
from rabbet.arrays.named import shown
from rabbet.arrays.sparse import products, sources
from rabbet.arrays.sparse.pattern import AXES, Form, Pattern, index_dtype, taken
from rabbet.arrays.stateful import is_parameter
from rabbet.base import dtypes
from rabbet.base.arguments import as_axes, as_size
from rabbet.base.dtypes import DType
from rabbet.base.errors import BoundsError, DTypeError, ShapeError, StateError, TraceError
from rabbet.base.forks import import_whole
from rabbet.base.sizes import least, product
from rabbet.graph.builder import thread
from rabbet.graph.values import Const, Value
from rabbet.primitives import shapes
from rabbet.primitives.indexing import check_index
from rabbet.primitives.pointwise import astype

Kind = TypeVar("Kind", bound="SparseArray")
_EVERYTHING = slice(None)


def _made(kind: type[Kind], data: Array, pattern: Pattern) -> Kind:
    array = object.__new__(kind)
    array._data, array._pattern = data, pattern
    return array


def _unknown_count(use: str) -> TraceError:
    return TraceError(
        f"{use} needs this sparse array's stored values, but inside "
        f"{thread.trace.kind if thread.trace else 'a transform'} their number is not known until "
        "the program runs: rows were selected, or values that share a place were to be merged. "
        "Products, sums and toarray work. For more, do that step outside, or use a coo_array, "
        "which keeps duplicates."
    )


class SparseArray:
    """What the formats share."""

    format: ClassVar[str]
    _axis: ClassVar[int] = 0  # the one that is compressed
    _tree_indexed = True  # see `base/trees.py`
    _data: Array
    _pattern: Pattern
    __array_ufunc__ = None  # NumPy's operators leave `ndarray @ A` to us

    def __init__(self, arg1: Any, shape: Any = None, dtype: Any = None) -> None:
        if isinstance(arg1, SparseArray):
            data, pattern = sources.stored_values(arg1._data, dtype), arg1._pattern.copy()
        else:
            data, pattern = sources.from_source(arg1, self.format, shape, dtype)
        if shape is not None and sources.matrix_shape(shape) != pattern.form.shape:
            raise ShapeError(f"shape is {shape}, but the array given has {pattern.form.shape}")
        made = _made(type(self), data, pattern)
        made = made._resolved() if isinstance(data, Array) else made
        self._data, self._pattern = made._data, made._pattern

    @property
    def _is_pending(self) -> bool:
        _, compressed, axis = self._pattern.form
        own = compressed == (self.format != "coo") and axis == self._axis
        return self._pattern.is_selection or not own

    def _stored(self) -> Value:
        data = read(self._data)
        if data.shape != (self._pattern.count,):
            raise ShapeError(
                f"a sparse array with {self._pattern.count} places has data of shape {data.shape}. "
                "A stack of sparse arrays works only inside vmap."
            )
        return data

    def _resolved(self) -> Self:
        """In its own format, as far as the indices are known."""
        if not self._is_pending:
            return self
        data, pattern = self._stored(), self._pattern
        if pattern.is_selection:
            if (compacted := pattern.compacted()) is None:
                return self
            pattern, data = compacted[0], taken(data, compacted[1])
        if self.format == "coo":
            pattern = Pattern.trusted(Form(pattern.form.shape, False), pattern.coordinates()[::-1])
            if data is read(self._data):
                return _made(type(self), self._data, pattern)
        elif not pattern.form.compressed:
            return self._merged() or self
        elif pattern.form.axis != self._axis:
            pattern, order = pattern.compress(self._axis)
            data = taken(data, order)
        return _made(type(self), wrap(data), pattern)

    def _merged(self) -> Self | None:
        if (merged := self._pattern.merged(self._axis)) is None:
            return None
        pattern, targets = merged
        data = products.added_at(self._stored(), [targets], (pattern.count,))
        return _made(type(self), wrap(data), pattern)._resolved()

    def _settled(self, use: str) -> Self:
        """In its own format."""
        array = self._resolved()
        if array._is_pending:
            raise _unknown_count(use)
        if array is not self and thread.unwatched:
            self._data, self._pattern = array._data, array._pattern
            return self
        return array

    def _by_value(self, use: str) -> Self:
        """With one place for each value, though perhaps not in its own format."""
        return self._settled(use) if self._pattern.is_selection else self

    def _mapped(self, function: Callable[[Array], Array]) -> Self:
        data = function(wrap(shapes.identity(self._stored())))
        return _made(type(self), data, self._pattern.copy())

    @property
    def shape(self) -> tuple[Any, Any]:
        """The numbers of rows and columns."""
        rows, columns = map(shown, self._pattern.form.shape)
        return rows, columns

    @property
    def ndim(self) -> int:
        """Always 2."""
        return 2

    @property
    def dtype(self) -> DType:
        """The type of the stored values."""
        return self._data.dtype

    @property
    def device(self) -> str:
        """The name of the device that holds it."""
        return self._data.device

    @property
    def nnz(self) -> Any:
        """The number of stored values, zeros and duplicates too. Under `jit` it may be a name."""
        return self._settled("nnz")._data.shape[-1]

    @property
    def data(self) -> Array:
        """The stored values. A write to this array changes the sparse one."""
        return self._settled("data")._data

    @data.setter
    def data(self, values: Any) -> None:
        if values is self._data:  # after `A.data *= 2`
            return
        changed = self.with_data(values)
        if is_parameter(self._data) and not is_parameter(values):
            self._data[...] = changed._data
        else:
            self._become(changed, "assigning to data")

    def _become(self, other: Self, use: str) -> None:
        trace = thread.trace
        made_here = [getattr(x._value, "trace", None) is trace for x in self._pattern.indices]
        if trace is not None and not all(made_here):
            raise TraceError(
                f"{use} replaces the parts of a sparse array from outside {trace.kind}. Write into "
                "it, as in `A.data[...] = values`, or make another with `A.with_data(values)`."
            )
        if is_parameter(self._data) and not is_parameter(other._data):
            raise StateError(f"{use} would drop this sparse array's Parameter. Do it beforehand.")
        self._data, self._pattern = other._data, other._pattern

    def with_data(self, data: Any) -> Self:
        """An array with the same places and other values. A Parameter is kept, and not copied."""
        array, values = self._settled("with_data"), sources.stored_values(data)
        if read(values).shape != (array._pattern.count,):
            raise ShapeError(f"the array stores {array.nnz} values, but data has {values.shape[0]}")
        return _made(type(self), values, array._pattern.copy())

    def copy(self) -> Self:
        """The same matrix in an array of its own."""
        return self._mapped(Array.copy)

    __copy__ = copy

    def astype(self, dtype: Any) -> Self:
        """With each stored value cast."""
        return self._mapped(lambda data: data.astype(dtype))

    def conj(self) -> Self:
        """With each stored value conjugated."""
        return self._mapped(Array.conj)

    def to_device(self, device: Any, /) -> Self:
        """The same matrix on a device."""
        indices = [wrap(shapes.identity(x)).to_device(device) for x in self._pattern.values()]
        pattern = Pattern.trusted(self._pattern.form, list(map(read, indices)))
        return _made(type(self), self._data.to_device(device), pattern)

    def sum_duplicates(self) -> None:
        """Sort this array's values by their places, and add up those that share one."""
        if (merged := self._settled("sum_duplicates")._merged()) is None:
            raise _unknown_count("sum_duplicates")
        self._become(merged, "sum_duplicates")

    def toarray(self) -> Array:
        """The dense matrix, as a Rabbet array."""
        array = self._resolved() if self._pattern.is_selection else self
        return wrap(products.densified(array._stored(), array._pattern))

    todense = toarray

    def tocsr(self) -> "csr_array":
        """In compressed rows. Coordinates' duplicates are added up."""
        return csr_array(self)

    def tocsc(self) -> "csc_array":
        """In compressed columns. Coordinates' duplicates are added up."""
        return csc_array(self)

    def tocoo(self) -> "coo_array":
        """As coordinates."""
        return coo_array(self)

    def to_scipy(self) -> Any:
        """A copy, as SciPy's array of the same format. Half types, which it lacks, are float32."""
        array = self._settled("to_scipy")
        values = astype(array._stored(), dtypes.accumulator(self.dtype)), *array._pattern.values()
        data, minor, major = (np.array(concrete(value)) for value in values)
        parts = (data, (major, minor)) if self.format == "coo" else (data, minor, major)
        return getattr(import_whole("scipy.sparse"), f"{self.format}_array")(parts, self.shape)

    def transpose(self) -> "SparseArray":
        """Rows and columns exchanged. No value moves: compressed rows become compressed columns."""
        kind = FORMATS[{"csr": "csc", "csc": "csr", "coo": "coo"}[self.format]]
        return _made(kind, wrap(shapes.identity(self._stored())), self._pattern.transposed())

    @property
    def T(self) -> "SparseArray":
        """`transpose()`."""
        return self.transpose()

    mT = T

    def sum(self, axis: Any = None, dtype: Any = None) -> Array:
        """The dense sum along an axis, or of everything, in the dtype that `rb.sum` gives."""
        axes, data = as_axes(axis, 2), self._stored()
        if not axes:
            raise ShapeError("sum of a sparse array takes axis=0, 1 or None")
        if len(axes) == 2 and not self._pattern.is_selection:
            return wrap(shapes.identity(data)).sum(dtype=dtype)
        if dtype is None:
            narrow = dtypes.uint64 if self.dtype in dtypes.UNSIGNED else dtypes.int64
            dtype = self.dtype if self.dtype in dtypes.INEXACT else narrow
        data = astype(data, dtype := dtypes.as_dtype(dtype))
        # A product adds its terms one after another, which in float32 would drift on a long line.
        data = astype(data, dtypes.float64) if dtype in dtypes.FLOAT else data
        pattern = self._pattern.collapsed(axes[0])
        ones = shapes.full((pattern.form.shape[axes[0]],), 1, data.dtype)
        total = wrap(products.multiplied(data, pattern, ones, on_left=axes[0] == 0))
        return (total.sum() if len(axes) == 2 else total).astype(dtype, copy=False)

    def mean(self, axis: Any = None) -> Array:
        """The dense mean along an axis, or of everything. The zeros count."""
        count = product(self._pattern.form.shape[each] for each in as_axes(axis, 2))
        dtype = self.dtype if self.dtype in dtypes.INEXACT else dtypes.float64
        total = self.sum(axis, dtypes.accumulator(dtype))
        return (total / (float(count) if isinstance(count, int) else shown(count))).astype(dtype)

    def _product(self, other: Any, on_left: bool) -> Array:
        if not is_operand(other):
            _refuse_sparse("@", other)
            return NotImplemented
        data, dense = self._stored(), as_value(other)
        if data.dtype != dense.dtype:
            data, dense = promoted(data, dense)
        return wrap(products.multiplied(data, self._pattern, dense, on_left))

    def __matmul__(self, other: Any, /) -> Array:
        return self._product(other, on_left=False)

    def __rmatmul__(self, other: Any, /) -> Array:
        return self._product(other, on_left=True)

    def dot(self, other: Any) -> Array:
        """`self @ other`, for a dense vector or matrix."""
        return self @ other

    def _scaled(self, other: Any, name: str, operation: Callable[[Array, Any], Array]) -> Self:
        if not is_operand(other):
            _refuse_sparse(name, other)
            return NotImplemented
        if not (dense := as_value(other)).ndim:
            return self._mapped(lambda data: operation(data, other))
        array = self._by_value(f"`{name}` with an array")
        factors = wrap(products.at_places(array._pattern, dense))
        return array._mapped(lambda data: operation(data, factors))

    def __mul__(self, other: Any, /) -> Self:
        return self._scaled(other, "*", Array.__mul__)

    __rmul__ = __mul__

    def multiply(self, other: Any) -> Self:
        """`self * other`: the stored values times a number, or a dense array that broadcasts."""
        return self * other

    def __truediv__(self, other: Any, /) -> Self:
        return self._scaled(other, "/", Array.__truediv__)

    def __imul__(self, other: Any, /) -> Self:
        return self._in_place(other, Array.__imul__)

    def __itruediv__(self, other: Any, /) -> Self:
        return self._in_place(other, Array.__itruediv__)

    def _in_place(self, other: Any, operation: Callable[[Array, Any], Array]) -> Self:
        """As in SciPy, only a number changes the array itself."""
        if not is_operand(other) or as_value(other).ndim:
            return NotImplemented
        operation(self._data, other)
        return self

    def __neg__(self) -> Self:
        return self._mapped(Array.__neg__)

    def __add__(self, other: Any, /) -> Any:
        other = coo_array(other) if sources.is_scipys(other) else other
        if isinstance(other, SparseArray):
            return self._plus(other)
        if not is_operand(other):
            return NotImplemented
        if as_value(other).ndim:
            return self.toarray() + other
        if type(other) in (int, float) and other == 0:  # with which Python's `sum` starts
            return self.copy()
        raise DTypeError("adding a number to a sparse array would fill it. Call .toarray() first.")

    __radd__ = __add__

    def __sub__(self, other: Any, /) -> Any:
        other = coo_array(other) if sources.is_scipys(other) else other
        if isinstance(other, SparseArray):
            dtype = dtypes.promote([(self.dtype, False), (other.dtype, False)])
            return self._plus(-other.astype(dtype))
        return (
            self.toarray() - other if is_operand(other) and as_value(other).ndim else self + other
        )

    def __rsub__(self, other: Any, /) -> Any:
        if sources.is_scipys(other):
            return coo_array(other) - self
        return (
            other - self.toarray() if is_operand(other) and as_value(other).ndim else -self + other
        )

    def _plus(self, other: "SparseArray") -> "SparseArray":
        shape = self._pattern.form.shape
        if shape != other._pattern.form.shape:
            raise ShapeError(f"sparse arrays of shapes {shape} and {other.shape} cannot be added")
        terms = [term._by_value("a sum of sparse arrays") for term in (self, other)]
        data = shapes.concat(*promoted(*[term._stored() for term in terms]), axis=0)
        rows, columns = (
            shapes.concat(*promoted(*pair), axis=0)
            for pair in zip(*[term._pattern.coordinates() for term in terms])
        )
        kind = csc_array if self.format == "csc" else csr_array
        pattern = Pattern.trusted(Form(shape, False), [columns, rows])
        return _made(kind, wrap(data), pattern)._resolved()

    def __getitem__(self, key: Any, /) -> Self:
        keys = key if isinstance(key, tuple) else (key,)
        keys = tuple(_EVERYTHING if each is ... else each for each in keys)
        if len(keys) > 2 or sum(not isinstance(each, slice) for each in keys) > 1:
            raise BoundsError(
                "a sparse array takes A[rows] and A[:, columns]. For both, write "
                "A[rows][:, columns], and for single elements call .toarray() on that."
            )
        array = self
        for axis, each in enumerate(keys):
            if not isinstance(each, slice) or each != _EVERYTHING:
                array = array._selected(axis, _lines(each, self.shape[axis], AXES[axis]))
        return self.copy() if array is self else array

    def _selected(self, axis: int, lines: Value) -> Self:
        array, form = self, self._pattern.form
        if not (form.compressed and form.axis == axis):
            array = self._by_value(f"selecting {AXES[axis]}s")
            pattern, order = array._pattern.compress(axis)
            data = taken(array._stored(), order)
        else:
            pattern, data = array._pattern, shapes.identity(array._stored())
        return _made(type(self), wrap(data), pattern.select(lines))._resolved()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise DTypeError(
            f"a {type(self).__name__} is given where a dense array is needed. Multiply with `@`, "
            "or call .toarray() or .to_scipy()."
        )

    def __iter__(self) -> NoReturn:
        raise DTypeError("a sparse array cannot be iterated over. Select rows, as in A[i : i + 1].")

    def __eq__(self, other: object) -> bool:
        if other is not self and (is_operand(other) or isinstance(other, SparseArray)):
            raise DTypeError("sparse arrays are not compared. Compare .toarray() or .data.")
        return other is self

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        count = "" if self._is_pending else f", nnz={getattr(self._data, 'shape', '?')[-1]}"
        dtype = getattr(self._data, "dtype", self._data)
        return f"{type(self).__name__}(shape={self.shape}{count}, dtype={dtype})"

    def __reduce__(self) -> tuple[Any, ...]:
        array = self._settled("pickling")
        return type(self), (array._parts(), self.shape)

    def _parts(self) -> tuple[Any, ...]:
        """What the constructor takes."""
        minor, major = self._pattern.indices
        return (self._data, (major, minor)) if self.format == "coo" else (self._data, minor, major)

    def _tree_flatten(self) -> tuple[Sequence[str], Sequence[Array], Form]:
        form, indices = self._pattern.form, self._pattern.indices
        return ("data", *form.names[: len(indices)]), (self._data, *indices), form

    @classmethod
    def _tree_unflatten(cls, keys: Iterable[str], children: Sequence[Any], form: Form) -> Self:
        return _made(cls, children[0], Pattern(form, children[1:]))


def _refuse_sparse(name: str, other: Any) -> None:
    if isinstance(other, SparseArray) or sources.is_scipys(other):
        raise DTypeError(
            f"`{name}` takes one sparse array and one dense, not two sparse. Call .toarray() on "
            "the smaller, or do it in SciPy, by .to_scipy()."
        )


def _lines(key: Any, size: Any, axis: str) -> Value:
    """The rows or columns that a slice, a mask or integers name, as checked indices."""
    if isinstance(key, slice) and thread.trace is None:
        return Const(np.arange(*key.indices(size)))  # at no cost for the lines that it leaves out
    index = None if isinstance(key, slice) else as_value(np.zeros(0, int) if key is None else key)
    if index is not None and (index.ndim != 1 or key is None):
        raise BoundsError(
            f"a sparse array keeps two axes, so {axis}s are selected by a slice, a mask or a "
            "vector of integers. For one, write [i] in place of i."
        )
    if index is None or index.dtype == dtypes.bool_:
        return read(arange(size)[key])
    index = astype(index, dtypes.int64) if index.shape == (0,) else index
    message = f"the {axis} index {{index}} is out of range for a sparse array of {{size}} {axis}s"
    return check_index(index, size=as_size(size, "size"), wrap=True, message=message)


class _Compressed(SparseArray):
    @property
    def indices(self) -> Array:
        """Each stored value's index along the axis that is not compressed."""
        return self._settled("indices")._pattern.indices[0]

    @property
    def indptr(self) -> Array:
        """Where the values of each compressed row or column begin, and last their number."""
        return self._settled("indptr")._pattern.indices[1]


class csr_array(_Compressed):
    """A matrix in compressed sparse rows: the fastest on the left of `@`, and for selecting rows.

    It is made from a dense array, a sparse one of ours or SciPy's, a shape, `(data, (row, col))`
    or `(data, indices, indptr)`. An index out of range raises IndexError.

    >>> a = rb.sparse.csr_array(([1.0, 2.0], [2, 0], [0, 1, 2]), shape=(2, 3))
    >>> (a @ rb.ones(3)).tolist()
    [1.0, 2.0]
    """

    format = "csr"


class csc_array(_Compressed):
    """A matrix in compressed sparse columns, as the transpose of a `csr_array` is."""

    format, _axis = "csc", 1


class coo_array(SparseArray):
    """A matrix as values with their rows and columns, in any order. Those at one place add up.

    It is made from a dense array, a sparse one of ours or SciPy's, a shape, or
    `(data, (row, col))`. An index out of range raises IndexError.
    """

    format = "coo"

    @property
    def row(self) -> Array:
        """Each stored value's row."""
        return self._settled("row")._pattern.indices[1]

    @property
    def col(self) -> Array:
        """Each stored value's column."""
        return self._settled("col")._pattern.indices[0]

    @property
    def coords(self) -> tuple[Array, Array]:
        """`(row, col)`."""
        return self.row, self.col


FORMATS: dict[str, type[SparseArray]] = {x.format: x for x in (csr_array, csc_array, coo_array)}


def issparse(x: Any, /) -> bool:
    """Whether it is one of Rabbet's sparse arrays."""
    return isinstance(x, SparseArray)


def eye_array(m: Any, n: Any = None, *, dtype: Any = float, format: str = "csr") -> SparseArray:
    """A matrix of m rows and n columns, by default m, with ones on its diagonal."""
    if format not in FORMATS:
        raise ValueError(f'eye_array: format must be "csr", "csc" or "coo", not {format!r}')
    shape = sources.matrix_shape((m, m if n is None else n))
    count, axis = least(*shape), FORMATS[format]._axis
    diagonal = arange(shown(count), dtype=index_dtype(*shape))
    pointers = arange(shown(shape[axis] + 1), dtype=diagonal.dtype).clip(max=shown(count))
    ones = wrap(shapes.copy(shapes.full((count,), 1, dtypes.as_dtype(dtype))))
    parts = (ones, (diagonal, diagonal)) if format == "coo" else (ones, diagonal, pointers)
    return FORMATS[format](parts, shape)


def sampled_matmul(s: Kind, a: Any, b: Any, /) -> Kind:
    """`s * (a @ b)` for dense matrices a and b, whose product is computed only where s has values.

    The result has the places of s. To get the product's own values there, let s hold ones.
    """
    if not isinstance(s, SparseArray):
        raise DTypeError(f"sampled_matmul takes a sparse array first, not {type(s).__name__}")
    array = s._by_value("sampled_matmul")
    values = wrap(products.sampled(array._pattern, *promoted(a, b)))
    return array._mapped(lambda data: data * values)
