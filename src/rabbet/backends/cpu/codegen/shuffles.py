"""Moving values between the lanes of several vectors."""

from collections.abc import Callable, Sequence

from rabbet.kernels.builder import Builder
from rabbet.kernels.ir import Reg


def transposed(builder: Builder, vectors: Sequence[Reg]) -> list[Reg]:
    """A square of vectors with rows and columns exchanged."""
    rows, lanes = list(vectors), len(vectors)
    distance = 1
    while distance < lanes:
        low = [n if not n & distance else lanes + n - distance for n in range(lanes)]
        high = [n + distance for n in low]
        for n in range(lanes):
            if not n & distance:
                pair = rows[n], rows[n + distance]
                rows[n], rows[n + distance] = (builder.shuffle(*pair, side) for side in (low, high))
        distance *= 2
    return rows


def across_each(
    builder: Builder, vectors: Sequence[Reg], combine: Callable[[Reg, Reg], Reg]
) -> Reg:
    """One vector whose lane n combines all lanes of vector n. The count is a power of two."""
    level = list(vectors)
    while len(level) > 1 or level[0].lanes > len(vectors):
        pairs = list(zip(level[::2], level[1::2] or level))
        span = level[0].lanes * min(2, len(level))
        level = [
            combine(*(builder.shuffle(a, b, range(first, span, 2)) for first in (0, 1)))
            for a, b in pairs
        ]
    return level[0]
