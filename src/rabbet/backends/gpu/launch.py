"""A compiled kernel's parameters, and the checks that every launch goes through."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rabbet.base import dtypes, native
from rabbet.base.arguments import as_sequence
from rabbet.base.dtypes import DType
from rabbet.base.errors import DTypeError, RangeError, ShapeError

Extent = tuple[int, int, int]


class Limits(NamedTuple):
    """What a device allows any launch."""

    threads: int  # in a block
    block: Extent
    grid: Extent
    shared: int  # bytes, static and dynamic together
    static_shared: int  # of those, the most that a kernel may declare


class Traits(NamedTuple):
    """What generated kernels are shaped for."""

    threads: int  # the most that a block may have
    units: int  # multiprocessors, each of which runs blocks of its own
    warp: int = 1  # the neighbouring threads that can exchange registers
    tensor_cores: bool = False
    # Reusing memory makes kernels wait for each other, so this much is taken before any is.
    spare_bytes: int = 0


class Parameter(NamedTuple):
    """A kernel's parameter, as its compiler understood it."""

    name: str
    declared: str  # its C type, for messages
    kind: str  # "value", "input" for a pointer to const, "output", or OpenCL's "local"
    dtype: DType | None  # None for a pointer to void or to a structure
    lanes: int = 1  # the elements of a vector type

    @property
    def is_array(self) -> bool:
        return self.kind in ("input", "output")

    def takes(self, dtype: DType) -> bool:
        """Whether an array of `dtype` is what this pointer points to."""
        if self.dtype is None or dtype == self.dtype:
            return True
        if dtype == dtypes.bool_:  # OpenCL has no pointers to bool
            return self.dtype.itemsize == 1
        return self.lanes == 2 and dtypes.real_part(dtype) == self.dtype


@dataclass(eq=False)
class Entry:
    """A kernel that is loaded on a device."""

    name: str
    handle: Any
    parameters: tuple[Parameter, ...]
    most_threads: int  # its own limit, which its use of registers may put below the device's
    shared: int  # the bytes of shared memory that it declares
    required_block: Extent | None = None
    module: Any = None  # what must live as long as the handle does

    def describe(self, parameter: Parameter) -> str:
        return f"{self.name}: parameter {parameter.name!r} ({parameter.declared})"


class Launch:
    """A kernel with its sizes and values, all checked. Its arrays are given when it is run.

    `values` has the C value of each parameter, a byte count for a local one and None for an array.
    """

    __slots__ = ("block", "entry", "grid", "shared", "values")

    def __init__(
        self,
        limits: Limits,
        entry: Entry,
        grid: Any,
        block: Any,
        arguments: Sequence[Any],
        shared: Any = 0,
    ) -> None:
        name = entry.name
        if len(arguments) != len(entry.parameters):
            wanted = ", ".join(f"{p.declared} {p.name}" for p in entry.parameters)
            raise DTypeError(
                f"{name}({wanted}) takes {len(entry.parameters)} arguments after the grid and the "
                f"block, not {len(arguments)}"
            )
        self.entry = entry
        self.grid = _extent(grid, f"{name}: grid", 0, limits.grid)
        self.block = _extent(block, f"{name}: block", 1, limits.block)
        self.shared = native.c_integer(shared, native.UNSIGNED, f"{name}: shared")
        self.values = [_value(entry, *pair) for pair in zip(entry.parameters, arguments)]
        most = min(limits.threads, entry.most_threads)
        if math.prod(self.block) > most:
            raise RangeError(
                f"{name}: block {self.block} has {math.prod(self.block)} threads, and this kernel "
                f"allows at most {most} on this device"
            )
        if entry.required_block not in (None, self.block):
            raise ShapeError(f"{name}: block must be {entry.required_block}, not {self.block}")
        total = entry.shared + self.shared + sum(v for v in self.values if type(v) is int)
        if total > limits.shared:
            raise RangeError(
                f"{name}: shared memory comes to {total:,} bytes, and the device allows a block "
                f"{limits.shared:,}"
            )


def _extent(sizes: Any, name: str, least: int, most: Extent) -> Extent:
    items = as_sequence(sizes)
    if not 1 <= len(items) <= 3:
        raise ShapeError(f"{name} must have one, two or three sizes, not {len(items)}")
    x, y, z = [native.c_integer(n, native.UNSIGNED, name) for n in (*items, 1, 1)[:3]]
    for axis, size, limit in zip("xyz", (x, y, z), most):
        if not least <= size <= limit:
            raise RangeError(f"{name} is {size} along {axis}, outside {least} to {limit}")
    return x, y, z


def _value(entry: Entry, parameter: Parameter, argument: Any) -> Any:
    if parameter.is_array:
        return None
    name, dtype = entry.describe(parameter), parameter.dtype
    if parameter.kind == "local":
        nbytes = native.c_integer(argument, native.UNSIGNED, f"{name}, a count of bytes,")
        if not nbytes:
            raise RangeError(f"{name} needs at least one byte")
        return nbytes
    assert dtype is not None
    if parameter.lanes == 1:
        return native.c_value(argument, dtype, name)
    items = as_sequence(argument)
    if len(items) != parameter.lanes:
        raise ShapeError(f"{name} takes {parameter.lanes} numbers, not {len(items)}")
    # OpenCL gives a vector of three the room of four. CUDA reads no further than it needs.
    return np.append(native.c_array(items, dtype, name), np.zeros(int(len(items) == 3), dtype))
