"""Picture files of mixed sizes and modes, and folders of them."""

import contextlib
import dataclasses
import os
import struct
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rabbet.data.errors import DataError

# Pillow opens more formats, but hands some of them to other programs, which can run code.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_SUFFIXES = ".png .jpg .jpeg .jfif .bmp .gif .tif .tiff .webp .ppm .pgm .pbm .pnm"
_GREY_MODES = ("1", "L", "LA", "I", "F")
_LONGEST_SIDE = 64


def is_picture(path: Path) -> bool:
    """Whether the file's name says that it is a picture."""
    return path.suffix.lower() in _SUFFIXES.split() and not is_hidden(path.name)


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


@dataclasses.dataclass(frozen=True)
class Pictures:
    """Picture files, not yet decoded because their size and mode are not yet chosen."""

    paths: list[Path]

    def usual_shape(self, side: int | None = None) -> tuple[int, int, int]:
        """(C, H, W): colour if any has it, and `side` or else the median size, at most 64."""
        sizes, channels = [], 1
        with _quietly():
            for path in self.paths:
                with _opened(path) as image:
                    sizes.append(image.size[::-1])
                    if image.mode.partition(";")[0] not in _GREY_MODES:
                        channels = 3
        if side is not None:
            return channels, side, side
        median = np.median(sizes, axis=0)
        height, width = np.rint(median * min(1, _LONGEST_SIDE / median.max())).clip(1).tolist()
        return channels, int(height), int(width)

    def decode(self, shape: tuple[int, ...]) -> NDArray[np.uint8]:
        """All the pictures, upright and stretched to `shape`, as (N, C, H, W)."""
        pixels = np.empty((len(self.paths), *shape), np.uint8)

        def fill(row: int) -> None:
            pixels[row] = _decode(self.paths[row], *shape)

        # Pillow releases the interpreter's lock while it decodes.
        with _quietly(), ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as workers:
            list(workers.map(fill, range(len(self.paths))))
        return pixels


def _pillow(path: Path) -> ModuleType:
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
def _opened(path: Path) -> Iterator[Any]:
    images = _pillow(path).Image
    faults = (OSError, ValueError, TypeError, SyntaxError, EOFError, struct.error)
    try:
        with images.open(path, formats=_FORMATS) as image:
            yield image
    except (*faults, images.DecompressionBombError) as error:
        cause = "unknown format" if isinstance(error, images.UnidentifiedImageError) else error
        raise DataError(
            f"{path}: cannot be read as a picture ({cause}). Replace or remove it."
        ) from None


def _decode(path: Path, channels: int, height: int, width: int) -> NDArray[np.uint8]:
    pillow = _pillow(path)
    with _opened(path) as image:
        # A JPEG can be decoded at a fraction of its size, and of the cost.
        image.draft(None, (2 * max(height, width),) * 2)
        image = pillow.ImageOps.exif_transpose(image)
        if image.mode.startswith(("I", "F")):
            image = pillow.Image.fromarray(_to_bytes(np.asarray(image)))
        elif image.has_transparency_data:
            white = pillow.Image.new("RGBA", image.size, "white")
            image = pillow.Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert("L" if channels == 1 else "RGB")
        image = image.resize((width, height), pillow.Image.Resampling.BILINEAR)
        return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)


def _to_bytes(values: NDArray[Any]) -> NDArray[np.uint8]:
    """Deep grey levels as 8 bits. Pillow's own conversion clips them at 255."""
    if values.dtype.kind != "f":
        levels = values / 257
    else:
        levels = np.nan_to_num(values)
        levels = levels * 255 if levels.max() <= 1 else levels
    return np.rint(levels).clip(0, 255).astype(np.uint8)
