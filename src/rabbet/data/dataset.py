"""Inputs with their targets, ready to be cut into batches."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rabbet.data.errors import DataError, counted
from rabbet.data.order import hold_out, hold_out_groups
from rabbet.data.rows import Index, Rows, block_of


class Dataset:
    """Rows of inputs and, unless the model learns without them, of targets.

    `inputs` is an array, which is borrowed, or any object with `shape`, `dtype` and indexing by
    an array of row numbers. Integer targets are class codes; `classes` may give their labels.

        train, test = Dataset(images, labels).split(0.2, seed=0)
    """

    # Rows of one group stay together in a split. By time, the groups are ranks of times.
    _groups: Index | None = None
    _by_time = False

    def __init__(
        self,
        inputs: ArrayLike | Rows,
        targets: ArrayLike | None = None,
        classes: Sequence[Any] | None = None,
    ) -> None:
        lazy = hasattr(inputs, "dtype") and not hasattr(inputs, "__array__")
        self._inputs: Rows = inputs if lazy else np.asarray(inputs)  # type: ignore[assignment]
        if not self._inputs.shape or self._inputs.shape[0] == 0:
            raise DataError(f"The inputs have no rows (shape {self._inputs.shape}).")
        self._rows: Index | None = None
        self.targets = None if targets is None else np.asarray(targets)
        self.classes = None if classes is None else tuple(classes)
        if self.targets is not None and self.targets.shape[:1] != (len(self),):
            raise DataError(
                f"There are {counted(len(self), 'row')} of inputs, but the targets have the shape "
                f"{self.targets.shape}."
            )

    def __len__(self) -> int:
        return self._inputs.shape[0] if self._rows is None else len(self._rows)

    def __repr__(self) -> str:
        return f"Dataset({counted(len(self), 'row')} of shape {self.shape}, {self.dtype})"

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one row of inputs."""
        return tuple(self._inputs.shape[1:])

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the inputs."""
        return self._inputs.dtype

    @property
    def _in_memory(self) -> bool:
        """Whether the inputs are one array, as opposed to being read or built for each batch."""
        return isinstance(self._inputs, np.ndarray)

    def take(self, rows: ArrayLike) -> tuple[NDArray[Any], NDArray[Any] | None]:
        """The inputs and the targets of the rows with these numbers."""
        index = np.asarray(rows)
        places = index if self._rows is None else self._rows[index]
        if isinstance(self._inputs, np.ndarray) and self._inputs.flags.c_contiguous:
            inputs = self._inputs.take(places, axis=0)  # Quicker than indexing.
        else:
            inputs = self._inputs[places]
        return inputs, None if self.targets is None else self.targets[index]

    def subset(self, rows: ArrayLike) -> "Dataset":
        """The rows with these numbers. The inputs are not copied."""
        index = np.asarray(rows)
        part = copy.copy(self)
        part._rows = self._row_numbers()[index]
        part.targets = None if self.targets is None else self.targets[index]
        part._groups = None if self._groups is None else self._groups[index]
        return part

    def split(self, fraction: float, seed: int = 0) -> tuple["Dataset", "Dataset"]:
        """The rest and a held-out `fraction`, with each class in the same proportion in both.

        Rows that were loaded with `split_time` or `split_group` are split in that way again.
        """
        if not 0 < fraction < 1:
            raise ValueError(f"fraction must be between 0 and 1, not {fraction}.")
        if len(self) < 2:
            raise DataError("A single row cannot be split.")
        if self._groups is not None:
            rest, held = hold_out_groups(self._groups, fraction, seed, self._by_time)
        else:
            labels = self.targets if has_class_codes(self) else None
            rest, held = hold_out(len(self), fraction, seed, labels)
        return self.subset(rest), self.subset(held)

    def _row_numbers(self) -> Index:
        return np.arange(len(self)) if self._rows is None else self._rows

    def _blocks(self) -> Index | None:
        """The block of the file that each row is in, if the rows are streamed."""
        block = block_of(self._inputs)
        return None if block is None else self._row_numbers() // block


def has_class_codes(dataset: Dataset) -> bool:
    """Whether each row's target is one integer."""
    targets = dataset.targets
    return targets is not None and targets.ndim == 1 and targets.dtype.kind in "biu"


def as_dataset(data: Any) -> Dataset:
    """A Dataset, from one, from a pair of inputs and targets, or from inputs alone."""
    if isinstance(data, Dataset):
        return data
    if isinstance(data, tuple) and len(data) == 2:
        return Dataset(*data)
    if not hasattr(data, "dtype") and not hasattr(data, "__array__"):
        raise DataError(
            "The rows must be a Dataset, an array, or a tuple (inputs, targets), not a "
            f"{type(data).__name__}."
        )
    return Dataset(data)
