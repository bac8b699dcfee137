"""Shapes and dtypes without data."""

import ast
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from rabbet.arrays.convert import as_value
from rabbet.arrays.core import wrap
from rabbet.arrays.tracing import trace
from rabbet.base import dtypes, sizes, trees
from rabbet.base.arguments import as_sequence, as_shape
from rabbet.base.collector import collector_paused
from rabbet.base.dtypes import DType, as_dtype
from rabbet.base.errors import ShapeError
from rabbet.base.sizes import Dim
from rabbet.graph.values import Type, Value
from rabbet.transforms.leaves import flatten, is_numeric

_OPERATORS: dict[Any, Callable[[Any, Any], Dim]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    "min": sizes.least,
    "max": sizes.greatest,
}


def _evaluate(node: ast.expr) -> Dim:
    match node:
        case ast.Name(name):
            return sizes.named(name)
        case ast.Constant(int() as number):
            return int(number)
        case ast.UnaryOp(ast.USub(), operand):
            return -_evaluate(operand)
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_evaluate(left), _evaluate(right))
        case ast.Call(ast.Name(name), [left, right], []) if name in _OPERATORS:
            return _OPERATORS[name](_evaluate(left), _evaluate(right))
    raise ValueError(node)


def _parse(text: str) -> Dim:
    if text.isidentifier():
        return sizes.named(str(text))
    try:
        return _evaluate(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, ZeroDivisionError, RecursionError, MemoryError):
        raise ShapeError(
            f"the size {text!r} is neither a name, such as 'n', nor integer arithmetic on names, "
            "such as '2 * n + 1'"
        ) from None


def _shown(size: Dim) -> Any:
    return size if isinstance(size, int) else str(size)


class Spec:
    """An array's shape and dtype. A size is an integer, a name, or arithmetic on names.

    >>> rb.Spec(("n", 784), rb.float32).shape
    ('n', 784)
    """

    __slots__ = ("_type",)

    def __init__(self, shape: Any, dtype: Any = dtypes.float32) -> None:
        items = [_parse(size) if isinstance(size, str) else size for size in as_sequence(shape)]
        self._type = Type(as_dtype(dtype), as_shape(items))

    @property
    def shape(self) -> tuple[Any, ...]:
        """The sizes: integers, and strings where they are named."""
        return tuple(map(_shown, self._type.shape))

    @property
    def dtype(self) -> DType:
        """The dtype of the elements."""
        return self._type.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._type.shape)

    @property
    def size(self) -> Any:
        """The number of elements, as a string if it depends on a name."""
        return _shown(self._type.size)

    def __repr__(self) -> str:
        return f"rb.Spec({self.shape}, rb.{self.dtype})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spec) and self._type == other._type

    def __hash__(self) -> int:
        return hash(self._type)


@collector_paused()
def eval_shape(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """What `fun` would return, with a Spec for each array. Nothing is computed or changed.

    The arguments are trees that may hold a Spec in place of any array.

    >>> rb.eval_shape(lambda x: x.sum(axis=1), rb.Spec(("n", 784), rb.float32))
    rb.Spec(('n',), rb.float32)
    """
    leaves, structure = flatten((args, kwargs))
    types = {
        index: (leaf if isinstance(leaf, Spec) else Spec(leaf.shape, leaf.dtype))._type
        for index, leaf in enumerate(leaves)
        if isinstance(leaf, Spec | np.ndarray)
    }
    found: list[Any] = []

    def body(*inputs: Value) -> list[Value]:
        for index, value in zip(types, inputs):
            leaves[index] = wrap(value)
        args, kwargs = trees.unflatten(structure, leaves)
        results, around = flatten(fun(*args, **kwargs))
        found.append(trees.unflatten(around, map(_spec_of, results)))
        return []

    trace("eval_shape", body, types.values())
    return found[0]


def _spec_of(leaf: Any) -> Any:
    if not is_numeric(leaf):
        return leaf
    value = as_value(leaf)
    return Spec(value.shape, value.dtype)
