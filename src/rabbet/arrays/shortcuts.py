"""Eager calls that go straight to NumPy, since the cost of a small one is mostly overhead.

A shortcut is tried where no trace or tape is watching and the data is on the host. It gives the
result that the long way would give, or else returns None or raises; the long way then does the
work, or words the error.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy import ndarray

from rabbet.arrays import core
from rabbet.base import dtypes
from rabbet.base.arguments import MOST_AXES
from rabbet.base.dtypes import OF_PYTHON
from rabbet.base.memory import WORTH_ALIGNING
from rabbet.graph.builder import thread
from rabbet.graph.values import Const
from rabbet.primitives.reductions import SMALL

Function = TypeVar("Function", bound=Callable[..., Any])

# NumPy does not follow Rabbet's rules for promoting and accumulating the half types.
FULL_WIDTH = dtypes.ALL - dtypes.HALF
_BLAS = dtypes.INEXACT - dtypes.HALF
PLAIN_FLOAT = dtypes.FLOAT - dtypes.HALF
_SUPPORTED = {dtype: dtype for dtype in dtypes.ALL}  # equal dtypes need not be one object
_NUMBERS_FOR = {"f": (int, float), "i": (int,), "u": (int,)}  # these leave a kind's dtypes alone
_sum: Any = np.add.reduce
_new = object.__new__
_BY_KEYWORD = object()


def held(data: Any) -> "core.Array":
    """`wrap(Const(data))` outside any trace, without the calls."""
    value = _new(Const)
    value.data = data if type(data) is ndarray else np.asarray(data)
    value.weak, value.checked = False, None
    array = _new(core.Array)
    array._value = value
    return array


def plain(x: Any) -> Any:
    """The data of an array on which NumPy follows Rabbet's rules, or else None."""
    value = getattr(x, "_value", None)
    if type(value) is Const and not value.weak:
        data = value.data
        if type(data) is ndarray and data.dtype in FULL_WIDTH:
            return data
    return None


def unary(ufunc: Any, accepted: frozenset[Any], long_way: Callable[[Any], Any]) -> Any:
    """`long_way`, with `ufunc` as its shortcut for some dtypes."""

    def function(x: Any, /) -> Any:
        value = getattr(x, "_value", None)
        if type(value) is Const and thread.trace is None and not thread.tapes and not value.weak:
            data = value.data
            if type(data) is ndarray and data.dtype in accepted:
                try:
                    return held(thread.quietly(ufunc, data))
                except Exception:
                    pass
        return long_way(x)

    return function


def binary(
    ufunc: Any, accepted: frozenset[Any], long_way: Callable[[Any, Any], Any], swapped: bool = False
) -> Any:
    """Likewise with a second array, or a Python number. `swapped` is for `__radd__`."""

    def function(x1: Any, x2: Any, /) -> Any:
        a, b = getattr(x1, "_value", None), getattr(x2, "_value", None)
        if type(a) is Const and thread.trace is None and not thread.tapes and not a.weak:
            a = a.data
            if type(b) is Const:
                b = None if b.weak else b.data
                fit = type(b) is ndarray and (
                    b.dtype is a.dtype or (a.dtype in FULL_WIDTH and b.dtype in FULL_WIDTH)
                )
            else:
                b = x2
                fit = type(b) in OF_PYTHON or (type(b) is ndarray and b.dtype in FULL_WIDTH)
                fit = fit and a.dtype in FULL_WIDTH
            if fit and type(a) is ndarray and a.dtype in accepted:
                try:
                    run = thread.quietly
                    return held(run(ufunc, b, a) if swapped else run(ufunc, a, b))
                except Exception:
                    pass
        return long_way(x2, x1) if swapped else long_way(x1, x2)

    return function


