"""Padding as layers. `padding` is one width for every side, or widths in the order of `F.pad`."""

from typing import Any, ClassVar

from rabbet.arrays import Array
from rabbet.base.arguments import as_ints
from rabbet.base.errors import ShapeError
from rabbet.nn import functional as F
from rabbet.nn.layers.configured import Configured


class _Pad(Configured):
    _rank: ClassVar[int]
    _mode: ClassVar[str] = "constant"
    value: Any = None

    def __init__(self, padding: Any) -> None:
        super().__init__()
        name, sides = type(self).__name__, 2 * self._rank
        widths = as_ints(padding, f"{name}: padding")
        # As in PyTorch, a constant may go around more axes than the layer's name says, or fewer.
        if len(widths) not in (1, sides) and (self._mode != "constant" or len(widths) % 2):
            raise ShapeError(f"{name}: padding must be one integer or {sides}, not {widths}")
        self.padding = widths * sides if len(widths) == 1 else widths

    def forward(self, input: Any) -> Array:
        return F.pad(input, self.padding, self._mode, self.value)


class _ConstantPad(_Pad):
    def __init__(self, padding: Any, value: float) -> None:
        super().__init__(padding)
        self.value = value


class ZeroPad1d(_Pad):
    """Zeros around the last axis."""

    _rank = 1


class ZeroPad2d(_Pad):
    """Zeros around the last two axes."""

    _rank = 2


class ZeroPad3d(_Pad):
    """Zeros around the last three axes."""

    _rank = 3


class ConstantPad1d(_ConstantPad):
    """`value` around the last axis."""

    _rank = 1


class ConstantPad2d(_ConstantPad):
    """`value` around the last two axes."""

    _rank = 2


class ConstantPad3d(_ConstantPad):
    """`value` around the last three axes."""

    _rank = 3


class ReflectionPad1d(_Pad):
    """Mirror images around the last axis."""

    _rank = 1
    _mode = "reflect"


class ReflectionPad2d(_Pad):
    """Mirror images around the last two axes."""

    _rank = 2
    _mode = "reflect"


class ReflectionPad3d(_Pad):
    """Mirror images around the last three axes."""

    _rank = 3
    _mode = "reflect"


class ReplicationPad1d(_Pad):
    """Copies of the edge around the last axis."""

    _rank = 1
    _mode = "replicate"


class ReplicationPad2d(_Pad):
    """Copies of the edge around the last two axes."""

    _rank = 2
    _mode = "replicate"


class ReplicationPad3d(_Pad):
    """Copies of the edge around the last three axes."""

    _rank = 3
    _mode = "replicate"


class CircularPad1d(_Pad):
    """The opposite side around the last axis."""

    _rank = 1
    _mode = "circular"


class CircularPad2d(_Pad):
    """The opposite side around the last two axes."""

    _rank = 2
    _mode = "circular"


class CircularPad3d(_Pad):
    """The opposite side around the last three axes."""

    _rank = 3
    _mode = "circular"
