"""Cuts a dataset into batches."""

import operator
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rabbet.data.augment import Augment
from rabbet.data.dataset import Dataset, as_dataset
from rabbet.data.order import shuffled


class Batch(NamedTuple):
    """One step's rows. The first `size` are its own, and any others are padding."""

    inputs: NDArray[Any]
    targets: NDArray[Any] | None
    size: int


class Loader:
    """Batches of a Dataset or a pair of arrays, in an order set by the seed and the epoch alone.

    The last short batch is kept; with fewer rows than `min_size` it joins the one before. With
    `pad` it is filled up with the epoch's first rows, so that all batches have one shape and share
    one compiled program. A thread keeps `prefetch` batches ready; by default it does so only where
    there is more work than a copy from memory.

        for inputs, targets in Loader(dataset, 128):    # each pass is the next epoch
            step(inputs, targets)
    """

    def __init__(
        self,
        dataset: Dataset | tuple[ArrayLike, ArrayLike],
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        augment: Augment | None = None,
        pad: bool = False,
        prefetch: int | None = None,
        min_size: int = 1,
    ) -> None:
        self.dataset = as_dataset(dataset)
        self.batch_size = operator.index(batch_size)
        if self.batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, not {batch_size}.")
        self.shuffle = shuffle
        self.seed = operator.index(seed)
        self.augment = augment
        self.pad = pad
        if prefetch is None:
            prefetch = 0 if self.dataset._in_memory and augment is None else 4
        self.prefetch = operator.index(prefetch)
        self.min_size = operator.index(min_size)
        self._passes = 0

    def __len__(self) -> int:
        full, rest = divmod(len(self.dataset), self.batch_size)
        return max(1, full + (rest >= (1 if self.pad else max(self.min_size, 1))))

    def __iter__(self) -> Iterator[tuple[NDArray[Any], NDArray[Any] | None]]:
        self._passes += 1
        return (batch[:2] for batch in self.batches(self._passes - 1))

    def batches(
        self, epoch: int = 0, start: int = 0, part: Callable[[int], slice] | None = None
    ) -> Iterator[Batch]:
        """The batches of `epoch`, from the one numbered `start`.

        With `part`, only the slice that it gives for a batch's number of rows is read, as by one of
        several ranks. `size` is still that of the whole batch.
        """
        count, size, last = len(self.dataset), self.batch_size, len(self) - 1
        if self.shuffle:
            order = shuffled(count, self.seed, epoch, self.dataset._blocks())
        else:
            order = np.arange(count)
        if self.pad:
            order = np.resize(order, len(self) * size)

        def batch(number: int) -> Batch:
            first = number * size
            rows = order[first : None if number == last else first + size]
            whole = min(len(rows), count - first)
            rows = rows if part is None else rows[part(len(rows))]
            inputs, targets = self.dataset.take(rows)
            if self.augment is not None:
                inputs = self.augment(inputs, rows, self.seed, epoch)
            return Batch(inputs, targets, whole)

        numbers = range(start, len(self))
        return _ahead(batch, numbers, self.prefetch) if self.prefetch > 0 else map(batch, numbers)


def _ahead(make: Callable[[int], Batch], numbers: range, depth: int) -> Iterator[Batch]:
    worker = ThreadPoolExecutor(1, "rabbet-prefetch")
    waiting: deque[Future[Batch]] = deque()
    try:
        for number in numbers:
            waiting.append(worker.submit(make, number))
            if len(waiting) > depth:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        worker.shutdown(cancel_futures=True)
