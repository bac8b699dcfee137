"""How a function stands for an operator of ONNX.

    @table("ReduceSum")
    def _sum(x: Array, axes: Ints | None = None, *, keepdims: int = 1) -> Array: ...

Versions. A function serves from the opset `since` until that of the operator's next function. An
operator of another domain is written "com.microsoft.Gelu". One that has no function is run by
the body that its schema gives, if there is one.

Inputs are the positional parameters, in the schema's order. `*inputs` takes a variadic one. One
that the node leaves out has its default, or else is None if its annotation allows. That says what
is wanted:

    Array         an array, which must not be written to
    Buffer        the same, where an initializer is no weight to train: a running mean, a scale
    list[Array]   a sequence
    Ints, Int     a flat list, or the only element, of ints and named sizes: axes, shapes, pads
    Known         a NumPy array
    Any           whatever the evaluator holds: see `values.py`

The last three rows need no program to run. Eagerly all values are known. Under `jit` those are that
come of constants and shapes, and for any other the evaluator raises an error that names the input.

Attributes are the keyword-only parameters, under ONNX's names and with ONNX's defaults. They come
as int, float, str, NumPy array or `Body`, or as a list of those. An attribute also fills a
positional parameter of its name, converted as an input is, so one function serves both sides of
the opset in which `axes` became an input. Two annotations mean something:

    DType              the attribute is the number of an element type, and comes as a dtype
    Literal["a", "b"]  any other value is refused

Two keyword-only parameters are no attributes: `outputs` is the number of the node's outputs, and
`opset` is the version that the model imports.

The result is an array, a list for a sequence, or a tuple of those for several outputs, in the
dtypes that ONNX prescribes: nothing is cast afterwards. Results beyond the node's outputs are
dropped. A node that asks for more than it is given is refused.

Refusals. Loading lists every node that has an input or attribute that its function does not name
(unless the attribute has the schema's default), a value outside a `Literal`, or a type that Rabbet
lacks. So an option is never ignored. What depends on the operands is refused when the model is
called, with `refuse_unless(condition, "what is not supported")`. Operands that are not valid raise
Rabbet's usual errors. The evaluator adds the file and the node to either.

Every function must work eagerly, under `grad`, and under `jit` with named sizes in `x.shape`.
"""

import enum
import functools
import inspect
import types
import typing
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from rabbet.arrays import Array
from rabbet.base.dtypes import DType
from rabbet.interop.onnx.errors import refuse_unless

__all__ = ["Body", "Buffer", "Int", "Ints", "Known", "Table", "refuse_unless"]

Function = TypeVar("Function", bound=Callable[..., Any])


class Kind(enum.Enum):
    """What an annotation asks for."""

    ARRAY = enum.auto()
    BUFFER = enum.auto()
    SEQUENCE = enum.auto()
    INTS = enum.auto()
    INT = enum.auto()
    KNOWN = enum.auto()
    DTYPE = enum.auto()
    ANY = enum.auto()


Buffer = Annotated[Array, Kind.BUFFER]
Ints = Annotated[list[Any], Kind.INTS]
Int = Annotated[Any, Kind.INT]
Known = Annotated[np.ndarray, Kind.KNOWN]


class Body(Protocol):
    """A graph that is an attribute. It sees the values of the graphs around it."""

    def __call__(self, *inputs: Any) -> list[Any]: ...


class Parameter(NamedTuple):
    name: str
    kind: Kind
    default: Any  # `inspect.Parameter.empty` if it may not be left out
    choices: tuple[Any, ...]  # those of a Literal


class Signature(NamedTuple):
    inputs: tuple[Parameter, ...]
    variadic: Parameter | None
    attributes: dict[str, Parameter]


class Table(dict[str, dict[int, Callable[..., Any]]]):
    """By operator, and then by the first opset that a function serves."""

    def __call__(self, names: str, since: int = 1) -> Callable[[Function], Function]:
        def add(function: Function) -> Function:
            for name in names.split():
                self._add(name, since, function)
            return function

        return add

    def _add(self, name: str, since: int, function: Callable[..., Any]) -> None:
        if self.setdefault(name, {}).setdefault(since, function) is not function:
            raise ValueError(f"{name} has two functions for opset {since}")

    @classmethod
    def joined(cls, tables: Iterable["Table"]) -> Self:
        whole = cls()
        for table in tables:
            for name, versions in table.items():
                for since, function in versions.items():
                    whole._add(name, since, function)
        return whole

    def find(self, name: str, opset: int) -> Callable[..., Any] | None:
        versions = self.get(name, {})
        return versions.get(max((since for since in versions if since <= opset), default=0))


@functools.cache
def signature_of(function: Callable[..., Any]) -> Signature:
    inputs, variadic, attributes = [], None, {}
    for given in inspect.signature(function).parameters.values():
        parameter = _parameter(given)
        if given.kind is given.VAR_POSITIONAL:
            variadic = parameter
        elif given.kind is given.KEYWORD_ONLY:
            attributes[given.name] = parameter
        else:
            inputs.append(parameter)
    return Signature(tuple(inputs), variadic, attributes)


def _parameter(given: inspect.Parameter) -> Parameter:
    wanted = given.annotation
    is_union = typing.get_origin(wanted) in (typing.Union, types.UnionType)
    if is_union:
        wanted = typing.get_args(wanted)[0]  # the other is None
    origin, arguments = typing.get_origin(wanted), typing.get_args(wanted)
    kinds = [(Array, Kind.ARRAY), (list[Array], Kind.SEQUENCE), (DType, Kind.DTYPE)]
    kind = next((kind for annotation, kind in kinds if wanted == annotation), Kind.ANY)
    if origin is Annotated:
        kind = arguments[1]
    default = given.default
    if default is given.empty and (is_union or kind is Kind.ANY):
        default = None
    return Parameter(given.name, kind, default, arguments if origin is Literal else ())
