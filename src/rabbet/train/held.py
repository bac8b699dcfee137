"""The arrays and generators that a model holds outside its `state_dict`, for checkpoints.

A snapshot mirrors the model: each node is `{kind: contents}`, and what holds neither is left out.
"""

import ast
import random
import sys
import warnings
from collections import deque
from collections.abc import Mapping
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

import numpy as np

import rabbet as rb
from rabbet import nn
from rabbet.arrays.handle import Absent
from rabbet.base import dtypes
from rabbet.base.errors import RabbetWarning
from rabbet.graph.values import Var
from rabbet.nn import lazy
from rabbet.nn.parameter import converted, store

Path = tuple[str, ...]
_SEQUENCES = {"list": list, "tuple": tuple, "deque": deque}
_PLAIN = (type(None), int, float, str)  # kept beside arrays, so that a sequence can be made anew
_BY_TEXT, _BY_POSITION = "<key> ", "<key at> "


def _stored_key(position: int, key: object) -> str | int:
    """A file has only strings and integers for keys. A Parameter's text would not tell which."""
    if isinstance(key, str | int):
        return key
    parts = key if type(key) is tuple else (key,)
    has_text = all(isinstance(part, (*_PLAIN, np.dtype, np.generic)) for part in parts)
    return f"{_BY_TEXT}{key!r}" if has_text else f"{_BY_POSITION}{position}"


def _by_own_keys(items: dict[Any, Any], table: Any, path: str) -> dict[Any, Any]:
    """Items that are under stored keys, under those of `table`, or under keys made anew."""
    known = dict(zip(_children(table), table)) if isinstance(table, dict) else {}
    found = {}
    for key, item in items.items():
        if key in known or not str(key).startswith((_BY_TEXT, _BY_POSITION)):
            found[known.get(key, key)] = item
            continue
        try:
            found[ast.literal_eval(key.removeprefix(_BY_TEXT))] = item
        except (ValueError, SyntaxError):
            _missing(f"{path}.{key}")
    return found


def _children(thing: Any) -> dict[Any, Any]:
    if isinstance(thing, dict):
        return {_stored_key(n, key): item for n, (key, item) in enumerate(thing.items())}
    if isinstance(thing, list | tuple | deque):
        return dict(enumerate(thing))
    # Not the insides of loggers, functions, a Trainer and their like.
    package = type(thing).__module__.partition(".")[0]
    foreign = package == "rabbet" or package in sys.stdlib_module_names
    if isinstance(thing, nn.Module | SimpleNamespace) or not (foreign or isinstance(thing, type)):
        declared = [vars(kind) for kind in type(thing).__mro__ if "__slots__" in vars(kind)]
        members = [n for own in declared for n, x in own.items() if type(x) is MemberDescriptorType]
        slots = [name for name in members if hasattr(thing, name)]
        return getattr(thing, "__dict__", {}) | {name: getattr(thing, name) for name in slots}
    return {}


def _stream_state(thing: Any) -> Any:
    if isinstance(thing, rb.random.Generator):
        return thing.state
    if isinstance(thing, np.random.Generator):
        return thing.bit_generator.state
    if isinstance(thing, np.random.RandomState):
        return thing.get_state(legacy=False)
    return thing.getstate() if type(thing) is random.Random else None


def _set_stream_state(thing: Any, state: Any) -> None:
    state = rb.tree.map(lambda x: np.asarray(x) if isinstance(x, rb.Array) else x, state)
    if isinstance(thing, rb.random.Generator):
        thing.state = state
    elif isinstance(thing, np.random.Generator):
        thing.bit_generator.state = state
    elif isinstance(thing, np.random.RandomState):
        thing.set_state(state)
    else:
        thing.setstate(state)


