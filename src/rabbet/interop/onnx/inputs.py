"""A model's declared inputs, and fitting a call's arguments to them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from onnx import TypeProto

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.arrays.convert import as_value, is_array
from rabbet.arrays.core import wrap
from rabbet.base import dtypes
from rabbet.base.dtypes import DType
from rabbet.base.errors import DTypeError, ShapeError
from rabbet.interop.onnx.errors import Unsupported
from rabbet.interop.onnx.tensors import dtype_of
from rabbet.primitives.shapes import identity


class Declared(NamedTuple):
    name: str
    dtype: DType
    shape: tuple[int | str, ...] | None  # None for any rank, and a string for any size
    is_sequence: bool = False
    is_optional: bool = False

    def __str__(self) -> str:
        sizes = "..." if self.shape is None else ", ".join(map(str, self.shape))
        kind = "optional " * self.is_optional + "sequence of " * self.is_sequence
        return f"{self.name}: {kind}{self.dtype}[{sizes}]"


def declared(name: str, proto: TypeProto) -> Declared:
    if is_optional := proto.HasField("optional_type"):
        proto = proto.optional_type.elem_type
    if is_sequence := proto.HasField("sequence_type"):
        proto = proto.sequence_type.elem_type
    if not proto.HasField("tensor_type"):
        raise Unsupported(f"values of the kind {proto.WhichOneof('value')}")
    tensor, shape = proto.tensor_type, None
    if tensor.HasField("shape") and not is_sequence:
        shape = tuple(
            size.dim_value
            if size.HasField("dim_value") and size.dim_value >= 0
            else str(size.dim_param or "?")
            for size in tensor.shape.dim
        )
    return Declared(name, dtype_of(tensor.elem_type), shape, is_sequence, is_optional)


def fitted(inputs: Sequence[Declared], args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    names = [each.name for each in inputs]
    given = dict(zip(names, args))
    faults = [f"{len(args)} are given"] * (len(args) > len(names))
    faults += [f"{name!r} is given twice" for name in kwargs if name in given]
    faults += [f"it has no input {name!r}" for name in kwargs if name not in names]
    given |= kwargs
    faults += [
        f"{each.name!r} is missing"
        for each in inputs
        if given.get(each.name) is None and not each.is_optional
    ]
    if faults:
        raise DTypeError(
            f"the inputs are ({', '.join(map(str, inputs))}), but {', and '.join(faults)}."
        )
    return [_fitted(each, given.get(each.name)) for each in inputs]


def _fitted(wanted: Declared, value: Any) -> Any:
    if value is None:
        return None
    if not wanted.is_sequence:
        return _tensor(wanted, value)
    if not isinstance(value, list | tuple):
        raise DTypeError(f"the input {wanted} takes a list, not {type(value).__name__}")
    return [_tensor(wanted, item) for item in value]


def _tensor(wanted: Declared, given: Any) -> Array:
    """As layers do, it casts one float to another. Any other cast must lose nothing."""
    x, dtype = given if isinstance(given, Array) else rb.asarray(given), wanted.dtype
    if x.dtype != dtype:
        rank, is_plain = dtypes.kind_rank(x.dtype), not is_array(given) or as_value(x).type.weak
        if is_plain and rank <= dtypes.kind_rank(dtype):
            x = rb.asarray(given, dtype)
        elif rank == dtypes.kind_rank(dtype) and (rank > 1 or rb.can_cast(x.dtype, dtype)):
            x = x.astype(dtype)
        else:
            raise DTypeError(f"the input {wanted} is given {x.dtype}. Convert it with astype.")
    value = as_value(x)
    if wanted.shape is not None and (
        len(wanted.shape) != value.ndim
        or any(type(size) is int and size != own for size, own in zip(wanted.shape, value.shape))
    ):
        raise ShapeError(f"the input {wanted} is given shape {value.shape}")
    return wrap(identity(value)) if value.type.weak else x
