"""Products of matrices: how they are cut into tiles, and the kernels over those."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from rabbet.backends.gpu.kernel import VECTOR, Job, Kernel, power_of_two
from rabbet.backends.gpu.reductions import Total, reduce
from rabbet.backends.gpu.tiles import Factor, PatchTile
from rabbet.base.dtypes import DType
from rabbet.base.sizes import Dim, Shape, ceil_div, estimate, least, product, unravel
from rabbet.kernels.ir import Reg

_PATCH = 4  # the side of a thread's patch; in the largest tiles one side is twice that
_LONGEST_SIDE = 128
_MOST_SLICES = 16
_STAGED = 8  # the elements of a slab that each thread fetches
_DEEP = 2048  # terms, past which several blocks share those of a tile
_LEAST_PART = 256  # terms that are worth a block of their own
_NARROW = 2  # rows or columns that would leave most of a tile empty

# (kernel, (batch, row, column), the sums from there on along the row, the mask of those that exist)
Finish = Callable[[Kernel, Shape, Reg, Reg | None], None]


class Tiling(NamedTuple):
    shape: tuple[int, int]
    patch: tuple[int, int]
    threads: int
    chunk: int  # the terms in a slab
    parts: Dim  # the blocks that share a tile's terms


def tiling(job: Job, dtype: DType, shape: Shape, depth: Dim) -> Tiling:
    """The largest tiles, which load the least, that still give each unit of the device a block."""
    batches, m, n = map(estimate, shape)
    rows, columns = (max(_PATCH, power_of_two(size, _LONGEST_SIDE)) for size in (m, n))
    most_parts = estimate(depth) // _LEAST_PART if estimate(depth) > _DEEP else 1
    one_each, units = job.threads * _PATCH**2, job.traits.units  # the area with a patch a thread

    def count() -> int:
        return max(1, batches * ceil_div(m, rows) * ceil_div(n, columns))

    def too_large() -> bool:
        area, blocks = rows * columns, count() * most_parts
        if area > one_each:
            return area > 2 * one_each or dtype.itemsize > 4 or blocks < 2 * units
        return area * _MOST_SLICES > one_each and 4 * blocks < 3 * units

    while too_large() and max(rows, columns) > _PATCH:
        rows, columns = (rows // 2, columns) if rows > columns else (rows, columns // 2)
    longer = _PATCH * max(1, rows * columns // one_each)
    patch = (longer, _PATCH) if rows >= columns else (_PATCH, longer)
    seats = rows * columns // product(patch)
    slices = power_of_two(ceil_div(depth, VECTOR), min(_MOST_SLICES, job.threads // seats))
    chunk = power_of_two(depth, _STAGED * seats * slices // max(rows, columns))
    parts = min(most_parts, ceil_div(2 * units, count()))
    return Tiling(
        (rows, columns),
        patch,
        seats * slices,
        max(chunk, slices * VECTOR),
        1 if parts == 1 else least(parts, ceil_div(depth, _LEAST_PART)),
    )


def multiply(
    job: Job,
    dtype: DType,
    shape: Shape,
    depth: Dim,
    factors: Sequence[Factor],
    finish: Finish,
    vectors: bool = True,
) -> None:
    """`finish` each sum of `depth` products at its index in `shape`, which is (batch, m, n).

    Without `vectors`, it gets one sum at a time.
    """
    batches, m, n = shape
    if job.one_block or min(estimate(m), estimate(n)) <= _NARROW:
        _by_dot_products(job, dtype, shape, depth, factors, finish, vectors)
        return
    cut = tiling(job, dtype, shape, depth)
    tiles = (batches, ceil_div(m, cut.shape[0]), ceil_div(n, cut.shape[1]))
    partials = None if cut.parts == 1 else job.scratch(dtype, cut.parts, *shape)
    with job.kernel("product", cut.parts * product(tiles), cut.threads) as k:
        part, batch, down, across = unravel(k.number, (cut.parts, *tiles))
        tile = PatchTile(k, dtype, cut.shape, cut.patch, [f.dense_terms for f in factors])
        corner = down * cut.shape[0], across * cut.shape[1]
        tile.add_terms(factors, batch, corner, (m, n, depth), cut.chunk, part, cut.parts)
        if partials is None:
            _deliver(tile, (batch, *corner), shape, finish, vectors)
            return

        def keep(k: Kernel, index: Shape, sums: Reg, mask: Reg | None) -> None:
            k.write(partials, (part, *index), sums, mask)

        _deliver(tile, (batch, *corner), shape, keep, True)
    reduce(
        job,
        product(shape),
        cut.parts,
        [Total("add", dtype, 0)],
        lambda k, flat, part: [k.read(partials, (part, *unravel(flat, shape)))],
        lambda k, flat, sums: finish(k, unravel(flat, shape), sums[0], None),
        across=True,
    )


def _deliver(tile: PatchTile, corner: Shape, shape: Shape, finish: Finish, vectors: bool) -> None:
    """Join the slices' sums, and hand them out again so that neighbours get neighbouring ones."""
    k, (rows, columns), (_, m, n) = tile.k, tile.shape, shape
    area = rows * columns
    room = k.shared(tile.dtype, tile.slices * area)
    for row, variable in zip(tile.rows, tile.sums):
        for column, value in zip(tile.columns, k.unpack(k.get(variable))):
            k.store(room, tile.slice * area + row * columns + column, value)
    k.barrier()
    lanes = VECTOR if vectors and area >= VECTOR * k.threads else 1
    with (
        k.loop(ceil_div(area, lanes * k.threads)) as turn,
        k.below(turn * k.threads + k.thread, area // lanes) as slot,
        k.below(corner[1] + slot * lanes // columns, m) as i,
        k.below((corner[2] + slot * lanes % columns) // lanes, ceil_div(n, lanes)) as j,
    ):
        starts = range(0, tile.slices * area, area)
        first, *others = [k.load(room, at + slot * lanes, tile.dtype, lanes) for at in starts]
        mask = None if n % lanes == 0 else k.first_lanes(n - j * lanes, lanes)
        finish(k, (corner[0], i, j * lanes), sum(others, first), mask)


def _by_dot_products(
    job: Job,
    dtype: DType,
    shape: Shape,
    depth: Dim,
    factors: Sequence[Factor],
    finish: Finish,
    vectors: bool,
) -> None:
    """Each sum as a reduction, whose threads and lanes run along the larger factor's memory."""
    a, b = factors
    across = not factors[estimate(shape[2]) >= estimate(shape[1])].dense_terms
    points = product(shape) * depth
    if across:
        fits = vectors and not b.dense_terms
        lanes = job.lanes_for(b.run, points) if fits else 1
    else:
        fits = a.dense_terms and b.dense_terms
        lanes = min(job.lanes_for(f.run, points) for f in factors) if fits else 1
    wide, deep = (lanes, 1) if across else (1, lanes)

    def terms(k: Kernel, flat: Dim, position: Dim) -> list[Reg]:
        batch, i, j = unravel(flat * wide, shape)
        term = position * deep
        products = a.read(k, (batch, i, term), deep) * b.read(k, (batch, j, term), lanes)
        return k.unpack(products) if across else [k.across_lanes(products, Reg.__add__)]

    reduce(
        job,
        product(shape) // wide,
        depth // deep,
        [Total("add", dtype, 0)] * wide,
        terms,
        lambda k, flat, sums: finish(k, unravel(flat * wide, shape), k.pack(sums), None),
        across,
    )
