"""Sequences, which are lists, and optionals, which are their element or None."""

from typing import Any

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.base.arguments import as_axis
from rabbet.base.dtypes import DType
from rabbet.base.errors import BoundsError, ShapeError
from rabbet.interop.onnx.operators.shapes import pieces
from rabbet.interop.onnx.operators.table import Body, Int, Table
from rabbet.interop.onnx.values import as_array, numbers, of_sizes

table = Table()


def _place(sequence: list[Array], position: Any, beyond: int = 0) -> int:
    if not -len(sequence) <= position.__index__() < len(sequence) + beyond:
        raise BoundsError(f"{position} is out of range for a sequence of {len(sequence)} tensors")
    return position + len(sequence) * (position < 0)


@table("SequenceEmpty")
def _empty(*, dtype: DType | None = None) -> list[Array]:
    return []


@table("SequenceConstruct")
def _construct(*inputs: Array) -> list[Array]:
    return list(inputs)


@table("SequenceInsert")
def _insert(sequence: list[Array], x: Array, position: Int = None) -> list[Array]:
    place = len(sequence) if position is None else _place(sequence, position, beyond=1)
    return [*sequence[:place], x, *sequence[place:]]


@table("SequenceErase")
def _erase(sequence: list[Array], position: Int = -1) -> list[Array]:
    place = _place(sequence, position)
    return sequence[:place] + sequence[place + 1 :]


@table("SequenceAt")
def _at(sequence: list[Array], position: Int) -> Array:
    return sequence[_place(sequence, position)]


@table("SequenceLength")
def _length(sequence: list[Array]) -> Any:
    return of_sizes(len(sequence))


@table("SplitToSequence")
def _split(x: Array, split: Any = None, *, axis: int = 0, keepdims: int = 1) -> list[Array]:
    if split is None and not keepdims:
        return list(rb.unstack(x, axis=axis))
    sizes = [1] if split is None else numbers(split, "split")
    if split is None or not split.shape:
        total, each = x.shape[as_axis(axis, x.ndim)].__index__(), sizes[0]
        if each < 1:
            raise ShapeError(f"parts must have a positive size, not {each}")
        sizes = [min(each, total - start) for start in range(0, total, each)]
    return pieces(x, axis, sizes)


@table("ConcatFromSequence")
def _concat(sequence: list[Array], *, axis: int, new_axis: int = 0) -> Array:
    return (rb.stack if new_axis else rb.concat)(sequence, axis=axis)


@table("SequenceMap")
def _map(first: list[Array], *others: Any, body: Body, outputs: int) -> tuple[list[Array], ...]:
    columns = [x if isinstance(x, list) else [x] * len(first) for x in others]
    if any(len(column) != len(first) for column in columns):
        raise ShapeError("its sequences differ in length")
    rows = [body(*inputs) for inputs in zip(first, *columns)]
    return tuple([as_array(row[number]) for row in rows] for number in range(outputs))


@table("Optional")
def _optional(x: Any = None, *, type: None = None) -> Any:
    return x


@table("OptionalHasElement")
def _has_element(x: Any = None) -> Array:
    return rb.asarray(x is not None)


@table("OptionalGetElement")
def _get_element(x: Any) -> Any:
    if x is None:
        raise ShapeError("its optional is empty")
    return x
