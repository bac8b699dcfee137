"""Uploads that do not wait for the device.

Data is copied into a ring of pinned buffers, from which the device fetches it when it can. A large
piece crosses the bus on a copy stream, beside the kernels of earlier calls. Those may still be
using its target, so it lands in a buffer of the ring's, and moves on in the kernels' order.
"""

import ctypes
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rabbet.backends.cuda.calls import call, new_event, new_stream

_BUFFERS, _BUFFER_BYTES = 16, 2 << 20
_LARGE = 256 << 10  # bytes that keep the bus busy for about ten microseconds


@dataclass
class _Buffer:
    pinned: int
    free: Any  # the event that follows its last use
    landing: int | None = None


class Uploads:
    """`reserve` gives device memory, or None. The caller holds the device."""

    def __init__(self, stream: Any, reserve: Callable[[int], int | None]) -> None:
        self._stream, self._reserve = stream, reserve
        self._copy_stream, self._landed = new_stream(), new_event()
        self._ring: dict[int, _Buffer] = {}
        self._turns = itertools.cycle(range(_BUFFERS))

    def write(self, address: int, data: np.ndarray) -> None:
        source = data.ctypes.data
        for start in range(0, data.nbytes, _BUFFER_BYTES):
            nbytes, buffer = min(_BUFFER_BYTES, data.nbytes - start), self._next()
            ctypes.memmove(buffer.pinned, source + start, nbytes)
            try:
                self._send(address + start, buffer, nbytes)
            finally:
                call("cuEventRecord", buffer.free, self._stream)

    def _next(self) -> _Buffer:
        number = next(self._turns)
        if number in self._ring:
            call("cuEventSynchronize", self._ring[number].free)
        else:
            self._ring[number] = _Buffer(int(call("cuMemAllocHost", _BUFFER_BYTES)), new_event())
        return self._ring[number]

    def _send(self, address: int, buffer: _Buffer, nbytes: int) -> None:
        if nbytes >= _LARGE and buffer.landing is None:
            buffer.landing = self._reserve(_BUFFER_BYTES)
        if nbytes < _LARGE or buffer.landing is None:
            call("cuMemcpyHtoDAsync", address, buffer.pinned, nbytes, self._stream)
            return
        call("cuMemcpyHtoDAsync", buffer.landing, buffer.pinned, nbytes, self._copy_stream)
        call("cuEventRecord", self._landed, self._copy_stream)
        call("cuStreamWaitEvent", self._stream, self._landed, 0)
        call("cuMemcpyDtoDAsync", address, buffer.landing, nbytes, self._stream)
