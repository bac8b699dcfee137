"""Loaded machine code, and the memory that a call of it needs."""

import functools
import math
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rabbet.backends.cpu.runtime import frame, native
from rabbet.backends.cpu.runtime.entry import Runtime
from rabbet.backends.cpu.runtime.host import Handler, dispatcher
from rabbet.backends.protocol import Prologue
from rabbet.base import dtypes
from rabbet.base.dtypes import DType
from rabbet.base.memory import WORTH_ALIGNING, WORTH_RECYCLING, allocate, recycled
from rabbet.base.native import c_array
from rabbet.base.sizes import Dim, substitute
from rabbet.graph.nodes import Graph
from rabbet.graph.prologues import Kept, weights_of
from rabbet.graph.values import Type, Var
from rabbet.schedule.arena import aligned

# Workspaces that no call is using. All programs share them, so that one thread needs only one.
_idle: list[np.ndarray] = []
_PAGE, _HUGE_PAGE = 4096, 2 << 20


class Image(NamedTuple):
    """A compiled program. A call passes it the workspace, its inputs, its prologue's results, its
    new outputs, and then `extras`: constants as arrays, and as types the temporaries that guard
    pages keep apart.
    """

    code: bytes
    names: tuple[str, ...]
    handlers: Sequence[Handler]
    extras: Sequence[np.ndarray | Type]
    nbytes: Dim  # of the arena
    scratch_bytes: Dim  # for each thread
    unlocks: bool  # it runs long enough to be worth releasing the GIL for
    prologue: "Image | None" = None
    kept: Sequence[Kept] = ()


def _workspace(nbytes: int) -> np.ndarray:
    """A large one starts on a huge page. NumPy asks for those, which spare the TLB."""
    if not _HUGE_PAGE // 4 < nbytes < 2**62:
        return allocate((nbytes,), dtypes.uint8)
    memory = allocate((nbytes + 2 * _HUGE_PAGE,), dtypes.uint8)
    return memory[-memory.ctypes.data % _HUGE_PAGE :][:nbytes]


def _maker(shape: tuple[int, ...], dtype: DType) -> tuple[Any, ...]:
    size = math.prod(shape) * dtype.itemsize
    large = recycled if size in WORTH_RECYCLING else allocate
    return np.empty if 0 < size < WORTH_ALIGNING else large, shape, dtype


def _picker(positions: list[int]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """Gives the items at some positions, for less than a comprehension costs."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def _release(needs: list[int]) -> None:
    _idle[:] = [space for space in _idle if space.size > 2 * max(needs, default=0)]


class Program:
    def __init__(
        self,
        image: Image,
        graph: Graph,
        reusable: Mapping[int, int],
        threads: int,
        runtime: Runtime,
    ) -> None:
        self.in_place, self.size_names = dict(reusable), image.names
        self.prologue: Prologue | None = None
        if image.prologue:
            weights, kept = weights_of(image.kept), tuple([Var(each.type) for each in image.kept])
            outline = Graph(tuple([graph.inputs[n] for n in weights]), (), kept)
            first = type(self)(image.prologue, outline, {}, threads, runtime)
            self.prologue = Prologue(first.run, weights, image.kept)
            graph = Graph(graph.inputs + kept, (), graph.outputs)
        library = native.load(image.code, "rabbet_main", **runtime.symbols)
        fresh = [var.type for n, var in enumerate(graph.outputs) if n not in reusable]
        words = frame.ARRAYS + 1 + len(graph.inputs) + len(fresh) + len(image.extras)
        needs: list[int] = []
        weakref.finalize(self, _release, needs).atexit = False

        @functools.lru_cache(256)
        def prepared(sizes: tuple[int, ...]) -> tuple[Any, ...]:
            values = dict(zip(image.names, sizes))
            arena, scratch = substitute((image.nbytes, image.scratch_bytes), values)
            start = aligned(8 * words)
            # A page apart, so that no thread's prefetcher takes lines from the next one.
            stride = aligned(scratch) + _PAGE
            total: Any = start + aligned(arena) + threads * stride
            shapes = [substitute(type.shape, values) for type in fresh]
            if total >= 2**63:
                for shape, type in zip([*shapes, (total,)], [*fresh, Type(dtypes.uint8, ())]):
                    allocate(shape, type.dtype)
            needs[:] = [max([total, *needs])]
            fields = library["rabbet_main"], runtime.pool(threads), image.unlocks, start
            header = c_array(
                [*fields, total - threads * stride, stride, *sizes], dtypes.int64, "size"
            )
            makers = [_maker(shape, type.dtype) for shape, type in zip(shapes, fresh)]
            return header, total, makers

        count = iter(range(len(graph.inputs), len(graph.inputs) + len(fresh)))
        order = [
            3 + (reusable[n] if n in reusable else next(count)) for n in range(len(graph.outputs))
        ]
        self.prepared, self.order, self.handle = prepared, order, dispatcher(image.handlers)
        self.results_in = _picker(order)
        self.enter, self.extras = runtime.enter, tuple(image.extras)

    def run(self, inputs: tuple[Any, ...], sizes: tuple[int, ...]) -> list[Any]:
        global _idle
        header, nbytes, makers = self.prepared(sizes)
        made = []
        for make, shape, dtype in makers:  # A comprehension would cost one more call.
            made.append(make(shape, dtype))
        try:
            space = _idle.pop()
        except IndexError:
            space = header
        if space.size < nbytes:
            del space
            space = _workspace(nbytes)
        items = (self.handle, header, space, *inputs, *made, *self.extras)
        if not self.in_place:
            self.enter(items)
            _idle.append(space)
            return made
        results = [*self.results_in(items)]
        # Python handles a signal after each call, but not after unpacking. Once the program has
        # written to its inputs, nothing may raise before the caller has the results.
        [_] = map(self.enter, (items,))
        _idle += (space,)
        return results
