"""The record of an elementwise operation, and the few that the others' rules are written in."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rabbet.base import dtypes
from rabbet.base.dtypes import DType
from rabbet.base.errors import DTypeError, ShapeError
from rabbet.graph.builder import bind
from rabbet.graph.nodes import Application, Cost, Primitive
from rabbet.graph.values import Type, Value, scalar
from rabbet.primitives.shapes import broadcast_to, common_shape, one_dtype

Rule = Callable[..., Any]
# NumPy itself computes these in float32 for the half types, and rounds once.
_WIDENED_BY_NUMPY = (np.add, np.subtract, np.multiply, np.divide, np.negative)


class Elementwise(Primitive):
    """An operation on operands of one shape and one of the `accepted` dtypes.

    derivative: per operand, `(*operands, result) -> the partial derivative`.
    gradient: in its place, per operand, `(cotangent, *operands, result) -> a cotangent`. It is
        for rules that only select or rearrange, and so keep a zero cotangent zero.
    result: the result's dtype from the operands', where it differs.
    cost: roughly how many additions it is worth; fusion avoids repeating costly work.
    widen: half types are computed in float32 and rounded once.
    conditions: how many leading operands are bool, whatever the dtype of the others.
    """

    def __init__(
        self,
        name: str,
        accepted: frozenset[DType],
        reference: Rule,
        *,
        derivative: Rule | Sequence[Rule] = (),
        gradient: Rule | Sequence[Rule | None] = (),
        result: Callable[..., DType] | None = None,
        cost: int = 1,
        widen: bool = True,
        conditions: int = 0,
        heavy: bool = False,
    ) -> None:
        super().__init__(
            name, self._infer, self._compute, self._gradient, batch="leading_axis", heavy=heavy
        )
        self.accepted, self.function, self.result = accepted, reference, result
        self.cost, self.widen, self.conditions = Cost(cost, inline=True), widen, conditions
        derivatives = [derivative] if callable(derivative) else derivative
        gradients = [gradient] if callable(gradient) else gradient
        self.rules = [*map(_chained, derivatives), *gradients]

    def __call__(self, *inputs: Any, **params: Any) -> Value:
        """Apply it to values, which are broadcast, and to numbers, which take their dtype."""
        shape = getattr(inputs[0], "shape", None)
        for x in inputs:
            if not isinstance(x, Value) or x.shape != shape:
                return bind(self, self._alike(inputs), params)[0]
        return bind(self, inputs, params)[0]

    def _alike(self, inputs: Sequence[Any]) -> tuple[Value, ...]:
        dtype = [x for x in inputs if isinstance(x, Value)][-1].dtype
        values = [x if isinstance(x, Value) else scalar(x, dtype) for x in inputs]
        shape = common_shape(self.name, *[x.shape for x in values])
        return tuple([broadcast_to(x, shape) for x in values])

    def _infer(self, *types: Type, **params: Any) -> Type:
        shape, dtype = types[0].shape, one_dtype(self.name, *types[self.conditions :])
        if dtype not in self.accepted:
            raise DTypeError(f"{self.name} is not defined for {dtype}. Convert with rb.astype.")
        for type in types:
            if type.shape != shape:
                raise ShapeError(f"{self.name}: the operands' shapes are {shape} and {type.shape}")
        return Type(self.result(dtype, **params) if self.result else dtype, shape)

    def is_plain(self, dtype: DType) -> bool:
        """Whether, for a last operand of this dtype, the reference gives what `function` does."""
        return not (self.widen and dtype in dtypes.HALF) or self.function in _WIDENED_BY_NUMPY

    def _compute(self, *arrays: np.ndarray, **params: Any) -> Any:
        dtype = arrays[-1].dtype
        if not self.widen or dtype not in dtypes.HALF:
            return self.function(*arrays, **params)
        wide = np.asarray(self.function(*[x.astype(np.float32) for x in arrays], **params))
        return wide.astype(dtype) if wide.dtype == np.float32 else wide

    def _gradient(self, step: Application, g: Value) -> list[Value | None]:
        rules = self.rules or [None] * len(step.inputs)
        return [
            rule(g, *step.inputs, *step.outputs) if rule and needed else None
            for rule, needed in zip(rules, step.needs, strict=True)
        ]


def _chained(derivative: Rule) -> Rule:
    return lambda g, *values: chain(g, derivative(*values))


def _chain(g: np.ndarray, derivative: np.ndarray) -> np.ndarray:
    result = np.asarray(g * derivative)
    np.copyto(result, g, where=g == 0)
    return result


# A cotangent times a derivative: zero where the cotangent is, even if the derivative is NaN.
# That zero keeps its own sign, so a kernel needs just one multiplication under a mask.
chain: Elementwise = Elementwise(
    "chain", dtypes.INEXACT, _chain, derivative=(lambda g, d, y: d, lambda g, d, y: g)
)
where: Elementwise = Elementwise(
    "where",
    dtypes.ALL,
    np.where,
    gradient=(None, lambda g, c, *_: where(c, g, 0), lambda g, c, *_: where(c, 0, g)),
    widen=False,
    conditions=1,
)
cast: Elementwise = Elementwise(
    "cast",
    dtypes.ALL,
    dtypes.convert,
    gradient=lambda g, x, y: astype(g, x.dtype),
    result=lambda _, dtype: dtype,
    widen=False,
)
# The same bits as another real dtype of the same size.
bitcast = Elementwise(
    "bitcast",
    dtypes.REAL,
    lambda x, dtype: x.view(dtype),
    result=lambda _, dtype: dtype,
    widen=False,
)


def astype(x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else cast(x, dtype=dtype)


def widened(x: Value) -> Value:
    """Half types as float32, in which they are computed and summed. Others stay as they are."""
    return astype(x, dtypes.accumulator(x.dtype))
