"""Weights that a Module computes from others whenever they are read.

Nothing is stored, so such a weight is never stale, and no transform has to carry it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rabbet.arrays.core import Array
from rabbet.arrays.stateful import Stateful, attributes


@dataclass(frozen=True, eq=False)
class Derived:
    """`compute` is given the Module, so that a copy of that computes from its own parameters."""

    name: str
    shape: tuple[int, ...]
    compute: Callable[[Any], Array]


def find(module: Stateful, name: str) -> Derived | None:
    everything: tuple[Derived, ...] = attributes(module).get("_derived", ())
    return next((each for each in everything if each.name == name), None)


def outline(module: Stateful, name: str) -> Any:
    """What has a weight's shape. To compute a derived one might advance its state."""
    return find(module, name) or getattr(module, name)
