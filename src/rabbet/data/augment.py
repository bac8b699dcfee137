"""Random flips and crops of images."""

import dataclasses
import operator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from rabbet.data.errors import DataError
from rabbet.data.order import AUGMENT, random_bits
from rabbet.data.rows import Index


@dataclasses.dataclass(frozen=True)
class Augment:
    """Changes to images of shape (C, H, W), drawn from the seed, the epoch and the row alone.

    `flip` mirrors half of them from left to right. `crop` pads each side by that many pixels,
    repeating the edge, and cuts a window of the old size at a random place.
    """

    flip: bool = False
    crop: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "crop", operator.index(self.crop))
        if self.crop < 0:
            raise ValueError(f"crop must be 0 or more pixels, not {self.crop}.")

    def __call__(self, images: NDArray[Any], rows: Index, seed: int, epoch: int) -> NDArray[Any]:
        """The changed copies of `images`, which are the dataset's rows numbered `rows`."""
        if images.ndim != 4:
            raise DataError(
                f"Flips and crops need images of shape (C, H, W), not rows of {images.shape[1:]}."
            )
        size = images.shape[2:]
        if self.crop >= min(size):
            raise DataError(f"A crop of {self.crop} pixels can miss an image of {size} altogether.")
        bits = (random_bits(rows, seed, AUGMENT, epoch) >> np.uint64(1)).astype(np.int64)
        if self.crop:
            places = 2 * self.crop + 1
            top, left = np.divmod((bits >> 1) % places**2, places)
            margin = (self.crop, self.crop)
            padded = np.pad(images, ((0, 0), (0, 0), margin, margin), mode="edge")
            windows = sliding_window_view(padded, size, axis=(2, 3))
            images = windows[np.arange(len(rows)), :, top, left]
        if self.flip:
            images = np.where((bits & 1 == 1)[:, None, None, None], images[..., ::-1], images)
        return np.ascontiguousarray(images)
