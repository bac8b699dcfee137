"""What users pass as arrays becomes values here, promoted by NumPy's rules."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rabbet.arrays.creep import warn_of_creep
from rabbet.arrays.handle import Handle, peek, read
from rabbet.base import dtypes
from rabbet.base.dtypes import OF_PYTHON, DType
from rabbet.base.errors import DTypeError, RabbetError, RangeError, ShapeError, TraceError
from rabbet.base.memory import dense_copy
from rabbet.base.sizes import Size
from rabbet.graph.borrowed import borrowing
from rabbet.graph.builder import leaked, thread
from rabbet.graph.interpreter import fold
from rabbet.graph.values import Const, Value, Var
from rabbet.primitives import shapes
from rabbet.primitives.pointwise import astype

_LIMITS = {dtype: (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)) for dtype in dtypes.INTEGER}
_SUPPORTED = {dtype: dtype for dtype in dtypes.ALL}  # equal dtypes need not be one object
_OPERANDS = (Handle, Value, np.ndarray, np.generic, int, float, complex, list, tuple)


def is_array(x: Any) -> bool:
    """Whether `x` is a Rabbet array, a NumPy array or a NumPy scalar."""
    return isinstance(x, Handle | np.ndarray | np.generic)


def is_operand(x: Any) -> bool:
    """Whether an operator takes `x`, or leaves the operation to it."""
    return isinstance(x, _OPERANDS) or is_named(x)


def is_named(x: Any) -> bool:
    return isinstance(getattr(x, "_rabbet_size", x), Size)


def fits(number: int, dtype: DType) -> bool:
    low, high = _LIMITS[dtype]
    return low <= number <= high


def as_value(x: Any) -> Value:
    """An array, number, nested list or named size as a value. NumPy's data is copied."""
    if isinstance(x, Handle):
        return read(x)
    if isinstance(x, Value):
        return x
    if type(x) in OF_PYTHON:
        return Const(_number(x, default_dtype(x)), weak=True)
    if type(x) is np.ndarray:
        if borrowing.input_for and (found := borrowing.input_for(x)):
            return found
    elif isinstance(x, (list, tuple)):
        if _holds_arrays(x):
            return _stacked(promoted(*[strong(as_value(item)) for item in x]))
    elif is_named(x):
        if thread.trace is None:
            raise TraceError(f"the named size {x} has a value only inside a compiled function")
        return shapes.size_value(size=getattr(x, "_rabbet_size", x))
    data = _from_numpy(x, None)
    return Const(dense_copy(data, _SUPPORTED.get(data.dtype) or _dtype_of_data(x, data)))


def default_dtype(number: complex) -> DType:
    return dtypes.uint64 if type(number) is int and number >= 2**63 else OF_PYTHON[type(number)]


def as_value_of(x: Any, dtype: DType) -> Value:
    """`x` in a dtype, as assignment converts it: Python's integers must fit, and arrays wrap."""
    if type(x) in OF_PYTHON:
        return Const(_number(x, dtype))
    if isinstance(x, list | tuple):
        if _holds_arrays(x):
            return _stacked([as_value_of(item, dtype) for item in x])
        return Const(_numbers(x, dtype))
    value = as_value(x)
    if value.type.weak and value.dtype in dtypes.COMPLEX and dtype in dtypes.REAL:
        raise DTypeError(f"cannot convert a complex number to {dtype}")
    if value.type.weak and value.dtype in dtypes.INTEGER and isinstance(value, Const):
        return Const(_number(concrete(value).item(), dtype))
    return astype(value, dtype)


def strong(value: Value) -> Value:
    return shapes.identity(value) if value.type.weak else value


def operand(x: Any) -> Any:
    """A value, or a Python number as it is, so that it is rounded once, to its final dtype."""
    return x if type(x) in OF_PYTHON else as_value(x)


def kind_of(item: Any) -> tuple[DType, bool]:
    """The dtype of an `operand`, and whether it is weak."""
    if isinstance(item, Value):
        type_ = item.type
        return type_.dtype, type_.weak
    return OF_PYTHON[type(item)], True


def widened(item: Any, dtype: DType) -> Value:
    """An `operand` in the dtype that promotion chose."""
    if isinstance(item, Value):
        if item.dtype == dtype:
            return item
        if type(item) is Var:
            warn_of_creep(item, dtype)
    return as_value_of(item, dtype)


def promoted(*operands: Any) -> list[Value]:
    """The operands as values of the one dtype that they promote to, in their own shapes."""
    items = [operand(x) for x in operands]
    dtype = dtypes.promote(map(kind_of, items))
    return [widened(item, dtype) for item in items]


def inexact(value: Value) -> Value:
    """Integers and bools as float64, and anything else as it is."""
    return value if value.dtype in dtypes.INEXACT else astype(value, dtypes.float64)


