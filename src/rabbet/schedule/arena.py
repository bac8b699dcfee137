"""Offsets for temporaries, from liveness: those that are never live together share memory."""

import bisect
from collections.abc import Mapping, Sequence

from rabbet.base.memory import ALIGNMENT
from rabbet.base.sizes import Dim, ceil_div, substitute
from rabbet.schedule.buffers import Storage

_PAGE = 4096


def aligned(nbytes: Dim) -> Dim:
    return ceil_div(nbytes, ALIGNMENT) * ALIGNMENT


def assign(
    uses: Sequence[Sequence[Storage]],
    base: Storage,
    largest: Mapping[str, Dim],
    reuse: bool,
    spare_bytes: int = 0,
) -> Dim:
    """Place in `base` the temporaries that each step uses, and give the bytes that they need.

    `largest` bounds the names whose values change while the program runs. The first `spare_bytes`
    are handed out before any memory is used again.
    """
    last = {storage: n for n, storages in enumerate(uses) for storage in storages}
    sizes: dict[Storage, Dim] = {}
    holes: list[tuple[int, int]] = []  # starts and ends, in order
    top = 0
    # Those of named size follow the others, and share only with one of the same size.
    spare: dict[Dim, list[Dim]] = {}
    named_top: Dim = 0
    for n, storages in enumerate(uses):
        for storage in storages:
            if storage in sizes:
                continue
            size = aligned(substitute(storage.type.nbytes, largest))
            storage.base = base
            if isinstance(size, int):
                # Arrays that start whole pages apart would compete for the same sets of the cache.
                size += 3 * ALIGNMENT if size and size % _PAGE == 0 else 0
                storage.offset, top = _take(holes if top + size > spare_bytes else [], size, top)
            elif spare.get(size):
                storage.offset = spare[size].pop()
            else:
                storage.offset, named_top = named_top, named_top + size
            sizes[storage] = size
        for storage in dict.fromkeys(storages) if reuse else ():
            size, start = sizes[storage], storage.offset
            if last[storage] == n and isinstance(size, int) and isinstance(start, int):
                _release(holes, start, start + size)
            elif last[storage] == n:
                spare.setdefault(size, []).append(start)
    for storage, size in sizes.items():
        if not isinstance(size, int):
            storage.offset = storage.offset + top
    return top + named_top


def _take(holes: list[tuple[int, int]], size: int, top: int) -> tuple[int, int]:
    """A start in the tightest hole, or else at the top; and the new top."""
    fitting = [(end - start, n) for n, (start, end) in enumerate(holes) if end - start >= size]
    if not fitting:
        start = holes.pop()[0] if holes and holes[-1][1] == top else top
        return start, start + size
    n = min(fitting)[1]
    start, end = holes[n]
    holes[n : n + 1] = [(start + size, end)] if start + size < end else []
    return start, top


def _release(holes: list[tuple[int, int]], start: int, end: int) -> None:
    if start == end:
        return
    n = bisect.bisect(holes, (start, end))
    if n < len(holes) and holes[n][0] == end:
        end = holes.pop(n)[1]
    if n and holes[n - 1][1] == start:
        n -= 1
        start = holes.pop(n)[0]
    holes.insert(n, (start, end))
