"""Named sizes that must agree, where only a call can tell whether they do."""

from collections.abc import Callable, Iterable

import numpy as np

from rabbet.base.errors import ShapeError
from rabbet.base.sizes import Dim, Shape, may_agree
from rabbet.graph.nodes import Primitive
from rabbet.graph.values import Type, Value


def _conform(x: np.ndarray, shape: Shape, message: str, error: type[ShapeError]) -> np.ndarray:
    if x.shape != shape:
        raise error(message)
    return x


# The operand with its sizes spelt as in `shape`. It raises where their values differ.
conform: Primitive = Primitive(
    "conform",
    lambda x, shape, **_: Type(x.dtype, shape),
    _conform,
    lambda step, g: [conform(g, **step.params | {"shape": step.inputs[0].shape})],
    lambda size, inputs, batched, shape, **rest: conform(*inputs, shape=(size, *shape), **rest),
    checks=True,
)


def common_size(sizes: Iterable[Dim]) -> Dim:
    """Of sizes that are to agree, the one that is simplest, and so likeliest to meet its like."""
    return min(sizes, key=lambda size: 0 if isinstance(size, int) else len(repr(size)))


def conformed(
    x: Value, shape: Shape, message: Callable[[], str], error: type[ShapeError] = ShapeError
) -> Value:
    """x with each size in `shape` that its own may agree with.

    The other sizes are the caller's to refuse, or to broadcast where they are 1.
    """
    if x.shape == shape or x.ndim != len(shape):
        return x
    pairs = zip(x.shape, shape)
    fitted = tuple(new if old != 1 and may_agree(old, new) else old for old, new in pairs)
    return x if fitted == x.shape else conform(x, shape=fitted, message=message(), error=error)


def agreeing(name: str, *axes: tuple[Value, int]) -> list[Value]:
    """The values with one size along the axis given for each, as far as those may agree."""
    sizes = [x.shape[axis] for x, axis in axes]
    if len(set(sizes)) < 2:
        return [x for x, _ in axes]
    size, values = common_size(sizes), []
    listed = " and ".join(dict.fromkeys(str(x.shape) for x, _ in axes))
    for x, axis in axes:
        shape = list(x.shape)
        shape[axis] = size
        values.append(conformed(x, tuple(shape), lambda: f"{name}: the shapes {listed} do not fit"))
    return values
