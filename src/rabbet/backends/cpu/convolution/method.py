"""What the ways of multiplying a patch by filters have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from rabbet.backends.cpu.codegen.kernel import Kernel
from rabbet.backends.cpu.convolution.geometry import Problem
from rabbet.backends.cpu.convolution.products import Matrix
from rabbet.backends.cpu.convolution.streams import LINE, Streams
from rabbet.backends.cpu.gemm.packing import packer
from rabbet.base.sizes import Dim, ceil_div, dense_strides, product
from rabbet.kernels.builder import Builder
from rabbet.kernels.ir import Reg

Load = Callable[[Dim], Reg]
Store = Callable[[Dim, Reg], None]


@contextmanager
def loops(k: Builder, counts: Sequence[Dim]) -> Iterator[list[Any]]:
    with ExitStack() as stack:
        yield [stack.enter_context(k.loop(count)) for count in counts]


def dot(index: Sequence[Any], strides: Sequence[Any]) -> Any:
    return sum(i * stride for i, stride in zip(index, strides))


class Method(ABC):
    """Code for one box of results, `depth` input channels and one panel of output channels.

    The patch, the results and the filters are in scratch memory. Results are (*box, width), and a
    panel's filters, like the sums that become their gradient, (points, depth, width).
    """

    points: int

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

    def transpose(
        self, k: Kernel, source: Reg, stride: Dim, shape: tuple[Dim, Dim], target: Reg, width: int
    ) -> None:
        """Copy a matrix of this shape, whose columns lie `stride` apart, to rows of `width`.

        Both of its sizes are rounded up to whole vectors in the target.
        """
        function = packer(self.problem.target, self.dtype, "columns")
        k.call(function, source, 1, stride, *shape, target, width, 0)

    def at(self, k: Kernel, pointer: Reg, elements: Dim) -> Reg:
        return k.offset(pointer, elements * self.itemsize)

    def filter_index(self, k: Kernel, point: Dim, channel: Dim, column: Dim) -> Dim | Reg:
        """Where a panel has a vector of output channels."""
        return point * self.plane + channel * self.width + column

    def vector_rows(self, start: Reg, by_row: int | Reg, by_step: int | Reg) -> Matrix:
        return Matrix(start, by_row, by_step, self.lanes, self.lanes)

    @abstractmethod
    def cycles(self, gradient: bool) -> tuple[float, float, float, int]:
        """The vectors that `prepare` moves; for each panel, the cycles of arithmetic and the
        vectors moved; and the elements of scratch memory that all this takes.
        """

    @abstractmethod
    def prepare(self, k: Kernel, patch: Reg) -> Reg:
        """The patch in the form that all panels share."""

    @abstractmethod
    def apply(
        self, k: Kernel, source: Reg, filters: Reg, results: Reg, far: bool, streams: Streams
    ) -> None:
        """Compute a panel's results. Filters that are `far` are not in the cache."""

    @abstractmethod
    def accumulate(
        self, k: Kernel, source: Reg, results: Reg, sums: Reg, adds: Dim | None, streams: Streams
    ) -> None:
        """Compute the gradient of a panel's filters from that of its results."""

    @abstractmethod
    def to_points(self, k: Kernel, load: Load, store: Store) -> None:
        """Make a vector of filters from its taps."""

    @abstractmethod
    def to_taps(self, k: Kernel, load: Load, store: Store) -> None:
        """The transpose of `to_points`."""
