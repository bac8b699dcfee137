"""Conditions on data that a program must test as it runs."""

import numpy as np

from rabbet.base.errors import ShapeError
from rabbet.graph.nodes import Primitive
from rabbet.graph.values import Type


def unmet(message: str, of_sizes: bool) -> ValueError:
    """A named size that does not fit gets the error that a fixed one would."""
    return ShapeError(message) if of_sizes else ValueError(message)


def _require(holds: np.ndarray, message: str, of_sizes: bool = False) -> np.ndarray:
    if not holds.all():
        raise unmet(message, of_sizes)
    return holds


# Raises unless every element is true.
require = Primitive(
    "require",
    lambda holds, **_: Type(holds.dtype, holds.shape),
    _require,
    batch="leading_axis",
    checks=True,
)
