"""The `guard_pages` setting: each buffer ends at a page that cannot be touched.

A kernel that reads or writes past an end stops the process at once. It is for testing kernels.
"""

import math
import mmap
from typing import Any

import numpy as np

from rabbet.backends.cpu.runtime.program import Program
from rabbet.base import dtypes, system
from rabbet.base.dtypes import DType
from rabbet.base.memory import allocate
from rabbet.base.sizes import ceil_div, substitute
from rabbet.graph.values import Type


def guarded(shape: tuple[int, ...], dtype: DType) -> np.ndarray:
    """An array between two forbidden pages, which ends where the second begins."""
    nbytes, page = math.prod(shape) * dtype.itemsize, mmap.PAGESIZE
    end = (ceil_div(nbytes, page) + 1) * page
    memory = np.frombuffer(mmap.mmap(-1, end + page), np.uint8)
    memory[page:end] = 0xFF  # NaN, so that what is read before it is written shows
    for start in (0, end):
        system.forbid(memory.ctypes.data + start, page)
    return np.ndarray(shape, dtype, memory, end - nbytes)


def _copy(data: np.ndarray) -> np.ndarray:
    result = guarded(data.shape, data.dtype)
    result[...] = data
    return result


class GuardedProgram(Program):
    def run(self, inputs: tuple[Any, ...], sizes: tuple[int, ...]) -> list[Any]:
        header, nbytes, makers = self.prepared(sizes)
        values = dict(zip(self.size_names, sizes))
        results = [allocate(shape, dtype) for _, shape, dtype in makers]
        extras = [
            guarded(substitute(x.shape, values), x.dtype) if isinstance(x, Type) else _copy(x)
            for x in self.extras
        ]
        made = [guarded(result.shape, result.dtype) for result in results]
        items = (self.handle, header, guarded((nbytes,), dtypes.uint8), *map(_copy, inputs), *made)
        self.enter((*items, *extras))
        real: Any = (None, None, None, *inputs, *results)
        for n in self.order:
            real[n][...] = items[n]
        return [real[n] for n in self.order]
