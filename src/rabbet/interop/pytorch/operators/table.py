"""How a function stands for an operator.

Its first parameter takes the operator's first argument, and the others go by their names in the
operator's schema. An argument that it does not name must have its default, so an option is never
ignored. With a parameter `like`, it is told the shape and dtype that PyTorch gives the result (of
several, the first). Its result is cast to that dtype. It may leave out last results that serve only
PyTorch's own backward, and code that reads one of those is refused.
"""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self, TypeVar

from rabbet.arrays import Array
from rabbet.base import dtypes
from rabbet.base.dtypes import DType
from rabbet.interop.arithmetic import cast as cast
from rabbet.interop.pytorch.errors import Unsupported

Function = TypeVar("Function", bound=Callable[..., Any])
Scalar = Any  # a Python number, a named size, or an array with no axes
Sizes = Any  # a list of integers and named sizes


class Like(NamedTuple):
    shape: tuple[Any, ...]
    dtype: DType


class Entry(NamedTuple):
    function: Callable[..., Any]
    parameters: tuple[str, ...]
    required: frozenset[str]
    # Changes the arguments while they are still PyTorch's, whose guards settle a size's sign.
    prepare: Callable[[dict[str, Any]], None] | None
    # Makes the fake result from PyTorch's arguments, where PyTorch's own rule would look at data,
    # or assume that a named size is not 1.
    fake: Callable[[dict[str, Any]], Any] | None


class Table(dict[str, Entry]):
    """By "name.overload", or by "name" for every overload."""

    def __call__(
        self,
        names: str,
        prepare: Callable[[dict[str, Any]], None] | None = None,
        fake: Callable[[dict[str, Any]], Any] | None = None,
    ) -> Callable[[Function], Function]:
        def add(function: Function) -> Function:
            parameters = inspect.signature(function).parameters.values()
            required = frozenset(p.name for p in parameters if p.default is p.empty)
            entry = Entry(function, tuple(p.name for p in parameters), required, prepare, fake)
            self.update(dict.fromkeys(names.split(), entry))
            return function

        return add

    @classmethod
    def joined(cls, tables: Iterable["Table"]) -> Self:
        return cls(item for table in tables for item in table.items())


def wide(x: Array, like: Like) -> Array:
    """In the dtype that PyTorch computes such a result in: float32 for the half types."""
    return cast(x, dtypes.float32 if like.dtype in dtypes.HALF else like.dtype)


def refuse_unless(condition: object, what: str) -> None:
    if not condition:
        raise Unsupported(what)
