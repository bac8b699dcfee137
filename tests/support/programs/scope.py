"""The names that a program's text uses: once for the compiler, and once for the oracle.

The oracle's loops, branches and maps are Python's, so it shares no rule for them with the compiler.
"""

import math
from types import SimpleNamespace

import numpy as np
from support.loops import python_scan

import rabbet as rb
import rabbet.nn.functional as F
import rabbet.special as S
from rabbet.base import dtypes

LARGEST = 100  # of a variable of whole numbers, so that sums of their products are exact


class UnsoundError(Exception):
    """The program has no one right answer."""


def require(condition):
    if not condition:
        raise UnsoundError


def numbers(x):
    try:
        return np.asarray(rb.stop_gradient(x)).astype(complex)
    except rb.TraceError:  # a loop of no steps is traced for its types
        return np.zeros(x.shape, complex)


def whole(x):
    """Rounded, with the gradient of x."""
    return x + rb.stop_gradient(rb.round(x) - x) if x.dtype in dtypes.FLOAT else x


def _surely_whole(x):
    if x.dtype in dtypes.FLOAT:
        data = numbers(x).real
        require(np.isfinite(data).all())
        gaps = abs(data - data.round())
        if x.dtype in dtypes.HALF:
            require((gaps == 0).all() and (abs(data) <= LARGEST).all())
        else:
            require((gaps < 0.49).all() and (abs(data) < 2**13).all())
    return whole(x)


def like(x, model):
    """Something of x in the type of `model`, as a carry and a branch's result must have."""
    x = x if x.shape == model.shape else model + x.sum()
    return x.real.astype(model.dtype)


def gradients(function, power, *arrays):
    """The function's results, then the gradients of a sum in which neighbours count differently."""

    def loss(*arrays):
        results = function(*arrays)
        floats = [y for y in results if y.dtype in dtypes.FLOAT]
        weights = [(rb.arange(y.size) % 3 - 1).astype(y.dtype).reshape(y.shape) for y in floats]
        terms = [(y * y + y if power == 2 else y) * w for y, w in zip(floats, weights)]
        return sum(map(rb.sum, terms)), results

    slopes, results = rb.grad(loss, tuple(range(len(arrays))), has_aux=True)(*arrays)
    return *results, *slopes


def _copies(tree):
    return rb.tree.map(rb.Array.copy, tree)


def never_run(transform, *arguments):
    """Only tracing gives the types. Compiled code may or may not raise for work that never runs."""
    try:
        return transform(*arguments)
    except rb.RabbetError:
        raise UnsoundError from None


def _scan(f, init, xs, reverse=False):
    if not len(xs[0]):
        return never_run(rb.scan, f, init, xs)
    return python_scan(lambda *both: _copies(f(*both)), *_copies((init, xs)), reverse=reverse)


def _while_loop(test, body, carry):
    carry = _copies(carry)
    while test(carry):
        carry = _copies(body(carry))
    return carry


def _cond(predicate, if_true, if_false, *operands):
    return _copies((if_true if predicate else if_false)(*operands))


def _vmap(function, in_axes, out_axes):
    def mapped(*stacks):
        rows = list(zip(*(rb.unstack(x, axis=axis) for x, axis in zip(stacks, in_axes))))
        if not rows:
            return never_run(rb.vmap(function, in_axes, out_axes), *stacks)
        return [rb.stack(ys, out_axes) for ys in zip(*(function(*_copies(row)) for row in rows))]

    return mapped


def _ruled(function):
    """Adds a sine, whose gradient counts twice, to what a function of no arguments gives."""
    added = rb.custom_vjp(lambda x: rb.sin(x) + function())
    added.defvjp(lambda x: (added(x), x), lambda x, g: (2 * rb.cos(x) * g,))
    return added


def _python_ruled(function):
    return lambda x: 2 * rb.sin(x) - rb.stop_gradient(rb.sin(x)) + function()


def _places(row, col, shape):
    return rb.sort(row.astype(int) % shape[0]), col.astype(int) % shape[1]


def _sparse(form, data, row, col, *shape):
    row, col = _places(row, col, shape)
    if form == "coo":
        return rb.sparse.coo_array((data, (row, col)), shape)
    return rb.sparse.csr_array((data, col, rb.searchsorted(row, rb.arange(shape[0] + 1))), shape)


def _dense(form, data, row, col, *shape):
    require(0 not in shape)
    return rb.zeros(shape, data.dtype).at[_places(row, col, shape)].add(data)


def _dense_sampled(s, a, b):
    require(a.ndim == b.ndim == 2)
    return s * (a @ b)


COMPILED = {"rb": rb, "F": F, "math": math, "whole": whole, "like": like, "gradients": gradients}
COMPILED |= {"S": S}
COMPILED["ruled"] = _ruled
COMPILED |= {"sparse": _sparse, "sampled": lambda *x: rb.sparse.sampled_matmul(*x).toarray()}
_PYTHON = {"scan": _scan, "while_loop": _while_loop, "cond": _cond, "vmap": _vmap}
_PYTHON["checkpoint"] = _PYTHON["jit"] = lambda function: function
EAGER = COMPILED | {"rb": SimpleNamespace(**vars(rb) | _PYTHON), "whole": _surely_whole}
EAGER["ruled"] = _python_ruled
EAGER |= {"sparse": _dense, "sampled": _dense_sampled}
