"""`scan`, `while_loop` and `cond`: loops and branches that compile."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from rabbet.arrays.convert import as_value, concrete, is_array, promoted
from rabbet.arrays.core import wrap
from rabbet.arrays.handle import Handle
from rabbet.arrays.tracing import Traced, trace
from rabbet.base import dtypes, trees
from rabbet.base.arguments import as_int, as_size
from rabbet.base.errors import DTypeError, ShapeError, TraceError
from rabbet.base.replicas import Replica
from rabbet.base.sizes import Dim
from rabbet.graph.builder import thread
from rabbet.graph.interpreter import build, replay
from rabbet.graph.nodes import Graph
from rabbet.graph.values import Type, Value
from rabbet.primitives import control as primitives
from rabbet.primitives import shapes
from rabbet.primitives.agreement import agreeing
from rabbet.primitives.control import split, strong_types
from rabbet.primitives.pointwise import astype
from rabbet.primitives.tape import alias
from rabbet.transforms.attributes import Attributes, Body, Runs
from rabbet.transforms.autodiff.owners import either
from rabbet.transforms.carries import (
    Carry,
    Closure,
    MismatchError,
    Outcome,
    arrays_in,
    converted,
    flattened,
    is_handle,
    joined,
    values_of,
    warn_of_lost_attributes,
    weakened,
)
from rabbet.transforms.leaves import flatten, is_numeric, warn_of_lost_change
from rabbet.transforms.variables import Variables

# Set by `disable_jit`: outside any trace, bodies then run step by step on arrays with values.
in_python: ContextVar[bool] = ContextVar("in_python", default=False)


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: Any = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[Any, Any]:
    """Loop over the first axis of `xs`, with `carry, y = f(carry, x)` at each step.

    It returns the last carry and the stacked `y`s. The carry, `xs` and `y` may be trees of
    arrays, or None; without `xs`, give `length`. With `reverse` the last row comes first, and
    `ys[i]` still belongs to `xs[i]`. The carry must keep its structure, shapes and dtypes, but a
    Python number in `init` takes the dtype that the body gives it.

    `f` is traced, so its Python code does not run at each step. Arrays that it changes, such as
    batch-norm statistics, are changed at each step, and each step draws new random numbers.
    `unroll` is accepted for JAX's sake and changes nothing.

        total, partial_sums = rb.scan(lambda c, x: (c + x, c + x), 0.0, rb.arange(4.0))
    """
    as_int(int(unroll) if isinstance(unroll, bool) else unroll, "unroll", 0)
    carry = Carry("scan", init)
    inputs, x_structure = flattened(xs, "scan: xs", None)
    if all(x.ndim for x in inputs):
        inputs = agreeing("scan", *[(x, 0) for x in inputs])
    steps = _length(inputs, x_structure, length)
    if _runs_in_python() and steps:
        return _scan_in_python(f, carry, inputs, x_structure, steps, bool(reverse))
    rows = [Type(x.dtype, x.shape[1:]) for x in inputs]
    y_structures = []

    def step(*values: Value) -> list[Value]:
        count = len(carry.types)
        new, y = _pair(f(carry.tree(values[:count]), arrays_in(x_structure, values[count:])))
        ys, y_structure = flattened(y, "scan: y")
        y_structures.append(y_structure)
        return carry.values(new) + ys

    attributes, variables = Attributes("scan", 1 if isinstance(steps, int) else None), Variables(f)
    traced = attributes.settle(lambda: carry.settle(attributes.carrying(step), rows))
    variables.warn_of_state("scan", traced)
    closure, count = Closure.of("scan", traced), len(carry.types)

    def body(*values: Value) -> list[Value]:
        consts, old, before, row = split(values, len(closure.fixed), count, len(closure.written))
        results, after = closure.call(traced, old + row, consts, before)
        return [*map(converted, results, carry.types), *after, *results[count:]]

    def run(fixed: list[Value], state: list[Value]) -> Outcome:
        operands = fixed + carry.start() + state
        results = primitives.scan.bind(
            *operands,
            *inputs,
            body=build(body, strong_types(operands) + rows),
            length=steps,
            reverse=bool(reverse),
            consts=len(fixed),
            carries=count + len(state),
        )
        last, state, ys = split(results, count, len(state))
        return last + ys, state

    last, ys = split(closure.apply(run), count)
    if steps != 0:
        attributes.finish(Runs((step,), steps) if isinstance(steps, int) else None)
    return carry.result(last), arrays_in(y_structures[-1], ys)


def while_loop(
    cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init_val: Any
) -> Any:
    """Repeat `value = body_fun(value)` for as long as `cond_fun(value)`, and return the value.

    The value is a carry, and the functions are traced, as in `scan`. Nothing bounds the number
    of steps, so the loop has `jvp` but no gradient: for one, `scan` over the most steps that
    there can be.

        n = rb.while_loop(lambda n: n * n < 200, lambda n: n + 1, 0)
    """
    carry = Carry("while_loop", init_val)
    if _runs_in_python():
        values = _fresh(carry.initial)
        while concrete(_truth(cond_fun(carry.tree(_fresh(values))), "while_loop: cond_fun's")):
            values = _stepped(carry, values, body_fun(carry.tree(values)))
        return carry.tree(values)

    def goes_on(*values: Value) -> list[Value]:
        return [_truth(cond_fun(carry.tree(values)), "while_loop: cond_fun's")]

    def stepped(*values: Value) -> list[Value]:
        return carry.values(body_fun(carry.tree(values)))

    attributes, variables = Attributes("while_loop", None), Variables(body_fun)
    step, test = attributes.settle(
        lambda: (
            carry.settle(attributes.carrying(stepped, counted=True)),
            trace("while_loop", attributes.carrying(goes_on), carry.types),
        )
    )
    variables.warn_of_state("while_loop", step)
    closure = Closure.of("while_loop", test, step)
    count = len(carry.types)

    def ask(consts: list[Value], values: list[Value]) -> list[Value]:
        answer, after = closure.call(test, values[:count], consts, values[count:])
        return answer + values[:count] + after

    def advance(consts: list[Value], values: list[Value]) -> list[Value]:
        new, after = closure.call(step, values[:count], consts, values[count:])
        return [*map(converted, new, carry.types), *after]

    def run(fixed: list[Value], state: list[Value]) -> Outcome:
        start = carry.start() + state
        if test.written:
            # Only a body can change the carry, so the test moves there and its answer is carried.
            results = primitives.loop_while(
                lambda _, values: values[0],
                lambda consts, values: ask(consts, advance(consts, values[1:])),
                fixed,
                ask(fixed, start),
            )[1:]
        else:
            results = primitives.loop_while(lambda *both: ask(*both)[0], advance, fixed, start)
        return results[:count], results[count:]

    last = closure.apply(run)
    steps = attributes.counted_runs()
    attributes.finish(None if steps is None else Runs((goes_on, stepped), 2 * steps + 1))
    return carry.result(last)


def cond(
    pred: Any, true_fun: Callable[..., Any], false_fun: Callable[..., Any], *operands: Any
) -> Any:
    """`true_fun(*operands)` if the scalar `pred` is true, and otherwise `false_fun(*operands)`.

    Both functions are traced, and must return the same structure, shapes and dtypes. Only the
    chosen one runs: the other raises nothing, changes no array and adds nothing to a gradient.

        y = rb.cond(x.sum() > 0, rb.sqrt, rb.negative, x)
    """
    for name, function in (("true_fun", true_fun), ("false_fun", false_fun)):
        if not callable(function):
            raise DTypeError(f"cond: {name} must be a function, not a {type(function).__name__}")
    predicate = _truth(pred, "cond: pred's")
    leaves, around = flatten(operands)
    replica = Replica(operands, around, map(_as_operand, leaves))
    if _runs_in_python():
        result = (true_fun if concrete(predicate) else false_fun)(*replica.tree)
        replica.write_back()
        values, structure = flattened(result, "cond: result")
        return arrays_in(structure, _fresh(values))
    structures: list[trees.Structure] = []
    attributes = Attributes("cond", 2)

    def branch_of(function: Callable[..., Any]) -> Body:
        return lambda: _branch_result(function(*replica.tree), structures)

    def traced_branch(body: Body) -> Traced:
        try:
            return trace("cond", attributes.carrying(body), [])
        finally:
            warn_of_lost_change("cond", replica)

    bodies = branch_of(true_fun), branch_of(false_fun)
    if_true, if_false = attributes.settle(lambda: list(map(traced_branch, bodies)))
    types = _common_types(structures[0], if_true, if_false)
    closure = Closure.of("cond", if_true, if_false)

    def closed(traced: Traced, operands: list[Value]) -> Graph:
        def branch(*values: Value) -> list[Value]:
            results, after = closure.call(traced, [], *split(values, len(closure.fixed)))
            return [*map(converted, results, types), *after]

        return build(branch, strong_types(operands))

    def run(fixed: list[Value], state: list[Value]) -> Outcome:
        branches = closed(if_false, fixed + state), closed(if_true, fixed + state)
        outputs: Sequence[Value]
        if thread.trace is None:
            chosen = branches[bool(concrete(predicate))]
            outputs = [shapes.identity(x) for x in replay(chosen, fixed + state)]
        else:
            outputs = primitives.cond.bind(predicate, *fixed, *state, branches=branches)
        return outputs[: len(types)], outputs[len(types) :]

    results = closure.apply(run)
    attributes.finish(None if thread.trace else Runs((bodies[not concrete(predicate)],), 1))
    structure = either(structures[0], structures[-1], wrap(alias(predicate)))
    return arrays_in(structure, weakened(results, types))


def _length(inputs: list[Value], structure: trees.Structure, length: Any) -> Dim:
    lengths = {} if length is None else {"length": as_size(length, "length")}
    for path, x in zip(structure.paths("xs"), inputs):
        if not x.ndim:
            raise ShapeError(
                f"scan: {path} is a scalar, which has no axis to loop over. A list is a tree "
                "here: make an array of it with rb.asarray."
            )
        lengths[f"len({path})"] = x.shape[0]
    if not lengths:
        raise ShapeError("scan: xs holds no arrays, so give the number of steps as length=")
    (first, steps), *others = lengths.items()
    for name, other in others:
        if other != steps:
            raise ShapeError(f"scan: {first} is {steps} but {name} is {other}. They must be equal.")
    return steps


def _pair(result: Any) -> Sequence[Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        found = f"{len(result)} items" if isinstance(result, tuple | list) else "one value"
        raise TraceError(
            f"scan: the body must return a pair (carry, y), not {found}. With nothing to "
            "collect, return (carry, None)."
        )
    return result


def _truth(flag: Any, whose: str) -> Value:
    if not is_numeric(flag):
        raise DTypeError(f"{whose} value must be a bool scalar, not a {type(flag).__name__}")
    value = as_value(flag)
    if value.shape != ():
        raise MismatchError(
            f"{whose} value must be a scalar, not {value.type}. Reduce it with rb.any or rb.all, "
            "or choose element by element with rb.where."
        )
    return astype(value, dtypes.bool_)


def _as_operand(leaf: Any) -> Any:
    foreign = is_array(leaf) or isinstance(leaf, int | float | complex)
    return wrap(as_value(leaf)) if foreign and not isinstance(leaf, Handle) else leaf


def _branch_result(result: Any, structures: list[trees.Structure]) -> list[Value]:
    """A branch's leaves, in the order of the first branch's."""
    own, around = trees.flatten(result, None, is_handle)
    structures.append(around)
    try:
        leaves = trees.flatten_like(structures[0], result)
    except ShapeError:
        leaves = None
    if leaves is None or len(leaves) != len(own):
        raise MismatchError(
            f"cond: true_fun returns {structures[0]} and false_fun returns {structures[-1]}, but "
            "both must return the same structure."
        )
    warn_of_lost_attributes("cond: result", structures[0], result)
    return values_of(leaves, structures[0], "cond: result")


def _common_types(structure: trees.Structure, if_true: Traced, if_false: Traced) -> list[Type]:
    types = []
    for path, a, b in zip(structure.paths("result"), if_true.graph.outputs, if_false.graph.outputs):
        if (type := joined(a.type, b.type)) is None:
            problem = f"cond: {path} is {a.type} from true_fun and {b.type} from false_fun."
            if a.shape != b.shape:
                raise MismatchError(f"{problem} Give both one shape, as with rb.broadcast_to.")
            raise DTypeError(f"{problem} Give both one dtype, with rb.astype.")
        types.append(type)
    return types


def _runs_in_python() -> bool:
    return in_python.get() and thread.trace is None


def _fresh(values: Sequence[Value]) -> list[Value]:
    return list(map(alias, values))


def _stepped(carry: Carry, old: list[Value], tree: Any) -> list[Value]:
    """The carry after one step in Python, held to the rules of a traced one."""
    if replaced := carry.replaced(tree):
        carry.release(replaced)
        old = carry.initial
    new = carry.values(tree)
    pairs = [(a.type, b.type) for a, b in zip(old, new)]
    carry.check(pairs)
    types = [joined(*pair) or pair[0] for pair in pairs]
    return [shapes.identity(converted(x, type), weak=type.weak) for x, type in zip(new, types)]


def _scan_in_python(
    f: Callable[[Any, Any], Any],
    carry: Carry,
    inputs: list[Value],
    x_structure: trees.Structure,
    steps: Any,
    reverse: bool,
) -> tuple[Any, Any]:
    values, rows, order = _fresh(carry.initial), [], -1 if reverse else 1
    for index in range(steps)[::order]:
        row = [shapes.reshaped(shapes.slice_axis(x, 0, index, 1), x.shape[1:]) for x in inputs]
        new, y = _pair(f(carry.tree(values), arrays_in(x_structure, row)))
        values = _stepped(carry, values, new)
        ys, y_structure = flattened(y, "scan: y")
        rows.append(ys)
    columns = [promoted(*column) for column in zip(*rows[::order])]
    stacks = [
        shapes.concat(*[shapes.reshape(y, shape=(1, *y.shape)) for y in column], axis=0)
        for column in columns
    ]
    return carry.tree(values), arrays_in(y_structure, stacks)
