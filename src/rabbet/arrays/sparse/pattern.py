"""Where a sparse matrix's values lie: checking that, and changing its form."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rabbet.arrays.core import Array, wrap
from rabbet.arrays.devices import alongside
from rabbet.arrays.handle import peek, read
from rabbet.base import dtypes
from rabbet.base.dtypes import DType
from rabbet.base.errors import BoundsError, DTypeError, ShapeError, TraceError
from rabbet.base.sizes import Dim, names_in
from rabbet.graph.builder import thread
from rabbet.graph.interpreter import fold
from rabbet.graph.values import Const, Value
from rabbet.primitives import elementwise as ew
from rabbet.primitives import shapes
from rabbet.primitives.checks import require
from rabbet.primitives.indexing import check_index, gather
from rabbet.primitives.pointwise import astype
from rabbet.primitives.reductions import reduce_sum
from rabbet.primitives.sorting import argsort, searchsorted
from rabbet.primitives.sparse import INDEX_DTYPES, expanded, rows_of_values

AXES = ("row", "column")


class Form(NamedTuple):
    """All of a pattern that selects a program. Coordinates always have the rows for `major`."""

    shape: tuple[Dim, Dim]
    compressed: bool
    axis: int = 0  # the major one

    def __str__(self) -> str:
        return f"{('csr', 'csc')[self.axis] if self.compressed else 'coo'} of shape {self.shape}"

    @property
    def names(self) -> tuple[str, ...]:
        return ("indices", "indptr", "chosen") if self.compressed else ("col", "row")


def index_dtype(*sizes: Dim) -> DType:
    small = all(isinstance(size, int) and size < 2**31 for size in sizes)
    return dtypes.int32 if small else dtypes.int64


def taken(x: Value, places: Value) -> Value:
    return gather(x, astype(places, dtypes.int64), axes=(0,))


class Pattern:
    """`indices` are (minor, major[, chosen]), as `primitives/sparse.py` has them.

    They are arrays, which users, `load_state_dict` and `tree.map` can change. So `values` checks
    them again unless their memory is what it last checked, and a program checks at each call.
    """

    __slots__ = ("_checked", "form", "indices")

    def __init__(self, form: Form, indices: Sequence[Array]) -> None:
        self.form, self.indices = form, tuple(indices)
        self._checked: Sequence[Any] = ()  # Holding the data keeps it from being overwritten.

    @classmethod
    def trusted(cls, form: Form, values: Sequence[Value]) -> "Pattern":
        """Of indices that are known to be right. It has arrays of its own."""
        pattern = cls(form, [wrap(shapes.identity(value)) for value in values])
        if thread.trace is None:
            pattern._checked = [index._value.data for index in pattern.indices]
        return pattern

    @property
    def is_selection(self) -> bool:
        return len(self.indices) == 3

    @property
    def count(self) -> Dim:
        return peek(self.indices[0]).shape[-1]

    def values(self) -> list[Value]:
        """The indices, checked."""
        values = list(map(read, self.indices))
        if thread.trace is not None:
            self._check(values)
        elif len(self._checked) != len(values) or any(
            getattr(value, "data", None) is not data for value, data in zip(values, self._checked)
        ):
            self._check(values)
            self._checked = [value.data for value in values if isinstance(value, Const)]
        return values

    def _check(self, values: Sequence[Value]) -> None:
        (shape, compressed, axis), (minor, major, *chosen) = self.form, values
        if thread.trace is None and names_in(shape):
            raise TraceError(
                f"a sparse array of the named shape {shape} has left its compiled function. "
                "Return its data and indices, and make the array outside."
            )
        for name, index in zip(self.form.names, values):
            if index.dtype not in INDEX_DTYPES:
                raise DTypeError(f"a sparse array's {name} must be integers, not {index.dtype}")
            if index.ndim != 1:
                raise ShapeError(
                    f"a sparse array's {name} must have one axis, not shape {index.shape}. A stack "
                    "of sparse arrays works only inside vmap."
                )
        wanted = (shape[axis] + 1,) if compressed else minor.shape
        if not chosen and major.shape != wanted:
            raise ShapeError(
                f"a {self.form} with {minor.shape[0]} values needs {self.form.names[1]} of shape "
                f"{wanted}, not {major.shape}"
            )
        check_range(minor, shape[1 - axis], AXES[1 - axis])
        if compressed:
            _check_pointers(major, minor.shape[0])
        for index in chosen if compressed else [major]:
            check_range(index, major.shape[0] - 1 if chosen else shape[axis], AXES[axis])

    def copy(self) -> "Pattern":
        return Pattern.trusted(self.form, self.values())

    def transposed(self) -> "Pattern":
        ((rows, columns), compressed, axis), values = self.form, self.values()
        if compressed:
            return Pattern.trusted(Form((columns, rows), True, 1 - axis), values)
        return Pattern.trusted(Form((columns, rows), False), values[::-1])

    def collapsed(self, axis: int) -> "Pattern":
        """With the same sums along an axis, which has one line unless it is the compressed one."""
        (shape, compressed, major), values = self.form, self.values()
        if compressed and axis == major:
            return self
        number = int(axis == major)
        index = values[number]
        values[number] = alongside(shapes.full(index.shape, 0, index.dtype), index)
        shape = (shape[0], 1) if axis else (1, shape[1])
        return Pattern.trusted(Form(shape, compressed, major), values)

    def coordinates(self) -> tuple[Value, Value]:
        """Each value's row and column. It must be no selection."""
        minor, major = self.values()
        if self.form.compressed:
            major = astype(rows_of_values(_safe(major, self.count + 1), self.count), major.dtype)
        return (minor, major) if self.form.axis else (major, minor)

    def places(self) -> list[Value]:
        """`coordinates` as a gather or scatter takes them."""
        return list(map(_safe, self.coordinates(), self.form.shape))

    def compress(self, axis: int) -> tuple["Pattern", Value]:
        """The same places compressed along an axis, and the order in which it has them."""
        shape, coordinates = self.form.shape, self.coordinates()
        major, minor = coordinates[axis], coordinates[1 - axis]
        order = argsort(major, descending=False)
        lines = shapes.iota(size=shape[axis] + 1)
        pointers = searchsorted(astype(taken(major, order), dtypes.int64), lines, side="left")
        pointers = astype(pointers, _pointer_dtype(minor.dtype, self.count))
        return Pattern.trusted(Form(shape, True, axis), [taken(minor, order), pointers]), order

    def select(self, lines: Value) -> "Pattern":
        """Some lines of a compressed pattern, by checked indices along its major axis."""
        (minor, major, *chosen), (shape, _, axis) = self.values(), self.form
        lines = taken(chosen[0], lines) if chosen else lines
        shape = (shape[0], lines.shape[0]) if axis else (lines.shape[0], shape[1])
        return Pattern.trusted(Form(shape, True, axis), [minor, major, lines])

    def _known(self) -> list[np.ndarray] | None:
        """The indices' data, unless only a running program has it."""
        if names_in(self.form.shape):
            return None
        found = [data for data in map(fold, self.values()) if data is not None]
        return found if len(found) == len(self.indices) else None

    def _beside(self, *arrays: np.ndarray) -> list[Value]:
        return [alongside(Const(data), read(self.indices[0])) for data in arrays]

    def compacted(self) -> tuple["Pattern", Value] | None:
        """A selection as a pattern of its own, and where its values come from, if that is known."""
        if (known := self._known()) is None:
            return None
        minor, major, chosen = known
        places, rows = expanded(major, len(minor), chosen)
        pointers = _pointers(rows, len(chosen), major.dtype)
        *indices, order = self._beside(minor[places], pointers, places)
        return Pattern.trusted(self.form, indices), order

    def merged(self, axis: int) -> tuple["Pattern", Value] | None:
        """Compressed and sorted, with each place once; and where each value goes, if known."""
        if self._known() is None:
            return None
        shape: Any = self.form.shape
        coordinates: list[Any] = list(map(fold, self.coordinates()))
        major, minor = coordinates[axis], coordinates[1 - axis]
        if shape[0] * shape[1] < 2**63:
            order = np.argsort(major.astype(np.int64) * shape[1 - axis] + minor)
        else:
            order = np.lexsort((minor, major))
        major, minor = major[order], minor[order]
        is_new = np.ones(len(order), bool)
        is_new[1:] = (major[1:] != major[:-1]) | (minor[1:] != minor[:-1])
        targets = np.empty(len(order), np.int64)
        targets[order] = is_new.cumsum() - 1
        pointers = _pointers(major[is_new], shape[axis], minor.dtype)
        *indices, places = self._beside(minor[is_new], pointers, targets)
        return Pattern.trusted(Form(shape, True, axis), indices), places


