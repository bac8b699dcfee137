"""Choosing a method and its blocks, from a rough count of cycles."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

from rabbet.backends.cpu.convolution.direct import Direct, Narrow
from rabbet.backends.cpu.convolution.geometry import FEW_CHANNELS, Problem
from rabbet.backends.cpu.convolution.method import Method
from rabbet.backends.cpu.convolution.winograd import Winograd, tile_shapes
from rabbet.backends.cpu.gemm.formats import Format
from rabbet.backends.cpu.gemm.microkernel import MOST_ROWS, Tile, most_rows
from rabbet.base import dtypes
from rabbet.base.machine import WORTH_SHARING
from rabbet.base.sizes import ceil_div, product

_LAST_CACHE = 8 << 20  # a core's likely share
_LARGEST_BOX = 4096  # pixels
_STREAMING = 1  # cycles for an element of prepacked filters, which partly hide behind arithmetic
# Chosen, not measured. These are in cycles:
_STARTING = 300  # a box
_ROW, _PLANAR_ROW = 40, 12  # a run of consecutive memory; with planes, one for each channel
_NEAREST, _SECOND, _THIRD, _MEMORY = 1.5, 2.5, 4, 10  # a vector stored and loaded; the last two add
_PACKING = 3  # a vector of filters
# The shares of the wait for filters, and for their gradient's sums, that arithmetic does not hide.
_EXPOSED, _EXPOSED_SUMS = 0.4, 0.5

Maker = Callable[[Problem, tuple[int, ...], int, int], Method]


class Partition(NamedTuple):
    method: Method
    panels: int  # that a task takes
    splits: int  # of the boxes, in the filters' gradient: each has sums of its own
    shared: bool  # between threads


def _vectors(problem: Problem) -> int:
    """The width of a panel."""
    if problem.depthwise and problem.planar_source:
        return 1  # no load is shared between columns, and the transposed patch stays small
    count, target = ceil_div(problem.outputs, problem.lanes), problem.target

    def cycles(vectors: int) -> float:
        rows = min(MOST_ROWS, most_rows(target, vectors))
        return ceil_div(count, vectors) * Tile(rows, vectors).cycles / rows

    return min(range(1, min(count, target.registers // 5) + 1), key=cycles)


@cache
def _parts(size: int, unit: int, most: int = _LARGEST_BOX) -> list[int]:
    """Lengths of equal parts that cover `size`, each some third less than the one before."""
    units, found = ceil_div(size, unit), set()
    length = min(units, max(1, most // unit))
    while length:
        found.add(ceil_div(units, ceil_div(units, length)) * unit)
        length = min(length - 1, length * 3 // 4)
    return sorted(found)


def _boxes(problem: Problem, tile: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """Boxes that are no longer on any axis than on the next, unless they span that."""
    images, *space = problem.shape
    units = list(map(math.lcm, problem.unit, tile))
    for box in itertools.product(*map(_parts, space, units)):
        spans = [length >= size for length, size in zip(box, space)]
        if all(spans):
            yield from ((n, *box) for n in _parts(images, 1, _LARGEST_BOX // product(box)))
        elif product(box) <= max(_LARGEST_BOX, product(units)):
            steps = zip(box, units, box[1:], spans[1:])
            if all(whole or length <= max(unit, after) for length, unit, after, whole in steps):
                yield (1, *box)


def _move_cycles(problem: Problem, elements: int) -> float:
    """Storing a vector and loading it again, among so many elements."""
    nbytes, room = elements * problem.dtype.itemsize, problem.target.cache_bytes
    if nbytes <= problem.target.first_cache:
        return _NEAREST
    past_second, past_third = (max(0, 1 - size / nbytes) for size in (0.6 * room, _LAST_CACHE))
    return _SECOND + _THIRD * past_second + _MEMORY * past_third


def _row_cycles(shape: tuple[int, ...], channels: int, planar: bool) -> int:
    """Each run of consecutive memory that a copy starts costs a miss or two."""
    return product(shape[:-1]) * (_PLANAR_ROW * channels if planar else _ROW)


def _options(method: Method, threads: int, gradient: bool) -> Iterator[tuple[float, Partition]]:
    problem, lanes = method.problem, method.lanes
    boxes = product(map(ceil_div, problem.shape, method.box))
    panels = ceil_div(problem.outputs, method.width)
    copies = problem.groups * ceil_div(problem.inputs, method.depth)
    work = method.work(gradient)
    memory = work.memory + method.patch_size + method.pixels * method.width
    filters = method.filter_size / lanes
    start = _STARTING + _row_cycles(method.extents, method.channels, problem.planar_source)
    arithmetic = method.cycles(work) + _row_cycles(
        method.box, min(method.width, problem.outputs), problem.planar_results
    )
    for taken in [1] if problem.depthwise else _parts(panels, 1):
        held = method.filter_size * (taken if gradient else panels)
        move = _move_cycles(problem, memory + min(held, problem.target.cache_bytes // 16))
        fetch = _move_cycles(problem, memory + held) - _NEAREST
        once = start + (work.prepared + 1.5 * method.patch_size / lanes) * move
        each = arithmetic + (work.moved + method.pixels * method.vectors) * move
        box = once + taken * (each + filters * fetch * (_EXPOSED_SUMS if gradient else _EXPOSED))
        blocks = copies * ceil_div(panels, taken)
        for abreast in {1, threads}:
            splits = min(boxes, abreast // math.gcd(abreast, blocks)) if gradient else boxes
            cycles = ceil_div(blocks * splits, abreast) * ceil_div(boxes, splits) * box
            # Filters or sums pass between kernels, unless one task has them to itself.
            sets = splits if gradient else 1
            size = method.filter_size * (copies * panels * sets if splits > 1 else taken)
            packing = copies * panels * sets * filters * (_PACKING + _move_cycles(problem, size))
            if problem.prepacked:
                # Threads that have different boxes each read the same filters.
                read = copies * panels * filters / ceil_div(abreast, boxes)
                cycles, packing = math.hypot(cycles, read * _STREAMING * lanes), 0
            cycles += packing / abreast + (WORTH_SHARING + box / 8) * (abreast > 1)
            yield cycles, Partition(method, taken, splits, abreast > 1)


@cache
def best_plan(
    problem: Problem, threads: int, gradient: bool, winograd: bool, narrow: Format | None = None
) -> Partition:
    """For the results or, with `gradient`, for the filters' gradient.

    `narrow` has a dot-product instruction for the operands. Winograd's method in float32 may still
    beat that, since what it multiplies would not be exact in bfloat16.
    """
    exact, methods = problem.dtype in dtypes.INTEGER, list[Method]()
    if narrow:
        methods += _methods(problem.narrowed(narrow, gradient), gradient, False)
    if not (narrow and exact):
        methods += _methods(problem, gradient, winograd and not exact)
    options = (option for method in methods for option in _options(method, threads, gradient))
    return min(options, key=lambda option: option[0])[1]


def _methods(problem: Problem, gradient: bool, winograd: bool) -> Iterator[Method]:
    makers: list[tuple[Maker, tuple[int, ...]]] = [(Direct, (1,) * len(problem.axes))]
    if Narrow.suits(problem):
        makers.append((Narrow, makers[0][1]))
    if winograd and min(problem.inputs, problem.outputs) >= FEW_CHANNELS:
        makers += [(partial(Winograd, tile), tile) for tile in tile_shapes(problem)]
    depths, vectors = {problem.inputs}, _vectors(problem)
    if gradient:
        parts = [ceil_div(problem.inputs, most) for most in (32, 64, 128)]
        lanes = problem.lanes
        depths |= {ceil_div(problem.inputs, n * lanes) * lanes for n in parts if n > 1}
    return (
        make(problem, box, depth, vectors)
        for make, tile in makers
        for box in _boxes(problem, tile)
        for depth in sorted(depths)
    )
