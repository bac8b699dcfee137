"""Device memory: a pool of blocks, and the arrays that live in them.

A device runs its work in one queue, in order. So a block may be used again as soon as Python has
let go of it: whatever used it before is ahead in the queue.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from rabbet.base.dtypes import DType
from rabbet.base.errors import AllocationError
from rabbet.base.memory import allocate

if TYPE_CHECKING:
    from rabbet.backends.gpu.runtime import Runtime

_SMALLEST = 512


def size_class(nbytes: int) -> int:
    """The size of the block that holds `nbytes`: eight sizes to each doubling."""
    step = max(_SMALLEST, 1 << max(nbytes.bit_length() - 4, 0))
    return max(step, -(-nbytes // step) * step)


class Block:
    """One allocation, which goes back to its pool when nothing refers to it."""

    __slots__ = ("__weakref__", "handle")

    def __init__(self, handle: Any) -> None:
        self.handle = handle


class _Receipt(weakref.ref[Block]):
    """What is left of a block. Returning it runs no Python, in which a Ctrl-C would be lost, and
    calls no driver, which a graph's capture would forbid.
    """

    __slots__ = ("handle",)
    handle: Any


class Pool:
    """Freed blocks, kept by size: asking the driver is slow, and waits for the device.

    `reserve(nbytes)` gives a handle, or None if the device is full. The caller holds a lock.
    """

    def __init__(
        self, reserve: Callable[[int], Any], release: Callable[[Any], None], capacity: int
    ) -> None:
        self._reserve, self._release, self.capacity = reserve, release, capacity
        self._free: defaultdict[int, list[_Receipt]] = defaultdict(list)
        self._receipts: set[_Receipt] = set()
        self.reserved = 0

    @property
    def cached(self) -> int:
        return sum(size * len(handles) for size, handles in self._free.items())

    def take(self, nbytes: int) -> Block | None:
        size = size_class(nbytes)
        if size > self.capacity:
            return None
        home = self._free[size]
        if home:
            return self._lend(self._redeem(home), home)
        if self.cached > self.capacity // 4:
            self.trim()
        # OpenCL promises memory that it has not got, so the capacity is checked here.
        handle = self._reserve(size) if self.reserved + size <= self.capacity else None
        if handle is None:
            return None
        self.reserved += size
        return self._lend(handle, home)

    def _lend(self, handle: Any, home: list[_Receipt]) -> Block:
        block = Block(handle)
        receipt = _Receipt(block, home.append)
        receipt.handle = handle
        self._receipts.add(receipt)
        return block

    def _redeem(self, home: list[_Receipt]) -> Any:
        receipt = home.pop()
        self._receipts.remove(receipt)
        return receipt.handle

    def trim(self) -> None:
        """Give every free block back to the driver."""
        for size, handles in list(self._free.items()):
            while handles:
                self._release(self._redeem(handles))
                self.reserved -= size


class DeviceBuffer:
    """A dense array on a device."""

    __slots__ = ("block", "device", "dtype", "runtime", "shape")

    def __init__(self, runtime: "Runtime", shape: tuple[int, ...], dtype: DType) -> None:
        self.runtime, self.device, self.shape, self.dtype = runtime, runtime.name, shape, dtype
        try:
            self.block = runtime.allocate(self.nbytes)
        except AllocationError as error:
            raise AllocationError(f"a {dtype} array of shape {shape}: {error}") from None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def to_host(self) -> np.ndarray:
        data = allocate(self.shape, self.dtype)
        self.runtime.read(data, self.block)
        return data

    def copy(self) -> "DeviceBuffer":
        twin = DeviceBuffer(self.runtime, self.shape, self.dtype)
        self.runtime.copy(twin.block, self.block, self.nbytes)
        return twin
