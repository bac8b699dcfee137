"""Picture files of mixed sizes and modes, and folders of them."""

import contextlib
import dataclasses
import io
import math
import os
import struct
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from rabbet.base.errors import RabbetWarning
from rabbet.data.errors import DataError
from rabbet.data.levels import (
    correct_layouts,
    hides_low_bytes,
    is_deep,
    is_deep_grey,
    read_levels,
    to_bytes,
)

T = TypeVar("T")

# Pillow opens more formats, but hands some of them to other programs, which can run code.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_SUFFIXES = ".png .jpg .jpeg .jfif .bmp .gif .tif .tiff .webp .ppm .pgm .pbm .pnm"
_GREY_MODES = ("1", "L", "LA", "I", "F")
_ORIENTATION, _SIDEWAYS = 0x0112, (5, 6, 7, 8)  # of Exif
_LUMA = np.array([0.299, 0.587, 0.114])  # ITU-R 601, as in Pillow's own conversion to grey


def is_picture(path: Path) -> bool:
    """Whether the file's name says that it is a picture."""
    return has_picture_suffix(path.name) and not is_hidden(path.name)


def has_picture_suffix(name: str) -> bool:
    return name.lower().endswith(tuple(_SUFFIXES.split()))


def is_hidden(name: str) -> bool:
    """Whether a file or folder is one that systems and editors leave behind."""
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def find_pictures(folder: Path) -> tuple[list[Path], list[Path]]:
    """The pictures and the stray files under `folder`, in an order that is the same anywhere."""
    pictures: list[Path] = []
    strays: list[Path] = []

    def refuse(error: OSError) -> None:
        raise DataError(f"{error.filename}: cannot be read ({error.strerror}).")

    seen = set()
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        # A link may lead in a circle, or to a folder that has been read.
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not is_hidden(name))
        for path in (Path(parent, name) for name in sorted(files) if not is_hidden(name)):
            (pictures if is_picture(path) else strays).append(path)
    return pictures, strays


class Decoding(NamedTuple):
    """How pictures become rows of `shape`, which is (C, H, W).

    With `white`, the level of a deep picture that becomes 255, the rows are floats and keep every
    level. Without it they are bytes.
    """

    shape: tuple[int, ...]
    white: float | None = None

    @property
    def dtype(self) -> Any:
        if self.white is None:
            return np.uint8
        return np.float32 if self.white < 2**22 else np.float64  # which tells 32-bit levels apart


class Sizing(NamedTuple):
    """How a size is chosen: `side` by `side`, or else the median, at most `longest` a side."""

    side: int | None = None
    longest: int = 64


@dataclasses.dataclass(frozen=True, eq=False)
class Held:
    """A picture in memory, as its file's bytes or a PIL image. Messages call it `name`."""

    name: str
    contents: Any

    @classmethod
    def of(cls, name: str, contents: Any) -> "Held":
        held = cls(name, contents)
        if hasattr(contents, "load"):
            # A PIL image reads its file on first use, which threads must not do at once.
            with _quietly(), _faults_named(held):
                contents.load()
        return held

    def __str__(self) -> str:
        return self.name


Picture = Path | Held


@dataclasses.dataclass(frozen=True)
class Pictures:
    """Picture files, not yet decoded because their size and mode are not yet chosen."""

    paths: Sequence[Picture]

    def usual_decoding(self, sizing: Sizing | None = None) -> Decoding:
        """Colour if any has it, and a size by `sizing` from their upright sizes."""
        side, longest = sizing or Sizing()
        sizes, deep, cut, channels = [], [], [], 1
        with _quietly():
            for path in self.paths:
                with _opened(path) as image:
                    sizes.append(_upright_size(path, image)[::-1])
                    deep += [path] * is_deep(image)
                    cut += [path] * hides_low_bytes(image)
                    if image.mode.partition(";")[0] not in _GREY_MODES:
                        channels = 3
        if cut:
            message = (
                f"{cut[0]}: only 8 of its 16 bits can be read, as of any compressed TIFF with "
                "separate planes or PPM in text. Save such pictures as PNG, or as interleaved TIFF."
            )
            warnings.warn(message, RabbetWarning, stacklevel=2)
        white = _white_of(deep, len(deep) < len(self.paths)) if deep else None
        if side is not None:
            return Decoding((channels, side, side), white)
        median = np.median(sizes, axis=0)
        height, width = np.rint(median * min(1, longest / median.max())).clip(1).tolist()
        return Decoding((channels, int(height), int(width)), white)

    def decode(self, decoding: Decoding) -> NDArray[Any]:
        """All the pictures, upright and stretched to one shape, as (N, C, H, W)."""
        pixels = np.empty((len(self.paths), *decoding.shape), decoding.dtype)

        def fill(row: int) -> None:
            pixels[row] = _decode(self.paths[row], decoding)

        _in_threads(fill, range(len(self.paths)))
        return pixels


