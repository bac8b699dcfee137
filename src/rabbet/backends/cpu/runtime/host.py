"""What a running program asks of Python: a primitive's reference, or an error."""

import ctypes
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from rabbet.base.sizes import names_in, substitute
from rabbet.graph.builder import level, run_reference
from rabbet.graph.interpreter import specialize_params
from rabbet.graph.nodes import Node, Region
from rabbet.graph.values import Type
from rabbet.primitives.checks import require, unmet
from rabbet.primitives.indexing import out_of_range
from rabbet.schedule.buffers import Storage, StridedView
from rabbet.schedule.steps import Call


class Handler(Protocol):
    def __call__(self, address: int) -> None:
        """Act on the arguments that begin at this address."""


def _words(address: int, count: int) -> list[int]:
    return list((ctypes.c_int64 * count).from_address(address))


def dispatcher(handlers: Sequence[Handler]) -> Callable[[int], None]:
    def handle(address: int) -> None:
        with level(None):
            handlers[_words(address, 1)[0] - 1](address + 8)

    return handle


class Failure(NamedTuple):
    """A check's error, from the value at fault and the size that it was checked against."""

    of_index: bool
    message: str
    unsigned: bool
    of_sizes: bool = False

    @staticmethod
    def of(node: Node) -> "Failure":
        unsigned, of_sizes = node.inputs[0].dtype.kind == "u", node.params.get("of_sizes", False)
        return Failure(node.primitive is not require, node.params["message"], unsigned, of_sizes)

    def __call__(self, address: int) -> None:
        if self.of_index:
            index, size = _words(address, 2)
            raise out_of_range(index % 2**64 if self.unsigned else index, size, self.message)
        raise unmet(self.message, self.of_sizes)


class Windows:
    """A handler that is given views as NumPy arrays, with the values of the names in play."""

    def __init__(self, views: Iterable[StridedView], nodes: Iterable[Node], act: Any) -> None:
        self.views, self.act = list(views), act
        sizes = [view[1:] for view in self.views]
        for node in nodes:
            sizes += [tuple(node.params.values()), *[var.shape for var in node.outputs]]
        self.names = sorted(names_in(tuple(sizes)))
        self.arguments: list[str | Storage] = [*self.names, *[p.storage for p in self.views]]

    def __call__(self, address: int) -> None:
        words = _words(address, len(self.arguments))
        sizes = dict(zip(self.names, words))
        starts = words[len(self.names) :]
        self.act([_window(view, start, sizes) for view, start in zip(self.views, starts)], sizes)


def _window(view: StridedView, start: int, sizes: dict[str, int]) -> np.ndarray:
    shape, strides, offset = substitute(view[1:], sizes)
    if 0 in shape:
        return np.empty(shape, view.dtype)
    item = view.dtype.itemsize
    end = offset + 1 + sum((n - 1) * stride for n, stride in zip(shape, strides) if stride > 0)
    memory = (ctypes.c_char * (end * item)).from_address(start)
    return np.ndarray(shape, view.dtype, memory, offset * item, [s * item for s in strides])


def _regions(views: list[StridedView], names: list[str], *words: int) -> list[Region]:
    sizes, regions = dict(zip(names, words)), []
    for view, start in zip(views, words[len(names) :]):
        shape, _, offset = substitute(view[1:], sizes)
        regions.append(Region(start + offset * view.dtype.itemsize, view.dtype, math.prod(shape)))
    return regions


class HostCall(Windows):
    def __init__(self, call: Call) -> None:
        super().__init__(call.operands + call.results, [call.node], self._run)
        self.node, self.direct = call.node, call.direct
        self._regions = functools.lru_cache(8)(functools.partial(_regions, self.views, self.names))

    def __call__(self, address: int) -> None:
        if self.direct is None:
            return super().__call__(address)
        self.direct.run(*self._regions(*_words(address, len(self.arguments))), **self.node.params)

    def _run(self, arrays: list[np.ndarray], sizes: dict[str, int]) -> None:
        node, count = self.node, len(self.node.inputs)
        operands, results = arrays[:count], arrays[count:]
        params = specialize_params(node.params, sizes) if sizes else node.params
        types = [Type(result.dtype, result.shape) for result in results]
        for result, value in zip(results, run_reference(node.primitive, operands, params, types)):
            result[...] = value
