"""What the ways of multiplying a patch by filters have in common."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, NamedTuple

from rabbet.backends.cpu.codegen.kernel import Kernel
from rabbet.backends.cpu.convolution.geometry import Problem
from rabbet.backends.cpu.gemm.microkernel import MicroKernel, Tile
from rabbet.backends.cpu.gemm.prefetch import LINE, PERIOD, PrefetchQueue, Stream
from rabbet.base.sizes import Dim, ceil_div, dense_strides, estimate, least, product
from rabbet.kernels.builder import Builder
from rabbet.kernels.ir import Reg

_LONGEST_CALL = 1 << 22  # rows times steps, since Ctrl-C is seen only between calls

Load = Callable[[Dim], Reg]
Store = Callable[[Dim, Reg], None]


@contextmanager
def loops(k: Builder, counts: Sequence[Dim]) -> Iterator[list[Any]]:
    with ExitStack() as stack:
        yield [stack.enter_context(k.loop(count)) for count in counts]


def dot(index: Sequence[Any], strides: Sequence[Any]) -> Any:
    return sum(i * stride for i, stride in zip(index, strides))


@cache
def _strips(rows: int, most: int) -> tuple[tuple[int, int], ...]:
    """The fewest strips, nearly equal, that cover the rows: (how many, their height)."""
    number = ceil_div(rows, most)
    height, taller = divmod(rows, number)
    return tuple(pair for pair in ((taller, height + 1), (number - taller, height)) if pair[0])


class Work(NamedTuple):
    """What a method does for one box."""

    products: int  # for each panel, of an A with so many rows and steps
    rows: int
    steps: float
    prepared: float  # vectors that `prepare` moves
    moved: float  # vectors that are moved for each panel
    memory: int  # elements of scratch


class Operands(NamedTuple):
    """Where a box's data is for one panel. In the filters' gradient two of them are gradients."""

    source: Reg  # as `prepare` gave it
    filters: Reg
    results: Reg
    queue: PrefetchQueue | None


class Method(ABC):
    """Code for one box of results, `depth` input channels and one panel of output channels.

    The patch, the results and the filters are in scratch memory. Results are (*box, width), and a
    panel's filters, like the sums that become their gradient, (points, depth, width).
    """

    points: int
    tile: Tile  # the micro-kernel's, at its tallest

    def __init__(self, problem: Problem, box: tuple[int, ...], depth: int, vectors: int) -> None:
        self.problem, self.box, self.depth, self.vectors = problem, box, depth, vectors
        self.dtype, self.lanes, self.itemsize = problem.dtype, problem.lanes, problem.dtype.itemsize
        self.width = vectors * self.lanes
        self.channels = self.width if problem.depthwise else depth  # of the patch
        self.extents = (box[0], *(axis.extent(n) for axis, n in zip(problem.axes, box[1:])))
        self.pixels: int = product(box)
        # The patch's strides: for images, each spatial axis, and channels.
        if problem.planar:
            channel, *others = dense_strides((depth, *self.extents))
            self.strides: Any = (*others, channel)
        else:
            self.strides = dense_strides((*self.extents, self.pitch(self.channels)))
        self.patch_size: int = product(self.extents) * (
            depth if problem.planar else self.strides[-2]
        )
        self.plane = depth * self.width  # from one point's filters to the next

    def whole(self, count: int) -> int:
        return ceil_div(count, self.lanes) * self.lanes

    def pitch(self, count: int) -> int:
        """Room for `count` elements, such that rows of it do not crowd a few sets of the cache."""
        count = self.whole(count)
        return count + LINE // self.itemsize * (count * self.itemsize % (8 * LINE) == 0)

    @property
    def cells(self) -> Any:
        """The results' strides."""
        return dense_strides((*self.box, self.width))[:-1]

    @property
    def filter_size(self) -> int:
        return self.points * self.plane

    def memory(self, k: Kernel, elements: int) -> Reg:
        return k.scratch(elements * self.itemsize)

    def at(self, k: Kernel, pointer: Reg, elements: Dim) -> Reg:
        return k.offset(pointer, elements * self.itemsize)

    def filter_index(self, k: Kernel, point: Dim, channel: Dim, column: Dim) -> Dim | Reg:
        """Where a panel has a vector of output channels."""
        return point * self.plane + channel * self.width + column

    def multiply(self, k: Kernel, rows: int, call: MicroKernel, next_b: Reg | None = None) -> None:
        """Call the micro-kernel for so many rows, in strips that are no taller than its tile."""
        (tallest, vectors), top = call.tile, 0
        calls, stream = max(1, rows * estimate(call.steps) // _LONGEST_CALL), None
        if next_b is not None:
            row_bytes = vectors * k.target.vector_bytes
            stream = Stream.of(next_b, row_bytes, call.steps, ceil_div(rows, tallest))
        for count, height in _strips(rows, tallest):
            end, length = top + count * height, max(1, rows // calls // height) * height
            call = call._replace(
                tile=Tile(height, vectors), next_b=stream, dot=self.problem.format.dot
            )
            with k.loop(end, top, length) as first:
                call._replace(top=first, bottom=least(first + length, end)).call(k)
            top, stream = end, stream and stream.after(k, count * call.steps)

    def cycles(self, work: Work) -> float:
        """Of a panel's arithmetic."""
        vectors = self.tile.vectors
        return work.products * sum(
            count * (work.steps * Tile(height, vectors).cycles / 2 + height * vectors + 10)
            for count, height in _strips(work.rows, self.tile.rows)
        )

    def periods(self, work: Work) -> int:
        """How often a panel's arithmetic turns to the prefetch queue."""
        return work.products * ceil_div(work.rows, self.tile.rows) * math.ceil(work.steps / PERIOD)

    @abstractmethod
    def work(self, gradient: bool) -> Work:
        """For the results or, with `gradient`, for the filters' gradient."""

    @abstractmethod
    def prepare(self, k: Kernel, patch: Reg) -> Reg:
        """The patch in the form that all panels share."""

    @abstractmethod
    def apply(self, k: Kernel, operands: Operands, far: bool) -> None:
        """Compute a panel's results. Filters that are `far` are not in the cache."""

    @abstractmethod
    def accumulate(self, k: Kernel, operands: Operands, adds: Dim) -> None:
        """Compute the gradient of a panel's filters from that of its results."""

    @abstractmethod
    def to_points(self, k: Kernel, load: Load, store: Store) -> None:
        """Make a vector of filters from its taps."""

    @abstractmethod
    def to_taps(self, k: Kernel, load: Load, store: Store) -> None:
        """The transpose of `to_points`."""
