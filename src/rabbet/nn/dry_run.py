"""Running a Module on the shapes of its inputs alone."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rabbet.arrays.convert import is_array
from rabbet.arrays.core import wrap
from rabbet.arrays.tracing import trace
from rabbet.base import trees
from rabbet.base.dtypes import as_dtype
from rabbet.base.errors import TraceError
from rabbet.graph.builder import thread
from rabbet.graph.values import Type, Value
from rabbet.nn.lazy import SHAPES_ONLY, layer_dtype
from rabbet.transforms.specs import Spec


def _is_shape(thing: Any) -> bool:
    sizes = int | np.integer | str
    return isinstance(thing, tuple | list) and all(isinstance(size, sizes) for size in thing)


def may_be_shape(thing: Any) -> bool:
    vector = isinstance(thing, np.ndarray) and thing.ndim == 1
    return vector and thing.dtype.kind in "iu" and 1 <= len(thing) <= 5  # up to (N, C, D, H, W)


def _type_of(example: Any) -> Type | None:
    if _is_shape(example):
        return Spec(tuple(example), layer_dtype(None))._type
    if isinstance(example, Spec):
        return example._type
    if is_array(example) and not isinstance(example, np.integer | np.bool_):
        return Type(as_dtype(example.dtype), example.shape)
    return None


def evaluate_shapes(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
    """Trace a call in which shapes, Specs and arrays stand for inputs, and drop the graph."""
    if thread.trace is not None:
        raise TraceError(f"Module.init is called inside {thread.trace.kind}. Call it outside.")
    if args and _is_shape(args) and len(args) > 1:
        raise TraceError(f"init takes each input's shape as a tuple: write init({args!r}).")
    given = dict(enumerate(args)), kwargs
    leaves, structure = trees.flatten(given, lambda x: _is_shape(x) or hasattr(x, "forward"))
    types = list(map(_type_of, leaves))

    def call(*values: Value) -> list[Value]:
        inputs = iter(values)
        filled = [leaf if type is None else wrap(next(inputs)) for leaf, type in zip(leaves, types)]
        positional, keywords = trees.unflatten(structure, filled)
        function(*positional.values(), **keywords)
        return []

    trace(SHAPES_ONLY, call, [type for type in types if type is not None])