def tried(shortcut: Callable[..., Any]) -> Callable[[Function], Function]:
    """Try `shortcut` on the first argument's data. It takes only the arguments that it handles."""

    def decorate(long_way: Any) -> Any:
        @functools.wraps(long_way)
        def function(x: Any = _BY_KEYWORD, /, *args: Any, **kwargs: Any) -> Any:
            value = getattr(x, "_value", None)
            if type(value) is Const and thread.trace is None and not thread.tapes:
                data = value.data
                if type(data) is ndarray and not value.weak:
                    try:
                        data = shortcut(data, *args, **kwargs) if kwargs else shortcut(data, *args)
                    except Exception:
                        data = None
                    if data is not None:
                        return held(data)
            return long_way(**kwargs) if x is _BY_KEYWORD else long_way(x, *args, **kwargs)

        return function

    return decorate


def reducing(ufunc: Any) -> Callable[[Function], Function]:
    """`tried` for a reduction, written out since each further call adds a tenth to its cost."""
    reduce = ufunc.reduce

    def decorate(long_way: Any) -> Any:
        @functools.wraps(long_way)
        def function(x: Any, /, axis: Any = None, *args: Any, **kwargs: Any) -> Any:
            value = getattr(x, "_value", None)
            if type(value) is Const and thread.trace is None and not thread.tapes:
                data = value.data
                fit = type(data) is ndarray and data.dtype in FULL_WIDTH and not args
                if fit and data.size <= SMALL and data.ndim:
                    try:
                        if not kwargs:
                            return held(thread.quietly(reduce, data, axis, out=...))
                        if len(kwargs) == 1:
                            keeps = kwargs["keepdims"]
                            return held(thread.quietly(reduce, data, axis, None, None, keeps))
                    except Exception:
                        pass
            return long_way(x, axis, *args, **kwargs)

        return function

    return decorate


def total(x: Any, axis: Any, *, keepdims: bool) -> Any:
    if x.ndim and x.size <= SMALL and x.dtype in FULL_WIDTH:
        return thread.quietly(_sum, x, axis, None, None, keepdims)
    return None


