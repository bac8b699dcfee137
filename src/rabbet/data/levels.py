"""The levels of pictures that are deeper than 8 bits, which Pillow's conversions would cut."""

import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

_DEEP_COLOUR = re.compile(r"(RGB[AX]?|LA);16([BLN])")
_BITS_PER_SAMPLE, _SAMPLE_FORMAT, _UNSIGNED = 258, 339, 1  # of TIFF


def is_deep_grey(image: Any) -> bool:
    return image.mode.startswith(("I", "F"))


def _arguments(tile: Any) -> tuple[Any, ...]:
    """Of a tile's decoder. The first is the layout of the file's samples."""
    return tile[3] if isinstance(tile[3], tuple) else (tile[3],)


def _byte_layouts(image: Any) -> tuple[str, ...]:
    """The layouts under which Pillow gives the high and the low bytes of 16-bit colour, if any."""
    if not image.tile:
        return ()
    layout, *others = _arguments(image.tile[0])
    if image.tile[0][0] == "ppm" and layout == "RGB" and others[-1] > 255:
        layout = "RGB;16B"
    if not (found := _DEEP_COLOUR.fullmatch(str(layout))):
        return ()
    if found[1] == "LA":
        return ("RGBA",)  # which gives all four bytes at once
    big = found[2] == "B" or (found[2] == "N" and sys.byteorder == "big")
    return tuple(f"{found[1]};16{order}" for order in ("BL" if big else "LB"))


def is_deep(image: Any) -> bool:
    """Whether a picture, opened and not yet decoded, has more than 8 bits to a sample."""
    return is_deep_grey(image) or bool(_byte_layouts(image))


def read_levels(
    reopen: Callable[[], AbstractContextManager[Any]], upright: Callable[[Any], Any]
) -> NDArray[Any]:
    """A deep picture as (H, W, C): grey, or colour with perhaps an alpha last."""
    with reopen() as image:
        if is_deep_grey(image):
            tags = getattr(image, "tag_v2", {})
            form = tags.get(_BITS_PER_SAMPLE), tags.get(_SAMPLE_FORMAT, (_UNSIGNED,))
            levels = np.asarray(upright(image))[..., None]
            return levels.view(np.uint32) if form == ((32,), (_UNSIGNED,)) else levels
        layouts = _byte_layouts(image)
    halves = []
    for layout in layouts:
        with reopen() as image:
            image.tile = [_read_as(tile, layout) for tile in image.tile]
            halves.append(np.asarray(upright(image)).astype(np.uint16))
    if len(halves) == 1:
        halves = [halves[0][..., [0, 0, 0, 2]], halves[0][..., [1, 1, 1, 3]]]
    return halves[0] << 8 | halves[1]


def _read_as(tile: Any, layout: str) -> Any:
    decoder, box, offset, _ = tile
    decoder, rest = ("raw", ()) if decoder == "ppm" else (decoder, _arguments(tile)[1:])
    return getattr(tile, "_make", tuple)((decoder, box, offset, (layout, *rest)))


def to_bytes(values: NDArray[Any]) -> NDArray[np.uint8]:
    """Deep grey levels for a model that learnt from 8 bits. Pillow would clip them at 255."""
    if values.dtype.kind != "f":
        levels = values / 257
    else:
        levels = np.nan_to_num(values)
        levels = levels * 255 if levels.max() <= 1 else levels
    return np.rint(levels).clip(0, 255).astype(np.uint8)
