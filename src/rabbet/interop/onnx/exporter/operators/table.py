"""ONNX's operators as nodes of a Rabbet graph, and the table of rules that make them.

A rule takes a primitive's operands and parameters. It gives the result, written in `op` and in
other primitives, which are translated in their turn; or None, to leave the node to a later rule.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np

from rabbet.base import dtypes
from rabbet.base.dtypes import DType
from rabbet.base.sizes import Dim, Shape, names_in
from rabbet.graph.nodes import Primitive
from rabbet.graph.rewriting import Rule, made_by
from rabbet.graph.values import Const, Type, Value
from rabbet.passes.simplify.views import distinct
from rabbet.primitives import elementwise as ew
from rabbet.primitives import reductions, shapes, sorting
from rabbet.primitives.pointwise import astype

OPSET = 20  # the first that has Gelu; ONNX Runtime has run it since 1.17

# ONNX Runtime has arithmetic for few other dtypes, whatever the standard allows.
FLOATS = frozenset({dtypes.float32, dtypes.float64})
INTEGERS = frozenset({dtypes.int32, dtypes.int64})
WIDE = FLOATS | INTEGERS
USUAL = WIDE | {dtypes.float16}
SINGLE_OR_HALF = frozenset({dtypes.float32, dtypes.float16})
FLOATS_OR_HALF = FLOATS | SINGLE_OR_HALF
ANY = dtypes.ALL - dtypes.COMPLEX

RULES: dict[Primitive, list[Rule]] = {}
F = TypeVar("F", bound=Callable[..., Any])

_COMPARING = frozenset(
    {ew.less, ew.less_equal, ew.maximum, ew.minimum}
    | {reductions.reduce_max, reductions.reduce_min, reductions.argmax, reductions.argmin}
    | {sorting.sort, sorting.argsort, sorting.arg_top_k, sorting.searchsorted}
)


def _not_run(*_: np.ndarray, **__: Any) -> NoReturn:
    raise NotImplementedError("a translated graph is only written to a file")


operator = Primitive("onnx_operator", lambda *_, types, **__: [Type(*t) for t in types], _not_run)
# Sizes, of which some are named, as an int64 vector.
size_vector = Primitive("onnx_sizes", lambda sizes: Type(dtypes.int64, (len(sizes),)), _not_run)
# Has its operand, an int64 zero that may fail to be computed, kept although no result needs it.
keep = Primitive("onnx_keep", lambda zero: [], _not_run, checks=True)


def ops(
    name: str, inputs: Sequence[Value | None], types: Sequence[tuple[DType, Shape]], **given: Any
) -> tuple[Value, ...]:
    """An operator with several results. None stands for an optional input that is left out.

    The keywords are its attributes, but for `label`, which names the node.
    """
    return operator.bind(
        *[x for x in inputs if x is not None],
        name=name,
        absent=tuple(place for place, x in enumerate(inputs) if x is None),
        attributes=tuple(given.items()),
        types=tuple(types),
    )


def op(
    name: str,
    x: Value,
    *others: Value | None,
    dtype: DType | None = None,
    shape: Shape | None = None,
    **attributes: Any,
) -> Value:
    """An operator with one result, which has x's dtype and shape unless others are given."""
    type = x.dtype if dtype is None else dtype, x.shape if shape is None else shape
    return ops(name, (x, *others), [type], **attributes)[0]


def unbroadcast(x: Value) -> Value:
    """The least array that broadcasts to x."""
    x = distinct(x)
    if node := made_by(x, shapes.reshape):
        (source,) = node.inputs
        if x.shape == (1,) * (x.ndim - source.ndim) + source.shape:
            return source
    return x


def pointwise(name: str, *operands: Value, dtype: DType | None = None, **attributes: Any) -> Value:
    """An elementwise operator on operands of one shape, which it is left to broadcast."""
    small = list(map(unbroadcast, operands))
    shape = shapes.common_shape(name, *[x.shape for x in small])
    dtype = operands[-1].dtype if dtype is None else dtype
    result = op(name, *small, dtype=dtype, shape=shape, **attributes)
    return shapes.broadcast_to(result, operands[0].shape)


def integers(sizes: Sequence[Dim]) -> Value:
    """Sizes or axes as the vector that ONNX's operators take."""
    if names_in(tuple(sizes)):
        return size_vector(sizes=tuple(sizes))
    return Const(np.array(sizes, np.int64))


def number(size: Dim) -> Value:
    """A size as an int64 scalar."""
    return (
        Const(np.array(size, np.int64)) if isinstance(size, int) else shapes.size_value(size=size)
    )


def carrier(dtype: DType) -> DType:
    """The dtype in which another's work is done, with the same result once it is cast back."""
    if dtype in dtypes.FLOAT:
        return dtypes.accumulator(dtype)
    return dtypes.int32 if dtype.itemsize < 4 or dtype == dtypes.int32 else dtypes.int64


def translates(*primitives: Primitive, runs: frozenset[DType] = WIDE) -> Callable[[F], F]:
    """Enter a rule for the dtypes in `runs`, and for those whose `carrier` is among them."""

    def enter(function: F) -> F:
        def rule(primitive: Primitive, *operands: Value, **params: Any) -> Any:
            conditions = getattr(primitive, "conditions", 0)
            if not operands or (dtype := operands[conditions].dtype) in runs:
                return function(*operands, **params)
            if dtype in ANY and carrier(dtype) in runs:
                return _carried(primitive, operands, params, conditions)
            return None

        for primitive in primitives:
            RULES.setdefault(primitive, []).append(rule)
        return function

    return enter


def _carried(
    primitive: Primitive, operands: Sequence[Value], params: dict[str, Any], conditions: int
) -> list[Value]:
    dtype = operands[conditions].dtype
    # As int64, the upper half of uint64 would come first. Flipping the top bit mends the order.
    compares = primitive in _COMPARING or params.get("mode") in ("min", "max")
    flips = compares and dtype == dtypes.uint64

    def flipped(x: Value) -> Value:
        return x ^ -(2**63) if flips else x

    wide = [flipped(astype(x, carrier(dtype))) if x.dtype == dtype else x for x in operands]
    results = primitive.bind(*operands[:conditions], *wide[conditions:], **params)
    return [
        astype(flipped(y), dtype) if type.dtype == dtype else y
        for y, type in zip(results, primitive.types(operands, params))
    ]
