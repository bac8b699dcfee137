"""Kernels for sparse products. Vectors run along the dense operands' rows.

    compressed rows times a matrix      each row of the result is summed in registers
    compressed rows times a vector      vectors run along the stored values instead
    any other product                   each stored value adds into a row of the result
    the sampled product                 one dot product for each stored value

Every index is clamped as it is loaded, as `primitives/sparse.py` asks.
"""

import operator
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from rabbet.backends.cpu.codegen.kernel import Job, Kernel, generator, lanes_for, runs
from rabbet.backends.cpu.gemm.prefetch import LINE
from rabbet.backends.cpu.sparse_checks import checked_matvec, is_matvec
from rabbet.base import dtypes, machine
from rabbet.base.dtypes import DType, int64, uint64
from rabbet.base.sizes import Dim, ceil_div, estimate, greatest, least
from rabbet.kernels import scalars
from rabbet.kernels.ir import Reg
from rabbet.primitives.sparse import sampled_matmul, sparse_matmul
from rabbet.schedule.buffers import StridedView
from rabbet.schedule.steps import Call

# Chosen by timing benchmarks/sparse.py.
_STRIP = 8  # vectors of a row that are held in registers at once
_AHEAD = 16  # stored values between a row's prefetch and its use
_WINDOW, _UNROLLED = 512, 8  # values that multiply a vector before they are summed; in one step
_TASKS = 8  # for each thread, so that one whose rows miss the cache can be helped
_EACH_VALUE = 4  # cycles for a stored value, beside one for each vector of its row
_VALUES_FOR_A_COPY = 2  # for each row of the result, before a thread's own copy of it pays
_MANY = 1 << 20  # a guess at a named count: a small one would leave threads idle
_add, _multiply = scalars.binary("add"), scalars.binary("multiply")  # of bools too


class _Vector(NamedTuple):
    column: Dim
    lanes: int
    mask: Reg | None


