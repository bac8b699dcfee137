"""Named sizes as users see them in `x.shape`."""

import operator
from collections.abc import Callable
from numbers import Integral, Number
from typing import Any

from rabbet.arrays import core
from rabbet.arrays.convert import as_value
from rabbet.base.errors import TraceError
from rabbet.base.sizes import Dim, Size, greatest
from rabbet.graph.builder import thread


def shown(size: Dim) -> Any:
    """A size as an int or a NamedSize."""
    return size if isinstance(size, int) else NamedSize(size)


def _exact(other: Any) -> Any:
    """An integer or named size as a Dim, and anything else as None."""
    if isinstance(other, NamedSize):
        return other._rabbet_size
    return int(other) if isinstance(other, Integral) else None


def _arithmetic(function: Callable[[Any, Any], Any], swapped: bool = False) -> Any:
    def apply(self: "NamedSize", other: Any) -> Any:
        order, size = -1 if swapped else 1, _exact(other)
        divides = function in (operator.floordiv, operator.mod)
        if (
            size is None
            or function in (operator.truediv, operator.pow)
            or (divides and not swapped and isinstance(size, int) and size <= 0)
        ):
            return function(*(self._number(), other)[::order])
        return shown(function(*(self._rabbet_size, size)[::order]))

    return apply


def _comparison(function: Callable[[Any, Any], Any]) -> Any:
    def apply(self: "NamedSize", other: Any) -> Any:
        if not isinstance(other, NamedSize | Number):
            return NotImplemented
        if _exact(other) == self._rabbet_size:
            return function(0, 0)
        if thread.trace is None:
            return bool(self)
        return function(self._number(), other)

    return apply


class NamedSize:
    """A size that is known only when a compiled function is called.

    Integer arithmetic gives another size. Anything else treats it as a traced Python int, so a
    comparison can go to `rb.where` or `rb.cond`, and raises in a Python branch.
    """

    __slots__ = ("_rabbet_size",)
    __array_ufunc__ = None

    def __init__(self, size: Size) -> None:
        self._rabbet_size = size

    def __repr__(self) -> str:
        return repr(self._rabbet_size)

    def __hash__(self) -> int:
        return hash(self._rabbet_size)

    def _number(self) -> Any:
        return core.wrap(as_value(self))

    def __index__(self) -> int:
        return operator.index(self._rabbet_size)

    def __float__(self) -> float:
        raise TraceError(
            f"the named size {self} has no value until the compiled function is called, so float() "
            "and the functions of `math` cannot take it. Write `size ** 0.5` or rb.sqrt(size) for "
            "math.sqrt(size), and rb.log(size) for math.log(size): the program computes those."
        )

    def __bool__(self) -> bool:
        return bool(self._rabbet_size)

    def __neg__(self) -> Any:
        return shown(-self._rabbet_size)

    def __pos__(self) -> "NamedSize":
        return self

    __floor__ = __ceil__ = __trunc__ = __pos__

    def __abs__(self) -> Any:
        return shown(greatest(self._rabbet_size, -self._rabbet_size))

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __pow__(self, other: Any) -> Any:
        if isinstance(other, int) and other >= 0:
            return self ** (other - 1) * self if other else 1
        return self._number() ** (float(other) if isinstance(other, int) else other)

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, True)
    __floordiv__ = _arithmetic(operator.floordiv)
    __rfloordiv__ = _arithmetic(operator.floordiv, True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, True)
    __rpow__ = _arithmetic(operator.pow, True)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
