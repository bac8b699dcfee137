"""Calls from a program back into Python: `rb.debug.callback` and `rb.debug.print`."""

import builtins
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from rabbet.arrays.claims import paused
from rabbet.arrays.convert import as_value, is_array, is_named
from rabbet.arrays.stateful import is_stateful
from rabbet.base import dtypes, trees
from rabbet.base.errors import DTypeError
from rabbet.base.sizes import Dim, estimate
from rabbet.graph.builder import leaked, level, thread
from rabbet.graph.interpreter import fold
from rabbet.graph.nodes import Primitive
from rabbet.graph.values import Value


class _Host:
    """A function of NumPy arrays as a parameter, whose text tells it from any other that lives."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __repr__(self) -> str:
        return f"<Python function {id(self):#x}>"


def _call(*arrays: np.ndarray, host: _Host) -> list[np.ndarray]:
    # Copies, since the function may keep them and the program reuses its memory.
    with level(None), paused():
        host.function(*[np.array(data) for data in arrays])
    return []


def _batch(size: Dim, inputs: tuple[Value, ...], batched: tuple[bool, ...], host: _Host) -> Any:
    def each_row(*arrays: np.ndarray) -> None:
        for row in range(len(arrays[batched.index(True)])):
            host.function(*[data[row, ...] if has else data for data, has in zip(arrays, batched)])

    return list(host_callback.bind(*inputs, host=_Host(each_row)))


host_callback: Primitive = Primitive(
    "callback", lambda *types, host: [], _call, batch=_batch, ordered=True
)


def _split(tree: Any) -> tuple[list[Value], Callable[..., Any]]:
    """A tree's arrays, and a function from their data to the tree with that data in it."""
    leaves, structure = trees.flatten(tree, is_stateful)
    places = [
        n
        for n, leaf in enumerate(leaves)
        if not is_stateful(leaf) and (is_array(leaf) or is_named(leaf))
    ]
    values = [as_value(leaves[n]) for n in places]
    for n in places:
        leaves[n] = None

    def filled(*arrays: np.ndarray) -> Any:
        given = dict(zip(places, arrays))
        return trees.unflatten(structure, [given.get(n, leaf) for n, leaf in enumerate(leaves)])

    return values, filled


def callback(
    function: Callable[..., Any], /, *args: Any, ordered: bool = True, **kwargs: Any
) -> None:
    """Call `function(*args, **kwargs)` when the program gets here, with NumPy copies of arrays.

    It is called once for each step of a loop and each row of a `vmap`, and never in a backward
    pass. Its result is ignored; what it raises, the jitted call raises. Callbacks are always in
    order, whatever `ordered` says.
    """
    if not callable(function):
        raise DTypeError(f"callback takes a function first, not a {type(function).__name__}")
    values, filled = _split((args, kwargs))

    def apply(*arrays: np.ndarray) -> None:
        args, kwargs = filled(*arrays)
        function(*args, **kwargs)

    if thread.trace is not None:
        host_callback.bind(*values, host=_Host(apply))
    else:
        _call(*map(_data_now, values), host=_Host(apply))


def _data_now(value: Value) -> np.ndarray:
    data = fold(value)
    if data is None:
        raise leaked(value)
    return data


def _printable(leaf: Any) -> Any:
    if type(leaf) is not np.ndarray:
        return leaf
    return (leaf.astype(np.float32) if leaf.dtype == dtypes.bfloat16 else leaf)[()]


def _formatted(template: str, tree: Any) -> str:
    args, kwargs = trees.map_leaves(_printable, tree, is_leaf=is_stateful)
    return template.format(*args, **kwargs)


def _write(template: str, tree: Any) -> None:
    builtins.print(_formatted(template, tree), flush=True)


def print(fmt: str, /, *args: Any, ordered: bool = True, **kwargs: Any) -> None:
    """Print `fmt.format(*args, **kwargs)` when the program gets here, as `callback` would.

    rb.debug.print("step {} has the loss {loss:.3f}", i, loss=loss)
    """
    if not isinstance(fmt, str):
        raise DTypeError(
            f"rb.debug.print takes a format first, as in print('{{}}', x), "
            f"not a {type(fmt).__name__}"
        )
    if thread.trace is not None:
        # A wrong format is reported now, at its own line.
        values, filled = _split((args, kwargs))
        zeros = [np.broadcast_to(np.zeros((), x.dtype), [*map(estimate, x.shape)]) for x in values]
        _formatted(fmt, filled(*zeros))
    callback(partial(_write, fmt), (args, kwargs))
