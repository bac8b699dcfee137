"""Arithmetic on shapes that have named sizes, done while tracing, so that the results are sizes.

Where there is no rule, or the answer depends on a name's value, the result is None. The operator
then runs in the program, on numbers, as any other does.
"""

import functools
import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from rabbet.base import dtypes
from rabbet.base.dtypes import DType
from rabbet.base.sizes import Dim, at_most, greatest, least
from rabbet.graph.builder import level
from rabbet.interop.onnx.graphs import Node
from rabbet.interop.onnx.values import Symbolic, folded, of_sizes

_MOST_ELEMENTS = 128  # the pads of the most axes that an array has
_MOST_FACTOR = 256  # so that float32 is exact for any size up to 2 ** 16
_WIDE_ENOUGH = (dtypes.int32, dtypes.int64)
# Operators that only move elements, and the inputs that those come from.
_MOVERS = dict.fromkeys(
    [
        "Expand",
        "Flatten",
        "Gather",
        "GatherElements",
        "GatherND",
        "Reshape",
        "Slice",
        "Split",
        "Squeeze",
        "Tile",
        "Transpose",
        "Unsqueeze",
    ],
    slice(0, 1),
) | {
    "Concat": slice(None),
    "Where": slice(1, 3),
    "ScatterElements": slice(0, 3, 2),
    "ScatterND": slice(0, 3, 2),
}


def _quotient(a: Dim, b: Dim) -> Dim | None:
    """Rounded towards zero."""
    return greatest(a, 0) // b - greatest(-a, 0) // b if b != 0 and at_most(0, b) else None


def _less(a: Dim, b: Dim) -> bool | None:
    return True if at_most(a + 1, b) else False if at_most(b, a) else None


def _equal(a: Dim, b: Dim) -> bool | None:
    return True if a == b else False if _less(a, b) or _less(b, a) else None


_ELEMENTWISE: dict[str, Callable[..., Dim | None]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Div": _quotient,
    "Mod": lambda a, b: a % b if b != 0 and at_most(0, b) else None,
    "Abs": lambda a: greatest(a, -a),
    "Min": lambda *sizes: functools.reduce(least, sizes),
    "Max": lambda *sizes: functools.reduce(greatest, sizes),
}
_COMPARISONS: dict[str, Callable[..., bool | None]] = {
    "Equal": _equal,
    "Less": _less,
    "Greater": lambda a, b: _less(b, a),
    "LessOrEqual": lambda a, b: _less(a, b + 1),
    "GreaterOrEqual": lambda a, b: _less(b, a + 1),
}


def symbolically(
    node: Node, operands: list[Any], apply: Callable[[list[Any]], list[Any]]
) -> list[Any] | None:
    """The results of a node with a Symbolic operand. `apply` runs it on other operands."""
    name = node.operator
    if name in ("Cast", "CastLike"):
        return _cast(operands[0], node.attributes["to"] if name == "Cast" else operands[1].dtype)
    if name in ("Mul", "Div", "Floor", "Ceil") and operands[0].dtype in dtypes.FLOAT:
        return _scaled(name, *operands)
    if name not in (*_MOVERS, *_ELEMENTWISE, *_COMPARISONS, "ReduceProd"):
        return None
    tensors: list[Any] = [None if x is None else _small(x) for x in operands]
    if any(x is None and given is not None for x, given in zip(tensors, operands)):
        return None
    if name in _MOVERS:
        return _moved(node, tensors, apply)
    x = tensors[0]
    if any(x is not None and x.dtype not in _WIDE_ENOUGH for x in tensors):
        return None
    if name == "ReduceProd":
        if len(x.shape) != 1 or node.attributes.get("noop_with_empty_axes"):
            return None
        total = math.prod(_items(x).tolist())
        return [of_sizes([total] if node.attributes.get("keepdims", 1) else total, x.dtype)]
    if node.attributes.get("fmod"):
        return None
    rule = _ELEMENTWISE.get(name) or _COMPARISONS[name]
    items = np.asarray(np.frompyfunc(rule, len(tensors), 1)(*map(_items, tensors)), "O")
    if any(item is None for item in items.flat):
        return None
    return [of_sizes(items, dtypes.bool_ if name in _COMPARISONS else x.dtype)]


def _small(x: Any) -> Any:
    """A tensor that is Symbolic, or known and small, or else None."""
    if isinstance(x, Symbolic):
        return x if x.divisor == 1 else None
    if x.dtype not in dtypes.INTEGER | dtypes.BOOL or not all(type(n) is int for n in x.shape):
        return None
    return folded(x) if math.prod(x.shape) <= _MOST_ELEMENTS else None


def _items(x: np.ndarray | Symbolic) -> np.ndarray:
    return x.items if isinstance(x, Symbolic) else x.astype(object)


def _cast(x: Any, dtype: DType) -> list[Any] | None:
    """Old exporters count in floats, as for a Range. Sizes stay whole there, up to 2 ** 24."""
    if not isinstance(x, Symbolic):
        return None
    if dtype in _WIDE_ENOUGH:
        return [of_sizes(np.frompyfunc(_quotient, 2, 1)(x.items, x.divisor), dtype)]
    fits = dtype in (dtypes.float32, dtypes.float64) and x.divisor == 1
    return [Symbolic(x.items, dtype)] if fits else None


def _scaled(name: str, x: Any, by: Any = None) -> list[Any] | None:
    """`floor(n * 0.5)`, `ceil(n / 7)` and their like, where no rounding can move the result."""
    if name in ("Floor", "Ceil"):
        up = (x.divisor - 1) * (name == "Ceil")
        return [of_sizes((x.items + up) // x.divisor, x.dtype)]
    x, by = (by, x) if name == "Mul" and not isinstance(x, Symbolic) else (x, by)
    if not isinstance(x, Symbolic) or x.divisor != 1 or by.shape not in ((), x.shape):
        return None
    if (data := folded(by)) is None or not ((data > 0) & (data <= _MOST_FACTOR)).all():
        return None
    numbers = data.ravel().tolist()
    ratios = [Fraction(n) if name == "Mul" else 1 / Fraction(n) for n in numbers]
    divisor = math.lcm(*(ratio.denominator for ratio in ratios))
    factors = [int(ratio * divisor) for ratio in ratios]
    if max(divisor, *factors) > _MOST_FACTOR:
        return None
    items = np.array(x.items * np.array(factors, object).reshape(data.shape), object)
    return [Symbolic(items, x.dtype, divisor)]


def _moved(
    node: Node, tensors: list[Any], apply: Callable[[list[Any]], list[Any]]
) -> list[Any] | None:
    """The operator itself is run, on each element's place in a pool of them all."""
    sources = range(len(tensors))[_MOVERS[node.operator]]
    others = [x for n, x in enumerate(tensors) if n not in sources]
    if any(isinstance(x, Symbolic) for x in others):
        return None
    if node.attributes.get("reduction", "none") != "none":
        return None
    pool: list[Dim] = []
    dtype = tensors[sources[0]].dtype
    for n in sources:
        items = _items(tensors[n])
        tensors[n] = np.arange(len(pool), len(pool) + items.size).reshape(items.shape)
        pool += items.flat
    with level(None):
        results = list(map(np.asarray, apply(tensors)))
    if any(places.size > _MOST_ELEMENTS for places in results):
        return None
    return [of_sizes(np.array(pool, object)[places], dtype) for places in results]
