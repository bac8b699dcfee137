"""Shuffles and splits as pure functions of a seed, so that any part can be replayed anywhere."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rabbet.data.errors import DataError
from rabbet.data.rows import Index

# Streamed rows are shuffled among this many blocks at a time.
WINDOW_BLOCKS = 32
SPLIT, SHUFFLE, BLOCKS, AUGMENT = range(4)


def _mix(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The SplitMix64 step, a bijection: distinct rows never tie."""
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def random_bits(rows: Index, *key: int) -> NDArray[np.uint64]:
    """64 bits for each row that depend only on its number and on `key`.

    NumPy does not promise that its generators' methods stay the same between releases, and a
    checkpoint has to.
    """
    state = np.zeros(1, np.uint64)
    for part in key:
        state = _mix(state ^ np.uint64(part % 2**64))
    return _mix(_mix(rows.astype(np.uint64)) ^ state)


def shuffled(count: int, seed: int, epoch: int, blocks: Index | None = None) -> Index:
    """One epoch's order. Given each row's block, it visits a few blocks at a time."""
    order = np.argsort(random_bits(np.arange(count), seed, SHUFFLE, epoch))
    if blocks is None:
        return order
    turns = np.argsort(random_bits(np.arange(blocks.max() + 1), seed, BLOCKS, epoch))
    # Windows of equal size, or the last might hold one block, and so one class.
    windows = turns * -(-len(turns) // WINDOW_BLOCKS) // len(turns)
    return order[np.argsort(windows[blocks[order]], kind="stable")]


def hold_out(
    count: int, fraction: float, seed: int, labels: NDArray[Any] | None = None
) -> tuple[Index, Index]:
    """The rows kept and the rows held out. Given `labels`, each class gives up its share."""
    order = np.argsort(random_bits(np.arange(count), seed, SPLIT))
    if labels is not None:
        _, classes, sizes = np.unique(labels[order], return_inverse=True, return_counts=True)
        ranks = np.empty(count)
        ranks[np.argsort(classes, kind="stable")] = np.arange(count) - np.repeat(
            np.cumsum(sizes) - sizes, sizes
        )
        # The last row of each class goes to the back, so that training sees every class.
        turns = np.where(ranks == sizes[classes] - 1, 1.0, (ranks + 0.5) / sizes[classes])
        order = order[np.argsort(turns, kind="stable")]
    held = min(max(round(count * fraction), 1), count - 1)
    return np.sort(order[held:]), np.sort(order[:held])


def hold_out_groups(
    groups: Index, fraction: float, seed: int, latest: bool = False
) -> tuple[Index, Index]:
    """Like `hold_out`, for whole groups: any of them, or with `latest` those numbered highest."""
    names, which, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(names) < 2:
        raise DataError(
            f"Rows that are all of one {'time' if latest else 'group'} cannot be split."
        )
    order = np.argsort(-names if latest else random_bits(names, seed, SPLIT))
    count = np.abs(np.cumsum(sizes[order])[:-1] - fraction * len(groups)).argmin() + 1
    held = np.isin(which, order[:count])
    return np.flatnonzero(~held), np.flatnonzero(held)


def folds(groups: Index, count: int, seed: int) -> Index:
    """A fold below `count` for each row, the same throughout a group, in about equal shares."""
    names, which, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    order = np.argsort(random_bits(names, seed, SPLIT))
    middles = np.cumsum(sizes[order]) - sizes[order] / 2
    return (middles * count / len(groups)).astype(np.intp)[np.argsort(order)][which]
