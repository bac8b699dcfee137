"""Attention that is written out as products and a softmax, followed operator by operator.

Each step is translated as it stands. The last product is then replaced by the attention kernel,
and the table of scores is dead code unless something else reads it.
"""

import enum
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from rabbet.arrays import Array
from rabbet.base import dtypes
from rabbet.interop.attention import attend_as_written
from rabbet.interop.pytorch.aliases import Alias
from rabbet.transforms import stop_gradient

_PRODUCTS = ("matmul", "bmm")
_COPIES = ("to", "_to_copy", "type_as", "clone", "contiguous")


class Stage(enum.Enum):
    SCORES = enum.auto()
    WEIGHTS = enum.auto()
    DROPPED = enum.auto()


class Attention(NamedTuple):
    query: Array
    key: Array
    recorded: bool  # by autograd
    stage: Stage = Stage.SCORES
    scale: float = 1.0
    mask: Array | None = None
    dropout: float = 0.0


def follow(name: str, operands: list[Any], result: Alias, recorded: bool) -> None:
    """`operands` are the operator's arguments in the schema's order, with aliases for tensors."""
    states = [x.attention if isinstance(x, Alias) else None for x in operands]
    if name in ("add", "mul") and states[0] is None:
        operands, states = [operands[1], operands[0], *operands[2:]], [states[1], None]
    state: Attention | None = states[0] if states else None
    if state is not None and state.recorded != recorded:
        state = None
    for x in operands:
        # Once anything else has read the dropped weights, their mask cannot be drawn again.
        if isinstance(x, Alias) and x.attention and x.attention.stage is Stage.DROPPED:
            x.attention = None
    if name in _PRODUCTS and _are_stacks(operands[0].read(), operands[1].read(), result.read()):
        if state is None or state.stage is Stage.SCORES:
            result.attention = Attention(operands[0].read(), operands[1].read().mT, recorded)
        else:
            _finish(state, operands[0], operands[1].read(), result)
    elif state is not None and _same(result.read().shape, operands[0].read().shape):
        result.attention = _advanced(state, name, operands[1:], result.read())


def _same(a: tuple[Any, ...], b: tuple[Any, ...]) -> bool:
    return repr(a) == repr(b)  # `==` of named sizes is a traced comparison


def _are_stacks(a: Array, b: Array, product: Array) -> bool:
    floats = a.dtype == b.dtype == product.dtype and a.dtype in dtypes.FLOAT
    return floats and a.ndim > 2 and _same(a.shape[:-2], b.shape[:-2])


def _advanced(state: Attention, name: str, rest: list[Any], result: Array) -> Attention | None:
    if state.stage is Stage.DROPPED or result.dtype not in dtypes.FLOAT:
        return None
    if name in _COPIES or (name == "dropout" and not all(rest)):
        return state
    if state.stage is Stage.WEIGHTS:
        return state._replace(stage=Stage.DROPPED, dropout=rest[0]) if name == "dropout" else None
    if name in ("softmax", "_softmax") and rest[0] in (-1, result.ndim - 1):
        return state._replace(stage=Stage.WEIGHTS)
    if name in ("mul", "div") and state.mask is None and not any(rest[1:]):
        if type(rest[0]) in (int, float) and 0 < rest[0] < math.inf:
            return state._replace(scale=state.scale * rest[0] ** (1 if name == "mul" else -1))
    elif name == "masked_fill" and state.mask is None and type(rest[1]) is float:
        return state._replace(mask=~rest[0].read()) if rest[1] == -math.inf else None
    elif name == "add" and isinstance(rest[0], Alias) and rest[1:] == [1]:
        bias, mask = rest[0].read(), state.mask
        # A bias that learns needs the whole table for its gradient, and two would round otherwise.
        if (
            bias.dtype in dtypes.FLOAT
            and mask is None
            and not (rest[0].differentiable and state.recorded)
        ):
            return state._replace(mask=bias)
    return None


def _finish(state: Attention, weights: Alias, value: Array, result: Alias) -> None:
    query, key, _, stage, scale, mask, dropout = state
    if value.dtype != query.dtype:
        return
    out, table = attend_as_written(query, key, value, mask, dropout, scale)
    finish: Callable[[Array], Array] = (lambda x: x) if state.recorded else stop_gradient
    result.replace(finish(out))
    if stage is Stage.DROPPED:
        weights.replace(finish(table().astype(weights.read().dtype)))
