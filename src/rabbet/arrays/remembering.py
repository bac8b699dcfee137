"""Eager functions of several steps, which run as recipes once a kind of call keeps coming.

On small arrays nearly all the cost of such a function is in working out, from dtypes, shapes and
settings, which steps to take. The results are the same bits either way.
"""

import functools
from collections.abc import Callable
from typing import Any

from numpy import ndarray

from rabbet.arrays.core import Array, wrap
from rabbet.arrays.handle import read
from rabbet.arrays.shortcuts import Function, held
from rabbet.arrays.tracing import trace
from rabbet.base.errors import TraceError
from rabbet.graph.builder import thread
from rabbet.graph.values import Const, Value
from rabbet.primitives.recipes import recipe

PATIENCE = 8  # calls that go the long way first, which together cost about what a recipe does
MOST_CALLS = 1024
_KIND = "an eager call"
_EXACT = frozenset({int, bool, str, type(None)})  # equal values of these mean the same
# For each kind of call, how often it has come; and then its recipe, or None if it can have none.
_calls: dict[tuple[Any, ...], Any] = {}


def remembered(long_way: Function) -> Function:
    """For a function whose steps depend on its arguments alone, and not on arrays' contents."""

    @functools.wraps(long_way)
    def function(*args: Any, **kwargs: Any) -> Any:
        if thread.trace is not None or thread.tapes:
            return long_way(*args, **kwargs)
        parts: list[Any] = [long_way, *kwargs]
        arrays = []
        for arg in (*args, *kwargs.values()) if kwargs else args:
            if type(arg) in _EXACT or (type(arg) is float and arg):
                parts += type(arg), arg
            elif type(value := getattr(arg, "_value", None)) is Const:
                data = value.data
                if type(data) is not ndarray:
                    break
                arrays.append(data)
                parts += data.dtype, data.shape, value.weak
            elif _is_setting(arg):
                parts += tuple, repr(arg)  # which tells 0.0 from -0.0, and (1,) from (1.0,)
            else:
                break
        else:
            known = _calls.get(key := tuple(parts), 0)
            if type(known) is int:
                if len(_calls) >= MOST_CALLS:
                    _calls.clear()
                known = known + 1 if known < PATIENCE else _recipe_for(long_way, args, kwargs)
                _calls[key] = known
            if callable(known):
                try:
                    return held(known(*arrays))
                except Exception:
                    pass  # The long way words the error.
        return long_way(*args, **kwargs)

    return function  # type: ignore[return-value]


def never_remember() -> None:
    """Keep this kind of call on the long way, since it does more than compute: it warns, say."""
    if thread.trace is not None and thread.trace.kind == _KIND:
        raise TraceError("a recipe would not repeat this")


def _is_setting(arg: Any, depth: int = 2) -> bool:
    """Whether it is a number, or a few of them such as a window's size or pairs of widths."""
    if type(arg) in (tuple, list):
        return depth > 0 and len(arg) <= 8 and all(_is_setting(item, depth - 1) for item in arg)
    return type(arg) is float or (type(arg) is int and abs(arg) < 2**64)


def _recipe_for(long_way: Any, args: Any, kwargs: dict[str, Any]) -> Callable[..., Any] | None:
    given = [*args, *kwargs.values()]
    places = [place for place, arg in enumerate(given) if isinstance(arg, Array)]

    def body(*inputs: Value) -> list[Value]:
        for place, value in zip(places, inputs):
            given[place] = wrap(value)
        result = long_way(*given[: len(args)], **dict(zip(kwargs, given[len(args) :])))
        written = any(read(given[place]) is not value for place, value in zip(places, inputs))
        if written or type(result) is not Array or read(result).type.weak:
            never_remember()
        return [read(result)]

    try:
        traced = trace(_KIND, body, [read(given[place]).type for place in places])
        return None if traced.captured or traced.graph.ordered else recipe(traced.graph)
    except Exception:
        return None
