"""Functions whose gradient the user writes.

Where a tape follows the arguments, the user's forward rule runs in the function's place, on data
if there is any. Elsewhere in a trace a gradient may still be asked for later, when the user's code
can no longer be run, so the call becomes a node that holds the graphs of both.
"""

import contextvars
import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from rabbet.arrays.core import wrap
from rabbet.arrays.devices import alongside
from rabbet.arrays.handle import Handle, read
from rabbet.arrays.tracing import Traced, trace
from rabbet.base import trees
from rabbet.base.arguments import as_ints
from rabbet.base.errors import DTypeError, TraceError
from rabbet.base.trees import Structure
from rabbet.graph.builder import level, thread
from rabbet.graph.interpreter import replay_quietly
from rabbet.graph.nodes import Application, Graph
from rabbet.graph.values import Type, Value, Var
from rabbet.primitives.calls import custom_call
from rabbet.primitives.tape import Tape, alias, or_zeros, transposing
from rabbet.transforms.leaves import (
    Operands,
    check_callable,
    flatten,
    fresh,
    named_like,
    positions,
    result_values,
)

# Rules usually call their own function, so tracing them ahead of need has to stop somewhere.
HIGHEST_ORDER = 3
_order = contextvars.ContextVar("order", default=0)


def _over(things: dict[int, Any], operands: Sequence[Value], traced: Traced) -> Graph:
    """A traced graph that takes all of `things`, in place of just those that it captured."""
    graph = traced.graph
    own = len(graph.inputs) - len(traced.captured)
    known = dict(zip(map(id, traced.captured), graph.inputs[own:]))
    inputs = [known.get(key) or Var(value.type) for key, value in zip(things, operands)]
    return Graph((*graph.inputs[:own], *inputs), graph.nodes, graph.outputs)


def _copied(leaves: Sequence[Any]) -> list[Any]:
    return [fresh(read(leaf)) if isinstance(leaf, Handle) else leaf for leaf in leaves]


