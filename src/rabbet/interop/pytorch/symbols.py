"""PyTorch's symbolic sizes as named sizes, and its other symbolic numbers as traced ones."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from sympy import Symbol
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic

from rabbet import arrays as rb
from rabbet.arrays.convert import as_value
from rabbet.arrays.named import NamedSize, shown
from rabbet.base.arguments import as_size
from rabbet.base.sizes import Dim, greatest, least, named
from rabbet.interop.pytorch.errors import Unsupported
from rabbet.primitives.checks import require

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_FIRST_HINT = 6  # Where PyTorch's code branches on a named size, it takes a small even one's way.


def as_dim(size: Any) -> Dim:
    return size._rabbet_size if isinstance(size, NamedSize) else as_size(size, "size", -(2**63))


def _of_dims(function: Callable[[Dim, Dim], Dim]) -> Callable[[Any, Any], Any]:
    return lambda a, b: shown(function(as_dim(a), as_dim(b)))


# By the name of SymPy's class. One of two operands is folded over any number.
_UNARY: dict[str, Callable[[Any], Any]] = {
    "ToFloat": lambda x: x * 1.0,
    "OpaqueUnaryFn_sqrt": lambda x: (x * 1.0) ** 0.5,
    "OpaqueUnaryFn_log": lambda x: rb.log(x * 1.0),
    "Identity": lambda x: x,
}
_BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    "And": operator.and_,
    "Or": operator.or_,
    "Max": _of_dims(greatest),
    "Min": _of_dims(least),
    **dict.fromkeys(["FloorDiv", "CleanDiv"], operator.floordiv),
    **dict.fromkeys(["Mod", "PythonMod"], operator.mod),
    **dict.fromkeys(["Pow", "PowByNatural", "FloatPow"], operator.pow),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], operator.truediv),
}


class Symbols(dict[str, Any]):
    """What each of PyTorch's symbols stands for."""

    def __init__(self) -> None:
        self._made: dict[str, torch.SymInt] = {}

    def add_size(self, size: torch.SymInt) -> str | None:
        """Name a size that is one symbol, under a guard that it is not negative."""
        if size.node.expr.is_Symbol and size < 0:
            int(size)  # a guard on its value, after which it is a number
        if not size.node.expr.is_Symbol:
            return None
        name = str(size.node.expr)
        self[name] = shown(named(name))
        return name

    def symbolic(self, shape: tuple[Any, ...], shape_env: Any) -> list[Any]:
        """The other way: a shape with a symbol of PyTorch's for each named size."""
        for size in shape:
            if isinstance(size, NamedSize) and repr(size) not in self._made:
                hint = _FIRST_HINT + 2 * len(self._made)
                symbol = shape_env.create_symbol(
                    hint,
                    ConstantSource(f"size_{hint}"),
                    DimDynamic.DYNAMIC,
                    do_not_specialize_zero_one=True,
                )
                self[str(symbol)] = size
                self._made[repr(size)] = shape_env.create_symintnode(symbol, hint=hint)
        return [self._made[repr(size)] if isinstance(size, NamedSize) else size for size in shape]

    def require_guards(self, shape_env: Any) -> None:
        """What PyTorch's code took for granted of those sizes becomes a check at the call."""
        for name, size in self._made.items():
            if size.node.expr.is_number:
                raise Unsupported(f"code that needs the value of the named size {name}")
        for guard in shape_env.guards:
            shown = guard.expr.subs({x.node._expr: Symbol(name) for name, x in self._made.items()})
            message = f"the model from PyTorch was converted for sizes where {shown} holds"
            require(as_value(self._evaluate(guard.expr)), message=message, of_sizes=True)

    def number(self, number: Any) -> Any:
        if not isinstance(number, SYMBOLIC):
            return number
        if isinstance(number, torch.SymBool):
            return bool(number)
        return self._evaluate(number.node.expr)

    def shape(self, sizes: Any) -> tuple[Any, ...]:
        return tuple([size if type(size) is int else self.number(size) for size in sizes])

    def _evaluate(self, expression: Any) -> Any:
        kind = type(expression).__name__
        if expression.is_number:
            return int(expression) if expression.is_integer else float(expression)
        if expression.is_Symbol and str(expression) in self:
            return self[str(expression)]
        if kind in _UNARY:
            return _UNARY[kind](self._evaluate(expression.args[0]))
        if kind in _BINARY:
            return functools.reduce(_BINARY[kind], map(self._evaluate, expression.args))
        raise Unsupported(f"the symbolic number {expression}")
