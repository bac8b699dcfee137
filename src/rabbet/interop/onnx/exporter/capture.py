"""Tracing a model, and naming its inputs, weights and outputs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rabbet.arrays.convert import as_value, is_array
from rabbet.arrays.core import wrap
from rabbet.arrays.handle import Handle, peek
from rabbet.arrays.random import RandomState
from rabbet.arrays.stateful import Stateful, watching
from rabbet.arrays.tracing import Traced, trace
from rabbet.base import trees
from rabbet.base.errors import DTypeError
from rabbet.graph.builder import Source
from rabbet.graph.nodes import Graph
from rabbet.graph.values import Const, Value, Var, on_host
from rabbet.jit.function import positional_names
from rabbet.nn.module import Module
from rabbet.transforms.leaves import flatten, is_numeric
from rabbet.transforms.specs import Spec

DRAWS = "it draws random numbers"
_MOST_LISTED = 3


class Obstacle(NamedTuple):
    """Something that a file cannot do, and the user's line behind it."""

    what: str
    source: Source | None


@dataclass(frozen=True)
class Captured:
    """A graph from (*inputs, *weights) to the outputs. Names may repeat."""

    graph: Graph
    inputs: list[str]
    weights: list[tuple[str, Handle]]
    outputs: list[str]
    effects: list[Obstacle]
    training: bool  # whether any of the Modules that it calls is in training mode


def capture(function: Callable[..., Any], specs: Sequence[Any]) -> Captured:
    leaves, structure = flatten(tuple(specs))
    names = [
        path
        for name, child in zip(_argument_names(function, len(specs)), structure.children)
        for path in _paths(child, name)
    ]
    leaves = [
        np.asarray(leaf) if hasattr(leaf, "__array__") and not is_array(leaf) else leaf
        for leaf in leaves
    ]
    types = {
        place: (leaf if isinstance(leaf, Spec) else Spec(leaf.shape, leaf.dtype))._type
        for place, leaf in enumerate(leaves)
        if isinstance(leaf, Spec) or is_array(leaf)
    }
    _refuse_shapes(specs, bool(types))
    outputs: list[str] = []
    effects: list[Obstacle] = []

    def body(*inputs: Value) -> list[Value]:
        arrays = dict(zip(types, map(wrap, inputs)))
        given = trees.unflatten(structure, [arrays.get(n, leaf) for n, leaf in enumerate(leaves)])
        results = _named_results(function(*given))
        declared = function._rabbet_results() if hasattr(function, "_rabbet_results") else ()
        # A sequence is one result of a loaded model, and several here.
        outputs.extend(declared if len(declared) == len(results) else (name for name, _ in results))
        for (place, array), before in zip(arrays.items(), inputs):
            if array._value is not before:
                effects.append(Obstacle(f"it writes to {names[place]}", _source(array._value)))
        return [as_value(result) for _, result in results]

    with _modules_used() as used:
        traced = trace("export", body, types.values())
    known = _weight_names([function, *used] if isinstance(function, Module) else used)
    handles: Any = traced.captured
    return Captured(
        traced.graph.pruned(traced.graph.outputs[: len(outputs)]),
        [names[place] for place in types],
        [(known.get(id(handle), "weight"), handle) for handle in handles],
        outputs,
        effects + list(_effects(traced, known)),
        any(module.training for module in used),
    )


def listed(items: Sequence[str]) -> str:
    more = len(items) - _MOST_LISTED
    return ", ".join(items[:_MOST_LISTED]) + f" and {more} more" * (more > 0)


def data_of(handle: Handle) -> np.ndarray:
    value = peek(handle)
    assert isinstance(value, Const)
    return on_host(value.data)


def _refuse_shapes(specs: Sequence[Any], has_inputs: bool) -> None:
    """Other arguments are fixed in the file, but `init` takes shapes, so that slip is likely."""
    shape = next((spec for spec in specs if isinstance(spec, tuple | list)), None)
    if shape is not None and not has_inputs:
        raise DTypeError(
            f"export takes an rb.Spec or an example array for each input, not {shape!r}. For a "
            f"shape, write rb.Spec({shape!r}, rb.float32)."
        )


def _argument_names(function: Callable[..., Any], count: int) -> list[str]:
    if hasattr(function, "_rabbet_arguments"):  # a converted model, whose `forward` takes anything
        names = list(function._rabbet_arguments())
    else:
        names = positional_names(function.forward if isinstance(function, Module) else function)
    return names[:count] + [
        f"input_{n}" if count > 1 else "input" for n in range(len(names), count)
    ]


def _paths(structure: trees.Structure, name: str) -> Iterator[str]:
    """A name for each leaf, such as `state_0`."""
    if structure.kind is None:
        yield name
    for key, child in zip(structure.keys, structure.children):
        yield from _paths(child, f"{name}_{key}" if name else str(key))


def _named_results(result: Any) -> list[tuple[str, Any]]:
    leaves, structure = flatten(result)
    keyed = structure.keys and all(isinstance(key, str) and key for key in structure.keys)
    named = list(zip(_paths(structure, "" if keyed else "output"), leaves))
    for name, leaf in named:
        if not is_numeric(leaf):
            raise DTypeError(
                f"export: the result {name} is a {type(leaf).__name__}, and a file gives only "
                "arrays. Export a function that picks those out."
            )
    if not named:
        raise DTypeError(f"export: the model returns {result!r}, which holds no array")
    return named


@contextmanager
def _modules_used() -> Iterator[list[Module]]:
    """The Modules that this thread touches meanwhile, however a function comes by them."""
    seen: dict[int, Stateful] = {}
    used: list[Module] = []

    def note(thing: Stateful, _changed: bool) -> None:
        seen[id(thing)] = thing

    before, watching.notify = watching.notify, note
    try:
        yield used
    finally:
        watching.notify = before
    used += [thing for thing in seen.values() if isinstance(thing, Module)]


def _weight_names(modules: Iterable[Module]) -> dict[int, str]:
    """By id, each array's first name in the outermost of the Modules that have it."""
    names: dict[int, str] = {}
    covered: set[int] = set()
    for module in modules:
        if id(module) not in covered:
            covered.update(map(id, module.modules()))
            names |= {id(array): name for name, array in module._arrays().items()}
    return names


def _source(value: Value) -> Source | None:
    return value.node.source if isinstance(value, Var) and value.node else None


def _effects(traced: Traced, names: dict[int, str]) -> Iterator[Obstacle]:
    values = traced.graph.outputs[len(traced.graph.outputs) - len(traced.written) :]
    written: dict[Source | None, list[str]] = {}
    for handle, value in zip(traced.written, values):
        if isinstance(handle, RandomState):
            yield Obstacle(DRAWS, _source(value))
        else:
            name = names.get(id(handle), f"a {value.type} array from outside")
            written.setdefault(_source(value), []).append(name)
    for source, some in written.items():
        yield Obstacle(f"it writes to {listed(some)}", source)
    made = dict(zip(map(id, traced.kept), traced.graph.outputs[-len(traced.kept) - len(values) :]))
    for owner, name, value in traced.bindings:
        lines = [_source(made[id(leaf)]) for leaf in trees.leaves(value) if id(leaf) in made]
        yield Obstacle(f"it assigns {type(owner).__name__}.{name}", next(iter(lines), None))
