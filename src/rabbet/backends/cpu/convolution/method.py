"""What the ways of multiplying a patch by filters have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

from rabbet.backends.cpu.convolution.geometry import Problem
from rabbet.backends.cpu.kernel import Kernel
from rabbet.backends.cpu.target import Target
from rabbet.backends.cpu.tiles import Tile, step_cycles
from rabbet.base.sizes import Dim, ceil_div, dense_strides, product
from rabbet.kernels.ir import Reg

LINE = 64  # bytes
Load = Callable[[Dim], Reg]
Store = Callable[[Dim, Reg], None]


@contextmanager
def loops(k: Kernel, counts: Sequence[Dim]) -> Iterator[list[Any]]:
    with ExitStack() as stack:
        yield [stack.enter_context(k.loop(count)) for count in counts]


def digits(k: Kernel, number: Dim, counts: Sequence[Dim]) -> list[Any]:
    """The index that is `number` in row-major order."""
    index: list[Dim] = []
    for count in reversed(counts[1:]):
        index.append(number % count)
        number = number // count
    index = [number, *reversed(index)]
    return [0 if n == 1 else k.name(k.index(i), n - 1) for i, n in zip(index, counts)]


def dot(index: Sequence[Any], strides: Sequence[Any]) -> Any:
    return sum(i * stride for i, stride in zip(index, strides))


def most_rows(target: Target, vectors: int) -> int:
    return (target.registers - 1 - (target.registers > 16)) // vectors - 1


@cache
def strips(count: int, most: int) -> tuple[tuple[int, int], ...]:
    """The fewest strips, nearly equal, that cover `count` rows: (how many, their height)."""
    number = ceil_div(count, most)
    height, taller = divmod(count, number)
    return tuple(pair for pair in ((taller, height + 1), (number - taller, height)) if pair[0])


class Method(ABC):
    """Code for one box of results, `depth` input channels and one panel of output channels.

    The patch, the results and the filters are in scratch memory. Results are (*box, width), and a
    panel's filters, like the sums that become their gradient, (points, depth, width).
    """

    points: int
    rows: int  # of the register tile, at most

    def __init__(self, problem: Problem, box: tuple[int, ...], depth: int, vectors: int) -> None:
        self.problem, self.box, self.depth, self.vectors = problem, box, depth, vectors
        self.dtype, self.lanes, self.itemsize = problem.dtype, problem.lanes, problem.dtype.itemsize
        self.width = vectors * self.lanes
        self.channels = self.width if problem.depthwise else depth  # of the patch
        self.extents = (box[0], *(axis.extent(n) for axis, n in zip(problem.axes, box[1:])))
        self.pixels: int = product(box)
        # The patch's strides: for images, each spatial axis, and channels.
        if problem.planar:
            padded = (box[0], depth, *self.extents[1:-1], self.whole(self.extents[-1]))
            image, channel, *space = dense_strides(padded)
            self.strides: Any = (image, *space, channel)
        else:
            self.strides = dense_strides((*self.extents, self.pitch(self.channels)))
        self.patch_size: int = box[0] * self.strides[0]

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
        return self.points * self.depth * self.width

    def memory(self, k: Kernel, elements: int) -> Reg:
        return k.scratch(elements * self.itemsize)

    def at(self, k: Kernel, pointer: Reg, elements: Dim) -> Reg:
        return k.offset(pointer, elements * self.itemsize)

    def product_cycles(self, rows: int, steps: float) -> float:
        """Roughly what `multiply` takes."""
        return sum(
            count * (steps * step_cycles(height, self.vectors) / 2 + height * self.vectors + 10)
            for count, height in strips(rows, self.rows)
        )

    def multiply(
        self,
        k: Kernel,
        shape: tuple[int, Dim],
        a: Callable[[Dim, Dim], list[Reg]],
        b: Reg,
        c: Callable[[Dim], Reg],
        adds: Reg | None = None,
        ahead: int = 0,
    ) -> None:
        """C = A B, or C += A B where `adds`, for an A of this shape and a dense B of `width`.

        `a(row, step)` loads A's factor for each vector, and `c(row)` points into C. Meanwhile the B
        that lies `ahead` elements further on is fetched.
        """
        (rows, steps), top, done = shape, 0, 0
        heights, lanes = strips(rows, self.rows), self.lanes
        lines = ceil_div(self.width * self.itemsize, LINE * ceil_div(rows, self.rows))
        for count, height in heights:
            with k.loop(count) as strip:
                first, tile = top + strip * height, Tile(k, self.dtype, height, self.vectors, lanes)
                with k.loop(steps) as step:
                    for line in range(lines if ahead else 0):
                        due = ((done + strip) * steps + step) * lines + line
                        k.emit("prefetch", (self.at(k, b, ahead), k.index(due * LINE)), None, 2)
                    columns = [
                        k.load(b, step * self.width + n * lanes, self.dtype, lanes)
                        for n in range(self.vectors)
                    ]
                    for row, sums in enumerate(tile.sums):
                        for total, factor, column in zip(sums, a(first + row, step), columns):
                            k.set(total, k.fma(factor, column, k.get(total)))
                cells = [
                    (c(first + row), n * lanes, total)
                    for row, sums in enumerate(tile.sums)
                    for n, total in enumerate(sums)
                ]
                if adds is not None:
                    # Adding last makes long sums two-level, and so more accurate.
                    with k.when(adds):
                        for pointer, index, total in cells:
                            k.set(total, k.get(total) + k.load(pointer, index, self.dtype, lanes))
                for pointer, index, total in cells:
                    k.store(pointer, index, k.get(total))
            top, done = top + count * height, done + count

    @abstractmethod
    def cycles(self, gradient: bool) -> tuple[float, float, float, int]:
        """The vectors that `prepare` moves; for each panel, the cycles of arithmetic and the
        vectors moved; and the elements of scratch memory that all this takes.
        """

    @abstractmethod
    def prepare(self, k: Kernel, patch: Reg) -> Reg:
        """The patch in the form that all panels share."""

    @abstractmethod
    def apply(self, k: Kernel, source: Reg, filters: Reg, results: Reg, far: bool) -> None:
        """Compute a panel's results. Filters that are `far` are not in the cache."""

    @abstractmethod
    def accumulate(self, k: Kernel, source: Reg, results: Reg, sums: Reg, adds: Reg | None) -> None:
        """Compute the gradient of a panel's filters from that of its results."""

    @abstractmethod
    def to_points(self, k: Kernel, load: Load, store: Store) -> None:
        """Make a vector of filters from its taps."""

    @abstractmethod
    def to_taps(self, k: Kernel, load: Load, store: Store) -> None:
        """The transpose of `to_points`."""
