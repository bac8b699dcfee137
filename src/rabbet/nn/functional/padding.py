"""Padding with PyTorch's arguments."""

from typing import Any

from rabbet import arrays as xp
from rabbet.arrays import Array
from rabbet.arrays.convert import as_value
from rabbet.base.arguments import as_shape
from rabbet.base.errors import ShapeError
from rabbet.nn.functional.operands import check_option
from rabbet.primitives.checks import require

NUMPY_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def pad(input: Any, pad: Any, mode: str = "constant", value: Any = None) -> Array:
    """Add positions before and after the last axes, or remove some where a width is negative.

    `pad` starts from the last axis, as in (left, right, top, bottom). `mode` is "constant", which
    fills with `value` or zeros, "reflect", "replicate" or "circular".
    """
    x, widths = xp.asarray(input), as_shape(pad, "pad", minimum=None)
    check_option("pad", "mode", mode, "constant", *NUMPY_MODES)
    if len(widths) % 2 or len(widths) > 2 * x.ndim:
        raise ShapeError(
            f"pad: give two widths for each of the last axes of shape {x.shape}, not {widths}"
        )
    if mode != "constant" and value:
        raise ValueError(f"pad: mode {mode!r} takes no value")
    pairs = [(0, 0)] * (x.ndim - len(widths) // 2) + list(zip(widths[-2::-2], widths[::-2]))
    cuts = [[-n if isinstance(n, int) and n < 0 else 0 for n in pair] for pair in pairs]
    for size, cut in zip(x.shape, map(sum, cuts)):
        if cut and (not isinstance(size, int) or cut > size):
            message = f"pad: the widths {widths} remove more than there is of shape {x.shape}"
            if isinstance(size, int):
                raise ShapeError(message)
            require(as_value(size) >= cut, message=message, of_sizes=True)
    added = [(a + first, b + last) for (a, b), (first, last) in zip(pairs, cuts)]
    kept = tuple(slice(first, -last or None) for first, last in cuts)
    if mode == "circular":  # As in PyTorch, only this mode repeats what is left after the cut.
        return xp.pad(x[kept] if any(map(any, cuts)) else x, added, NUMPY_MODES[mode])
    if mode == "constant":
        x = xp.pad(x, added, constant_values=0 if value is None else value)
    else:
        x = xp.pad(x, added, NUMPY_MODES[mode])
    return x[kept].copy() if any(map(any, cuts)) else x
