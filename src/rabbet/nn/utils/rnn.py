"""Sequences of different lengths as one batch."""

from collections.abc import Iterable
from typing import Any

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.arrays.convert import as_value
from rabbet.arrays.named import shown
from rabbet.base.arguments import as_ints
from rabbet.base.errors import ShapeError
from rabbet.base.sizes import Dim, greatest
from rabbet.nn.functional.operands import check_option

__all__ = ["pad_sequence", "unpad_sequence"]


def pad_sequence(
    sequences: Iterable[Any],
    batch_first: bool = False,
    padding_value: Any = 0.0,
    padding_side: str = "right",
) -> Array:
    """Stack arrays of shape (length, ...) as (longest, batch, ...), or with the batch first."""
    check_option("pad_sequence", "padding_side", padding_side, "right", "left")
    arrays = [rb.asarray(each) for each in sequences]
    if not arrays:
        raise ShapeError("pad_sequence: there are no sequences")
    shapes = [as_value(x).shape for x in arrays]
    longest: Dim = 0
    for place, shape in enumerate(shapes):
        if not shape or shape[1:] != shapes[0][1:]:
            raise ShapeError(
                f"pad_sequence: sequences have shape (length, ...) and differ only in length, but "
                f"the first has shape {shapes[0]} and number {place} has {shape}"
            )
        longest = greatest(longest, shape[0])
    padded = []
    for x, shape in zip(arrays, shapes):
        missing = shown(longest - shape[0])
        widths = (0, missing) if padding_side == "right" else (missing, 0)
        padded.append(rb.pad(x, {0: widths}, constant_values=padding_value))
    return rb.stack(padded, axis=0 if batch_first else 1)


def unpad_sequence(padded_sequences: Any, lengths: Any, batch_first: bool = False) -> list[Array]:
    """The sequences that `pad_sequence` has padded on the right."""
    x, sizes = rb.asarray(padded_sequences), as_ints(lengths, "unpad_sequence: lengths", 0)
    rows = x if batch_first or x.ndim < 2 else rb.moveaxis(x, 1, 0)
    if x.ndim < 2 or len(sizes) != rows.shape[0] or max(sizes, default=0) > rows.shape[1]:
        raise ShapeError(f"unpad_sequence: the lengths {sizes} do not fit shape {x.shape}")
    return [rows[place, :size].copy() for place, size in enumerate(sizes)]
