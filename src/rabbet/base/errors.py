"""Rabbet's exceptions. Each also subclasses the built-in that NumPy would raise."""


class RabbetError(Exception):
    """The base of every error that Rabbet raises on purpose."""


class ShapeError(RabbetError, ValueError):
    """Shapes that do not fit the operation or each other."""


class AxisError(ShapeError, IndexError):
    """An axis that the array does not have."""


class DTypeError(RabbetError, TypeError):
    """A dtype, cast or Python type that the operation does not take."""


class RangeError(RabbetError, OverflowError):
    """A number that does not fit the type that it must take."""


class BoundsError(RabbetError, IndexError):
    """An index out of range, or one that is not valid."""


class SliceError(ShapeError, BoundsError):
    """A slice whose named bound lies beyond its axis, where a fixed one would be cut short."""


class AllocationError(RabbetError, MemoryError):
    """An array too large to allocate."""


class KernelError(RabbetError, ArithmeticError):
    """In debug mode, a compiled kernel whose result is not the reference's."""


class NanError(RabbetError, FloatingPointError):
    """A NaN that a jitted call made while `rb.config.nan_guard` is on."""


class TraceError(RabbetError, TypeError):
    """Code under a transform that cannot mean what it means eagerly."""


class StateError(RabbetError, RuntimeError):
    """An array or parameter that is donated, missing, replaced or not writable."""


class DeviceError(RabbetError, RuntimeError):
    """A device that is absent, has failed, or is mixed with another."""


class FormatError(RabbetError, ValueError):
    """A file that is damaged, ambiguous or of the wrong kind."""


class SettingError(RabbetError, ValueError):
    """An unknown setting, or a value that it cannot take."""


class RabbetWarning(UserWarning):
    """Something that works, but probably not as it was meant to."""