class _Pattern:
    """Reads the pattern of a matrix of `shape` in one kernel."""

    def __init__(
        self, k: Kernel, views: Sequence[StridedView], compressed: bool, shape: tuple[Dim, Dim]
    ) -> None:
        self.k, self.compressed, (self.rows, self.columns) = k, compressed, shape
        self.minor, self.major, *chosen = views
        self.chosen = chosen[0] if chosen else None
        self.count = self.minor.shape[0]
        # An empty axis has no index to clamp to, so then no value is read at all.
        self.readable = least(self.count, self.count * least(1, least(*shape)))

    def _index(self, view: StridedView, place: Dim, size: Dim, otherwise: Dim = 0) -> Dim:
        k = self.k
        index = k.load(k.at(view), place, view.dtype).convert(int64)
        inside = index.bitcast(uint64) < k.index(size).bitcast(uint64)
        return k.name(k.select(inside, index, k.index(otherwise)))

    def column(self, place: Dim) -> Dim:
        return self._index(self.minor, place, self.columns)

    def has_outside(self, start: Dim, count: Dim) -> Reg:
        """Whether one of `count` values from the place `start` has a column out of range."""
        k, dtype = self.k, self.minor.dtype
        size = self.columns if dtype == int64 else least(self.columns, 2**31)
        lanes, last = k.target.lanes(dtype), k.index(size - 1).convert(dtype)
        signs = k.variable(k.literal(0, dtype, lanes))
        for place, mask in runs(k, start, count, lanes):
            index = k.load(k.at(self.minor), place, dtype, lanes, mask)
            k.set(signs, k.get(signs) | index | (last - index))
        return k.across_lanes(k.get(signs), operator.or_) < 0

    def row(self, place: Dim) -> Dim:
        return self._index(self.major, place, self.rows)

    def span(self, row: Dim) -> tuple[Dim, Dim]:
        """Where a compressed row's values end, and where they begin."""
        last = self.major.shape[0] - 1
        if self.chosen is not None:
            row = self._index(self.chosen, row, last)
        following = row + 1 if self.chosen is None else least(row + 1, last)
        stop, start = (
            self._index(self.major, place, self.readable, self.readable)
            for place in (following, row)
        )
        return stop, start

    def _first_row(self, part: Dim, parts: Dim) -> Dim:
        """Of a part, by binary search, so that each has an equal share of rows plus values."""
        k = self.k
        if self.chosen is not None or parts == 1:
            return k.name(k.index(part * self.rows // parts))
        goal = k.index(part * (self.rows + self.readable) // parts)
        low, high = k.variable(k.index(0)), k.variable(k.index(self.rows))
        with k.repeat():
            k.leave_unless(k.get(low) < k.get(high))
            middle = (k.get(low) + k.get(high)) >> 1
            start = self._index(self.major, k.name(middle), self.readable, self.readable)
            before = middle + k.index(start) < goal
            k.set(low, k.select(before, middle + 1, k.get(low)))
            k.set(high, k.select(before, k.get(high), middle))
        return k.name(k.get(low))

    def each_row(self, part: Dim, parts: Dim) -> AbstractContextManager[Dim]:
        return self.k.loop(self._first_row(part + 1, parts), self._first_row(part, parts))

    @contextmanager
    def each_value(self, part: Dim, parts: Dim) -> Iterator[tuple[Dim, Dim]]:
        """The place and the row of each value in a part."""
        if self.compressed:
            with self.each_row(part, parts) as row, self.k.loop(*self.span(row)) as place:
                yield place, row
        else:
            k = self.k
            start, stop = (k.name(k.index(n * self.readable // parts)) for n in (part, part + 1))
            with k.loop(stop, start) as place:
                yield place, self.row(place)

    def later(self, place: Dim) -> Dim:
        """The place of the value whose dense row is to be prefetched now."""
        return self.k.name(self.k.index(least(place + _AHEAD, self.count - 1)))


def _read(k: Kernel, row: Reg, dtype: DType, at: _Vector) -> Reg:
    loaded = k.load(row, at.column, scalars.stored_as(dtype), at.lanes, at.mask)
    return scalars.after_load(loaded, dtype)


def _write(k: Kernel, row: Reg, dtype: DType, at: _Vector, value: Reg) -> None:
    k.store(row, at.column, scalars.before_store(value, dtype), at.mask)


def _one(place: Dim) -> _Vector:
    return _Vector(place, 1, None)


def _multiply_add(a: Reg, b: Reg, total: Reg) -> Reg:
    if a.dtype in dtypes.FLOAT:
        return a.builder.fma(a, b, total)
    return _add(_multiply(a, b), total)


def _lanes(k: Kernel, dtype: DType, width: Dim) -> int:
    return 1 if width == 1 else lanes_for(width, k.target.lanes(dtype))


def _strips(k: Kernel, dtype: DType, width: Dim, first: Dim = 0) -> Iterator[list[_Vector]]:
    """Cover a row. The caller's body is emitted for whole strips, and again for the rest."""
    lanes = _lanes(k, dtype, width)
    rest = width % (_STRIP * lanes)
    if width - rest != 0:
        with k.loop(width - rest, step=_STRIP * lanes) as done:
            yield [_Vector(first + done + n * lanes, lanes, None) for n in range(_STRIP)]
    first += width - rest
    if not isinstance(rest, int):
        for column, mask in runs(k, first, rest, lanes, once=True):
            yield [_Vector(column, lanes, mask)]
    elif rest:
        steps = range(0, rest, lanes)
        yield [_Vector(first + n, lanes, k.first_lanes(rest - n, lanes)) for n in steps]


def _is_far(k: Kernel, x: StridedView) -> bool:
    """Whether a row that is picked at random is unlikely to be in the cache."""
    nbytes = estimate(x.shape[0], _MANY) * estimate(x.shape[1]) * x.dtype.itemsize
    return x.shape[1] != 1 and nbytes > k.target.cache_bytes


def _prefetch(k: Kernel, row: Reg, dtype: DType, strip: Sequence[_Vector]) -> None:
    for vector in strip[:: max(1, LINE // (strip[0].lanes * dtype.itemsize))]:
        k.emit("prefetch", (row, k.index(vector.column * dtype.itemsize)))


def _threads(job: Job, count: Dim, rows: Dim, x: StridedView) -> int:
    vectors = ceil_div(estimate(x.shape[1]), job.target.lanes(x.dtype))
    each = _EACH_VALUE + 2 * vectors * machine.VECTOR_OPERATION
    return job.threads_for(estimate(count + rows, _MANY) * each)


def _tasks(threads: int) -> int:
    return 1 if threads == 1 else threads * _TASKS


@generator(sparse_matmul)
def _sparse_matmul(job: Job, call: Call) -> None:
    params = call.node.params
    by_rows = params["compressed"] and not params["transposed"]
    (_times_vector if is_matvec(call.node) else _by_rows if by_rows else _by_values)(job, call)


def _by_rows(job: Job, call: Call) -> None:
    (data, x, *views), (y,) = call.operands, call.results
    (rows, width), dtype = y.shape, y.dtype
    k = job.kernel("sparse_rows", 2 * data.shape[0] * width)
    pattern = _Pattern(k, views, True, (rows, x.shape[0]))
    tasks = _tasks(_threads(job, pattern.count, rows, x))
    with pattern.each_row(k.tasks(tasks), tasks) as row:
        span = pattern.span(row)
        for strip in _strips(k, dtype, width):
            zero = k.literal(0, dtypes.accumulator(dtype), strip[0].lanes)
            sums = [k.variable(zero) for _ in strip]
            with k.loop(*span) as place:
                if _is_far(k, x):
                    _prefetch(k, k.at(x, pattern.column(pattern.later(place))), dtype, strip)
                factor = _read(k, k.at(data), dtype, _one(place))
                source = k.at(x, pattern.column(place))
                for total, at in zip(sums, strip):
                    k.set(total, _multiply_add(factor, _read(k, source, dtype, at), k.get(total)))
            for total, at in zip(sums, strip):
                _write(k, k.at(y, row), dtype, at, k.get(total))


@generator(checked_matvec)
def _times_vector(job: Job, call: Call) -> None:
    """Values are multiplied a window at a time, whatever their rows, and then summed in vectors.

    So short rows of any length take the same branches. Gathers are slower than scalar loads.
    """
    (data, x, *views), (y, *flags) = call.operands, call.results
    for flag in flags:
        k = job.kernel("sparse_flag")
        k.store(k.at(flag), 0, k.index(0))
    k, wide = job.kernel("sparse_vector", 2 * data.shape[0]), dtypes.accumulator(y.dtype)
    pattern = _Pattern(k, views, True, (y.shape[0], x.shape[0]))
    tasks, lanes = _tasks(_threads(job, pattern.count, y.shape[0], x)), k.target.lanes(wide)
    window, zero = k.scratch(_WINDOW * wide.itemsize), k.literal(0, wide, lanes)
    first = k.variable(k.index(-_WINDOW))  # the place of the window's first value
    for flag in flags:  # With no columns, no value is read, and each is out of range.
        with k.when(k.index(pattern.readable) < k.index(pattern.count)):
            k.store(k.at(flag), 0, k.index(1))
    with pattern.each_row(k.tasks(tasks), tasks) as row:
        (stop, start), total = pattern.span(row), k.variable(zero)
        with k.loop(stop, start, lanes) as place:
            with k.when((k.index(place) - k.get(first)).bitcast(uint64) > _WINDOW - lanes):
                k.set(first, k.index(place))
                count = k.name(k.index(least(_WINDOW, pattern.readable - place)))
                _fill(window, pattern, place, count, data, x)
                for flag in flags:
                    with k.when(pattern.has_outside(place, count)):
                        k.store(k.at(flag), 0, k.index(1))
            at = _Vector(k.name(k.index(place) - k.get(first)), lanes, None)
            terms, own = _read(k, window, wide, at), k.first_lanes(stop - place, lanes)
            k.set(total, _add(k.get(total), terms if own is None else k.select(own, terms, zero)))
        _write(k, k.at(y), y.dtype, _one(row), k.across_lanes(k.get(total), _add))


def _fill(
    window: Reg, pattern: _Pattern, start: Dim, count: Dim, data: StridedView, x: StridedView
) -> None:
    """With the terms of `count` values from the place `start`."""
    k, dtype = pattern.k, x.dtype

    def multiply(n: Dim) -> None:
        factor = _read(k, k.at(data), dtype, _one(start + n))
        term = _read(k, k.at(x), dtype, _one(pattern.column(start + n)))
        _write(k, window, dtypes.accumulator(dtype), _one(n), _multiply(factor, term))

    whole = k.name(k.index(count - count % _UNROLLED))
    with k.loop(whole, step=_UNROLLED) as done:
        for view in (data, pattern.minor):
            k.emit("prefetch", (k.at(view, start + done), k.index(_WINDOW * view.dtype.itemsize)))
        for n in range(_UNROLLED):
            multiply(done + n)
    with k.loop(count, whole) as done:
        multiply(done)


def _bands(threads: int, width: Dim, dtype: DType) -> int:
    """Into how many equal bands of columns threads can cut a result, sharing no pair of lines."""
    # The processor fetches cache lines in aligned pairs.
    if not isinstance(width, int) or width * dtype.itemsize % (2 * LINE):
        return 1
    pairs = width * dtype.itemsize // (2 * LINE)
    return max(n for n in range(1, threads + 1) if pairs % n == threads % n == 0)


def _by_values(job: Job, call: Call) -> None:
    """Threads take bands of columns, and then parts of the values, each with sums of its own.

    The parts are few enough that their sums have fewer rows than the matrix has values.
    """
    (data, x, *views), (y,), params = call.operands, call.results, call.node.params
    (size, width), dtype, wide = y.shape, y.dtype, dtypes.accumulator(y.dtype)
    count, transposed = data.shape[0], params["transposed"]
    threads = _threads(job, count, size, x)
    bands = _bands(threads, width, wide)
    affordable = 1 + count // greatest(1, _VALUES_FOR_A_COPY * size)
    parts, band_width = (
        1 if threads == bands else least(threads // bands, affordable),
        width // bands,
    )
    in_result = int(wide == dtype)  # the first part's sums are the result's own memory
    copies = None if parts == in_result else job.shared(wide, parts - in_result, size, width)

    k = job.kernel("sparse_values", 2 * count * width)
    shape = (x.shape[0], size) if transposed else (size, x.shape[0])
    pattern = _Pattern(k, views, params["compressed"], shape)
    with k.each_task((parts, bands), shared=True) as (part, band):
        sums = k.at(y) if copies is None else k.at(copies, part - in_result)
        if copies is not None and in_result:
            sums = k.select(k.index(part).eq(0), k.at(y), sums)

        def sums_of(row: Dim) -> Reg:
            return k.offset(sums, row * width * wide.itemsize)

        with k.loop(size) as row:
            for strip in _strips(k, wide, band_width, band * band_width):
                for at in strip:
                    _write(k, sums_of(row), wide, at, k.literal(0, wide, at.lanes))
        with pattern.each_value(part, parts) as (place, row):
            factor, column = _read(k, k.at(data), dtype, _one(place)), pattern.column(place)
            target, source = (column, row) if transposed else (row, column)
            for strip in _strips(k, wide, band_width, band * band_width):
                if _is_far(k, y if transposed else x):
                    later = pattern.column(pattern.later(place))
                    wanted = (sums_of(later), wide) if transposed else (k.at(x, later), dtype)
                    _prefetch(k, *wanted, strip)
                terms = [_read(k, k.at(x, source), dtype, at) for at in strip]
                totals = [_read(k, sums_of(target), wide, at) for at in strip]
                for at, term, total in zip(strip, terms, totals):
                    _write(k, sums_of(target), wide, at, _multiply_add(factor, term, total))
    if copies is not None:
        _add_parts(job.kernel("sparse_parts"), copies, y, threads)


def _add_parts(k: Kernel, copies: StridedView, y: StridedView, threads: int) -> None:
    count, lanes, wide = y.shape[0] * y.shape[1], k.target.lanes(copies.dtype), copies.dtype
    share = ceil_div(count, threads * lanes) * lanes
    first = k.tasks(threads) * share
    length = k.name(k.index(greatest(0, least(share, count - first))))
    for column, mask in runs(k, first, length, lanes):
        at = _Vector(column, lanes, mask)
        start = _read(k, k.at(y), wide, at) if wide == y.dtype else k.literal(0, wide, lanes)
        total = k.variable(start)
        with k.loop(copies.shape[0]) as part:
            k.set(total, _add(k.get(total), _read(k, k.at(copies, part), wide, at)))
        _write(k, k.at(y), y.dtype, at, k.get(total))


@generator(sampled_matmul)
def _sampled_matmul(job: Job, call: Call) -> None:
    (a, b, *views), (y,) = call.operands, call.results
    (rows, width), dtype = a.shape, y.dtype
    k = job.kernel("sampled", 2 * y.shape[0] * width)
    pattern = _Pattern(k, views, call.node.params["compressed"], (rows, b.shape[0]))
    tasks = _tasks(_threads(job, pattern.count, rows, a))
    with pattern.each_value(k.tasks(tasks), tasks) as (place, row):
        left, right = k.at(a, row), k.at(b, pattern.column(place))
        total = k.variable(k.literal(0, dtypes.accumulator(dtype), _lanes(k, dtype, width)))
        for strip in _strips(k, dtype, width):
            if _is_far(k, b):
                _prefetch(k, k.at(b, pattern.column(pattern.later(place))), dtype, strip)
            for at in strip:
                factors = _read(k, left, dtype, at), _read(k, right, dtype, at)
                k.set(total, _multiply_add(*factors, k.get(total)))
        _write(k, k.at(y), dtype, _one(place), k.across_lanes(k.get(total), _add))
