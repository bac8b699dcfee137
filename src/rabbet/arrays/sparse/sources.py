"""What the constructors of sparse arrays take, as stored values and their pattern."""

from typing import Any

import numpy as np

from rabbet.arrays.convert import as_value, concrete
from rabbet.arrays.core import Array, wrap
from rabbet.arrays.devices import CPU, device_of, placed
from rabbet.arrays.functions.creation import asarray
from rabbet.arrays.handle import read
from rabbet.arrays.sparse.pattern import AXES, Form, Pattern, check_range, index_dtype
from rabbet.arrays.stateful import is_parameter
from rabbet.base import dtypes
from rabbet.base.arguments import as_shape
from rabbet.base.errors import DTypeError, ShapeError
from rabbet.base.sizes import Dim
from rabbet.graph.values import Const, Value
from rabbet.primitives import shapes
from rabbet.primitives.agreement import agreeing
from rabbet.primitives.indexing import gather
from rabbet.primitives.pointwise import astype
from rabbet.primitives.sparse import INDEX_DTYPES

Parts = tuple[Array, Pattern]


def is_scipys(thing: object) -> bool:
    return any(kind.__module__.startswith("scipy.sparse.") for kind in type(thing).__mro__)


def matrix_shape(shape: Any) -> tuple[Dim, Dim]:
    sizes = as_shape(shape)
    if len(sizes) != 2:
        raise ShapeError(f"a sparse array has two axes, not shape {sizes}")
    return sizes[0], sizes[1]


def stored_values(data: Any, dtype: Any = None, device: Any = None) -> Array:
    """A Parameter stays itself, so that an optimizer's steps reach the sparse array."""
    array = asarray(data, dtype, device=device)
    if array.ndim != 1:
        raise ShapeError(f"a sparse array's data must have one axis, not shape {array.shape}")
    return wrap(shapes.identity(read(array))) if array is data and not is_parameter(data) else array


def _index(given: Any, name: str) -> Value:
    empty_list = isinstance(given, list | tuple) and not given
    index = Const(np.zeros(0, np.int64)) if empty_list else as_value(given)
    if index.dtype not in dtypes.INTEGER:
        raise DTypeError(f"a sparse array's {name} must be integers, not {index.dtype}")
    if index.ndim != 1:
        raise ShapeError(f"a sparse array's {name} must have one axis, not shape {index.shape}")
    return index


def _extent(index: Value) -> int:
    use = "a sparse array's shape is to be found from its indices"
    data = concrete(index, use, "Pass shape=(rows, columns).")
    if not data.size:
        raise ShapeError("a sparse array with no values needs shape=(rows, columns)")
    return max(0, int(data.max()) + 1)


def from_indices(
    data: Any, minor: Any, major: Any, compressed: bool, axis: int, shape: Any, dtype: Any
) -> Parts:
    """The indices go to the values' device."""
    if hasattr(data, "_type"):  # Specs, for `compile` and `eval_shape`
        if shape is None or not (hasattr(minor, "_type") and hasattr(major, "_type")):
            raise DTypeError("a sparse array of Specs needs a Spec for each part, and a shape")
        return data, Pattern(Form(matrix_shape(shape), compressed, axis), [minor, major])
    names = Form((0, 0), compressed).names
    values, indices = stored_values(data, dtype), list(map(_index, (minor, major), names))
    if shape is None:
        lines = max(indices[1].shape[0] - 1, 0) if compressed else _extent(indices[1])
        shape = (lines, _extent(indices[0]))[:: -1 if axis else 1]
    form = Form(matrix_shape(shape), compressed, axis)
    for number in range(1 if compressed else 2):
        _, indices[number] = agreeing("sparse array", (read(values), 0), (indices[number], 0))
        if indices[number].shape != read(values).shape:
            raise ShapeError(
                f"a sparse array has {values.shape[0]} values in data, but "
                f"{indices[number].shape[0]} in {names[number]}"
            )
    if indices[0].dtype == dtypes.uint64:  # before the cast makes a large one negative
        check_range(indices[0], form.shape[1 - axis], AXES[1 - axis])
    large = any(isinstance(size, int) and size >= 2**31 for size in form.shape)
    device = None if (home := device_of(read(values))) == CPU else home
    indices = [
        x if x.dtype in INDEX_DTYPES and not large else astype(x, dtypes.int64) for x in indices
    ]
    pattern = Pattern(form, [wrap(shapes.identity(placed(x, device))) for x in indices])
    pattern.values()
    return values, pattern


def from_scipy(matrix: Any, dtype: Any) -> Parts:
    shape = matrix_shape(matrix.shape)
    if matrix.format in ("csr", "csc"):
        data, indices = matrix.data[: matrix.nnz], matrix.indices[: matrix.nnz]
        axis = int(matrix.format == "csc")
        return from_indices(data, indices, matrix.indptr, True, axis, shape, dtype)
    matrix = matrix.tocoo()
    return from_indices(matrix.data, matrix.col, matrix.row, False, 0, shape, dtype)


def from_dense(dense: Any, dtype: Any) -> Parts:
    value = as_value(dense)
    shape, remedy = matrix_shape(value.shape), "Make the sparse array outside, and pass it in."
    mask = concrete(
        astype(value, dtypes.bool_), "a sparse array keeps a dense one's nonzero values", remedy
    )
    rows, columns = (Const(index.astype(np.int64)) for index in np.nonzero(mask))
    narrow = [astype(x, index_dtype(*shape, rows.shape[0])) for x in (columns, rows)]
    data = wrap(gather(value, rows, columns, axes=(0, 1)))
    return from_indices(data, narrow[0], narrow[1], False, 0, shape, dtype)


def empty(shape: Any, dtype: Any) -> Parts:
    nothing = np.zeros(0, index_dtype(*matrix_shape(shape)))
    return from_indices(np.zeros(0), nothing, nothing, False, 0, shape, dtype)


def from_source(source: Any, form: str, shape: Any, dtype: Any) -> Parts:
    """From all that SciPy's constructor of the format `form` takes, but a sparse array of ours."""
    if is_scipys(source):
        return from_scipy(source, dtype)
    if not isinstance(source, tuple):
        return from_dense(source, dtype)
    if len(source) == 3 and form != "coo":
        return from_indices(source[0], source[1], source[2], True, int(form == "csc"), shape, dtype)
    if len(source) == 2 and not hasattr(source[1], "__len__"):
        return empty(source, dtype)
    if len(source) == 2 and len(source[1]) == 2:
        rows, columns = source[1]
        return from_indices(source[0], columns, rows, False, 0, shape, dtype)
    raise DTypeError(
        f"{form}_array takes a dense or sparse array, a shape, or (data, (row, col))"
        + ", or (data, indices, indptr)" * (form != "coo")
    )
