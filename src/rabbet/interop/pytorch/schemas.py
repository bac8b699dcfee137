"""What an operator's schema says: its arguments, its entry in the table, and its other forms."""

import contextlib
import functools
import keyword
from collections.abc import Sequence
from typing import Any

import torch

from rabbet.interop.pytorch.errors import Unsupported
from rabbet.interop.pytorch.operators import TABLE, spectra
from rabbet.interop.pytorch.operators.table import Entry

aten, Key = torch.ops.aten, torch._C.DispatchKey
Operator = Any  # a `torch._ops.OpOverload`
Arguments = dict[str, Any]  # by their names in the schema, defaults included

# These say where a result lies and what its dtype is, which its fake tensor has settled, or how its
# gradient is stored.
_SETTLED = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "implicit"}
_SETTLED |= {"cudnn_enable", "cudnn_enabled", "sparse", "sparse_grad"}


@functools.cache
def _schema(op: Operator) -> list[Any]:
    return list(op._schema.arguments)


def by_name(op: Operator, args: Sequence[Any], kwargs: Arguments) -> Arguments:
    rest = _schema(op)[len(args) :]
    given = {argument.name: value for argument, value in zip(_schema(op), args)}
    return given | {a.name: kwargs.get(a.name, a.default_value) for a in rest}


def by_position(op: Operator, arguments: Arguments) -> tuple[list[Any], Arguments]:
    args = [arguments[a.name] for a in _schema(op) if not a.kwarg_only]
    given = [a for a in _schema(op) if a.kwarg_only and arguments[a.name] is not a.default_value]
    return args, {a.name: arguments[a.name] for a in given if not _is_default(a, arguments[a.name])}


def _is_default(argument: Any, value: Any) -> bool:
    plain = isinstance(value, int | float | str | list | None)
    return plain and argument.has_default_value() and value == argument.default_value


@functools.cache
def table_entry(op: Operator, of_complex: bool = False) -> Entry | None:
    table = spectra.table if of_complex else TABLE
    if op.namespace != "aten" or op._schema.is_mutable:
        return None
    entry = table.get(f"{op._opname}.{op._overloadname}") or table.get(op._opname)
    names = {"like", *(_parameter(a.name) for a in _schema(op)[1:])}
    return entry if entry and entry.required - {entry.parameters[0]} <= names else None


def _parameter(name: str) -> str:
    return f"{name}_" if keyword.iskeyword(name) else name


def for_entry(op: Operator, entry: Entry, operands: Arguments) -> Arguments:
    first, *others = _schema(op)
    chosen = {entry.parameters[0]: operands[first.name]}
    for argument in others:
        name, value = _parameter(argument.name), operands[argument.name]
        if name in entry.parameters[1:]:
            chosen[name] = value
        elif name not in _SETTLED and value is not None and not _is_default(argument, value):
            raise Unsupported(f"its option {argument.name}")
    return chosen


@functools.cache
def is_composite(op: Operator) -> bool:
    return op._can_decompose()


@functools.cache
def written_argument(op: Operator) -> str:
    """The name of the argument that is the operator's one result, or the empty string."""
    written = [a.name for a in _schema(op) if a.alias_info and a.alias_info.is_write]
    is_result = len(written) == len(op._schema.returns) == 1
    return written[0] if is_result and written[0] in ("self", "out") else ""


@functools.cache
def functional_form(op: Operator) -> Operator | None:
    """The operator with the same arguments as one that writes its result, that gives a new one."""
    if op.namespace != "aten" or not written_argument(op):
        return None
    name = op._opname
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")

    def kinds(other: Operator) -> list[str]:
        return [str(argument.type) for argument in _schema(other) if argument.name != "out"]

    for packet in (getattr(aten, f"{name}_functional", None), getattr(aten, name, None)):
        for other in (getattr(packet, each) for each in packet.overloads()) if packet else ():
            if kinds(other) == kinds(op) and not other._schema.is_mutable:
                return other
    return None


def ambient_autocast(op: Operator) -> Any:
    """Eagerly, autocast reaches the parts of a composite operator that it has no rule for."""
    if not is_composite(op) or torch._C._dispatch_has_kernel_for_dispatch_key(
        op.name(), "AutocastCPU"
    ):
        return contextlib.nullcontext()
    with torch.overrides.enable_reentrant_dispatch():
        enabled = torch.is_autocast_enabled("cpu")
    return torch._C._SetExcludeDispatchKeyGuard(Key.AutocastCPU, not enabled)
