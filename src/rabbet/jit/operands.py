"""Making values fit a program's inputs: right type, dense, and private where it writes."""

import weakref
from typing import Any

import numpy as np

from rabbet.base.dtypes import as_dtype
from rabbet.base.memory import dense_copy, owns_memory
from rabbet.base.sizes import Size
from rabbet.graph.values import Const, Type
from rabbet.jit.locks import ForkSafeLock
from rabbet.jit.placement import device_of, duplicate


class Miss(Exception):
    """The call is not the one that a program was prepared for."""


class Slot:
    """What a program's input takes: one type on one device. `slot_for` makes equal ones one.

    A Const whose `checked` is one of `marks` holds dense data that fits. The mark `owned` adds
    that the memory is Rabbet's own and writable, so reference counts tell who else can see it.
    """

    __slots__ = ("__weakref__", "device", "dtype", "marks", "named", "owned", "shape", "weak")

    def __init__(self, type: Type, device: str) -> None:
        self.dtype, self.shape, self.weak = type
        self.device = device
        self.named = any(isinstance(size, Size) for size in type.shape)
        self.owned = object()
        self.marks = (self.owned, object())

    @property
    def type(self) -> Type:
        return Type(self.dtype, self.shape, self.weak)

    def on(self, device: str) -> "Slot":
        return slot_for(self.type, device)

    def fit(self, value: Const) -> Const:
        """`value`, or a dense copy of it."""
        data = value.data
        if data.shape != self.shape or data.dtype != self.dtype or value.weak != self.weak:
            raise Miss
        if device_of(data) != self.device:
            raise Miss
        if self.device == "cpu":
            flags = data.flags
            if not (flags.c_contiguous and flags.aligned):
                value = _made_dense(value)
            elif not (flags.writeable and owns_memory(data)):
                value.checked = self.marks[1]
                return value
        value.checked = self.owned
        return value

    def private(self, value: Const, shared: bool) -> Const:
        """A value that a program may overwrite. `shared`: others hold the Const itself."""
        fitted = self.fit(value)
        if fitted is not value or (not shared and value.holds_data_alone()):
            return fitted
        return self.fit(Const(duplicate(value.data), value.weak))

    def fit_named(self, value: Const, sizes: dict[str, int]) -> Any:
        """The dense data of a value whose shape has names in it."""
        data = value.data
        if data.dtype != self.dtype or value.weak or device_of(data) != self.device:
            raise Miss
        self._bind(data.shape, sizes)
        return dense(data)

    def borrow(self, data: np.ndarray, sizes: dict[str, int] | None = None) -> np.ndarray:
        """A NumPy argument as a program reads it."""
        if sizes is not None:
            self._bind(data.shape, sizes)
        elif data.shape != self.shape:
            raise Miss
        if data.dtype != self.dtype:
            if data.dtype.newbyteorder("=") != self.dtype:
                raise Miss
            return dense_copy(data, self.dtype)
        flags = data.flags
        return data if flags.c_contiguous and flags.aligned else dense_copy(data, self.dtype)

    def _bind(self, shape: tuple[int, ...], sizes: dict[str, int]) -> None:
        if len(shape) != len(self.shape):
            raise Miss
        for wanted, given in zip(self.shape, shape):
            if given != (wanted if type(wanted) is int else sizes.setdefault(repr(wanted), given)):
                raise Miss


_slots: weakref.WeakValueDictionary[tuple[Type, str], Slot] = weakref.WeakValueDictionary()
_making = ForkSafeLock()


def slot_for(type: Type, device: str) -> Slot:
    slot = _slots.get((type, device))
    if slot is None:
        with _making.lock:
            slot = _slots.setdefault((type, device), Slot(type, device))
    return slot


def copied(data: np.ndarray) -> np.ndarray:
    return dense_copy(data, data.dtype)


def dense(data: Any) -> Any:
    """Data as programs take it."""
    if isinstance(data, np.ndarray) and not (data.flags.c_contiguous and data.flags.aligned):
        return dense_copy(data, data.dtype)
    return data


def _made_dense(value: Const) -> Const:
    view = value.data
    copy = dense_copy(view, view.dtype)
    base = view.base
    # A view of our own memory cannot change, so the copy can stand for it from now on. Borrowed
    # memory can, and a broadcast is far smaller than its copy.
    ours = type(base) is np.ndarray and owns_memory(base) and not base.flags.owndata
    if ours and all(view.strides):
        value.data = copy
    return Const(copy, value.weak)


def foreign_value(leaf: Any) -> Const:
    """A float or NumPy argument as a value with memory of its own."""
    data = np.asarray(leaf)
    return Const(dense_copy(data, as_dtype(data.dtype)), is_python_number(leaf))


def is_python_number(leaf: Any) -> bool:
    return isinstance(leaf, float | complex) and not isinstance(leaf, np.generic)
