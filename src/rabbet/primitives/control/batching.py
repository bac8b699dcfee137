"""The batching rules of `scan`, `while` and `cond`."""

from collections.abc import Callable, Sequence
from functools import partial

from rabbet.base import dtypes
from rabbet.base.sizes import Dim, at_most
from rabbet.graph.nodes import Graph
from rabbet.graph.values import Value
from rabbet.primitives.batching import Flagged, all_rows, batch_graph
from rabbet.primitives.control import (
    choose,
    cond,
    loop_over,
    loop_while,
    scan,
    split,
    while_,
)
from rabbet.primitives.indexing import gather
from rabbet.primitives.pointwise import Elementwise, astype, where
from rabbet.primitives.reductions import Reduction, argmax, reduce_sum
from rabbet.primitives.shapes import (
    broadcast,
    constant,
    full,
    identity,
    move_axis,
    reshape,
    unreduced,
    with_batch,
)


def _settled(
    body: Graph, size: Dim, batched: Sequence[bool], consts: int, carries: int
) -> tuple[Graph, list[bool]]:
    """The batched body and its outputs' flags, once each carry that gains rows starts with them."""
    fixed, carry, rest = split(batched, consts, carries)
    while True:
        force = carry + [False] * (len(body.outputs) - carries)
        graph, flags = batch_graph(body, size, fixed + carry + rest, force)
        if flags[:carries] == carry:
            return graph, flags
        carry = flags[:carries]


def _widened(
    size: Dim, values: Sequence[Value], batched: Sequence[bool], wanted: Sequence[bool]
) -> list[Value]:
    return with_batch(size, values, [has or not wants for has, wants in zip(batched, wanted)])


def of_scan(
    size: Dim,
    inputs: Sequence[Value],
    batched: Sequence[bool],
    body: Graph,
    length: Dim,
    reverse: bool,
    consts: int,
    carries: int,
) -> list[Flagged]:
    graph, flags = _settled(body, size, batched, consts, carries)
    fixed, carry, xs = split(inputs, consts, carries)
    _, carry_flags, x_flags = split(batched, consts, carries)
    results = scan.bind(
        *fixed,
        *_widened(size, carry, carry_flags, flags),
        *[move_axis(x, 0, 1) if has else x for x, has in zip(xs, x_flags)],
        body=graph,
        length=length,
        reverse=reverse,
        consts=consts,
        carries=carries,
    )
    return [
        (move_axis(result, 1, 0) if has and place >= carries else result, has)
        for place, (result, has) in enumerate(zip(results, flags))
    ]


def of_while(
    size: Dim,
    inputs: Sequence[Value],
    batched: Sequence[bool],
    test: Graph,
    body: Graph,
    consts: int,
) -> list[Flagged]:
    fixed, carry = split(inputs, consts)
    fixed_flags, carry_flags = split(batched, consts)
    graph, flags = _settled(body, size, batched, consts, len(carry))
    batched_test, (diverges,) = batch_graph(test, size, fixed_flags + flags)
    if not diverges:
        start = _widened(size, carry, carry_flags, flags)
        results = while_.bind(*fixed, *start, test=batched_test, body=graph, consts=consts)
        return list(zip(results, flags))
    if test.ordered or body.ordered:
        alone = partial(while_.bind, test=test, body=body, consts=consts)
        return _in_turn(alone, size, inputs, batched)
    everywhere = fixed_flags + [True] * len(carry)

    def going(fixed: list[Value], carry: list[Value]) -> Value:
        return all_rows(test, size, fixed + carry, everywhere)[0]

    def step(fixed: list[Value], state: list[Value]) -> list[Value]:
        active, *old = state
        operands = fixed + old
        if body.checks or any(node.primitive is while_ for node in body.walk()):
            operands = _stand_ins(active, operands, everywhere)
        new = list(map(partial(_select, active), all_rows(body, size, operands, everywhere), old))
        return [going(fixed, new), *new]

    start = with_batch(size, carry, carry_flags)
    last = loop_while(lambda _, state: _any(state[0]), step, fixed, [going(fixed, start), *start])
    return [(result, True) for result in last[1:]]


def of_cond(
    size: Dim, inputs: Sequence[Value], batched: Sequence[bool], branches: tuple[Graph, Graph]
) -> list[Flagged]:
    (predicate, *operands), flags = inputs, batched[1:]
    if not batched[0]:
        each = [batch_graph(branch, size, flags)[1] for branch in branches]
        either = [a or b for a, b in zip(*each)]
        graphs = tuple(batch_graph(branch, size, flags, either)[0] for branch in branches)
        return list(zip(cond.bind(*inputs, branches=graphs), either))
    if any(branch.ordered for branch in branches):
        return _in_turn(partial(cond.bind, branches=branches), size, inputs, batched)
    if_false = _where_taken(branches[0], ~predicate, operands, flags)
    if_true = _where_taken(branches[1], predicate, operands, flags)
    return [(_select(predicate, a, b), True) for a, b in zip(if_true, if_false)]


def _where_taken(
    branch: Graph, taken: Value, operands: Sequence[Value], batched: Sequence[bool]
) -> list[Value]:
    """A branch's results, of which only the rows in `taken` mean anything."""
    (size,) = taken.shape
    if _is_harmless(branch):
        return all_rows(branch, size, operands, batched)

    def skip(*_: Value) -> list[Value]:
        return [full((size, *var.shape), 0, var.dtype) for var in branch.outputs]

    def run(taken: Value, *operands: Value) -> list[Value]:
        return all_rows(branch, size, _stand_ins(taken, operands, batched), batched)

    return choose(_any(taken), skip, run, [taken, *operands])


def _is_harmless(branch: Graph) -> bool:
    """Whether any operands are safe: it cannot raise or hang, and zero cotangents stay zero."""
    return all(
        isinstance(node.primitive, Elementwise | Reduction)
        or node.primitive in (broadcast, constant, identity, reshape)
        for node in branch.nodes
    )


def _stand_ins(active: Value, values: Sequence[Value], batched: Sequence[bool]) -> list[Value]:
    """The values with an active row in place of each idle one, whose own might raise or hang."""
    if at_most(active.shape[0], 0):
        return list(values)
    first = argmax(active, axis=0)
    return [
        _select(active, x, broadcast(gather(x, first, axes=(0,)), shape=x.shape)) if has else x
        for x, has in zip(values, batched)
    ]


def _select(rows: Value, a: Value, b: Value) -> Value:
    return where(unreduced(rows, range(1, a.ndim), a.shape), a, b)


def _any(rows: Value) -> Value:
    return reduce_sum(astype(rows, dtypes.int64), axes=(0,)) > 0


def _in_turn(
    function: Callable[..., Sequence[Value]],
    size: Dim,
    inputs: Sequence[Value],
    batched: Sequence[bool],
) -> list[Flagged]:
    """One row after another, so that each has just the effects that it would have alone."""

    def step(fixed: list[Value], _: list[Value], rows: list[Value]) -> Sequence[Value]:
        sources = iter(fixed), iter(rows)
        return function(*[next(sources[has]) for has in batched])

    fixed, xs = ([x for x, has in zip(inputs, batched) if has == side] for side in (False, True))
    return [(result, True) for result in loop_over(step, fixed, [], xs, size)[1]]
