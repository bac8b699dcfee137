"""HDF5 files, streamed through a cache of fixed size."""

import contextlib
import math
import threading
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rabbet.data.errors import DataError, quoted
from rabbet.data.order import WINDOW_BLOCKS
from rabbet.data.rows import Index

SIGNATURE = b"\x89HDF\r\n\x1a\n"
_BLOCK_BYTES = 1 << 19


@contextlib.contextmanager
def _naming(name: object) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except (OSError, KeyError, RuntimeError, TypeError, ValueError, OverflowError) as error:
        # h5py maps the library's faults onto all of these.
        raise DataError(f"{name}: is damaged, truncated or not HDF5 ({error}).") from None


class Stored:
    """One dataset of an HDF5 file. Its rows are read in blocks, of which the latest are kept."""

    def __init__(self, dataset: Any, name: str) -> None:
        self._dataset = dataset
        self.name = name
        self.shape: tuple[int, ...] = dataset.shape or ()
        self.dtype: np.dtype[Any] = dataset.dtype.newbyteorder("=")
        row_bytes = max(1, math.prod(self.shape[1:]) * self.dtype.itemsize)
        self.block = max(1, _BLOCK_BYTES // row_bytes)
        if dataset.chunks and dataset.chunks[0] <= 4 * self.block:
            # A chunk is unpacked whole, so a block should not end within one.
            self.block = max(1, self.block // dataset.chunks[0]) * dataset.chunks[0]
        self._cache: NDArray[Any] | None = None
        self._slots: OrderedDict[int, int] = OrderedDict()
        self._lock = threading.Lock()

    def attribute(self, key: str) -> NDArray[Any] | None:
        """The value of an attribute, if there is one."""
        with _naming(self.name):
            return np.asarray(self._dataset.attrs[key]) if key in self._dataset.attrs else None

    def read(self) -> NDArray[Any]:
        """The whole dataset, for the small ones beside the inputs."""
        self.check()
        with _naming(self.name):
            values = np.asarray(self._dataset[()])
            return values.astype("S") if values.dtype.hasobject else values.astype(self.dtype)

    def check(self) -> None:
        """Refuse a dataset whose values are not all in this file."""
        dataset = self._dataset
        with _naming(self.name):
            if dataset.is_virtual or dataset.external:
                raise DataError(f"{self.name}: keeps its values in other files. Copy them into it.")
            if dataset.chunks:
                counts = (-(-size // chunk) for size, chunk in zip(self.shape, dataset.chunks))
                whole = dataset.id.get_num_chunks() >= math.prod(counts)
            else:
                needed = math.prod(self.shape) * self.dtype.itemsize
                whole = needed <= min(dataset.id.get_storage_size(), dataset.file.id.get_filesize())
        if not whole:
            raise DataError(
                f"{self.name}: claims the shape {self.shape}, more data than the file holds. "
                "Part of it was never written."
            )

    def __getitem__(self, index: Index) -> NDArray[Any]:
        blocks, offsets = np.divmod(index, self.block)
        wanted, which = np.unique(blocks, return_inverse=True)
        if len(wanted) > 2 * WINDOW_BLOCKS:
            return np.concatenate([self[half] for half in np.array_split(index, 2)])
        with self._lock:
            if self._cache is None:
                # A batch can straddle two windows of the shuffle.
                rows = min(self.shape[0], 2 * WINDOW_BLOCKS * self.block)
                self._cache = np.empty((rows, *self.shape[1:]), self.dtype)
            for block in self._slots.keys() & wanted.tolist():
                self._slots.move_to_end(block)
            starts = np.array([self._start(block) for block in wanted.tolist()], np.intp)
            return self._cache[starts[which] + offsets]

    def _start(self, block: int) -> int:
        """Where `block` is in the cache, after reading it if need be."""
        assert self._cache is not None
        if block not in self._slots:
            first = block * self.block
            with _naming(f"{self.name}, from row {first:,}"):
                values = self._dataset[first : first + self.block]
            if self.shape[0] == len(self._cache):
                start = first
            elif len(self._slots) < 2 * WINDOW_BLOCKS:
                start = len(self._slots) * self.block
            else:
                _, start = self._slots.popitem(last=False)
            self._cache[start : start + len(values)] = values
            self._slots[block] = start
        return self._slots[block]


def open_hdf5(path: Path) -> dict[str, Stored]:
    """The datasets of a file, by their paths within it. Links to other files are not followed."""
    try:
        import h5py
    except ImportError:
        raise DataError(f"{path}: reading HDF5 needs h5py: pip install 'rabbet[data]'") from None
    datasets = {}

    def visit(key: str | bytes, item: Any) -> None:
        if isinstance(item, h5py.Dataset) and isinstance(key, str):
            datasets[key] = Stored(item, f"{path}, dataset {quoted(key)}")

    with _naming(path):
        h5py.File(path, "r").visititems(visit)
    return datasets
