"""A jitted function under an eager tape: one compiled call forward, and one backward."""

import copy
import weakref
from collections.abc import Sequence
from itertools import compress
from typing import Any

from rabbet.base.dtypes import INEXACT
from rabbet.base.errors import TraceError
from rabbet.base.settings import config
from rabbet.graph.builder import level, thread
from rabbet.graph.interpreter import build, interpret, replay, replay_quietly, specialize
from rabbet.graph.nodes import Application, Graph, Primitive
from rabbet.graph.values import Value
from rabbet.jit import nan_guard
from rabbet.jit.splitting import Split
from rabbet.primitives.calls import output_types
from rabbet.primitives.shapes import identity
from rabbet.primitives.tape import Tape, only_transposed, or_zeros, pullback

_MOST_SPLITS = 64  # of one graph, which has one for each value of its named sizes
_splits: weakref.WeakKeyDictionary[Graph, dict[Any, Split | None]] = weakref.WeakKeyDictionary()
_backwards: weakref.WeakKeyDictionary[Graph, dict[Any, Graph]] = weakref.WeakKeyDictionary()


def apply_graph(graph: Graph, inputs: Sequence[Any], sizes: dict[str, int]) -> Sequence[Value]:
    """Run a graph so that the tapes see one operation. A trace gets its nodes instead."""
    fixed = specialize(graph, sizes)
    if thread.trace is not None:
        return replay(fixed, inputs)
    outputs: Any
    if len(thread.tapes) == 1 and isinstance(tape := thread.tapes[0], Tape):
        needs = tuple([x in tape.tracked for x in inputs])
        known = _splits.setdefault(graph, {})
        if (key := (needs, *sizes.items())) not in known:
            if len(known) == _MOST_SPLITS:
                known.clear()
            known[key] = _split(fixed, needs)
        split = known[key]
    else:
        split = None
    outputs = _saving(split, fixed, inputs) if split else jitted_call.bind(*inputs, graph=fixed)
    if config.nan_guard:
        nan_guard.check(fixed, [x.data for x in inputs], [y.data for y in outputs], {})
    return outputs


def _split(graph: Graph, needs: tuple[bool, ...]) -> Split | None:
    """None where the forward pass is better run twice: splitting would move a print or an exchange,
    or there is no gradient, which is an error only if one is asked for.
    """
    if not any(needs) or graph.ordered:
        return None
    try:
        split = Split(graph, needs, [var.dtype in INEXACT for var in graph.outputs])
    except TraceError:
        return None
    return None if split.forward.ordered else split


def _saving(split: Split, graph: Graph, inputs: Sequence[Value]) -> Sequence[Value]:
    """Run the forward half, and put on the tape a call whose gradient runs the other."""
    with level(None):
        results = jitted_call.bind(*inputs, graph=split.forward)
        outputs = [identity(y, weak=var.type.weak) for y, var in zip(results, graph.outputs)]
    saved = [*compress(inputs, split.read), *results[len(outputs) :]]

    def gradient(step: Application, *cotangents: Value | None) -> list[Value | None]:
        if thread.tapes or thread.trace is not None:  # What was saved has no history of its own.
            return _gradient(step, *cotangents)
        given = [g is not None for g, y in zip(cotangents, step.outputs) if y.dtype in INEXACT]
        backward, reached = split.backward(tuple(given))
        seeds = [identity(g) for g in cotangents if g is not None]
        found = iter(apply_graph(backward, [*saved, *seeds], {}) if any(reached) else ())
        return [identity(next(found)) if has else None for has in reached]

    call = copy.copy(jitted_call)
    call.gradient = gradient
    thread.tapes[0].record(call, tuple(inputs), {"graph": graph}, tuple(outputs))
    return outputs


def _gradient(step: Application, *cotangents: Value | None) -> list[Value | None]:
    """Computes the forward pass again, without its effects, so that it can be differentiated."""
    graph, count = step.params["graph"], len(step.inputs)
    given = [cotangent for cotangent in cotangents if cotangent is not None]

    def backward(*values: Value) -> list[Value]:
        inputs, rest = values[:count], iter(values[count:])
        _, pull = pullback(lambda *xs: replay_quietly(graph, xs), inputs, step.needs)
        found = pull([cotangent and next(rest) for cotangent in cotangents])
        return [or_zeros(g, x) for g, x, needed in zip(found, inputs, step.needs) if needed]

    known = _backwards.setdefault(graph, {})
    types = tuple([cotangent and cotangent.type for cotangent in cotangents])
    key = (step.needs, types, only_transposed.get())
    if key not in known:
        known[key] = build(backward, [value.type for value in (*step.inputs, *given)])
    results = iter(apply_graph(known[key], (*step.inputs, *given), {}))
    return [next(results) if needed else None for needed in step.needs]


# Only ever applied eagerly, where the executor compiles its graph.
jitted_call = Primitive(
    "jitted_call",
    output_types,
    lambda *arrays, graph: interpret(graph, arrays),
    _gradient,
    heavy=True,
)