def concrete(x: Any, use: str = "Python needs this array's value", remedy: str = "") -> np.ndarray:
    """The data of an array, which under a trace must depend on constants alone."""
    value = as_value(x)
    data = fold(value)
    if data is not None:
        return data
    if thread.trace is None:
        raise leaked(value)
    assert isinstance(value, Var)
    remedy = remedy or (
        "Choose with rb.where or rb.cond, loop with rb.scan or rb.while_loop, and look at values "
        "with rb.debug.print. To fix it for each program, pass a Python int or use static_argnums."
    )
    raise TraceError(
        f"{use}, but inside {thread.trace.kind} {_described(value)} is not known until the program "
        f"runs. {remedy}"
    )


def _described(value: Var) -> str:
    nearby = [value]
    for var in nearby:
        if var.node is not None and var.node.primitive is shapes.size_value:
            return f"the named size {var.node.params['size']}"
        if var.node is not None and len(nearby) < 32:
            nearby += var.node.inputs
    return f"the {value.type} array"


def host_data(x: Any) -> Any:
    """The NumPy array of a Rabbet array if work on it can skip the graph, and otherwise None."""
    value = getattr(x, "_value", None)
    if type(value) is Const and thread.unwatched and not value.weak:
        return value.data if type(value.data) is np.ndarray else None
    return None


def dtype_of(x: Any) -> DType:
    """The dtype of an array, or the dtype that `x` names."""
    if isinstance(x, Handle):
        return peek(x).dtype
    return dtypes.as_dtype(x.dtype if is_array(x) else x)


def _number(number: Any, dtype: DType) -> np.ndarray:
    if type(number) is complex and dtype in dtypes.REAL:
        raise DTypeError(f"cannot convert the complex number {number} to {dtype}")
    if dtype in dtypes.INTEGER and type(number) is float:
        return dtypes.convert(np.array(number), dtype)
    try:
        if dtype == dtypes.bfloat16:
            return thread.quietly(dtypes.convert, np.array(number, np.float64), dtype)
        return thread.quietly(np.array, number, dtype)
    except OverflowError:
        shown = number if abs(number) < 10**40 else f"of {number.bit_length()} bits"
        raise RangeError(f"the Python integer {shown} does not fit in {dtype}") from None


def _numbers(items: Sequence[Any], dtype: DType) -> np.ndarray:
    """Nested lists of numbers, each converted as it would be alone."""
    data = _from_numpy(items, None)
    if data.dtype.kind in "iub" and dtype in dtypes.INTEGER and data.size:
        _number(int(data.min()), dtype), _number(int(data.max()), dtype)
    elif data.dtype.kind == "O" or (data.dtype.kind in "fc" and dtype in dtypes.INTEGER):
        # NumPy's common type for them may have lost the low bits of large integers.
        each = _from_numpy(items, object)
        return np.array([concrete(as_value_of(n, dtype)) for n in each.flat], dtype).reshape(
            each.shape
        )
    elif data.dtype.kind == "c" and dtype in dtypes.REAL:
        raise DTypeError(f"cannot convert complex numbers to {dtype}")
    _dtype_of_data(items, data)
    return thread.quietly(dtypes.convert, data, dtype)


def _from_numpy(x: Any, dtype: Any) -> np.ndarray:
    try:
        return np.asarray(x, dtype)
    except ValueError as error:
        if isinstance(error, RabbetError):
            raise
        raise ShapeError(f"cannot make an array from this {type(x).__name__}: {error}") from None


def _dtype_of_data(x: Any, data: np.ndarray) -> DType:
    if data.dtype.kind == "O" and data.size and all(type(item) is int for item in data.flat):
        raise RangeError("a Python integer here does not fit in 64 bits. Give a float dtype.")
    if data.dtype.kind in "OSUT":
        raise DTypeError(
            f"cannot make an array from this {type(x).__name__}: it must hold numbers, and NumPy "
            f"reads it as dtype {data.dtype}"
        )
    return dtypes.as_dtype(data.dtype)


def _holds_arrays(items: Sequence[Any], depth: int = 0) -> bool:
    if OF_PYTHON.keys() >= set(map(type, items)) or depth > 64:
        return False
    return any(
        isinstance(item, Handle | Value)
        or is_named(item)
        or (isinstance(item, list | tuple) and _holds_arrays(item, depth + 1))
        for item in items
    )


def _stacked(rows: list[Value]) -> Value:
    for row in rows:
        if row.shape != rows[0].shape:
            raise ShapeError(
                f"cannot make an array from items of shapes {rows[0].shape} and {row.shape}"
            )
    return shapes.concat(*[shapes.reshape(row, shape=(1, *row.shape)) for row in rows], axis=0)
