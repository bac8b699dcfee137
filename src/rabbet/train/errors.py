"""The ways in which training stops short."""

from rabbet.base.errors import FormatError, RabbetError


class RecipeError(FormatError):
    """A recipe or an option that is unknown, or has a value that it cannot take."""


class RunError(RabbetError, RuntimeError):
    """A run that cannot start or go on without mixing up or overwriting another."""


class DivergenceError(RabbetError, FloatingPointError):
    """A loss or a weight that is no longer a finite number."""
