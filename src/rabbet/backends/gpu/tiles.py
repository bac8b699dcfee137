"""A block's part of a product: operands in slabs of shared memory, and sums in registers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from rabbet.backends.gpu.kernel import VECTOR, Kernel, both
from rabbet.base import dtypes
from rabbet.base.dtypes import DType
from rabbet.base.sizes import Dim, Shape, at_most, ceil_div, unravel
from rabbet.kernels import scalars
from rabbet.kernels.ir import Reg
from rabbet.schedule.buffers import Storage

_WIDEST_ACCESS = 16  # bytes
WARP_TILE = 16  # the rows, and the terms, that tensor cores take at a time


class Factor(NamedTuple):
    """One matrix of a product, indexed by (its row or column of the result, the term).

    `locate(k, batch, outer, term)` gives an element's address, and where it may be padding, the
    mask that tells whether it is not.
    """

    storage: Storage
    locate: Callable[[Kernel, Dim, Dim, Dim], tuple[Dim, Reg | None]]
    dense_terms: bool  # whether it is best read along the terms
    run: Dim = 1  # in that direction, runs of this many are neighbours in memory and share a mask

    def bits(self, k: Kernel, index: Shape, mask: Reg | None = None, lanes: int = 1) -> Reg:
        address, real = self.locate(k, *index)
        stored = scalars.stored_as(self.storage.type.dtype)
        return k.load(k.pointer(self.storage), address, stored, lanes, both(mask, real))

    def read(self, k: Kernel, index: Shape, lanes: int = 1) -> Reg:
        return scalars.after_load(self.bits(k, index, None, lanes), self.storage.type.dtype)


class Slab:
    """`outer` × `depth` elements of a factor, which lie in shared memory as they do in its own."""

    def __init__(self, k: Kernel, dtype: DType, outer: int, depth: int, dense_terms: bool) -> None:
        self.k, self.dtype, self.depth, self.dense_terms = k, dtype, depth, dense_terms
        self.shape = (outer, depth) if dense_terms else (depth, outer)
        # The padding keeps a column from lying in one bank.
        self.pitch = self.shape[1] + max(VECTOR, _WIDEST_ACCESS // dtype.itemsize)
        self.room = k.shared(dtype, self.shape[0] * self.pitch)

    def address(self, outer: Dim, term: Dim) -> Dim:
        return outer * self.pitch + term if self.dense_terms else term * self.pitch + outer

    def _pieces(self, lanes: int) -> list[tuple[Dim, Dim, Reg | None]]:
        """The (outer, term) of each vector that this thread copies, and whether there is one."""
        k, (rows, width), pieces = self.k, self.shape, []
        for first in range(0, rows * width // lanes, k.threads):
            row, column = unravel((first + k.thread) * lanes, self.shape)
            inside = k.within((row,), (rows,))
            pieces.append((row, column, inside) if self.dense_terms else (column, row, inside))
        return pieces

    def fetch(self, factor: Factor, batch: Dim, corner: Shape, sizes: Shape) -> list[Reg]:
        """This thread's share from (outer, term) `corner` on, with zeros beyond `sizes`."""
        k, lanes = self.k, min(self.shape[1], _WIDEST_ACCESS // self.dtype.itemsize)
        while factor.run % lanes != 0:
            lanes //= 2
        shares = []
        for outer, term, inside in self._pieces(lanes):
            index = corner[0] + outer, corner[1] + term
            shares.append(
                factor.bits(k, (batch, *index), both(inside, k.within(index, sizes)), lanes)
            )
        source = factor.storage.type.dtype
        return [x if source == self.dtype else scalars.after_load(x, source) for x in shares]

    def fill(self, shares: Sequence[Reg]) -> None:
        for (outer, term, inside), share in zip(self._pieces(shares[0].lanes), shares, strict=True):
            self.k.store(self.room, self.address(outer, term), share, inside)


class Tile:
    """Sums for a part of a result. A thread has those at its `rows` and `columns`: a variable for
    each row, with a lane for each column. `lanes` neighbouring threads have the same rows.
    """

    rows: list[Dim]
    columns: list[Dim]
    lanes: int
    operand_dtype: DType  # of its slabs

    def __init__(self, k: Kernel, dtype: DType, shape: tuple[int, int]) -> None:
        self.k, self.dtype, self.shape = k, dtypes.accumulator(dtype), shape
        self.sums = [k.variable(k.literal(0, self.dtype, len(self.columns))) for _ in self.rows]

    def add(self, a: Slab, b: Slab) -> None:
        raise NotImplementedError

    def add_terms(
        self,
        factors: Sequence[Factor],
        batch: Dim,
        corner: Shape,
        sizes: Shape,
        chunk: int,
        part: Dim = 0,
        parts: Dim = 1,
    ) -> None:
        """Take in one part of the terms of a product of `sizes` (m, n, terms), from `corner` on.

        Each `chunk` of terms is fetched while the one before it is multiplied.
        """
        k, depth = self.k, sizes[2]
        with k.sharing():
            slabs = [
                Slab(k, self.operand_dtype, outer, chunk, factor.dense_terms)
                for outer, factor in zip(self.shape, factors)
            ]

            def fetch(turn: Dim) -> list[list[Reg]]:
                start = (turn * parts + part) * chunk
                return [
                    slab.fetch(factor, batch, (first, start), (size, depth))
                    for slab, factor, first, size in zip(slabs, factors, corner, sizes)
                ]

            waiting, turns = (
                [list(map(k.variable, x)) for x in fetch(0)],
                ceil_div(depth, parts * chunk),
            )
            with k.loop(turns) as turn:
                for slab, variables in zip(slabs, waiting):
                    slab.fill(list(map(k.get, variables)))
                k.barrier()
                for variables, shares in zip(waiting, [] if at_most(turns, 1) else fetch(turn + 1)):
                    for variable, share in zip(variables, shares):
                        k.set(variable, share)
                self.add(*slabs)
                k.barrier()


class PatchTile(Tile):
    """Each thread multiplies a `patch`. Where a block has more threads than the tile has patches,
    they form `slices`, which share out the terms. `dense` tells how the slabs will lie.
    """

    def __init__(
        self,
        k: Kernel,
        dtype: DType,
        shape: tuple[int, int],
        patch: tuple[int, int],
        dense: Sequence[bool],
    ) -> None:
        seats = [size // count for size, count in zip(shape, patch)]
        self.slices, self.lanes = k.threads // (seats[0] * seats[1]), seats[1]
        self.slice, *seat = unravel(k.thread, (self.slices, *seats))
        self.rows, self.columns = map(_positions, seat, seats, patch, dense)
        self.operand_dtype = dtypes.accumulator(dtype)
        super().__init__(k, dtype, shape)

    def _values(self, slab: Slab, outers: list[Dim], term: Dim, count: int) -> list[list[Reg]]:
        """For each of `count` terms, the elements at `outers`, which are loaded as vectors."""
        k = self.k

        def load(outer: Dim, term: Dim, lanes: int) -> list[Reg]:
            return k.unpack(k.load(slab.room, slab.address(outer, term), self.dtype, lanes))

        if slab.dense_terms:
            return list(map(list, zip(*[load(outer, term, count) for outer in outers])))
        lanes = min(VECTOR, len(outers))
        return [
            [x for outer in outers[::lanes] for x in load(outer, term + n, lanes)]
            for n in range(count)
        ]

    def add(self, a: Slab, b: Slab) -> None:
        k, count = self.k, min(VECTOR, a.depth // self.slices)
        with k.loop(a.depth // (self.slices * count)) as turn:
            term = (turn * self.slices + self.slice) * count
            lefts = self._values(a, self.rows, term, count)
            for left, right in zip(lefts, self._values(b, self.columns, term, count)):
                for variable, x in zip(self.sums, left):
                    k.set(variable, k.fma(x, k.pack(right), k.get(variable)))


def _positions(seat: Dim, seats: int, count: int, dense_terms: bool) -> list[Dim]:
    """A thread's rows or columns, so that neighbouring threads read different banks of a slab."""
    run = 1 if dense_terms else min(VECTOR, count)
    return [(n // run * seats + seat) * run + n % run for n in range(count)]


class WarpTile(Tile):
    """Each warp multiplies 16 rows of a half type on tensor cores. The left slab is by rows."""

    def __init__(self, k: Kernel, dtype: DType, shape: tuple[int, int]) -> None:
        warp, row, pair = unravel(k.thread, (shape[0] // WARP_TILE, 8, 4))
        self.first, self.lanes, self.operand_dtype = warp * WARP_TILE, 4, dtype
        self.rows = [self.first + row, self.first + row + 8]
        self.columns = [start + 2 * pair + n for start in range(0, shape[1], 8) for n in (0, 1)]
        super().__init__(k, dtype, shape)

    def add(self, a: Slab, b: Slab) -> None:
        assert a.dense_terms
        k, count = self.k, len(self.columns)
        settings = self.operand_dtype == dtypes.bfloat16, b.dense_terms, a.pitch, b.pitch
        with k.loop(a.depth // WARP_TILE) as turn:
            left = k.offset(a.room, 2 * a.address(self.first, turn * WARP_TILE))
            right = k.offset(b.room, 2 * b.address(0, turn * WARP_TILE))
            before = k.pack([x for variable in self.sums for x in k.unpack(k.get(variable))])
            result = (self.dtype, before.lanes)
            after = k.unpack(k.emit("warp_product", (before, left, right), result, settings))
            for n, variable in enumerate(self.sums):
                k.set(variable, k.pack(after[n * count : (n + 1) * count]))