class custom_vjp:
    """A function with a gradient rule of its own, which `defvjp(fwd, bwd)` gives.

    Under differentiation `fwd(*args)` runs in its place and returns `(result, residuals)`. Then
    `bwd(*nondiff_args, residuals, cotangent)` returns a tuple with a gradient, or None for zero,
    for each argument that is not in `nondiff_argnums`.

    >>> clipped = rb.custom_vjp(lambda x: x)
    >>> clipped.defvjp(lambda x: (x, None), lambda _, g: (rb.clip(g, -1, 1),))
    """

    def __init__(self, fun: Callable[..., Any], nondiff_argnums: Any = ()) -> None:
        check_callable("custom_vjp", fun)
        named_like(fun, self)
        self._fun, self._nondiff = fun, as_ints(nondiff_argnums, "nondiff_argnums")
        self._name = f"custom_vjp {getattr(fun, '__name__', type(fun).__name__)}"
        self._fwd = self._bwd = self._missing

    def defvjp(self, fwd: Callable[..., Any], bwd: Callable[..., Any]) -> None:
        """Give the forward and backward rules."""
        check_callable("defvjp", fwd)
        check_callable("defvjp", bwd)
        self._fwd, self._bwd = fwd, bwd

    def _missing(self, *_: Any) -> Any:
        raise TraceError(f"{self._name} has no gradient yet. Call its .defvjp(fwd, bwd).")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if thread.trace is None and not thread.tapes:
            return self._fun(*args, **kwargs)
        args = self._positional(args, kwargs)
        fixed = sorted(positions(self._name, self._nondiff, len(args), "nondiff_argnums"))
        operands = Operands(self._name, args, [at for at in range(len(args)) if at not in fixed])
        nondiff = [args[at] for at in fixed]
        for tape in reversed(thread.tapes):
            if isinstance(tape, Tape) and not tape.tracked.isdisjoint(operands.values):
                return self._taped(tape, operands, nondiff)
        return self._fun(*args) if thread.trace is None else self._traced(operands, nondiff)

    def _positional(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        try:
            signature = inspect.signature(self._fun)
        except ValueError:
            signature = inspect.signature(self._missing)
        bound = signature.bind(*args, **kwargs)
        given = set(bound.kwargs) & set(kwargs)
        bound.apply_defaults()
        if unplaced := given & set(bound.kwargs):
            raise DTypeError(f"{self._name}: its rules cannot take the keywords {sorted(unplaced)}")
        return bound.args

    def _forward(self, operands: Operands) -> tuple[list[Value], Structure, list[Any], Structure]:
        """The results and the residuals, each with their structure."""
        pair = self._fwd(*operands.args)
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise DTypeError(
                f"{self._name}: fwd must return a pair (result, residuals), not {flatten(pair)[1]}"
            )
        operands.refuse_writes()
        return (*result_values(self._name, pair[0]), *flatten(pair[1]))

    def _backward(
        self, operands: Operands, nondiff: list[Any], residuals: Any, cotangent: Any
    ) -> list[Value | None]:
        with transposing(False):  # the rule may need the value of a gradient that it takes
            found = self._bwd(*nondiff, residuals, cotangent)
        count = len(operands.args) - len(nondiff)
        if not isinstance(found, tuple | list) or len(found) != count:
            raise DTypeError(
                f"{self._name}: bwd must return a tuple of {count}, with a gradient or None for "
                f"each argument, not {flatten(found)[1]}"
            )
        return operands.directions(tuple(found), f"{self._name}: bwd's gradient")

    def _taped(self, tape: Tape, operands: Operands, nondiff: list[Any]) -> Any:
        hidden = tape.tracked.intersection(operands.values)
        tape.tracked -= hidden
        try:
            outputs, structure, residuals, around = self._forward(operands)
            residuals = _copied(residuals)
        finally:
            tape.tracked |= hidden
        with level(thread.trace, tuple([other for other in thread.tapes if other is not tape])):
            results = tuple(map(alias, outputs))
        passed = [y in hidden for y in outputs]  # an argument that is returned as it is

        def gradient(step: Application, *cotangents: Value | None) -> list[Value | None]:
            given = [fresh(alongside(or_zeros(g, y), y)) for g, y in zip(cotangents, step.outputs)]
            saved = trees.unflatten(around, _copied(residuals))
            found = self._backward(operands, nondiff, saved, trees.unflatten(structure, given))
            # The outputs' own cotangents reach only what fwd took from a closure.
            return [*(None if own else g for own, g in zip(passed, cotangents)), *found]

        call = copy.copy(custom_call)
        call.gradient = gradient
        tape.record(call, (*outputs, *operands.values), {}, results)
        return trees.unflatten(structure, map(wrap, results))

    def _traced(self, operands: Operands, nondiff: list[Any]) -> Any:
        found: list[Any] = []

        def body() -> list[Value]:
            found.extend(result_values(self._name, self._fun(*operands.args)))
            operands.refuse_writes()
            return found[0]

        primal = trace("custom_vjp", body, [])
        types, structure = [Type(y.dtype, y.shape) for y in found[0]], found[1]
        rule = self._rule(operands, nondiff, types, structure)
        handles = operands.handles.values()
        everything = (*handles, *primal.captured, *getattr(rule, "captured", ()))
        things = {id(thing): thing for thing in everything}
        values = [read(x) if isinstance(x, Handle) else x for x in things.values()]
        places = {key: at for at, key in enumerate(things)}
        outputs = custom_call.bind(
            *values,
            graph=_over(things, values, primal),
            rule=rule if isinstance(rule, str) else _over(things, values, rule),
            ruled=tuple([places[id(handle)] for handle in handles]),
            results=len(types),
        )
        return trees.unflatten(structure, map(wrap, primal.write_back(outputs)))

    def _rule(
        self, operands: Operands, nondiff: list[Any], types: list[Type], structure: Structure
    ) -> Traced | str:
        """Both rules as one graph, or the error to raise if a gradient is ever wanted."""
        found: list[Any] = []

        def forward() -> list[Value]:
            found.extend(self._forward(operands))
            return [read(leaf) for leaf in found[2] if isinstance(leaf, Handle)]

        def both(*cotangents: Value) -> list[Value]:
            traced = trace("custom_vjp", forward, [])
            outputs, around, residuals, outer = found
            if around != structure or [y.type[:2] for y in outputs] != [t[:2] for t in types]:
                raise DTypeError("fwd's result differs from the function's in tree, shape or dtype")
            own: Any = thread.trace
            values = map(
                fresh, traced.write_back(replay_quietly(traced.graph, traced.read_captured()))
            )
            # bwd sees what fwd did to state, but the call itself has done that already.
            done = [(changes, dict(changes)) for changes in (own.writes, own.bindings)]
            leaves = [next(values) if isinstance(leaf, Handle) else leaf for leaf in residuals]
            given = trees.unflatten(structure, map(fresh, cotangents))
            results = self._backward(operands, nondiff, trees.unflatten(outer, leaves), given)
            for changes, of_fwd in done:
                for key in [key for key in of_fwd if changes.get(key) is of_fwd[key]]:
                    del changes[key]
            return [or_zeros(results[at], operands.values[at]) for at in operands.handles]

        where = f"{self._name} cannot be differentiated through vmap, jit, a loop or a branch"
        if _order.get() == HIGHEST_ORDER:
            return f"{where} more than {HIGHEST_ORDER} times"
        token = _order.set(_order.get() + 1)
        try:
            rule = trace("custom_vjp", both, types)
        except Exception as error:
            return f"{where}, since tracing its rules raised {type(error).__name__}: {error}"
        finally:
            _order.reset(token)
        if rule.written or rule.bindings:
            return f"{where}, since its bwd writes to an array or draws numbers"
        return rule