def mean(x: ndarray, axis: Any = None, *, keepdims: bool = False) -> Any:
    if x.dtype.kind != "f" or (sums := total(x, axis, keepdims=keepdims)) is None:
        return None
    return thread.quietly(sums.__truediv__, x.size // sums.size)


def variance(x: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    offsets: Any = thread.quietly(np.subtract, x, mean(x, axis, keepdims=True))
    return mean(thread.quietly(np.multiply, offsets, offsets), axis, keepdims=keepdims)


def deviation(x: ndarray, axis: Any = None, *, keepdims: bool = False) -> Any:
    return thread.quietly(np.sqrt, variance(x, axis, keepdims=keepdims))


def length(x: Any, *, axis: Any = None, keepdims: bool = False) -> Any:
    if x.dtype.kind != "f" or x.size > SMALL:
        return None
    squares: Any = thread.quietly(np.multiply, x, x)
    return thread.quietly(np.sqrt, total(squares, axis, keepdims=keepdims))


def count(x: ndarray, axis: Any = None) -> Any:
    return np.int64(np.count_nonzero(x)) if axis is None and x.dtype in FULL_WIDTH else None


def argmax(x: ndarray, axis: Any = None) -> Any:
    return x.argmax(axis) if x.ndim and x.dtype in FULL_WIDTH else None


def argmin(x: ndarray, axis: Any = None) -> Any:
    return x.argmin(axis) if x.ndim and x.dtype in FULL_WIDTH else None


def running_sum(x: ndarray, axis: int) -> Any:
    return thread.quietly(np.add.accumulate, x, axis + 0) if x.dtype in FULL_WIDTH else None


def reshape(x: ndarray, shape: Any) -> Any:
    result = x.reshape(shape)
    # NumPy takes any negative size as unknown, and None as the same shape.
    known = result.shape == shape or (shape >= -1 if type(shape) is int else -1 in shape)
    return result if known else None


def reshape_spread(x: ndarray, first: Any, *others: Any) -> Any:
    if type(first) is int and not others and first >= -1:
        return x.reshape(first)
    return reshape(x, (first, *others) if others else first)


def permute(x: ndarray, axes: Any) -> Any:
    return x.transpose(*axes) if len(axes) else None


def moved(x: ndarray, source: Any, destination: Any, /) -> Any:
    order = list(range(x.ndim))
    order.insert(order[destination + 0], order.pop(source))
    return x.transpose(order)


def expanded(x: ndarray, axis: Any = 0) -> Any:
    place = range(x.ndim + 1)[axis + 0]
    return x.reshape((*x.shape[:place], 1, *x.shape[place:]))


def squeezed(x: ndarray, axis: Any = None) -> Any:
    return x.squeeze(axis) if x.ndim else None


def repeated(x: ndarray, repeats: Any, /, axis: Any = None) -> Any:
    return x.repeat(repeats, axis) if type(repeats) is int and x.ndim and x.size else None


def rolled(x: ndarray, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return rolled(x.reshape(-1), shift, 0).reshape(x.shape)
    if type(shift) is not int or type(axis) is not int or abs(shift) > SMALL:
        return None
    cut, before = -shift % x.shape[axis], (slice(None),) * (axis % x.ndim)
    return np.concatenate((x[(*before, slice(cut, None))], x[(*before, slice(cut))]), axis)


def padded(x: ndarray, pad_width: Any) -> Any:
    """With zeros, for one width or a pair for each axis."""
    pairs = [(pad_width, pad_width)] * x.ndim if type(pad_width) is int else pad_width
    if type(pairs) not in (list, tuple) or not x.ndim:
        return None
    shape, inside = [], []
    for size, pair in zip(x.shape, pairs, strict=True):
        before, after = pair if type(pair) in (list, tuple) else (None, None)
        if type(before) is not int or type(after) is not int or before < 0 or after < 0:
            return None
        shape.append(before + size + after)
        inside.append(slice(before, before + size))
    if math.prod(shape) > SMALL:
        return None
    result = np.zeros(shape, x.dtype)
    result[tuple(inside)] = x
    return result


def copied(x: ndarray) -> Any:
    return x.copy() if x.size <= SMALL else None


def triangle(function: Any) -> Callable[..., Any]:
    def shortcut(x: ndarray, k: Any = 0) -> Any:
        return function(x, k) if x.ndim > 1 and type(k) is int and abs(k) < 100 else None

    return shortcut


def indices(x: ndarray, index: Any) -> Any:
    """The data of indices or a mask that NumPy checks against x as Rabbet does, or else None."""
    data = index if type(index) is ndarray else plain(index)
    if data is None and type(index) is list and set(map(type, index)) == {int}:
        data = np.array(index)
    # NumPy would wrap a uint64 round to a negative index, and check none against no elements.
    fit = data is not None and data.ndim and data.size and data.dtype.kind in "ib" and x.size
    return data if fit else None


def taken(x: ndarray, index: Any, /, axis: Any = None) -> Any:
    data = indices(x, index)
    return x.take(data, axis) if x.ndim and data.dtype.kind == "i" else None


def taken_along(x: ndarray, index: Any, /, axis: Any = -1) -> Any:
    return np.take_along_axis(x, indices(x, index), axis + 0)


def order(x: ndarray, axis: Any = -1) -> Any:
    return x.argsort(axis, "stable") if x.ndim and x.dtype in FULL_WIDTH else None


def ordered(x: ndarray, axis: Any = -1) -> Any:
    return np.sort(x, axis, "stable") if x.dtype in FULL_WIDTH else None


def rounded(x: ndarray) -> Any:
    return thread.quietly(np.rint, x) if x.dtype in _BLAS else None


def multiplying(long_way: Function) -> Function:
    """`tried` for a matmul."""

    @functools.wraps(long_way)
    def function(x1: Any, x2: Any, /) -> Any:
        a, b = getattr(x1, "_value", None), getattr(x2, "_value", None)
        if type(a) is Const and type(b) is Const and thread.trace is None and not thread.tapes:
            a, b = a.data, b.data
            fit = type(a) is ndarray and type(b) is ndarray and a.dtype is b.dtype
            if fit and (a.dtype in _BLAS or (a.dtype.kind in "iu" and a.size + b.size <= SMALL)):
                try:
                    # `dot` costs less, but scales by a single element in a way that loses 0 * NaN.
                    if a.ndim < 3 > b.ndim and a.size > 1 < b.size:
                        return held(thread.quietly(a.dot, b))
                    if a.ndim == b.ndim:
                        return held(thread.quietly(np.matmul, a, b))
                except Exception:
                    pass
        return long_way(x1, x2)

    return function  # type: ignore[return-value]


def cast(x: ndarray, dtype: Any) -> Any:
    if dtype is x.dtype:
        return x.copy()
    return thread.quietly(dtypes.convert, x, dtype) if dtype in dtypes.ALL else None


def where(condition: ndarray, x1: Any, x2: Any, /) -> Any:
    a, b = plain(x1), plain(x2)
    if a is not None and b is None and type(x2) in _NUMBERS_FOR[a.dtype.kind]:
        b = thread.quietly(a.dtype.type, x2)
    elif b is not None and a is None and type(x1) in _NUMBERS_FOR[b.dtype.kind]:
        a = thread.quietly(b.dtype.type, x1)
    if a is None or b is None or condition.dtype is not dtypes.bool_:
        return None
    return np.where(condition, a, b)


def clip(x: Any, min: Any = None, max: Any = None) -> Any:
    numbers = _NUMBERS_FOR[x.dtype.kind]
    if x.dtype not in FULL_WIDTH or min is max is None:
        return None
    if min is not None:
        if type(min) not in numbers:
            return None
        x = thread.quietly(np.maximum, x, min)
    if max is None:
        return x
    return thread.quietly(np.minimum, x, max) if type(max) in numbers else None


def zeros_like(x: ndarray) -> Any:
    return np.zeros(x.shape, x.dtype) if x.size <= SMALL else None


def ones_like(x: ndarray) -> Any:
    data = zeros_like(x)
    data.fill(1)
    return data


def converted(obj: Any) -> "core.Array | None":
    """A copy of a small NumPy array, a Python number or a short list of them."""
    if thread.trace is not None or thread.tapes:
        return None
    kind = type(obj)
    short = kind is list and 8 * len(obj) < WORTH_ALIGNING
    if kind in OF_PYTHON or (short and OF_PYTHON.keys() >= set(map(type, obj))):
        obj = np.array(obj)
    if type(obj) is not ndarray or obj.nbytes >= WORTH_ALIGNING:
        return None
    dtype = _SUPPORTED.get(obj.dtype)
    return None if dtype is None else held(obj.astype(dtype, "C"))


def made(function: Any, *arguments: Any) -> "core.Array | None":
    """An array that NumPy makes from Python's numbers."""
    if thread.trace is not None or not OF_PYTHON.keys() >= set(map(type, arguments)):
        return None
    try:
        return held(thread.quietly(function, *arguments))
    except Exception:
        return None


def filled(shape: Any, number: float, dtype: Any) -> "core.Array | None":
    """A small array of zeros, ones, or a float that its dtype takes."""
    if thread.trace is not None or thread.tapes:
        return None
    try:
        if (shape if type(shape) is int else math.prod(shape[:MOST_AXES])) > SMALL:
            return None
        data = np.zeros(shape, dtypes.float64 if dtype is None else dtype)
    except Exception:
        return None
    if number or type(number) is float:
        thread.quietly(data.fill, number)
    return held(data) if data.dtype is dtype in dtypes.ALL or dtype is None else None


def joined(arrays: Any, axis: Any, stacks: bool) -> "core.Array | None":
    """`concat` or `stack`."""
    if thread.trace is not None or thread.tapes or type(arrays) not in (list, tuple):
        return None
    parts = list(map(plain, arrays))
    try:
        dtype = parts[0].dtype
        for part in parts:
            if part.dtype is not dtype:
                return None
        if not stacks:
            return held(np.concatenate(parts, axis))
        return held(
            np.array(parts) if axis + 0 == 0 and type(axis) is int else np.stack(parts, axis)
        )
    except Exception:
        return None