def snapshot(model: nn.Module) -> dict[str, Any] | None:
    """What `restore` takes, or None if the `state_dict` has everything."""
    saved = {id(array): name for name, array in model.state_dict().items()}
    first: dict[int, int] = {}  # a number for each array, by which its other names refer to it
    entered: set[int] = set()

    def node(thing: Any, path: Path) -> dict[str, Any] | None:
        if id(thing) in saved:
            is_own_name = isinstance(thing, nn.Parameter) or saved[id(thing)] == ".".join(path)
            return None if is_own_name else {"state": saved[id(thing)]}
        if id(thing) in first:
            return {"same": first[id(thing)]}
        # One that is lazy or donated, or was left behind by a trace, has no value.
        if isinstance(thing, rb.Array) and not isinstance(thing._value, Absent | Var):
            first[id(thing)] = len(first)
            return {"array": thing.copy()}
        if type(thing) is np.ndarray and thing.dtype in dtypes.ALL:
            first[id(thing)] = len(first)
            return {"numpy": thing}
        if (state := _stream_state(thing)) is not None:
            return {"stream": state}
        if id(thing) in entered or not (children := _children(thing)):
            return None
        entered.add(id(thing))
        found = {key: node(child, (*path, str(key))) for key, child in children.items()}
        if not (items := {key: item for key, item in found.items() if item}):
            return None
        kinds = [name for name, kind in _SEQUENCES.items() if isinstance(thing, kind)]
        plain = {n: {"plain": x} for n, x in children.items() if isinstance(x, _PLAIN)}
        if kinds and len(items) + len(plain) == len(children):
            return {kinds[0]: [items.get(n) or plain[n] for n in children]}
        return {"dict" if isinstance(thing, dict) else "parts": items}

    return node(model, ())


def restore(model: nn.Module, held: Mapping[str, Any], device: str) -> None:
    """Give the model what a snapshot holds, also where an attribute is first set by `forward`."""
    state = model.state_dict()
    arrays: list[Any] = []
    written = set(map(id, state.values()))

    def restored(old: Any, node: Mapping[str, Any], path: str) -> Any:
        ((kind, contents),) = node.items()
        if kind == "plain":
            return contents
        if kind in ("state", "same"):
            return (state if kind == "state" else arrays)[contents]
        if kind in ("array", "numpy"):
            # Two names that begin as one array may have come apart.
            arrays.append(_array(None if id(old) in written else old, kind, contents, device))
            written.add(id(arrays[-1]))
            return arrays[-1]
        if kind == "stream":
            if old is None:
                return _missing(path)
            _set_stream_state(old, contents)
            return old
        children = _children(old)
        pairs = enumerate(contents) if kind in _SEQUENCES else contents.items()
        new = {key: restored(children.get(key), item, f"{path}.{key}") for key, item in pairs}
        if kind == "parts" and old is None:
            return _missing(path)
        if kind == "dict":
            children, new = _by_own_keys(children, old, path), _by_own_keys(new, old, path)
        return _refilled(old, kind, children, new)

    restored(model, held, type(model).__name__)


def _missing(path: str) -> Any:
    message = (
        f"the checkpoint has state for {path}, which this model does not have yet, so it is not "
        "restored. If training depends on it, make that object in __init__."
    )
    warnings.warn(message, RabbetWarning, stacklevel=2)


def _array(old: Any, kind: str, saved: rb.Array, device: str) -> Any:
    """The old array with the saved values if they fit, so that other references to it follow."""
    wanted: Any = np.ndarray if kind == "numpy" else rb.Array
    if isinstance(old, rb.Array) and lazy.plan_of(old):
        store(old, converted("a held array", saved, old))
    elif not (isinstance(old, wanted) and (old.shape, old.dtype) == (saved.shape, saved.dtype)):
        return np.array(saved) if kind == "numpy" else saved.to_device(device)
    elif kind == "array":
        store(old, converted("a held array", saved, old))
    elif old.flags.writeable:
        old[...] = np.asarray(saved)
    elif not np.array_equal(old, saved):
        return np.array(saved)
    return old


def _refilled(old: Any, kind: str, before: dict[Any, Any], new: dict[Any, Any]) -> Any:
    """A container with these items in it: the old one, unless it is immutable or was not there."""
    changed = {key: item for key, item in new.items() if item is not before.get(key)}
    if kind in _SEQUENCES or isinstance(old, tuple):
        items = list((new if kind in _SEQUENCES else before | new).values())
        if not changed and len(items) == len(before):
            return old
        if isinstance(old, list | deque):
            old.clear()
            old.extend(items)
            return old
        return getattr(old, "_make", _SEQUENCES.get(kind, tuple))(items)
    if kind == "dict" and not isinstance(old, dict):
        return new
    for key, item in changed.items():
        if isinstance(old, dict | list | deque):
            old[key] = item
        else:
            (setattr if isinstance(old, nn.Module) else object.__setattr__)(old, key, item)
    return old
