"""Conditions on data that a program must test as it runs."""

import numpy as np

from rabbet.graph.nodes import Primitive
from rabbet.graph.values import Type


def _require(holds: np.ndarray, message: str) -> np.ndarray:
    if not holds.all():
        raise ValueError(message)
    return holds


# Raises ValueError(message) unless every element is true.
require: Primitive = Primitive(
    "require",
    lambda holds, message: Type(holds.dtype, holds.shape),
    _require,
    batch=lambda size, inputs, batched, message: require(*inputs, message=message),
    checks=True,
)
