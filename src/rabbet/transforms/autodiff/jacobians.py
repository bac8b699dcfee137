"""Forward mode and whole Jacobians, both made from the backward pass, which is linear."""

from collections.abc import Callable, Sequence
from typing import Any

from rabbet.arrays.core import Array
from rabbet.base import trees
from rabbet.base.arguments import as_ints
from rabbet.base.errors import DTypeError
from rabbet.graph.values import Value
from rabbet.primitives import shapes
from rabbet.primitives.batching import replay_batched
from rabbet.primitives.elementwise import equal
from rabbet.primitives.pointwise import astype
from rabbet.primitives.shapes import with_batch
from rabbet.primitives.tape import Tape
from rabbet.transforms.autodiff.gradients import Forward, check_differentiable, selected
from rabbet.transforms.autodiff.pushforward import backward_graph, pushforward
from rabbet.transforms.leaves import Primals, check_callable, finished, named_like, positions


def jvp(
    fun: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """`(fun(*primals), its derivative along tangents)`, and with `has_aux` the aux result third.

    `primals` and `tangents` are tuples of like trees. A Module's tangent is a mapping from its
    trainable parameters' names, as its gradient is.

    >>> y, dy = rb.jvp(rb.sin, (0.0,), (2.0,))
    """
    check_callable("jvp", fun)
    for label, given in (("primals", primals), ("tangents", tangents)):
        if not isinstance(given, tuple | list):
            raise DTypeError(
                f"jvp: {label} must be a tuple with an item per argument, such as (x,), not a "
                f"{type(given).__name__}"
            )
    inputs = Primals("jvp", primals, range(len(primals)), allow_int=True)
    directions = inputs.directions(tuple(tangents), "jvp: the tangent")
    inputs.sources = [direction and x for direction, x in zip(directions, inputs.sources)]
    forward = Forward("jvp", fun, inputs, has_aux)
    found = pushforward(forward.tape, forward.outputs, inputs.values, directions)
    # A sparse array's tangent has its indices.
    marked = zip(found, forward.outputs, forward.structure.indices())
    found = [y if is_index else tangent for tangent, y, is_index in marked]
    results = list(map(finished, found, forward.outputs))
    pair = forward.result(), trees.unflatten(forward.structure, results)
    return (*pair, forward.aux) if has_aux else pair


def _blocks(name: str, tape: Tape, output: Value, primals: Primals) -> list[Array]:
    """One output's derivatives by each primal: the backward pass of every unit cotangent."""
    size = output.type.size
    graph, saved = backward_graph(name, tape, [output], primals.values)
    units = equal(shapes.positions((size, size), 0), shapes.positions((size, size), 1))
    units = shapes.reshaped(astype(units, output.dtype), (size, *output.shape))
    rows = replay_batched(graph, size, [units, *saved], [True] + [False] * len(saved))
    return [
        finished(shapes.reshaped(with_batch(size, [row], [has])[0], output.shape + x.shape), x)
        for (row, has), x in zip(rows, primals.values)
    ]


def _jacobian(
    name: str, fun: Callable[..., Any], argnums: Any, has_aux: bool, holomorphic: bool, ints: bool
) -> Callable[..., Any]:
    check_callable(name, fun)
    as_ints(argnums, "argnums")

    def derivatives(*args: Any, **kwargs: Any) -> Any:
        primals = Primals(name, args, positions(name, argnums, len(args)), ints)
        forward = Forward(name, fun, primals, has_aux, kwargs)
        blocks = []
        for output in forward.outputs:
            check_differentiable(name, output, holomorphic)
            blocks.append(
                selected(argnums, primals.tree(_blocks(name, forward.tape, output, primals)))
            )
        result = trees.unflatten(forward.structure, blocks)
        return (result, forward.aux) if has_aux else result

    return named_like(fun, derivatives)


def jacobian(
    fun: Callable[..., Any],
    argnums: Any = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[..., Any]:
    """A function that gives the derivative of every element of the result by every input.

    For arrays its shape is `result.shape + argument.shape`. For trees, each leaf of the result is
    replaced by a tree like the argument. `fun` runs once; the options are those of `grad`.
    """
    return _jacobian("jacobian", fun, argnums, has_aux, holomorphic, allow_int)


def hessian(
    fun: Callable[..., Any], argnums: Any = 0, has_aux: bool = False, holomorphic: bool = False
) -> Callable[..., Any]:
    """A function that gives the second derivatives: the Jacobian of the Jacobian."""
    first = _jacobian("hessian", fun, argnums, has_aux, holomorphic, False)
    return _jacobian("hessian", first, argnums, has_aux, holomorphic, False)