def _pointer_dtype(like: DType, count: Dim) -> DType:
    return dtypes.int64 if isinstance(count, int) and count >= 2**31 else like


def _pointers(lines: np.ndarray, size: int, like: DType) -> np.ndarray:
    pointers = np.zeros(size + 1, _pointer_dtype(like, len(lines)))
    np.cumsum(np.bincount(lines, minlength=size), out=pointers[1:])
    return pointers


def _safe(index: Value, size: Dim) -> Value:
    """A program's gathers wait for the check that gives their indices, and for no other."""
    if thread.trace is None:
        return astype(index, dtypes.int64)
    message = "a sparse array's index {index} is out of range for size {size}"
    return check_index(index, size=size, wrap=False, message=message)


def check_range(index: Value, size: Dim, axis: str) -> None:
    if thread.trace is None:
        message = f"the {axis} index {{index}} is out of range for a sparse array of {size} {axis}s"
        check_index(index, size=size, wrap=False, message=message)
        return
    # A program pays at each call, and counting is ten times as fast as `check_index` on them all.
    # `backends/cpu/sparse_checks.py` knows this form.
    if index.dtype == dtypes.int32:
        index = astype(index, index_dtype(size))
    outside = (index < 0) | (index >= astype(shapes.size_value(size=size), index.dtype))
    message = f"some of a sparse array's {axis} indices are out of range for {size} {axis}s"
    count = reduce_sum(astype(outside, index.dtype), axes=(0,))
    check_index(count, size=1, wrap=False, message=message)


def _check_pointers(pointers: Value, count: Dim) -> None:
    lines = pointers.shape[0] - 1
    if lines == -1:
        raise BoundsError("a sparse array's indptr cannot be empty")
    first, last = (astype(shapes.slice_axis(pointers, 0, n, 1), dtypes.int64) for n in (0, lines))
    require(
        ew.equal(first, 0) & ew.equal(last, shapes.size_value(size=count)),
        message="a sparse array's indptr must begin with 0 and end with the number of values",
    )
    starts, stops = (shapes.slice_axis(pointers, 0, n, lines) for n in (0, 1))
    require(starts <= stops, message="a sparse array's indptr must never decrease")
