"""Reverse-mode differentiation of users' functions."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

from rabbet.arrays.convert import as_value
from rabbet.arrays.core import wrap
from rabbet.base import dtypes, trees
from rabbet.base.arguments import as_ints
from rabbet.base.errors import DTypeError, ShapeError
from rabbet.graph.values import Value
from rabbet.primitives import shapes
from rabbet.transforms.autodiff.reachability import is_owner, reach, with_owners
from rabbet.transforms.autodiff.sparse import SparseTape
from rabbet.transforms.leaves import (
    Primals,
    check_callable,
    flatten,
    is_numeric,
    matching,
    named_like,
    positions,
    result_values,
)


class ScalarError(ShapeError, TypeError):
    """A result that is not a scalar: a fault of shape, which JAX reports as a TypeError."""


class Forward:
    """One evaluation of a function under a tape."""

    def __init__(
        self, name: str, fun: Callable[..., Any], primals: Primals, has_aux: bool, kwargs: Any = ()
    ) -> None:
        self._primals = primals
        self.tape = SparseTape(primals.sources)
        with self.tape.watching():
            result = fun(*primals.args, **dict(kwargs))
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise DTypeError(
                    f"{name}: with has_aux the function must return a pair (result, aux), not "
                    f"{flatten(result)[1]}"
                )
            self.aux: Any = result[1] if has_aux else None
            result = result[0] if has_aux else result
            self.outputs, self.structure = result_values(name, result)
        primals.write_back()

    def result(self) -> Any:
        return trees.unflatten(self.structure, [wrap(shapes.identity(y)) for y in self.outputs])

    def gradients(self, cotangents: Sequence[Value | None], keep: bool = False) -> tuple[Any, ...]:
        """One for each primal, from the outputs' cotangents. Without `keep` it works once."""
        primals, tape = self._primals, self.tape
        if not any(map(is_owner, primals._leaves)):
            return primals.tree(tape.gradients(self.outputs, cotangents, primals.values, keep))
        ids = {primals.values[at]: id(handle) for at, handle in primals.handles.items()}
        found = reach(compress(self.outputs, cotangents), tape.entries, set(ids))
        reached = {ids[value]: flag for value, flag in found.items()}
        gradients = primals.tree(tape.gradients(self.outputs, cotangents, primals.values, keep))
        return with_owners(gradients, primals._leaves, primals._structure, reached)


def selected(argnums: Any, items: Sequence[Any]) -> Any:
    """A tuple for a sequence of argnums, and the only item for an integer."""
    several = isinstance(argnums, tuple | list | range) or getattr(argnums, "ndim", 0) > 0
    if not several:
        return items[0]
    return items if isinstance(items, tuple) else tuple(items)


def check_differentiable(name: str, output: Value, holomorphic: bool) -> None:
    if output.dtype in (dtypes.COMPLEX if holomorphic else dtypes.FLOAT):
        return
    wanted = "complex, as holomorphic=True says" if holomorphic else "a real float"
    remedy = " Take its real part, use rb.vjp, or pass holomorphic=True if it is holomorphic."
    raise DTypeError(
        f"{name}: the function's result must be {wanted}, not {output.dtype}."
        + remedy * (output.dtype in dtypes.COMPLEX)
    )


def _scalar_output(name: str, forward: Forward, holomorphic: bool) -> Value:
    if forward.structure != trees.LEAF:
        raise DTypeError(
            f"{name}: the function must return a scalar, not {forward.structure}. To return more, "
            "pass has_aux=True and return (scalar, aux)."
        )
    (output,) = forward.outputs
    if output.shape != ():
        raise ScalarError(
            f"{name}: the function must return a scalar, not an array of shape {output.shape}. "
            "Take its .sum() or .mean(), or use rb.vjp or rb.jacobian."
        )
    check_differentiable(name, output, holomorphic)
    return output


def _with_value(
    name: str, fun: Callable[..., Any], argnums: Any, has_aux: bool, holomorphic: bool, ints: bool
) -> Callable[..., tuple[Any, Any]]:
    check_callable(name, fun)
    as_ints(argnums, "argnums")

    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        primals = Primals(name, args, positions(name, argnums, len(args)), ints)
        forward = Forward(name, fun, primals, has_aux, kwargs)
        output = _scalar_output(name, forward, holomorphic)
        gradients = forward.gradients([shapes.full_like(output, 1)])
        value = (forward.result(), forward.aux) if has_aux else forward.result()
        return value, selected(argnums, gradients)

    return differentiated


def value_and_grad(
    fun: Callable[..., Any],
    argnums: Any = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[..., Any]:
    """Like `grad`, but the new function returns `(value, gradient)`.

    With `has_aux` it returns `((value, aux), gradient)`.

    >>> loss, grads = rb.value_and_grad(lambda m: F.mse_loss(m(x), y))(model)
    """
    both = _with_value("value_and_grad", fun, argnums, has_aux, holomorphic, allow_int)
    return named_like(fun, both)


def grad(
    fun: Callable[..., Any],
    argnums: Any = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[..., Any]:
    """A function that gives the gradient of the scalar that `fun` returns.

    The gradient has the tree, shapes and dtypes of the positional argument `argnums`; a sequence
    of positions gives a tuple. A Module's is a mapping from its trainable parameters' names.
    With `has_aux`, `fun` returns `(scalar, aux)` and the result is `(gradient, aux)`.
    `holomorphic` allows a complex result, and `allow_int` integer leaves, which get zeros.

    >>> float(rb.grad(lambda x: x**2)(3.0))
    6.0
    """
    both = _with_value("grad", fun, argnums, has_aux, holomorphic, allow_int)

    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return named_like(fun, gradient)


def vjp(fun: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`(fun(*primals), pull)`, and with `has_aux` the auxiliary result third.

    `pull(cotangent)` takes a tree like the result and gives a tuple with a gradient for each
    primal. It may be called many times, and never runs `fun` again.
    """
    check_callable("vjp", fun)
    inputs = Primals("vjp", primals, range(len(primals)), allow_int=True)
    forward = Forward("vjp", fun, inputs, has_aux)

    def pull(cotangent: Any) -> tuple[Any, ...]:
        given = trees.flatten_like(forward.structure, cotangent, "vjp: the cotangent")
        paths = forward.structure.paths("vjp: the cotangent")
        return forward.gradients(list(map(matching, paths, given, forward.outputs)), keep=True)

    return (forward.result(), pull, forward.aux) if has_aux else (forward.result(), pull)


def stop_gradient(x: Any) -> Any:
    """The same tree of arrays, which gradients treat as constants."""
    return trees.map_leaves(
        lambda leaf: wrap(shapes.stop_gradient(as_value(leaf))) if is_numeric(leaf) else leaf, x
    )
