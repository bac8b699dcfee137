"""Operations that are written in other primitives and have a gradient rule of their own."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rabbet.graph.builder import level
from rabbet.graph.interpreter import fold
from rabbet.graph.nodes import BatchRule, Cost, Primitive
from rabbet.graph.values import Const, Value
from rabbet.primitives.shapes import like_first


class Composite(Primitive):
    """`body(*values, **params)` gives the value, or a list of them, and is inlined by the passes.

    Without `infer`, the result has the first operand's dtype and shape.
    """

    def __init__(
        self,
        name: str,
        body: Callable[..., Any],
        gradient: Callable[..., Any] | None,
        batch: BatchRule | None,
        infer: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(name, infer or like_first, reference_of(body), gradient, batch)
        self.body, self.cost = body, Cost(24)  # most hold a transcendental function and a few sums


def reference_of(body: Callable[..., Any]) -> Callable[..., Any]:
    """A function of values as one of NumPy arrays."""

    def compute(*arrays: np.ndarray, **params: Any) -> Any:
        with level(None):
            result = body(*map(Const, arrays), **params)
        return list(map(fold, result)) if isinstance(result, list) else fold(result)

    return compute


def inline(primitive: Composite, *operands: Value, **params: Any) -> Any:
    """The rewrite rule that puts a Composite's body in its place."""
    return primitive.body(*operands, **params)
