"""The attributes that convolution and pooling share, as the window of Rabbet's primitives."""

from typing import Literal, NamedTuple

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.arrays.convert import as_value
from rabbet.arrays.named import shown
from rabbet.base.arguments import as_ints
from rabbet.base.errors import ShapeError
from rabbet.base.sizes import Dim, greatest
from rabbet.graph.values import Value
from rabbet.interop.onnx.operators.table import refuse_unless
from rabbet.nn.functional.images import channels_last, check_fit, per_axis
from rabbet.primitives.windows import Window

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
Sizes = list[int] | None


def window_of(rank: int, size: Sizes, strides: Sizes, dilations: Sizes, pads: Sizes) -> Window:
    if rank < 1:
        raise ShapeError("images must have a batch, channels and at least one more axis")
    given = {"kernel_shape": size or [], "strides": strides, "dilations": dilations}
    for name, values in (given | {"pads": pads}).items():
        if values is not None and len(values) != (count := 2 * rank if name == "pads" else rank):
            raise ShapeError(f"{name} is {values}, but images of {rank} axes need {count} numbers")
    size_, stride, dilation = (per_axis("window", k, v or 1, rank) for k, v in given.items())
    widths = as_ints(pads or [0] * 2 * rank, "pads", 0)
    before, after = (per_axis("window", "pads", w, rank, 0) for w in (widths[:rank], widths[rank:]))
    return Window(size_, stride, dilation, before, after)


def halves(total: Dim, auto_pad: str) -> tuple[Dim, Dim]:
    """The padding before and after. An odd one out goes first, except with SAME_UPPER."""
    less, more = total // 2, total - total // 2
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)


class Sliding(NamedTuple):
    window: Window
    # Padding that depends on a named size, which a window cannot hold: a pair for each axis.
    margins: tuple[tuple[Dim, Dim], ...] = ()

    def images(self, name: str, x: Array, fill: float = 0.0) -> Value:
        """Channels-last, and ready for the window."""
        refuse_unless(x.ndim <= 5, f"images of {x.ndim - 2} axes")
        if self.margins:
            widths = [(shown(before), shown(after)) for before, after in self.margins]
            x = rb.pad(x, [(0, 0), (0, 0), *widths], constant_values=fill)
        check_fit(name, as_value(x), self.window)
        return channels_last(name, as_value(x), x.ndim - 2)


def sliding(x: Array, window: Window, auto_pad: str) -> Sliding:
    """With SAME, the padding that gives ceil(size / stride) results."""
    if auto_pad == "NOTSET":
        return Sliding(window)
    none = (0,) * len(window.size)
    if auto_pad == "VALID":
        return Sliding(window._replace(before=none, after=none))
    axes = zip(as_value(x).shape[2:], window.stride, window.reach)
    pairs = [halves(greatest(reach - 1 - (n - 1) % step, 0), auto_pad) for n, step, reach in axes]
    if all(isinstance(before, int) and isinstance(after, int) for before, after in pairs):
        before, after = zip(*pairs)
        return Sliding(window._replace(before=before, after=after))
    return Sliding(window._replace(before=none, after=none), tuple(pairs))
