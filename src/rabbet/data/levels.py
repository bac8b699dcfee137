"""The levels of pictures that are deeper than 8 bits, which Pillow's conversions would cut."""

import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

_DEEP_COLOUR = re.compile(r"(RGB[AX]?|LA|[RGBA]);16([BLN])")
_BITS_PER_SAMPLE, _PLANAR_CONFIGURATION, _SAMPLE_FORMAT = 258, 284, 339  # TIFF's tags
_UNSIGNED, _SIGNED, _FLOAT, _IN_PLANES = 1, 2, 3, 2  # and their values
_GREY_LAYOUTS = {
    (16, _UNSIGNED): "I;16{}",
    (16, _SIGNED): "I;16{}S",
    (32, _SIGNED): "I;32{}S",
    (32, _FLOAT): "F;32{}F",
}


def is_deep_grey(image: Any) -> bool:
    return image.mode.startswith(("I", "F"))


def _arguments(tile: Any) -> tuple[Any, ...]:
    """Of a tile's decoder. The first is the layout of the file's samples."""
    return tile[3] if isinstance(tile[3], tuple) else (tile[3],)


def _sample_type(tags: Any) -> tuple[int, int]:
    return tags.get(_BITS_PER_SAMPLE, (1,))[0], tags.get(_SAMPLE_FORMAT, (_UNSIGNED,))[0]


def _is_planar(image: Any) -> bool:
    return image.format == "TIFF" and image.tag_v2.get(_PLANAR_CONFIGURATION) == _IN_PLANES


def correct_layouts(image: Any) -> None:
    """Pillow takes a TIFF's separate planes for bytes, and swaps what libtiff has swapped."""
    if image.format != "TIFF" or not image.tile:
        return
    sample, is_big = _sample_type(image.tag_v2), image.tag_v2.prefix == b"MM"
    by_libtiff = image.tile[0][0] == "libtiff"
    if is_deep_grey(image) and sample in _GREY_LAYOUTS:
        if by_libtiff and sample[1] != _UNSIGNED:
            image.tile = [_read_as(image.tile[0], _GREY_LAYOUTS[sample].format("N"))]
        elif not by_libtiff and _is_planar(image):
            layout = _GREY_LAYOUTS[sample].format("B" * is_big)
            image.tile = [_read_as(tile, layout) for tile in image.tile]
    elif sample[0] == 16 and not by_libtiff and _is_planar(image):
        ending = ";16B" if is_big else ";16L"
        image.tile = [_read_as(tile, _arguments(tile)[0][0] + ending) for tile in image.tile]


def hides_low_bytes(image: Any) -> bool:
    """Whether it has 16-bit colour of which Pillow can give only the high bytes."""
    if is_deep_grey(image) or not image.tile:
        return False
    if image.tile[0][0] == "ppm_plain":
        return image.mode == "RGB" and _arguments(image.tile[0])[-1] > 255
    return image.tile[0][0] == "libtiff" and _is_planar(image) and is_deep(image)


def _byte_layouts(tile: Any) -> tuple[str, ...]:
    """The layouts under which Pillow gives the high and the low bytes of 16-bit colour, if any."""
    layout, *others = _arguments(tile)
    if tile[0] == "ppm" and layout == "RGB" and others[-1] > 255:
        layout = "RGB;16B"
    if not (found := _DEEP_COLOUR.fullmatch(str(layout))):
        return ()
    if found[1] == "LA":
        return ("RGBA",)  # which gives all four bytes at once
    big = found[2] == "B" or (found[2] == "N" and sys.byteorder == "big")
    return tuple(f"{found[1]};16{order}" for order in ("BL" if big else "LB"))


def is_deep(image: Any) -> bool:
    """Whether a picture, opened and not yet decoded, has more than 8 bits to a sample."""
    return is_deep_grey(image) or bool(image.tile and _byte_layouts(image.tile[0]))


def read_levels(
    reopen: Callable[[], AbstractContextManager[Any]], upright: Callable[[Any], Any]
) -> NDArray[Any]:
    """A deep picture as (H, W, C): grey, or colour with perhaps an alpha last."""
    with reopen() as image:
        if is_deep_grey(image):
            sample = _sample_type(getattr(image, "tag_v2", {}))
            levels = np.asarray(upright(image))[..., None]
            return levels.view(np.uint32) if sample == (32, _UNSIGNED) else levels
        count = len(_byte_layouts(image.tile[0]))
    halves = []
    for half in range(count):
        with reopen() as image:
            image.tile = [_read_as(tile, _byte_layouts(tile)[half]) for tile in image.tile]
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