def _in_threads(function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    # Pillow releases the interpreter's lock while it decodes.
    with _quietly(), ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as workers:
        return list(workers.map(function, items))


def _pillow(path: Picture) -> ModuleType:
    try:
        import PIL.Image
        import PIL.ImageOps
    except ImportError:
        raise DataError(f"{path}: pictures need Pillow: pip install 'rabbet[data]'") from None
    return PIL


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Pillow warns of odd metadata, which has no bearing on the pixels."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=UserWarning, module="PIL")
        yield


@contextlib.contextmanager
def _opened(path: Picture) -> Iterator[Any]:
    with _faults_named(path):
        if isinstance(path, Held) and hasattr(path.contents, "load"):
            image = path.contents.copy()
            image.tile = []  # as of a file that has been decoded
            yield image
            return
        file = io.BytesIO(path.contents) if isinstance(path, Held) else path
        with _pillow(path).Image.open(file, formats=_FORMATS) as image:
            correct_layouts(image)
            yield image


@contextlib.contextmanager
def _faults_named(path: Picture) -> Iterator[None]:
    images = _pillow(path).Image
    faults = (OSError, ValueError, TypeError, SyntaxError, EOFError, struct.error)
    try:
        yield
    except (*faults, images.DecompressionBombError) as error:
        cause = "unknown format" if isinstance(error, images.UnidentifiedImageError) else error
        raise DataError(
            f"{path}: cannot be read as a picture ({cause}). Replace or remove it."
        ) from None


def _upright_size(path: Picture, image: Any) -> tuple[int, int]:
    # The method of a PNG would decode all its pixels, in search of tags that come after them.
    tags = _pillow(path).Image.Image.getexif(image)
    # Newer Pillows have turned a TIFF's `size` already.
    size = (tags[256], tags[257]) if image.format == "TIFF" else image.size
    return size[::-1] if tags.get(_ORIENTATION) in _SIDEWAYS else size


def _levels(path: Picture) -> NDArray[Any]:
    return read_levels(lambda: _opened(path), _pillow(path).ImageOps.exif_transpose)


def _white_of(deep: list[Picture], beside_bytes: bool) -> float:
    """The top of the narrowest range, of 0 to 1 or of 8 or more bits, that holds every level."""

    def top(path: Picture) -> int:
        levels = _levels(path)[..., :3]
        largest = np.abs(levels, dtype=np.float64).max(initial=0, where=np.isfinite(levels))
        if levels.dtype.kind == "f" and largest <= 1:
            return 1
        # Beside 8-bit pictures, a dark one of 16 bits must stay dark.
        least = 16 if beside_bytes and levels.dtype.kind != "f" else 8
        return 2 ** max(least, math.ceil(largest).bit_length()) - 1

    return float(max(_in_threads(top, deep)))


def _decode(path: Picture, decoding: Decoding) -> NDArray[Any]:
    pillow, (channels, height, width) = _pillow(path), decoding.shape
    with _opened(path) as image:
        if decoding.white is not None and is_deep(image):
            return _decode_deep(path, decoding.white, *decoding.shape)
        # A JPEG can be decoded at a fraction of its size, and of the cost.
        image.draft(None, (2 * max(height, width),) * 2)
        image = pillow.ImageOps.exif_transpose(image)
        if is_deep_grey(image):
            image = pillow.Image.fromarray(to_bytes(np.asarray(image)))
        elif image.has_transparency_data:
            white = pillow.Image.new("RGBA", image.size, "white")
            image = pillow.Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert("L" if channels == 1 else "RGB")
        image = image.resize((width, height), pillow.Image.Resampling.BILINEAR)
        return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)


def _decode_deep(
    path: Picture, white: float, channels: int, height: int, width: int
) -> NDArray[Any]:
    images, raw = _pillow(path).Image, _levels(path)
    levels = np.nan_to_num(raw.astype(np.float64), posinf=white, neginf=0)
    if levels.shape[2] == 4:
        opacity = levels[..., 3:] / 65535
        levels = levels[..., :3] * opacity + white * (1 - opacity)
    if levels.shape[2] > channels:
        levels = levels @ _LUMA[:, None]
    if levels.shape[:2] != (height, width):
        # Pillow resizes in float32, which would lose the last digits of large integers.
        least = 0 if raw.dtype.kind == "f" else levels.min()
        planes = map(images.fromarray, np.moveaxis(levels - least, 2, 0).astype(np.float32))
        resized = [plane.resize((width, height), images.Resampling.BILINEAR) for plane in planes]
        levels = np.stack(resized, axis=2, dtype=np.float64) + least
    # Grey is repeated for each channel as it is assigned.
    return levels.transpose(2, 0, 1) * 255 / white
