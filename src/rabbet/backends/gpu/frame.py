"""One call's memory and sizes, and the steps that go through the host."""

import math
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from rabbet.backends.gpu.hazards import Access
from rabbet.backends.gpu.memory import Block
from rabbet.backends.gpu.runtime import Runtime, Span
from rabbet.base.memory import allocate
from rabbet.base.sizes import substitute
from rabbet.graph.builder import level, run_reference
from rabbet.graph.interpreter import specialize_params
from rabbet.graph.nodes import Node, Region
from rabbet.graph.values import Type
from rabbet.schedule.buffers import Storage, StridedView
from rabbet.schedule.steps import Call


class Frame:
    """`blocks` has each outermost storage. `sizes` has the named sizes, and loops' counters."""

    def __init__(
        self, runtime: Runtime, blocks: dict[Storage, Block], sizes: dict[str, int]
    ) -> None:
        self.runtime, self.blocks, self.sizes = runtime, blocks, sizes
        self.may_fail = True  # False once the host has made all of the program's checks

    def value(self, size: Any) -> Any:
        return substitute(size, self.sizes)

    def span(self, view: StridedView) -> Span:
        """Where a view's first element is."""
        root, offset = view.storage.located()
        return Span(self.blocks[root], self.value(offset + view.offset * view.dtype.itemsize))

    def access(self, storage: Storage, writes: bool) -> Access:
        """A use of a storage. A loop's temporaries count as one."""
        while storage.base is not None and storage.base.base is not None:
            storage = storage.base
        block, start = self.span(storage.whole())
        stop = start + self.value(storage.type.nbytes) if storage.base else sys.maxsize
        return Access(block, writes, start, stop)

    def _mirror(self, view: StridedView) -> tuple[np.ndarray, np.ndarray, Span]:
        """Room on the host for the bytes that a view spans, its window on them, and their home."""
        (shape, strides), (block, first) = self.value(view[1:3]), self.span(view)
        strides = [stride * view.dtype.itemsize for stride in strides]
        reaches = [(size - 1) * stride for size, stride in zip(shape, strides)]
        before, nbytes = -sum(r for r in reaches if r < 0), sum(map(abs, reaches))
        room = allocate((nbytes + view.dtype.itemsize,), np.dtype(np.uint8))
        return (
            room,
            np.ndarray(shape, view.dtype, room, before, strides),
            Span(block, first - before),
        )

    def fetch(self, view: StridedView) -> np.ndarray:
        """A copy on the host, once all earlier work is done."""
        if 0 in (shape := self.value(view.shape)):
            return np.empty(shape, view.dtype)
        room, window, home = self._mirror(view)
        self.runtime.read(room, *home)
        return window

    def deposit(self, view: StridedView, data: np.ndarray) -> None:
        if data.size:
            room, window, home = self._mirror(view)
            if room.nbytes != window.nbytes:
                self.runtime.read(room, *home)
            window[...] = data
            self.runtime.write(home.block, room, home.offset)

    def reference(self, node: Node, operands: Iterable[np.ndarray]) -> list[np.ndarray]:
        types = [Type(var.dtype, self.value(var.shape)) for var in node.outputs]
        params = specialize_params(node.params, self.sizes) if self.sizes else node.params
        with level(None):
            return run_reference(node.primitive, list(operands), params, types)

    def _region(self, view: StridedView) -> Region:
        length = math.prod(self.value(view.shape))
        return Region(self.runtime.address(self.span(view)), view.dtype, length)

    def run_on_host(self, call: Call) -> None:
        if (direct := call.direct) and direct.reaches(self.runtime.name):
            with self.runtime.active():
                self.runtime.synchronize()  # The routine knows nothing of the device's queue.
                direct.run(*map(self._region, call.operands + call.results), **call.node.params)
            return
        results = self.reference(call.node, map(self.fetch, call.operands))
        for view, data in zip(call.results, results):
            self.deposit(view, data)
