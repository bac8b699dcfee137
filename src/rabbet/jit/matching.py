"""Checking a call's arguments against the Specs that a function was compiled for."""

from typing import Any

import numpy as np

from rabbet.arrays.convert import as_value_of
from rabbet.arrays.core import wrap
from rabbet.arrays.handle import peek
from rabbet.base import dtypes, trees
from rabbet.base.errors import DTypeError, ShapeError
from rabbet.base.sizes import Dim, Size, is_name, names_in, substitute
from rabbet.graph.builder import warn
from rabbet.graph.values import Type
from rabbet.jit.operands import Slot
from rabbet.jit.signature import Arguments, Form, form_of, static_key
from rabbet.primitives.shapes import identity
from rabbet.transforms.leaves import flatten_whole


def check_names(keys: list[Any], name: str) -> None:
    """Refuse Specs from whose arrays the value of some name could not be read."""
    shapes = [key.shape for key in keys if isinstance(key, Slot)]
    sizes = [size for shape in shapes for size in shape if isinstance(size, Size)]
    if hidden := set().union(*map(names_in, sizes)) - set(map(repr, sizes)):
        raise ShapeError(
            f"{name}: the size {min(hidden)!r} occurs only inside arithmetic, so a call could not "
            "tell its value. Name the whole size instead."
        )


def conform(
    template: Arguments, keys: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any], name: str
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments in the template's order, with numbers as the arrays that it asks for."""
    args, kwargs = _as_template_passes(template, args, kwargs, name)
    leaves = trees.flatten_like(template.structure, (args, kwargs), f"{name}: (args, kwargs)")
    given, (own, around) = list(leaves), flatten_whole((args, kwargs))
    same = around == template.structure
    if len(own) > len(leaves):
        extra = set(around.paths()).difference(template.structure.paths())
        warn(
            f"{name} was compiled without (args, kwargs){min(extra, default='')}, and does not see "
            "it. Compile with an example that has that attribute."
        )
    sizes: dict[str, tuple[Dim, int]] = {}
    shapes = {}
    for n, key in enumerate(keys):
        if template.forms[n] is not Form.STATIC:
            leaves[n] = _as_array(leaves[n], key, template, n, name)
            shapes[n] = _type_of(leaves[n]).shape
            _bind_sizes(shapes[n], key, sizes, template, n, name)
        elif static_key(leaves[n]) != key:
            raise DTypeError(
                f"{name} was compiled with {template.path(n)} = {template.leaves[n]!r}, but was "
                f"given {leaves[n]!r}. For a value that varies, compile with a Spec of shape ()."
            )
    values = {size: value for size, (value, _) in sizes.items()}
    for n, shape in shapes.items():
        if (wanted := substitute(keys[n].shape, values)) != shape:
            raise ShapeError(
                f"{name} was compiled for {template.path(n)} of shape {keys[n].shape}"
                f"{f', here {wanted}' * keys[n].named}, but was given shape {shape}"
            )
    if same and all(a is b for a, b in zip(leaves, given)):
        return args, kwargs
    return trees.unflatten(template.structure, leaves)


def _as_template_passes(
    template: Arguments, args: tuple[Any, ...], kwargs: dict[str, Any], name: str
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Arguments moved between positions and keywords, to where the template has them."""
    count, names = len(template.args), template.names
    moved = dict(kwargs)
    if len(args) <= len(names):
        moved |= zip(names[count:], args[count:])
        args = (
            *args[:count],
            *[moved.pop(key) for key in names[len(args) : count] if key in moved],
        )
    if len(args) != count or moved.keys() != template.kwargs.keys():
        raise DTypeError(
            f"{name} was compiled for {count} positional arguments and the keywords "
            f"{list(template.kwargs)}, but was given {len(args)} and {list(moved)}"
        )
    return args, {key: moved[key] for key in template.kwargs}


def _type_of(leaf: Any) -> Type:
    if form_of(leaf) is Form.ARRAY:
        return peek(leaf).type
    data = np.asarray(leaf)
    return Type(dtypes.as_dtype(data.dtype), data.shape, type(leaf) in dtypes.OF_PYTHON)


def _as_array(leaf: Any, slot: Slot, template: Arguments, n: int, name: str) -> Any:
    form = form_of(leaf)
    if form is Form.SPEC or (
        form is Form.STATIC and not isinstance(leaf, int | np.number | np.bool_)
    ):
        raise DTypeError(
            f"{name} takes an array for {template.path(n)}, not a {type(leaf).__name__}"
        )
    given = _type_of(leaf)
    if form is not Form.STATIC and (given.dtype, given.weak) == (slot.dtype, slot.weak):
        return leaf
    adapts = given.weak and dtypes.kind_rank(given.dtype) <= dtypes.kind_rank(slot.dtype)
    if not adapts and given.dtype != slot.dtype:
        raise DTypeError(
            f"{name} was compiled for {template.path(n)} of dtype {slot.dtype}, but was given "
            f"{given.dtype}. Convert it with astype."
        )
    return wrap(identity(as_value_of(leaf, slot.dtype), weak=slot.weak))


def _bind_sizes(
    shape: tuple[Dim, ...],
    slot: Slot,
    sizes: dict[str, tuple[Dim, int]],
    template: Arguments,
    n: int,
    name: str,
) -> None:
    if len(shape) != len(slot.shape):
        raise ShapeError(
            f"{name} was compiled for {template.path(n)} of shape {slot.shape}, but was given "
            f"shape {shape}"
        )
    for wanted, given in zip(slot.shape, shape):
        if is_name(wanted):
            first, where = sizes.setdefault(repr(wanted), (given, n))
            if first != given:
                raise ShapeError(
                    f"{name}: the size '{wanted}' is {first} in {template.path(where)} but "
                    f"{given} in {template.path(n)}, whose shape is {shape}"
                )
